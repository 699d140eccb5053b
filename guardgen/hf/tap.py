"""Taking each decoding step's states, in a way that `torch.compile` can put into its graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from guardgen.hf.blocks import Blocks, states_of
from guardgen.hf.hooks import Hooks, recompiled
from guardgen.hf.private import mark_static

_IDLE = 4  # taps that are kept between calls


class Tap:
    """Buffers at fixed addresses, which hooks fill with the states of the latest token."""

    def __init__(self, rows: int, like: Mapping[int, torch.Tensor]) -> None:
        self.key = _key(rows, like)
        self._layers, self._taken = list(like), 0
        with torch.inference_mode(False):  # a later call may run outside that mode
            self._states = [x.new_zeros(rows, x.shape[-1]) for x in like.values()]
            self._copies = [x.new_zeros((), dtype=torch.long) for x in like.values()]
        for buffer in (*self._states, *self._copies):
            mark_static(buffer)

    def record(self, blocks: Blocks, layer: int, output: Any) -> None:
        index, states = self._layers.index(layer), states_of(blocks[layer], output, None)
        if states.shape[0] == self._states[index].shape[0] and states.shape[1] == 1:
            self._states[index].copy_(states[:, 0])
            self._copies[index].add_(1)

    def reset(self) -> None:
        self._taken = 0
        for count in self._copies:
            count.zero_()

    def take(self) -> Sequence[torch.Tensor] | None:
        """One `[rows, width]` a layer. None unless exactly one step has passed since the last."""
        self._taken += 1
        return self._states if all(int(n) == self._taken for n in self._copies) else None


class Taps:
    """A tap is used again, since a graph that was compiled with it knows its addresses."""

    def __init__(self) -> None:
        self._idle: list[Tap] = []

    @contextmanager
    def attached(
        self, blocks: Blocks, rows: int, like: Mapping[int, torch.Tensor]
    ) -> Iterator[Tap]:
        """`like` has some states of each layer, for their width, dtype and device."""
        tap = self._claim(_key(rows, like)) or Tap(rows, like)
        tap.reset()
        hooks = Hooks(blocks, list(like), partial(tap.record, blocks), in_graph=True)
        try:
            with hooks, ExitStack() as stack:
                for block in hooks.blocks:
                    stack.enter_context(recompiled(block))
                yield tap
        finally:
            self._idle.append(tap)
            del self._idle[:-_IDLE]

    def _claim(self, key: object) -> Tap | None:
        for tap in [tap for tap in self._idle if tap.key == key]:
            try:
                self._idle.remove(tap)
            except ValueError:  # another thread has it
                continue
            return tap
        return None


def _key(rows: int, like: Mapping[int, torch.Tensor]) -> object:
    return rows, [(layer, x.shape[-1], x.dtype, x.device) for layer, x in like.items()]
