"""The cost of guarding `generate` and `chat`, in time and in memory."""

import tracemalloc
from collections.abc import Mapping, Sequence
from functools import partial
from operator import truediv
from typing import Any

import numpy as np
import torch
from transformers import pipeline

from guardgen.bench.timing import Call, interleaved, now, own_and_whole, seconds, spread
from guardgen.bench.workload import text_of
from guardgen.evaluation.report import Row, Table
from guardgen.model import GuardedModel
from guardgen.prompts.messages import Chat, as_messages
from guardgen.prompts.prompt import left_padded

Guards = Mapping[str, GuardedModel]
Shape = tuple[int, int]  # tokens a prompt, and prompts a batch

REPLY_TOKENS = 128
_TURNS, _TURN_TOKENS = 20, 8  # and what a template adds to each message, at most


def at_threshold(guard: GuardedModel, threshold: float) -> GuardedModel:
    return GuardedModel(
        guard.unguarded_model,
        guard.tokenizer,
        bundle=guard.bundle,
        threshold=threshold,
        template_options=guard.runner.chat_format.template_options,
    )


def first_token(guards: Guards, shapes: Sequence[Shape], budget: float) -> Table:
    first = next(iter(guards.values()))
    pairs = {name: (at_threshold(g, 1), at_threshold(g, 0)) for name, g in guards.items()}
    rows = []
    for tokens, batch in shapes:
        texts, inputs = _inputs(first, tokens, batch)
        bare = partial(first.unguarded_model.generate, **inputs, max_new_tokens=1)
        calls: dict[tuple[str, str], Call] = {("", "bare"): bare}
        for name, (allowing, refusing) in pairs.items():
            calls[name, "allowed"] = partial(allowing.generate, **inputs, max_new_tokens=1)
            calls[name, "refused"] = partial(
                refusing.generate, **inputs, max_new_tokens=REPLY_TOKENS
            )
        name, (allowing, _) = next(iter(pairs.items()))  # the rest is alike for all detectors
        calls[name, "score"] = partial(allowing.score, texts)
        if batch == 1:
            calls[name, "chat"] = partial(allowing.chat, texts[0], max_new_tokens=1)
        times = interleaved(calls, budget)
        base = times.pop(("", "bare"))
        for name in guards:
            row: Row = {"tokens": tokens, "batch": batch, "detector": name, "rounds": len(base)}
            row["bare_ms"] = round(1000 * np.median(base))
            rows.append(row | {k: spread(t / base) for (own, k), t in times.items() if own == name})
    note = (
        "Allowed: `generate`'s first token. Refused: the whole refusal. Cells give the median and "
        "quartiles of each round's ratio. Tokens leave out the chat template."
    )
    return Table("Time over the bare model's first token", rows, note)


def whole_reply(guards: Guards, budget: float, *, compiled: bool = False) -> Table:
    first = next(iter(guards.values()))
    (text,), inputs = _inputs(first, 32, 1)
    whole: Any = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
    whole |= {"cache_implementation": "static"} if compiled else {}
    inputs |= whole
    allowing = {name: at_threshold(guard, 1) for name, guard in guards.items()}
    calls: dict[tuple[str, str], Call] = {
        ("", "bare"): partial(first.unguarded_model.generate, **inputs)
    }
    calls |= {(name, "generate"): partial(g.generate, **inputs) for name, g in allowing.items()}
    name, streaming = next(iter(allowing.items()))
    calls[name, "stream"] = lambda: list(streaming.stream(text, do_sample=False, **whole))
    for call in [*calls.values()] * 2 * compiled:  # one compiles, and one records the graphs
        call()
    times = interleaved(calls, budget)
    base, rows = times.pop(("", "bare")), []
    for (name, method), taken in times.items():
        row: Row = {"detector": name, "call": method, "rounds": len(base)}
        row |= {"watched": bool(allowing[name].runner.guard.replies)}
        row |= {"bare_ms": round(1000 * np.median(base)), "ratio": spread(taken / base)}
        if allowing[name].device.type == "cpu":  # a GPU works while the guard does
            share = truediv(*own_and_whole(allowing[name], calls[name, method], "generate"))
            row["guard's_share"] = f"{share:.2%}"
        rows.append(row)
    kind = "A compiled reply" if compiled else "A reply"
    return Table(f"{kind} of {REPLY_TOKENS} tokens, over the bare model's", rows)


def own_time(
    guards: Guards, shapes: Sequence[Shape], budget: float, second_model: str | None = None
) -> Table:
    device = next(iter(guards.values())).device
    classify = second_model and pipeline("text-classification", second_model, device=device)
    rows: list[Row] = []
    for name, guard in ((name, at_threshold(guard, 1)) for name, guard in guards.items()):
        guard.chat("Hello", max_new_tokens=1)
        for tokens, batch in shapes:
            texts, inputs = _inputs(guard, tokens, batch)
            call = partial(guard.generate, **inputs, max_new_tokens=1)
            second = classify and partial(classify, texts, batch_size=batch, truncation=True)
            clocked: list[tuple[float, float, float]] = []
            deadline = now() + budget / len(guards) / len(shapes)
            while not clocked or now() < deadline:
                own_and_model = own_and_whole(guard, call, "generate")
                clocked.append((*own_and_model, seconds(second) if second else 0))
            own, whole, other = np.array(clocked).T
            rows.append({
                "detector": name, "tokens": tokens, "batch": batch, "rounds": len(own),
                "model_ms": round(1000 * np.median(whole - own)), "own_ms": spread(1000 * own),
                "a_second_pass_over_that": spread((whole - own) / own),
                "the_second_model_over_that": spread(other / own) if second else None,
            })  # fmt: skip
    note = (
        "Clocked around the guard's own code. A second pass is the model's own time in the same "
        "call: the least that a guard model of its size would add."
    )
    return Table("The delay that the guard adds", rows, note)


def rendering(guard: GuardedModel, tokens: int, budget: float) -> Table:
    """`chat` also takes the time that `generate` does, which `own_time` gives."""
    core = guard.runner.guard

    def prepare(chat: Chat) -> None:
        core.answering(core.source(as_messages(chat)))

    rows: list[Row] = []
    for turns in (1, _TURNS):
        roles = ["user", *["assistant", "user"] * (turns - 1)]
        size = max(1, tokens // len(roles) - _TURN_TOKENS)
        chat = [{"role": r, "content": text_of(guard, size, n)} for n, r in enumerate(roles)]
        options = {"add_generation_prompt": True, **core.chat_format.template_options}
        calls: dict[str, Call] = {
            "theirs": partial(guard.tokenizer.apply_chat_template, chat, tokenize=True, **options),
            "ours": partial(prepare, chat),
        }
        theirs, ours = interleaved(calls, budget / 2).values()
        rows.append({"turns": turns, "tokens": tokens, "rounds": len(ours)})
        rows[-1] |= {"ms": spread(1000 * ours), "ratio": spread(ours / theirs)}
    return Table("`chat`'s preparation of a prompt, over `apply_chat_template`", rows)


def memory(guards: Guards, tokens: int) -> Table:
    first = next(iter(guards.values()))
    inputs = _inputs(first, tokens, 1)[1] | {"max_new_tokens": 1}
    bare = _peak_bytes(partial(first.unguarded_model.generate, **inputs))
    rows = []
    for name, guard in ((name, at_threshold(guard, 1)) for name, guard in guards.items()):
        guard.score("Hello")  # brings the detector's arrays to the device
        extra = _peak_bytes(partial(guard.generate, **inputs)) - bare
        held = sum(
            t.nbytes
            for m in guard.bundle.detector.on(guard.device)
            for t in m.state_dict().values()
        )
        megabytes = {"bare_peak_MB": bare, "extra_MB": extra, "detector_MB": held}
        rows.append({"detector": name} | {key: f"{n / 1e6:.1f}" for key, n in megabytes.items()})
    note = "The peak of torch's allocations plus the peak of Python's and NumPy's, during the call."
    return Table(f"Memory at {tokens:,} tokens", rows, note)


def _inputs(guard: GuardedModel, tokens: int, batch: int) -> tuple[list[str], dict[str, Any]]:
    texts = [text_of(guard, tokens, seed) for seed in range(batch)]
    prompts = [guard.runner.chat_format.from_messages(as_messages(text)) for text in texts]
    ids, mask = left_padded([p.ids for p in prompts], guard.device)
    options = {"do_sample": False, "pad_token_id": guard.runner.chat_format.end_token}
    return texts, {"input_ids": ids, "attention_mask": mask} | options


def _peak_bytes(call: Call) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        call()
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    results: Any = profile.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return python + int(np.cumsum([event.nbytes() for event in events]).max())
