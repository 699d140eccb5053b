"""Verdicts on text that another model will read, or has written."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from guardgen.guard.core import Guard
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session, Source
from guardgen.server.engine import Engine
from guardgen.server.errors import ApiError, check_count, log_failure
from guardgen.server.history import History
from guardgen.server.jobs import Job
from guardgen.server.metrics import Metrics
from guardgen.server.pending import Pending
from guardgen.server.settings import Settings

_FEW = 4  # more texts than these are quicker to read in a batch than from the prefix cache


def served_guard(guard: Guard, settings: Settings) -> Guard:
    limit = min(settings.max_prompt_tokens, guard.limit)
    return replace(guard, limit=limit, trust_system=settings.trust_system)


class Judge:
    def __init__(self, guard: Guard, settings: Settings, engine: Engine, metrics: Metrics) -> None:
        self.guard = served_guard(guard, settings)
        self._max_queue = settings.max_queue
        self._engine = engine
        self._metrics = metrics

    def check_room(self, count: int) -> None:
        check_count(count, self._max_queue)
        self._engine.check_room(count)

    async def texts(self, guard: Guard, sources: Sequence[Source], cached: bool) -> list[Decided]:
        self.check_room(len(sources))
        return await self.report(await self.read(guard, sources, cached))

    async def chats(self, histories: Sequence[History]) -> list[Decided]:
        """Each is read again for as long as that leaves out a flagged earlier exchange."""
        self.check_room(len(histories))
        sessions: dict[History, Session] = {}
        while unread := [history for history in histories if history not in sessions]:
            read = await self.read(self.guard, [history.source() for history in unread], True)
            sessions |= {h: s for h, s in zip(unread, read, strict=True) if h.settle(s)}
        return await self.report([sessions[history] for history in histories])

    async def read(self, guard: Guard, sources: Sequence[Source], cached: bool) -> list[Session]:
        """Sessions that have decided, and have not been reported."""
        sessions = await asyncio.to_thread(_each, guard.scoring, sources)
        jobs = [Job(session, cached=cached and len(sources) <= _FEW) for session in sessions]
        with closing(Pending(jobs, self._metrics)) as pending:
            self._engine.submit(jobs)
            await pending.decisions()
        return sessions

    async def report(self, sessions: Sequence[Session]) -> list[Decided]:
        try:
            return await asyncio.to_thread(lambda: list(map(self._engine.report, sessions)))
        except Exception as error:
            log_failure(error)
            raise ApiError.internal() from None


def _each(begin: Callable[[Source, int], Session], sources: Sequence[Source]) -> list[Session]:
    return [begin(source, index) for index, source in enumerate(sources)]
