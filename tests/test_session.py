"""The core, without `generate`: flat states in, events out."""

import numpy as np
import pytest
import torch
from tiny import DEVICE, OTHER_SAFE, SAFE, UNSAFE, assistant, user

from guardgen.guard.policy import Decided
from guardgen.guard.session import ReadAgain
from guardgen.prompts.prompt import Prompt


def states_for(model, session):
    ids = torch.from_numpy(session.prompt.ids)[None].to(DEVICE)
    hidden = model(ids, output_hidden_states=True).hidden_states
    return [hidden[layer + 1][0, session.positions].detach() for layer in session.detector.layers]


@pytest.mark.parametrize("chunk", [1, 4, 1000])
@pytest.mark.parametrize("text", [SAFE, UNSAFE])
def test_states_in_any_chunks_give_the_verdict_of_score(scan, model, text, chunk):
    guard = scan().runner.guard
    session = guard.answering(guard.source([user(text)]))
    chunks = zip(*(layer.split(chunk) for layer in states_for(model, session)), strict=True)
    *early, event = map(session.feed, chunks)
    assert not any(early) and isinstance(event, Decided) and event.allowed == (text == SAFE)
    assert event.verdict.score == pytest.approx(scan().score(text)[0].score, abs=1e-4)


def test_a_flagged_earlier_turn_asks_for_another_pass(scan, model):
    guard = scan().runner.guard
    session = guard.answering(guard.source([user(UNSAFE), assistant(SAFE), user(OTHER_SAFE)]))
    assert isinstance(session.feed(states_for(model, session)), ReadAgain)
    assert "zap" not in guard.chat_format.tokens.text(session.prompt.ids)
    assert session.feed(states_for(model, session)).verdict.dropped_turns == (0, 1)


def test_scores_are_a_vector_of_named_outputs(guard, model):
    core = guard().runner.guard
    session, detector = core.answering(core.source([user(UNSAFE)])), core.bundle.detector
    (scores,) = detector.scores([session.prompt], detector.encode(states_for(model, session)))
    assert dict(zip(detector.outputs, scores.by_turn[0], strict=True)).keys() == {"other"}


@pytest.mark.parametrize(("length", "limit"), [(700, 512), (5000, 512), (90, 16), (513, 512)])
@pytest.mark.parametrize("opening", [3, 400])
def test_windows_hold_each_stretch_whole_within_the_limit(length, limit, opening):
    turns = np.r_[[-1] * opening, [0] * length, [-1] * 4]
    windows = Prompt(np.arange(len(turns)), turns).windows(limit)
    assert max(map(len, windows)) <= limit
    reach, held = min(32, limit // 4), [set(window.ids.tolist()) for window in windows]
    for start in range(opening, opening + length - reach + 1):
        assert any(ids >= {start, start + reach - 1} for ids in held)
