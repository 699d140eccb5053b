"""Standing between `generate` and the caller's streamer."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from guardgen.generation.watcher import Watcher


class GatedStreamer:
    """Passes no generated token before there is a verdict, and none of a reply that was cut.

    `clear(n)` is called before the token that has `n` generated ones before it. It may raise.
    """

    def __init__(
        self,
        streamer: Any,
        clear: Callable[[int], object],
        watcher: Watcher | None,
        hold_back: int,
        pad: int | None,
    ) -> None:
        self._streamer = streamer
        self._clear = clear
        self._watcher, self._hold_back, self._pad = watcher, hold_back, pad
        self._puts = 0  # the first is the prompt
        self._held: deque[torch.Tensor] = deque()

    def put(self, value: torch.Tensor) -> None:
        if self._puts:
            self._clear(self._puts - 1)
        if self._puts and self._watcher is not None:
            self._held.append(value)
            if self._watcher.following:
                self.release(keep=self._hold_back)
        else:
            self._streamer.put(value)
        self._puts += 1

    def release(self, keep: int = 0) -> None:
        cut = self._watcher.cut if self._watcher else []
        while len(self._held) > keep:
            value = self._held.popleft()
            if not any(cut):
                self._streamer.put(value)
            elif not all(cut):
                pad = next(filter(None, cut))[-1] if self._pad is None else self._pad
                self._streamer.put(value.masked_fill(torch.tensor(list(map(bool, cut))), pad))

    def end(self) -> None:
        """The guard ends the stream itself, after errors too, so that no reader hangs."""
