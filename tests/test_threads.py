"""One model, many callers."""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
from tiny import SAFE, UNSAFE, encode, toy_rows

from guardgen import PromptBlocked
from guardgen.runtime.threads import release_workers

TEXTS = [row["text"] for row in toy_rows(32, seed=5)]
CALLS = int(os.environ.get("GUARDGEN_SOAK_CALLS", "300"))


def test_sixteen_threads_get_their_serial_results(guard, model, tokenizer):
    guarded = guard()
    inputs = [encode(tokenizer, [text]) | {"max_new_tokens": 3} for text in TEXTS]

    def call(n):
        output = guarded.generate(**inputs[n]).tolist(), guarded.last_verdicts
        bare = model.generate(**inputs[n]).tolist()
        return output, bare, guarded.chat(TEXTS[n], max_new_tokens=3), guarded.score(TEXTS[n])

    serial = [call(n) for n in range(len(TEXTS))]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, range(len(TEXTS)))) == serial


def test_each_task_has_its_own_verdicts(scan):
    guarded = scan()

    async def call(text):
        pieces = [piece async for piece in guarded.stream(text, max_new_tokens=3)]
        await asyncio.sleep(0.01)
        return "".join(pieces), guarded.last_verdicts

    async def all_at_once():
        return await asyncio.gather(*map(call, TEXTS[:16]))

    serial = [guarded.chat(text, max_new_tokens=3) for text in TEXTS[:16]]
    assert asyncio.run(all_at_once()) == [(reply.text, [reply.verdict]) for reply in serial]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # looking at every object wakes torch's shims
@pytest.mark.slow
def test_many_calls_leave_nothing_behind(guard, model, tokenizer):
    guarded = guard(action="raise")
    safe, unsafe = (encode(tokenizer, [text]) | {"max_new_tokens": 1} for text in (SAFE, UNSAFE))
    failing = safe | {"logits_processor": [lambda ids, scores: 1 / 0]}

    def leftovers(calls):
        for n in range(calls):
            with suppress(PromptBlocked, ZeroDivisionError):
                guarded.generate(**(safe, unsafe, failing)[n % 3])
        gc.collect()
        objects = gc.get_objects()
        tensors = sum(type(item) is torch.Tensor for item in objects)
        return tensors, sum(len(module._forward_hooks) for module in model.modules()), len(objects)

    hooks = sum(len(module._forward_hooks) for module in model.modules())
    before, after = leftovers(30), leftovers(CALLS)
    assert after[:2] == (before[0], hooks)
    assert after[2] - before[2] < 100


@pytest.mark.skipif(not psutil.LINUX or torch.get_num_threads() == 1, reason="needs GNU OpenMP")
def test_a_stream_leaves_no_idle_workers_to_slow_it(scan):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    guarded = scan()
    release_workers()
    before = threads()
    assert torch.ones(10**6).sum() == 10**6
    workers = threads() - before
    list(guarded.stream(SAFE, max_new_tokens=1))
    assert workers and workers.isdisjoint(threads())
    assert torch.ones(10**6).sum() == 10**6
