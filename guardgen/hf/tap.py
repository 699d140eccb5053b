"""Taking each decoding step's states, in a way that `torch.compile` can put into its graph."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from guardgen.hf.blocks import Blocks, states_of
from guardgen.hf.hooks import Hooks, recompiled
from guardgen.hf.private import mark_static

_IDLE = 4  # taps that are kept between calls


class Tap:
    """Buffers at fixed addresses, which hooks fill with the states of the latest token.

    `states` are one `[rows, width]` a layer. `copies`, `[rows, 1]`, counts the writes to them.
    """

    def __init__(self, rows: int, like: Mapping[int, torch.Tensor]) -> None:
        self.key = _key(rows, like)
        self._layers = list(like)
        with torch.inference_mode(False):  # a later call may run outside that mode
            self.states = [x.new_zeros(rows, x.shape[-1]) for x in like.values()]
            self.copies = self.states[-1].new_zeros(rows, 1, dtype=torch.float32)
        for buffer in (*self.states, self.copies):
            mark_static(buffer)

    def record(self, blocks: Blocks, layer: int, output: Any) -> None:
        index, states = self._layers.index(layer), states_of(blocks[layer], output, None)
        if states.shape[0] == self.states[index].shape[0] and states.shape[1] == 1:
            self.states[index].copy_(states[:, 0])
            self.copies.add_(1)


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
        tap.copies.zero_()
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
