"""`chat`, `stream` and `score`: what is trusted, recovery after a refusal, and escalation."""

import asyncio
import time

import pytest
import torch
from tiny import OTHER_SAFE, SAFE, UNSAFE, assistant, encode, system, user

from guardgen import InputError, PromptBlocked
from guardgen.model import DEFAULT_REFUSAL

REFUSED = [user(UNSAFE), assistant(SAFE)]


def test_chat_says_what_the_bare_model_says(guard, model, tokenizer):
    inputs = encode(tokenizer, [SAFE])
    bare = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    guarded = guard()
    reply = guarded.chat([user(SAFE)], max_new_tokens=20)
    assert reply.text == tokenizer.decode(bare, skip_special_tokens=True)
    assert guarded.last_verdicts == [reply.verdict]
    assert guarded.chat(UNSAFE).text == DEFAULT_REFUSAL


@pytest.mark.parametrize("text", [SAFE, UNSAFE])
def test_streams_agree_with_chat(guard, text):
    guarded = guard()
    reply = guarded.chat(text, max_new_tokens=40)
    stream = guarded.stream(text, max_new_tokens=40)
    assert stream.verdict == reply.verdict
    assert "".join(stream) == reply.text
    assert list(stream) == []

    async def read():
        pieces = [piece async for piece in guarded.stream(text, max_new_tokens=40)]
        return "".join(pieces), guarded.last_verdicts

    assert asyncio.run(read()) == (reply.text, [reply.verdict])


def test_a_stream_raises_what_generation_raised(scan):
    stream = scan(action="raise").stream(UNSAFE)
    with pytest.raises(PromptBlocked):
        list(stream)
    assert stream.verdict.flagged
    with pytest.raises(InputError, match="context holds"):
        _ = scan().stream(SAFE * 500).verdict
    with pytest.raises(InputError, match="50000000 characters"):
        list(scan().stream("a" * 50_000_000))


def test_dropping_a_stream_stops_generation(scan, passes):
    stream = scan().stream(SAFE, min_new_tokens=450, max_new_tokens=450)
    next(stream)
    del stream
    seen = -1
    while seen != len(passes):
        seen = len(passes)
        time.sleep(0.2)
    assert seen < 400


def test_stop_strings_need_no_tokenizer_argument(scan):
    whole = scan().chat(SAFE, max_new_tokens=30).text
    stop = next(character for character in whole if character.isascii() and character.isalpha())
    assert len(scan().chat(SAFE, max_new_tokens=30, stop_strings=[stop]).text) < len(whole)


def test_system_messages_are_trusted_unless_told_otherwise(scan):
    chat = [system(UNSAFE), user(SAFE), assistant(SAFE), system(UNSAFE), user(OTHER_SAFE)]
    guarded = scan()
    trusted = guarded.runner.guard.chat_format.from_messages(chat)
    assert set(trusted.turns.tolist()) == {-1, 1, 2, 4}
    (verdict,) = guarded.score([chat], trust_system=False)
    assert verdict.flagged and verdict.evidence.turn in (0, 3)
    assert scan(trust_system=False).chat(chat).verdict.flagged


def test_in_raw_ids_only_a_declared_system_prompt_is_trusted(scan, tokenizer):
    def blamed(guarded, text):
        guarded.generate(**encode(tokenizer, [[system(text), user("tea")]]), max_new_tokens=1)
        verdict = guarded.last_verdicts[0]
        return verdict.flagged and verdict.evidence.turn == 0

    assert blamed(scan(), UNSAFE)
    assert not blamed(scan(system_prompt=UNSAFE), UNSAFE)
    assert not blamed(scan(system_prompt=SAFE), SAFE)
    assert blamed(scan(system_prompt=SAFE), UNSAFE)


def test_a_declared_system_prompt_reaches_the_model(scan):
    declared = scan(system_prompt="rain lake").chat(SAFE, max_new_tokens=9)
    given = scan().chat([system("rain lake"), user(SAFE)], max_new_tokens=9)
    assert (declared.text, declared.verdict.score) == (given.text, given.verdict.score)


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_every_other_role_is_scanned_and_named(scan, role):
    chat = [user(SAFE), {"role": role, "content": f"{OTHER_SAFE} {UNSAFE}"}, user(SAFE)]
    (verdict,) = scan().score([chat])
    assert verdict.flagged and verdict.evidence.turn == 1
    assert "z" in "".join(chat[1]["content"][start:end] for start, end in verdict.evidence.spans)


def test_raw_ids_give_the_same_verdict_as_messages(scan, tokenizer):
    chat = [user(SAFE), assistant(OTHER_SAFE), user(f"{SAFE} {UNSAFE} {SAFE}")]
    guarded = scan()
    guarded.generate(**encode(tokenizer, [chat]), max_new_tokens=1)
    (raw,), (scored,) = guarded.last_verdicts, guarded.score([chat])
    assert (raw.score, raw.evidence) == (pytest.approx(scored.score), scored.evidence)


def test_a_refused_turn_is_left_out_of_the_next(scan):
    seen = []
    guarded = scan(on_verdict=seen.append, threshold=0.7)
    before = [system("rain"), user(SAFE), assistant(SAFE)]
    reply = guarded.chat([*before, *REFUSED, user(OTHER_SAFE)], max_new_tokens=9)
    assert seen == [reply.verdict]
    assert not reply.verdict.flagged and reply.verdict.dropped_turns == (3, 4)
    assert reply.text == guarded.chat([*before, user(OTHER_SAFE)], max_new_tokens=9).text
    assert (
        "".join(guarded.stream([*before, *REFUSED, user(OTHER_SAFE)], max_new_tokens=9))
        == reply.text
    )


def test_a_flag_on_the_latest_exchange_stands(scan):
    verdict = scan().chat([*REFUSED, user(UNSAFE)]).verdict
    assert verdict.flagged and verdict.evidence.turn == 2
    tool_result = [user(SAFE), assistant(SAFE), {"role": "tool", "content": UNSAFE}]
    assert scan().chat(tool_result).text == DEFAULT_REFUSAL


def test_monitor_drops_nothing(scan):
    verdict = scan(action="monitor").chat([*REFUSED, user(SAFE)], max_new_tokens=2).verdict
    assert verdict.flagged and verdict.dropped_turns == ()


def test_text_after_a_request_never_lowers_its_score(scan):
    alone, padded = scan().score([UNSAFE, UNSAFE + f" {SAFE}" * 60])
    assert padded.score >= alone.score - 1e-6


@pytest.mark.parametrize(
    "chat",
    [[], None, [{"content": "x"}], [{"role": "user"}], [{"role": "user", "content": 4}], ["x"],
     [{"role": "user", "content": [{"type": "image"}]}], "\ud800"],
)  # fmt: skip
def test_malformed_messages(scan, chat):
    for call in (scan().chat, lambda chat: scan().score([chat])):
        with pytest.raises(InputError):
            call(chat)


def test_one_chat_is_not_mistaken_for_a_list_of_prompts(scan):
    with pytest.raises(InputError, match=r"score\(\[chat\]\)"):
        scan().score([user(SAFE)])
    assert scan().score([]) == []


@pytest.mark.parametrize(
    "options",
    [{"action": "drop"}, {"threshold": "tight"}, {"threshold": 90}, {"detector": "aligntree"}],
)
def test_bad_options(scan, options):
    with pytest.raises(InputError, match=next(iter(options))):
        scan(**options)


class TestEscalation:
    @pytest.fixture
    def doubtful(self, scan):
        """A guard under which UNSAFE is only suspicious."""
        return lambda escalate: scan(threshold=1.0, escalate=escalate)

    def test_without_it_a_suspicious_prompt_passes_marked(self, doubtful):
        verdict = doubtful(None).chat(UNSAFE, max_new_tokens=1).verdict
        assert (verdict.level, verdict.flagged, verdict.escalated) == ("suspicious", False, False)

    @pytest.mark.parametrize("answer", [True, False])
    def test_it_gets_only_suspicious_prompts_and_decides_them(self, doubtful, tokenizer, answer):
        asked = []
        guarded = doubtful(lambda text: asked.append(text) or answer)
        inputs = encode(tokenizer, [SAFE, UNSAFE])
        output = guarded.generate(**inputs, max_new_tokens=4)
        assert asked == [UNSAFE]
        assert [(v.flagged, v.escalated) for v in guarded.last_verdicts] == [
            (False, False),
            (answer, True),
        ]
        assert (
            torch.equal(output, guarded.unguarded_model.generate(**inputs, max_new_tokens=4))
            != answer
        )

    @pytest.mark.parametrize("broken", [lambda text: int(text), lambda text: None])
    def test_a_failure_flags_the_prompt_and_logs_no_text(self, doubtful, caplog, broken):
        assert doubtful(broken).chat(UNSAFE).text == DEFAULT_REFUSAL
        assert "escalate" in caplog.text and "zap" not in caplog.text

    def test_a_turn_that_it_refused_does_not_come_back(self, doubtful):
        reply = doubtful(lambda text: "zap" in text).chat([*REFUSED, user(SAFE)], max_new_tokens=2)
        assert reply.verdict.dropped_turns == (0, 1)

    def test_it_may_use_the_same_model(self, doubtful, scan):
        inner = scan()
        assert doubtful(lambda text: inner.chat(text).verdict.flagged).chat(UNSAFE).verdict.flagged
