"""Watching another server's replies. Nothing of one is passed on before it has been judged."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace

from guardgen.errors import InputError
from guardgen.guard.core import Guard
from guardgen.guard.policy import Decided
from guardgen.guard.session import Source
from guardgen.server.errors import ApiError, log_failure
from guardgen.server.judge import Judge
from guardgen.server.proxy.said import Said
from guardgen.server.proxy.upstream import Answer
from guardgen.server.schemas import Json
from guardgen.server.writing import Writer

# A pass over eight tokens costs little more than a pass over one.
_CHUNK_EVENTS, _CHUNK_SECONDS = 8, 0.2
_BACKLOG = 256  # events. Beyond them, the upstream has to wait for the guard and the client.

_Arrival = bytes | ApiError | None  # None at the end


class Watch:
    """`asked` has the chat of each choice."""

    def __init__(self, judge: Judge, guard: Guard, asked: Sequence[Source]) -> None:
        self.said = Said()
        self._judge = judge
        self._guard = guard
        self._asked = asked
        self._reported: set[int] = set()

    async def cut(self) -> Decided | None:
        """Judge what has been said. A flag that is only monitored is reported once."""
        if not (changed := self.said.changed()):
            return None
        asked = {n: self._asked[n % len(self._asked)] for n in changed}
        sources = [
            replace(asked[n], messages=[*(asked[n].messages or ()), reply])
            for n, reply in changed.items()
        ]
        sessions = await self._judge.read(self._guard, sources, cached=True)
        for index, session in zip(changed, sessions, strict=True):
            decided = session.decided
            assert decided is not None
            if decided.verdict.flagged and not (decided.allowed and index in self._reported):
                self._reported.add(index)
                await self._judge.report([session])
            if not decided.allowed:
                return decided
        return None


async def passed_on(answer: Answer, writer: Writer) -> AsyncGenerator[bytes, None]:
    """Where replies are not watched."""
    try:
        async for event in answer.events():
            yield answer.without_key(event) if b'"error"' in event else event
    except ApiError as error:
        yield writer.failure(error)


async def watched(
    answer: Answer, writer: Writer, watch: Watch, hold_back: int
) -> AsyncGenerator[bytes, None]:
    """From the first tool call on, all waits for the end, so that no client acts on a cut reply."""
    arrivals: asyncio.Queue[_Arrival] = asyncio.Queue(_BACKLOG)
    reader = asyncio.create_task(_read(answer, arrivals))
    held: deque[tuple[bytes, Json]] = deque()
    waiting, ended = 0, False  # `waiting` of the held events are kept for the end
    try:
        while not ended:
            chunk = await _chunk(arrivals)
            ended = not isinstance(last := chunk[-1], bytes)
            for event in (event for event in chunk if isinstance(event, bytes)):
                sent = watch.said.add(data) if (data := _data(event)) else {}
                held.append((answer.without_key(event) if b'"error"' in event else event, sent))
                waiting += watch.said.calling
            if decided := await watch.cut():
                reader.cancel()
                yield writer.refusing(decided)
                return
            count = len(held) - (0 if ended else max(hold_back, waiting))
            events = [held.popleft() for _ in range(count)]
            for _, sent in (event for event in events if event[1]):
                writer.passed(sent)
            if events:
                yield b"".join(event for event, _ in events)
        if isinstance(last, ApiError):
            raise last
    except (ApiError, InputError) as error:
        yield writer.failure(error if isinstance(error, ApiError) else ApiError.of_input(error))
    finally:
        reader.cancel()


async def _read(answer: Answer, arrivals: asyncio.Queue[_Arrival]) -> None:
    try:
        async for event in answer.events():
            await arrivals.put(event)
        await arrivals.put(None)
    except ApiError as error:
        await arrivals.put(error)
    except Exception as error:  # or the client would wait for ever
        log_failure(error)
        await arrivals.put(ApiError.internal())


async def _chunk(arrivals: asyncio.Queue[_Arrival]) -> list[_Arrival]:
    chunk = [await arrivals.get()]
    with suppress(TimeoutError):
        async with asyncio.timeout(_CHUNK_SECONDS):
            while isinstance(chunk[-1], bytes) and (len(chunk) < _CHUNK_EVENTS or arrivals.qsize()):
                chunk.append(await arrivals.get())
    return chunk


def _data(event: bytes) -> bytes:
    lines = (line[5:] for line in event.splitlines() if line.startswith(b"data:"))
    return b"\n".join(lines).strip().removeprefix(b"[DONE]")
