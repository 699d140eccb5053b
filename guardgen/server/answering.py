"""Requests that the guarded model answers itself."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from fastapi import Response
from fastapi.responses import JSONResponse

from guardgen.bundle.binding import name_of
from guardgen.model import GuardedModel
from guardgen.prompts.replies import Piece
from guardgen.server.completions import CompletionWriter
from guardgen.server.connection import EventStream
from guardgen.server.engine import Engine
from guardgen.server.errors import ApiError
from guardgen.server.items import ResponseRequest
from guardgen.server.metrics import Metrics
from guardgen.server.pending import Pending
from guardgen.server.planning import Planner
from guardgen.server.responses import ResponseWriter
from guardgen.server.schemas import ChatRequest, CompletionRequest
from guardgen.server.settings import Settings
from guardgen.server.writing import Writer, check_not_blocked
from guardgen.verdict import Verdict

_INLINE_BYTES = 4096  # a longer body is tokenised on a thread, so that streams keep flowing


class Answering:
    def __init__(
        self, guarded: GuardedModel, settings: Settings, engine: Engine, metrics: Metrics
    ) -> None:
        template = getattr(guarded.tokenizer, "response_template", None)
        self._planner = Planner(guarded.runner, settings, template)
        self._name = name_of(guarded.runner.model)
        self._show = settings.show_verdicts
        self._engine = engine
        self._metrics = metrics

    async def chat(self, raw: bytes, request_id: str) -> Response:
        body = ChatRequest.model_validate_json(raw)
        return await self._answer(body, len(raw), request_id, partial(self._completion, body))

    async def completion(self, raw: bytes, request_id: str) -> Response:
        body = CompletionRequest.model_validate_json(raw)
        return await self._answer(body, len(raw), request_id, partial(self._completion, body))

    async def response(self, raw: bytes, request_id: str) -> Response:
        def writer(verdicts: Sequence[Verdict]) -> Writer:
            return ResponseWriter(verdicts[0], self._show, self._name, vars(body))

        body = ResponseRequest.model_validate_json(raw)
        return await self._answer(body.as_chat(), len(raw), request_id, writer)

    def _completion(
        self, body: ChatRequest | CompletionRequest, verdicts: Sequence[Verdict]
    ) -> Writer:
        usage = bool(body.stream_options and body.stream_options.include_usage)
        is_chat, name = isinstance(body, ChatRequest), self._name
        return CompletionWriter(
            verdicts, self._show, name, is_chat=is_chat, n=body.n, include_usage=usage
        )

    async def _answer(
        self,
        body: ChatRequest | CompletionRequest,
        size: int,
        request_id: str,
        writer_of: Callable[[Sequence[Verdict]], Writer],
    ) -> Response:
        plan = partial(self._planner.jobs, body, request_id)
        grammar = isinstance(body, ChatRequest) and (body.tools or body.response_format.required())
        jobs = await asyncio.to_thread(plan) if grammar or size > _INLINE_BYTES else plan()
        async with AsyncExitStack() as resources:
            pending = Pending(jobs, self._metrics)
            resources.callback(pending.close)
            self._engine.check_room(len(pending.jobs))
            self._engine.submit(jobs)
            decisions = await pending.decisions()  # the status depends on them
            for decided in decisions:
                check_not_blocked(decided, self._show)
            writer = writer_of([decided.verdict for decided in decisions[:: body.n]])
            if body.stream:
                return EventStream(_events(writer, pending), resources)
            replies = await pending.replies()
        for _, finished in replies:
            check_not_blocked(finished.flag, self._show)
        return JSONResponse(writer.whole(replies))


async def _events(writer: Writer, pending: Pending) -> AsyncGenerator[bytes, None]:
    yield writer.opening()
    try:
        async for n, event in pending.events():
            yield writer.piece(n, event) if isinstance(event, Piece) else writer.ending(n, event)
    except ApiError as error:
        yield writer.failure(error)
