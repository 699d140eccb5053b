"""One request's jobs, seen from the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from guardgen.errors import InputError
from guardgen.guard.policy import Decided
from guardgen.prompts.replies import Piece, joined
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Event, Finished, Job
from guardgen.server.metrics import Metrics


class Pending:
    """Closing it ends the jobs."""

    def __init__(self, jobs: Sequence[Job], metrics: Metrics) -> None:
        self.jobs = jobs = [choice for job in jobs for choice in (job, *job.others)]
        self._decisions: dict[int, Decided] = {}
        self._ended = 0
        self._metrics = metrics
        self._started = time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._early: list[tuple[int, Piece | Finished]] = []  # came while a verdict was awaited
        for index, job in enumerate(jobs):
            job.emit = partial(self._put, index)

    async def decisions(self) -> list[Decided]:
        while len(self._decisions) < len(self.jobs):
            self._early += await self._next()
        return [self._decisions[index] for index in range(len(self.jobs))]

    async def events(self) -> AsyncIterator[tuple[int, Piece | Finished]]:
        for event in self._early:
            yield event
        while self._ended < len(self.jobs):
            for event in await self._next():
                yield event

    async def replies(self) -> list[tuple[Piece, Finished]]:
        pieces: list[list[Piece]] = [[Piece()] for _ in self.jobs]
        replies = {}
        async for index, event in self.events():
            if isinstance(event, Piece):
                pieces[index].append(event)
            else:
                replies[index] = joined(pieces[index]), event
        return [replies[index] for index in range(len(self.jobs))]

    def close(self) -> None:
        for job in self.jobs:
            job.done = True
            job.emit = _ignore  # also breaks the cycle, so that memory is freed at once

    def _put(self, index: int, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, event))

    async def _next(self) -> list[tuple[int, Piece | Finished]]:
        index, event = await self._queue.get()
        seconds = time.perf_counter() - self._started
        if isinstance(event, Exception):
            raise ApiError.of_input(event) if isinstance(event, InputError) else ApiError.internal()
        if isinstance(event, Decided):
            self._decisions[index] = event
            self._metrics.verdict_seconds.observe(seconds)
            return []
        if isinstance(event, Finished):
            self._ended += 1
            self._metrics.reply_seconds.observe(seconds)
            self._metrics.tokens.inc(event.completion_tokens)
        return [(index, event)]


def _ignore(event: Event) -> None:
    pass
