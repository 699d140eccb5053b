"""One request's jobs, seen from the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect

from guardgen.errors import InputError
from guardgen.guard.policy import Decided
from guardgen.prompts.replies import Piece, joined
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Event, Finished, Job
from guardgen.server.metrics import Metrics


class Pending:
    def __init__(self, jobs: Sequence[Job], metrics: Metrics) -> None:
        self.jobs = jobs = [choice for job in jobs for choice in (job, *job.others)]
        self.decisions: dict[int, Decided] = {}
        self.endings: dict[int, Finished] = {}
        self._metrics = metrics
        self._started = time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._early: list[tuple[int, Piece | Finished]] = []  # came while a verdict was awaited
        for index, job in enumerate(jobs):
            job.emit = partial(self._put, index)

    async def wait(self, request: Request, *, to_the_end: bool) -> None:
        """Until every job has its verdict, or has ended. A client that leaves ends them all."""
        watcher = asyncio.create_task(self._watch(request))
        try:
            while len(self.endings if to_the_end else self.decisions) < len(self.jobs):
                self._early += await self._next()
        except BaseException:
            self.close()
            raise
        finally:
            watcher.cancel()

    async def events(self) -> AsyncIterator[tuple[int, Piece | Finished]]:
        try:
            for event in self._early:
                yield event
            while len(self.endings) < len(self.jobs):
                for event in await self._next():
                    yield event
        finally:
            self.close()

    def replies(self) -> list[Piece]:
        """The whole replies, after a wait to the end."""
        pieces: list[list[Piece]] = [[Piece()] for _ in self.jobs]
        for index, event in self._early:
            if isinstance(event, Piece):
                pieces[index].append(event)
        return list(map(joined, pieces))

    def close(self) -> None:
        for job in self.jobs:
            job.done = True
            job.emit = _ignore  # also breaks the cycle, so that memory is freed at once

    def _put(self, index: int, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, event))

    async def _next(self) -> list[tuple[int, Piece | Finished]]:
        index, event = await self._queue.get()
        seconds = time.perf_counter() - self._started
        if isinstance(event, ClientDisconnect | InputError):
            raise event
        if isinstance(event, Exception):
            raise ApiError(500, "internal_error", "The request failed. The server's log says why.")
        if isinstance(event, Decided):
            self.decisions[index] = event
            self._metrics.verdict_seconds.observe(seconds)
            return []
        if isinstance(event, Finished):
            self.endings[index] = event
            self._metrics.reply_seconds.observe(seconds)
            self._metrics.tokens.inc(event.completion_tokens)
        return [(index, event)]

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._queue.put_nowait((0, ClientDisconnect()))


def _ignore(event: Event) -> None:
    pass
