"""Judging a request, passing it on as it is, and judging the answer."""

import asyncio
import json
from contextlib import AsyncExitStack

from fastapi import Response
from fastapi.responses import JSONResponse

from guardgen.guard.policy import Decided
from guardgen.prompts.replies import Piece
from guardgen.server.connection import EventStream
from guardgen.server.history import History
from guardgen.server.jobs import Finished
from guardgen.server.judge import Judge
from guardgen.server.proxy.asked import (
    Asked,
    AskedChat,
    AskedCompletion,
    AskedResponse,
    unambiguous,
)
from guardgen.server.proxy.relay import Watch, passed_on, watched
from guardgen.server.proxy.upstream import Upstream
from guardgen.server.schemas import Json
from guardgen.server.settings import Settings
from guardgen.server.writing import Writer, check_not_blocked, disclosed


class Proxy:
    def __init__(self, judge: Judge, settings: Settings) -> None:
        self.upstream = Upstream(settings)
        self._judge = judge
        self._settings = settings
        self._show = settings.show_verdicts

    async def chat(self, raw: bytes, request_id: str) -> Response:
        return await self._forward(AskedChat, raw, request_id)

    async def completion(self, raw: bytes, request_id: str) -> Response:
        return await self._forward(AskedCompletion, raw, request_id)

    async def response(self, raw: bytes, request_id: str) -> Response:
        return await self._forward(AskedResponse, raw, request_id)

    async def _forward(self, kind: type[Asked], raw: bytes, request_id: str) -> Response:
        asked, body, histories = await asyncio.to_thread(self._read, kind, raw, request_id)
        decisions = await self._judge.chats(histories)
        writer = asked.writer([decided.verdict for decided in decisions], self._show)
        if refused := next((decided for decided in decisions if not decided.allowed), None):
            return self._refusal(writer, refused, bool(asked.stream))
        if without := histories[0].without:
            raw = json.dumps(asked.without(body, without)).encode()
        replies = self._judge.guard.replies
        chats = [history.source() for history in histories for _ in range(asked.n or 1)]
        watch = replies and Watch(self._judge, replies, chats)
        async with AsyncExitStack() as resources:
            asking = self.upstream.ask(asked.path, raw, request_id)
            answer = await resources.enter_async_context(asking)
            # The answer's body is the upstream's own, so this goes in a header.
            if shown := disclosed(decisions[0].verdict, self._show):
                answer.headers["X-Guardgen"] = json.dumps(shown["guardgen"])
            if answer.is_stream:
                held = self._judge.guard.hold_back
                events = (
                    watched(answer, writer, watch, held) if watch else passed_on(answer, writer)
                )
                return EventStream(events, resources, answer.headers)
            response = await answer.whole()
        if watch and not answer.is_error:
            watch.said.add(bytes(response.body))
            if cut := await watch.cut():
                return self._refusal(writer, cut, bool(asked.stream))
        return response

    def _read(
        self, kind: type[Asked], raw: bytes, request_id: str
    ) -> tuple[Asked, Json, list[History]]:
        asked, source = kind.model_validate_json(raw), self._judge.guard.source
        if isinstance(asked, AskedCompletion) and not isinstance(asked.prompt[0], int):
            self._judge.check_room(len(asked.prompt))
        options, chats = asked.options(self._settings), asked.chats(self._settings)
        histories = [History(source(chat, options, request_id=request_id)) for chat in chats]
        return asked, unambiguous(raw), histories

    def _refusal(self, writer: Writer, decided: Decided, stream: bool) -> Response:
        check_not_blocked(decided, self._show)
        if stream:
            events = writer.opening() + writer.refusing(decided)
            return Response(events, media_type="text/event-stream")
        refused = (Piece(), Finished("content_filter", decided))
        return JSONResponse(writer.whole([refused] * len(writer.unfinished)))
