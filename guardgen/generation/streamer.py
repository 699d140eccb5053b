"""Standing between `generate` and the caller's streamer."""

from collections.abc import Callable
from typing import Any

import torch


class GatedStreamer:
    """Passes no generated token before there is a verdict."""

    def __init__(self, streamer: Any, require_verdict: Callable[[], object]) -> None:
        self._streamer = streamer
        self._require_verdict = require_verdict
        self._sent_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._sent_prompt:
            self._require_verdict()
        self._sent_prompt = True
        self._streamer.put(value)

    def end(self) -> None:
        """The guard ends the stream itself, after errors too, so that no reader hangs."""
