"""Clocks."""

import random
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch

from guardgen.evaluation.report import Spread
from guardgen.model import GuardedModel

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[], object]

_MAX_ROUNDS = 400


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(call: Call) -> float:
    start = now()
    call()
    return now() - start


def interleaved(calls: Mapping[Key, Call], budget: float) -> dict[Key, np.ndarray]:
    """Each call's seconds, round by round in shuffled order, until `budget` seconds are spent."""
    times: dict[Key, list[float]] = {name: [] for name in calls}
    order, rng, start = list(calls), random.Random(0), now()
    calls[order[0]]()  # kernels are chosen, and memory is claimed, for each new shape
    for _ in range(_MAX_ROUNDS):
        for name in rng.sample(order, len(order)):
            times[name].append(seconds(calls[name]))
        if now() - start > budget:
            break
    return {name: np.array(values) for name, values in times.items()}


def spread(values: np.ndarray) -> Spread:
    median, low, high = np.quantile(values, [0.5, 0.25, 0.75]).tolist()
    return Spread(median, low, high, len(values))


class _Marker:
    """A logits processor that only notes the time."""

    def __init__(self, note: Call) -> None:
        self._note = note

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._note()
        return scores


def own_and_whole(guard: GuardedModel, call: Call, entry: str) -> tuple[float, float]:
    """The guard's own seconds in `call`, and all of them.

    Its own are those outside the model's method `entry`, in its hooks, or in its logits
    processor, which watches the reply. The difference of two whole calls would be mostly noise.
    """
    model, blocks = guard.unguarded_model, guard.runner.blocks
    read = [blocks[layer] for layer in guard.bundle.detector.layers]
    inner, in_model = getattr(model, entry), 0.0
    entered: list[float] = []  # holds the time at which the model took over, while it is running

    def start(*_: Any) -> None:
        entered.append(now())

    def stop(*_: Any) -> None:
        nonlocal in_model
        in_model += now() - entered.pop() if entered else 0

    def timed(*args: Any, **kwargs: Any) -> Any:
        if processors := kwargs.get("logits_processor"):
            processors[-1:] = [_Marker(stop), processors[-1], _Marker(start)]
        with ExitStack() as hooks:  # the guard's own are in place by now, so these enclose them
            for block in read:
                hooks.enter_context(block.register_forward_hook(stop, prepend=True))
                hooks.enter_context(block.register_forward_hook(start))
            hooks.callback(stop)
            start()
            return inner(*args, **kwargs)

    replaced = vars(model).get(entry)  # accelerate puts its own `forward` there
    vars(model)[entry] = timed
    try:
        whole = seconds(call)
    finally:
        del vars(model)[entry]
        vars(model).update({entry: replaced} if replaced else {})
    return whole - in_model, whole
