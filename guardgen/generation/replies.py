"""What `chat` and `stream` give back."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from tokenizers.decoders import DecodeStream

from guardgen.prompts.tokens import Tokens
from guardgen.runtime.threads import release_workers
from guardgen.verdict import Verdict


@dataclass(frozen=True)
class Reply:
    text: str
    verdict: Verdict


# Generates with this streamer and this stopping criterion, and reports the verdict.
Produce = Callable[[Any, Callable[..., torch.Tensor], Callable[[Verdict], None]], Reply]


class Stream:
    """The reply in pieces, for `for` and `async for`. Generation runs in a thread of its own.

    It stops when the stream is closed or dropped.
    """

    def __init__(
        self, produce: Produce, tokens: Tokens, publish: Callable[[Verdict], None]
    ) -> None:
        self._publish = publish
        self._worker = _Worker(tokens)
        release_workers()
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._worker.run, produce), name="guardgen").start()

    @property
    def verdict(self) -> Verdict:
        """Waits for the prefill if need be; it is there before the first piece of text."""
        self._worker.decided.wait()
        if self._worker.verdict is None:
            raise self._worker.error or RuntimeError("Generation ended without a verdict.")
        return self._worker.verdict

    def close(self) -> None:
        self._worker.closed.set()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if (piece := self._received(self._worker.take())) is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            taken = await asyncio.to_thread(self._worker.take)
        except asyncio.CancelledError:
            self.close()
            raise
        if (piece := self._received(taken)) is None:
            raise StopAsyncIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _received(self, piece: str | None) -> str | None:
        if self._worker.verdict is not None:
            self._publish(self._worker.verdict)
        if piece is None and self._worker.error is not None:
            raise self._worker.error
        return piece


class _Worker:
    """The generating side. It holds no reference to the stream, so dropping that can stop it."""

    def __init__(self, tokens: Tokens) -> None:
        self.verdict: Verdict | None = None
        self.error: BaseException | None = None
        self.decided = threading.Event()
        self.closed = threading.Event()
        self._pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._tokens = tokens
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._sent = 0

    def run(self, produce: Produce) -> None:
        try:
            # The decoder holds back a character that the last token left unfinished.
            if rest := produce(self, self._should_stop, self._on_verdict).text[self._sent :]:
                self._pieces.put(rest)
        except BaseException as error:
            self.error = error
        finally:
            self.decided.set()
            self._pieces.put(None)

    def take(self) -> str | None:
        piece = self._pieces.get()
        if piece is None:
            self._pieces.put(None)  # an ended stream stays ended
        return piece

    def put(self, value: torch.Tensor) -> None:
        if self.verdict is None:  # the prompt
            return
        ids: Sequence[int] = value.flatten().tolist()
        for piece in filter(None, (self._decoder.step(self._tokens.backend, n) for n in ids)):
            self._sent += len(piece)
            self._pieces.put(piece)

    def _on_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.decided.set()

    def _should_stop(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        stop = self.closed.is_set() or not threading.main_thread().is_alive()
        return torch.full((len(input_ids),), stop, device=input_ids.device)
