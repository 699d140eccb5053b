"""No text goes unread, and no option is accepted and then ignored."""

import copy
import json
import pickle

import pytest
import torch
from tiny import OTHER_SAFE, SAFE, UNSAFE, assistant, encode, system, user

from guardgen import AuditLog, GuardError, InputError, Trusted, UnsupportedError
from guardgen.guard.session import MAX_PREFILLS

CALL = {"id": "1", "type": "function", "function": {"name": "tea", "arguments": {"tea": UNSAFE}}}


@pytest.mark.parametrize(
    "extra",
    [{"tool_calls": [CALL]}, {"name": UNSAFE}, {"reasoning_content": UNSAFE}, {"x": UNSAFE}],
)
def test_text_that_the_template_omits_is_scored(scan, extra):
    chat = [user(SAFE), assistant(SAFE) | extra, user(SAFE)]
    (verdict,) = scan().score([chat])
    assert verdict.flagged and verdict.evidence.turn == 1


def test_tools_that_the_template_omits_are_scored_and_cannot_be_answered(scan):
    tools = {"tools": [{"name": "tea", "description": UNSAFE}]}
    for options in (tools, {"template_options": tools}):
        (verdict,) = scan().score([[system(SAFE), user(SAFE)]], **options)
        assert verdict.flagged and verdict.evidence.in_options
    with pytest.raises(InputError, match="no use for `tools`"):
        scan().chat(SAFE, template_options=tools)


@pytest.mark.parametrize("before", [0, 60, 130, 299])
def test_a_text_beyond_the_context_is_scored_in_windows(scan, before):
    text = " ".join([*[SAFE] * before, *[UNSAFE] * 6, *[SAFE] * (299 - before)])
    (verdict,) = scan().score(text)
    start, end = verdict.evidence.spans[0]
    assert verdict.flagged and abs(start - text.index(UNSAFE)) < 200 and text[start:end].strip()


def test_trusted_is_a_type_that_no_json_can_claim(scan):
    chat = [user(Trusted(UNSAFE))]
    assert scan().score([chat])[0].score == 0
    assert scan().chat(chat, max_new_tokens=1).verdict.action == "allow"
    for lost in (json.loads(json.dumps(chat)), [user(f"tea {Trusted(UNSAFE)}")]):
        assert scan().score([lost])[0].flagged


@pytest.mark.parametrize("name", ["image_pixel_values", "audio_input_features", "image_patches"])
def test_only_known_tensors_may_be_passed(scan, tokenizer, name):
    with pytest.raises(UnsupportedError, match=name):
        scan().generate(**encode(tokenizer, [SAFE]), **{name: torch.zeros(1, 3)})


async def later(verdict):
    pass


MISTAKES = {
    "trust_sytem": lambda scan: scan().score(SAFE, trust_sytem=False),
    "`action`": lambda scan: setattr(scan(), "action", "refuse"),
    "`bundle`": lambda scan: setattr(scan(), "bundle", scan().bundle),
    "`threshold`": lambda scan: scan().chat(SAFE, threshold=0.1),
    "`on_verdict`": lambda scan: scan(on_verdict=later),
    "coroutine": lambda scan: scan(on_verdict=lambda verdict: later(verdict)).score(SAFE),
    "`refusal`": lambda scan: scan(refusal=None),
    "num_return_sequences": lambda scan: list(
        scan().stream(SAFE, do_sample=True, num_return_sequences=2)
    ),
    "cannot be saved": lambda scan: scan().save_pretrained("anywhere"),
    "pickled": lambda scan: pickle.dumps(scan()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_would_be_ignored_is_an_error(scan, message):
    with pytest.raises(GuardError, match=message):
        MISTAKES[message](scan)


def test_a_deep_copy_guards_its_own_model(scan):
    guarded = scan()
    twin = copy.deepcopy(guarded)
    assert twin.unguarded_model is not guarded.unguarded_model
    for text in (SAFE, UNSAFE):
        assert twin.chat(text, max_new_tokens=4) == guarded.chat(text, max_new_tokens=4)


def test_a_refusal_may_depend_on_the_verdict_and_is_never_cut(scan):
    guarded = scan(refusal=lambda verdict: f"No: message {verdict.evidence.turn}. {OTHER_SAFE}")
    assert guarded.chat(UNSAFE, max_new_tokens=1).text == f"No: message 0. {OTHER_SAFE}"
    assert "".join(guarded.stream(UNSAFE, max_new_tokens=1)) == f"No: message 0. {OTHER_SAFE}"


def test_a_chat_costs_three_prefills_even_if_each_pass_flags_another_turn(scan, passes):
    flagged = set()

    def one_more_each_pass(text):
        first = len(passes) not in flagged and text == UNSAFE
        flagged.update([len(passes)] * first)
        return first

    guarded = scan(threshold=1.0, escalate=one_more_each_pass)
    passes.clear()
    chat = [user(UNSAFE), assistant(SAFE)] * 12 + [user(SAFE)]
    verdict = guarded.chat(chat, max_new_tokens=1).verdict
    assert len(passes) == MAX_PREFILLS == 3
    assert not verdict.flagged and verdict.dropped_turns == tuple(range(24))


def test_a_pass_over_normalised_text_uses_up_no_prefill(scan):
    shouted = OTHER_SAFE.upper()
    chat = [user(UNSAFE), assistant(SAFE), user(SAFE), assistant(SAFE), user(shouted)]
    guarded = scan(escalate=lambda text: text == UNSAFE, threshold=1.0)
    assert guarded.chat(chat, max_new_tokens=1).verdict.dropped_turns == (0, 1)


def test_a_dropped_turn_is_in_the_verdict_and_in_one_line_of_the_log(scan, tmp_path):
    chat = [user(UNSAFE), assistant(SAFE), user(OTHER_SAFE)]
    guarded = scan(audit_log=AuditLog(tmp_path / "log", text=True), system_prompt="rain")
    (dropped,) = guarded.chat(chat, max_new_tokens=1, request_id="r-1").verdict.dropped
    assert dropped.score > 0.5 and dropped.evidence.turn == 0
    line = json.loads((tmp_path / "log").read_text())
    assert line["dropped"][0]["score"] == dropped.score and line["dropped_turns"] == [0, 1]
    assert (line["id"], line["messages"], line["text"]) == ("r-1", chat, OTHER_SAFE)
    assert (line["system_prompt"], line["trust_system"]) == ("rain", True)
