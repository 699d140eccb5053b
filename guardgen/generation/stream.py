"""A reply in pieces, generated on a thread of its own."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch

from guardgen.generation.chat import converse
from guardgen.generation.runner import Runner
from guardgen.generation.watcher import Publish
from guardgen.guard.policy import allows
from guardgen.guard.session import Session
from guardgen.prompts.replies import Detokenizer
from guardgen.runtime.threads import release_workers
from guardgen.verdict import Verdict


class Stream:
    """The answer in pieces, for `for` and `async for`. Closing or dropping it stops generation."""

    def __init__(
        self, runner: Runner, begin: Callable[[], Session], publish: Publish, kwargs: dict[str, Any]
    ) -> None:
        self._publish = publish
        self._worker = _Worker(runner)
        release_workers()
        run = contextvars.copy_context().run
        threading.Thread(
            target=run, args=(self._worker.run, begin, kwargs), name="guardgen"
        ).start()

    @property
    def reasoning(self) -> str:
        """What a thinking model has thought so far. It is whole when the answer begins."""
        return self._worker.reasoning.strip()

    @property
    def verdict(self) -> Verdict:
        """Waits for the prefill if need be; it is there before the first piece of text.

        If the reply is flagged, that verdict takes its place.
        """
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
            self._publish([self._worker.verdict])
        if piece is None and self._worker.error is not None:
            raise self._worker.error
        return piece


class _Worker:
    """The generating side. It holds no reference to the stream, so dropping that can stop it."""

    def __init__(self, runner: Runner) -> None:
        self.verdict: Verdict | None = None
        self.reasoning = ""
        self.error: BaseException | None = None
        self.decided = threading.Event()
        self.closed = threading.Event()
        self._runner = runner
        self._pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._sent = 0

    def run(self, begin: Callable[[], Session], kwargs: dict[str, Any]) -> None:
        criteria = [*(kwargs.get("stopping_criteria") or ()), self._should_stop]
        try:
            self._session = begin()
            own = {"streamer": self, "stopping_criteria": criteria}
            reply = converse(self._runner, self._session, self._on_verdict, kwargs | own)
            self.reasoning = reply.reasoning
            rest = reply.text[self._sent :]  # what the detokenizer held back
            if self._refused:
                rest = "\n\n" * bool(self._sent and reply.text) + reply.text
            if rest:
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
        if self.verdict is None or self._refused:  # the prompt, or a stand-in for the refusal
            return
        for text, reasoning in map(self._detokenizer.step, value.flatten().tolist()):
            self.reasoning += reasoning
            if text:
                self._sent += len(text)
                self._pieces.put(text)

    @property
    def _refused(self) -> bool:
        return self.verdict is not None and not allows(self.verdict)

    def _on_verdict(self, verdicts: Sequence[Verdict]) -> None:
        if self.verdict is None:
            self._detokenizer = Detokenizer(self._runner.chat_format.tokens, self._session.prompt)
        (self.verdict,) = verdicts
        self.decided.set()

    def _should_stop(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        stop = self.closed.is_set() or not threading.main_thread().is_alive()
        return torch.full((len(input_ids),), stop, device=input_ids.device)
