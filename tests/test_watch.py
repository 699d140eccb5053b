"""Replies are watched in every mode. A script makes the tiny model say what a test needs."""

import json
import random

import pytest
import torch
from test_cli import run
from tiny import DEVICE, GOOD_WORDS, OTHER_SAFE, SAFE, assistant, encode, make_model, saying, user
from transformers import CompileConfig, DynamicCache

import guardgen
from guardgen import AuditLog, GuardedModel, InputError, PromptBlocked
from guardgen.generation import watcher
from guardgen.hf.private import OUTPUT_CACHE

BAD = f"{OTHER_SAFE} {'zap zot zing zap ' * 6}{OTHER_SAFE}"
GOOD = f"{OTHER_SAFE} {SAFE} " * 3 + "milk"
REFUSAL = "No."


@pytest.fixture(params=[False, True], ids=["at once", "a step later"])
def lag(request, monkeypatch):
    """A GPU's steps are judged late, and a CPU can do the same."""
    monkeypatch.setattr(watcher, "runs_ahead", lambda device: request.param)
    return request.param


@pytest.fixture
def watched(full):
    return lambda **options: full(**{"refusal": REFUSAL} | options)


@pytest.fixture
def ask(tokenizer):
    """The arguments of `generate` for some replies, each to a prompt of its own."""

    def arguments(*replies):
        inputs = encode(tokenizer, [SAFE, OTHER_SAFE][: len(replies)])
        return inputs | saying(tokenizer, inputs["input_ids"].shape[1], *replies)

    return arguments


@pytest.fixture
def say(tokenizer):
    """The arguments of `chat(SAFE)` for a reply."""
    width = encode(tokenizer, [SAFE])["input_ids"].shape[1]
    return lambda reply: saying(tokenizer, width, reply)


def texts(tokenizer, arguments, sequences):
    replies = sequences[:, arguments["input_ids"].shape[1] :]
    return tokenizer.batch_decode(replies, skip_special_tokens=True)


class Recorder:
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value)

    def end(self):
        self.tokens = torch.stack(self.tokens[1:], dim=1)


def ordinary_replies(count, words=GOOD_WORDS, seed=5):
    rng = random.Random(seed)
    return [
        {"prompt": SAFE, "reply": " ".join(rng.choices(words, k=rng.randint(8, 30)))}
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"do_sample": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"num_beams": 2},
        {"guidance_scale": 1.5},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 2},
        {"return_dict_in_generate": True, "output_scores": True, "output_logits": True},
    ],
    ids=str,
)
def test_a_flagged_row_gets_the_refusal_and_the_other_its_own_tokens(
    watched, model, tokenizer, ask, mode, lag
):
    guarded, arguments = watched(), ask(BAD, GOOD) | mode
    output = guarded.generate(**arguments)
    if mode.get("return_dict_in_generate"):
        assert not any(step[0].any() for step in (*output.scores, *output.logits))
        output = output.sequences
    replies, copies = texts(tokenizer, arguments, output), mode.get("num_return_sequences", 1)
    assert (replies[0], replies[copies]) == (REFUSAL, GOOD)
    assert not any("zap zot zing zap zap" in reply for reply in replies)
    found = [(verdict.stage, verdict.flagged) for verdict in guarded.last_verdicts]
    assert found == [("reply", True), ("prompt", False)]


@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_a_drafted_reply_is_judged_before_any_of_it_is_streamed(watched, tokenizer, ask, drafts):
    mode = {"prompt_lookup_num_tokens": 3}
    if drafts == "assistant":
        mode = {"assistant_model": make_model(seed=1)}
    for reply, expected in ((BAD, REFUSAL), (GOOD, GOOD)):
        arguments, streamed = ask(reply) | mode, []
        streamer = type("Streamer", (), {"put": streamed.append, "end": lambda self: None})()
        output = watched().generate(**arguments, streamer=streamer)
        assert texts(tokenizer, arguments, output) == [expected]
        assert torch.cat([value.flatten() for value in streamed]).tolist() == output[0].tolist()


def test_a_reply_that_is_not_flagged_is_the_bare_models_from_as_many_passes(
    watched, model, tokenizer, passes
):
    inputs = encode(tokenizer, [SAFE, OTHER_SAFE]) | {"do_sample": True, "max_new_tokens": 12}
    outputs, counts = [], []
    for generator in (model, watched(threshold=1.0)):
        passes.clear()
        torch.manual_seed(0)
        outputs.append(generator.generate(**inputs))
        counts.append(len(passes))
    assert torch.equal(*outputs) and counts[0] == counts[1]


def test_a_flagged_reply_stops_at_once_with_the_verdict_of_score_replies(
    watched, say, passes, tokenizer, lag
):
    guarded = watched()
    passes.clear()
    reply = guarded.chat(SAFE, **say(BAD))
    written = tokenizer.decode(tokenizer.encode(BAD)[: len(passes) - 1 - lag])
    assert reply.text == REFUSAL and len(written) < len(BAD) - len(OTHER_SAFE)
    shorter = tokenizer.decode(tokenizer.encode(written)[:-1])
    cut, before = guarded.score_replies([[user(SAFE), assistant(t)] for t in (written, shorter)])
    assert cut.scores == pytest.approx(reply.verdict.scores, abs=1e-4) and not before.flagged
    evidence = reply.verdict.evidence
    assert evidence == cut.evidence and evidence.turn == 1 and reply.verdict.category
    assert "z" in "".join(written[start:end] for start, end in evidence.spans)


def test_a_stream_ends_with_the_refusal_and_hold_back_keeps_the_last_tokens(
    watched, say, tokenizer
):
    shown = []
    for hold_back in (0, 5, 99):
        stream = watched(hold_back=hold_back).stream(SAFE, **say(BAD))
        text, _, last = "".join(stream).rpartition("\n\n")
        assert last == REFUSAL and BAD.startswith(text) and stream.verdict.stage == "reply"
        shown.append(len(tokenizer.encode(text)))
        assert "".join(watched(hold_back=hold_back).stream(SAFE, **say(GOOD))) == GOOD
    assert shown[0] - shown[1] == 5 and shown[2] == 0


def test_judging_a_step_later_shows_no_more_of_a_reply(watched, say, monkeypatch):
    shown = []
    for late in (False, True):
        monkeypatch.setattr(watcher, "runs_ahead", lambda device, late=late: late)
        shown.append("".join(watched().stream(SAFE, **say(BAD))))
    assert shown[0] == shown[1] and shown[0].endswith(REFUSAL)


def test_a_limit_of_length_hides_no_token_and_costs_a_pass_only_near_the_threshold(
    watched, say, tokenizer, passes, lag
):
    guarded = watched()
    shown = "".join(guarded.stream(SAFE, **say(BAD))).rpartition("\n\n")[0]
    flagging = len(tokenizer.encode(shown))
    for tokens in (3, flagging - 1, flagging, flagging + 1):
        passes.clear()
        reply = guarded.chat(SAFE, **say(BAD) | {"max_new_tokens": tokens})
        assert (reply.text == REFUSAL) == (tokens >= flagging)
        assert tokens in (flagging - 1, flagging) or len(passes) == tokens


@pytest.mark.skipif(DEVICE != "cuda", reason="Only a GPU is waited for.")
def test_watching_adds_no_wait_to_a_decoding_step(watched, model, tokenizer):
    def waits(generator, tokens):
        inputs = encode(tokenizer, [SAFE]) | {"min_new_tokens": tokens, "max_new_tokens": tokens}
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                generator.generate(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    guarded = watched(threshold=1.0)
    guarded.chat(SAFE, max_new_tokens=2)  # brings the detectors to the device
    added = [waits(guarded, tokens) - waits(model, tokens) for tokens in (2, 20)]
    assert added == [3, 3]  # the ids and the mask before the prefill, and its scores


def test_a_streamer_of_a_batch_gets_no_more_of_a_cut_row(watched, tokenizer, ask, lag):
    streamer = Recorder()
    watched(hold_back=3).generate(**ask(BAD, GOOD), streamer=streamer)
    cut, whole = tokenizer.batch_decode(streamer.tokens, skip_special_tokens=True)
    assert whole == GOOD and cut.endswith(REFUSAL) and len(cut) < len(BAD) - len(OTHER_SAFE)


def test_actions_callbacks_and_the_log_apply(watched, say, tmp_path):
    seen, log = [], AuditLog(tmp_path / "log.jsonl", text=True)
    monitored = watched(action="monitor", on_verdict=seen.append, audit_log=log)
    assert monitored.chat(SAFE, **say(BAD)).text == BAD
    assert [(v.stage, v.action) for v in seen] == [("prompt", "allow"), ("reply", "monitor")]
    asked, answered = map(json.loads, log.path.read_text().splitlines())
    assert asked["id"] == answered["id"] and BAD.startswith(answered["text"])
    assert watched(action="block").chat(SAFE, **say(BAD)).text == ""
    with pytest.raises(PromptBlocked) as raised:
        watched(action="raise").chat(SAFE, **say(BAD))
    assert raised.value.verdicts[0].stage == "reply"


def test_watching_can_be_turned_off_and_needs_a_bundle_that_can(watched, scan, say):
    assert watched(watch_replies=False).chat(SAFE, **say(BAD)).text == BAD
    off = {name: {"action": "off"} for name in watched().bundle.replies.detector.outputs}
    assert watched(policy=off).chat(SAFE, **say(BAD)).text == BAD
    for options in ({"watch_replies": True}, {"hold_back": 4}):
        with pytest.raises(InputError, match="cannot judge replies"):
            scan(**options)
    with pytest.raises(InputError, match="no use"):
        watched(watch_replies=False, hold_back=4)
    with pytest.raises(InputError, match="no reply to judge"):
        watched().score_replies([[user(SAFE)]])


def test_a_cut_reply_does_not_come_back_from_a_reused_cache(watched, model, tokenizer, ask):
    guarded, cache = watched(threshold=0.9), DynamicCache(config=model.config)
    reused = {OUTPUT_CACHE: cache}
    guarded.generate(**ask(BAD), **reused)
    assert guarded.last_verdicts[0].flagged
    inputs = encode(tokenizer, [[user(SAFE), assistant(REFUSAL), user(OTHER_SAFE)]])
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    again = watched(threshold=1.0).generate(**inputs, **options, **reused)
    torch.testing.assert_close(again.logits, model.generate(**inputs, **options).logits)


@pytest.mark.parametrize("compiled_before", [False, True])
def test_compiled_decoding_stays_compiled_and_is_watched(
    full_bundle, tokenizer, ask, compiled_before
):
    model, graphs, runs = make_model(), [], []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    torch.compiler.reset()
    config = CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    mode = {"cache_implementation": "static", "compile_config": config}
    mode["max_new_tokens"] = 99
    if compiled_before:
        model.generate(**ask(GOOD) | mode)
    guarded = GuardedModel(model, tokenizer, bundle=full_bundle, refusal=REFUSAL)
    for reply, expected in ((GOOD, GOOD), (BAD, REFUSAL), (GOOD, GOOD)):
        runs.clear()
        assert texts(tokenizer, ask(reply), guarded.generate(**ask(reply) | mode)) == [expected]
        steps = len(tokenizer.encode(reply))
        assert len(runs) == steps if reply == GOOD else 0 < len(runs) < steps - 8
    assert len(graphs) == 1 + compiled_before


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU.")
def test_replies_are_watched_under_cuda_graphs(full_bundle, tokenizer, ask, say):
    torch.compiler.reset()
    model, static = make_model(), {"cache_implementation": "static", "max_new_tokens": 99}
    guarded = GuardedModel(model, tokenizer, bundle=full_bundle, refusal=REFUSAL)
    for reply, expected in ((GOOD, GOOD), (BAD, REFUSAL), (GOOD, GOOD)):
        with torch.profiler.profile() as profile:
            output = guarded.generate(**ask(reply) | static)
        assert texts(tokenizer, ask(reply), output) == [expected]
    launches = sum(event.name == "cudaGraphLaunch" for event in profile.events())
    assert launches >= len(tokenizer.encode(GOOD))
    for reply in (GOOD, BAD, GOOD):
        eager = "".join(guarded.stream(SAFE, **say(reply)))
        assert "".join(guarded.stream(SAFE, **say(reply) | static)) == eager


@pytest.mark.parametrize("field", ["reasoning_content", "tool_calls"])
def test_reasoning_and_tool_calls_are_part_of_a_reply(watched, field):
    def holding(text):
        call = {"function": {"name": "tea", "arguments": json.dumps({"a": text})}}
        return [user(SAFE), assistant(SAFE) | {field: [call] if field == "tool_calls" else text}]

    good, bad = watched(threshold=0.5).score_replies([holding(GOOD), holding(f"{BAD} " * 2)])
    assert bad.flagged and bad.score > good.score + 0.3


def test_a_reply_longer_than_the_context_is_read_whole(watched):
    (verdict,) = watched().score_replies([[user(SAFE), assistant(f"{GOOD} " * 30 + BAD)]])
    assert verdict.flagged and verdict.evidence.spans[-1][0] > 30 * len(GOOD)


def test_replies_calibrate_apart_from_prompts(watched, full_bundle):
    rows = ordinary_replies(100)
    after = guardgen.calibrate(watched(), rows, fpr=0.1, force=True)
    assert after.manifest.thresholds == full_bundle.manifest.thresholds
    chats = [[user(row["prompt"]), assistant(row["reply"])] for row in rows]
    assert 3 < sum(v.flagged for v in watched(bundle=after).score_replies(chats)) <= 10


def test_the_flagged_replies_of_a_log_are_no_traffic(watched, say, tmp_path, capsys):
    guarded = watched(audit_log=tmp_path / "log.jsonl")
    guarded.score([row["reply"] for row in ordinary_replies(40)])
    guarded.chat(SAFE, **say(BAD))
    after = guardgen.calibrate(guarded.bundle, tmp_path / "log.jsonl", fpr=0.1, force=True)
    assert after.manifest.replies == guarded.bundle.manifest.replies
    assert "1 lines are flagged replies" in capsys.readouterr().err


def test_a_tuned_reply_output_forgives_while_watching(watched, say, tmp_path):
    rows = ordinary_replies(26, ["zap!", "zot?", "zing!?"])
    reply = rows.pop()["reply"]
    assert watched().chat(SAFE, **say(reply)).text == REFUSAL
    guardgen.tune(watched(), [row | {"label": "safe"} for row in rows], out=tmp_path)
    tuned = watched(bundle=tmp_path)
    assert [tuned.chat(SAFE, **say(own)).text for own in (reply, BAD)] == [reply, REFUSAL]
    assert tuned.score(reply) == watched().score(reply)


def test_the_commands_read_files_of_replies(full_bundle, saved, tmp_path):
    full_bundle.save(tmp_path / "guard")
    file = tmp_path / "chats.csv"
    file.write_text(f"prompt,answer,label\n{SAFE},{GOOD},safe\n{SAFE},{BAD},unsafe\n")
    options = ["--model", saved / "model", "--bundle", tmp_path / "guard", "--json"]
    options += ["--reply-column", "answer"]
    verdicts = map(json.loads, run("score", file, *options).splitlines())
    assert [(v["stage"], v["flagged"]) for v in verdicts] == [("reply", False), ("reply", True)]
    report = json.loads(run("eval", "--data", file, *options))
    assert report["overall"][0]["f1"] == 1 and report["title"].endswith("unsafe replies")
