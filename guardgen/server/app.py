"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from guardgen.bundle.binding import name_of
from guardgen.errors import InputError
from guardgen.model import GuardedModel
from guardgen.server.answers import Answer, Json, disclosed, moderation
from guardgen.server.engine import Engine
from guardgen.server.errors import ApiError
from guardgen.server.exchange import Exchange
from guardgen.server.intake import Body, Intake, authorise, read_body
from guardgen.server.jobs import Job
from guardgen.server.metrics import Metrics
from guardgen.server.schemas import (
    ChatRequest,
    CompletionRequest,
    Generation,
    GuardrailRequest,
    ModerationRequest,
)
from guardgen.server.settings import Settings
from guardgen.verdict import Verdict

_BLOCKED = "The prompt was blocked by the content filter."
_INLINE_BYTES = 4096  # a longer body is tokenised on a thread, so that streams keep flowing


def create_app(guarded: GuardedModel, **settings: Any) -> FastAPI:
    """An ASGI app that serves `guarded`. docs/server.md lists the settings."""
    service = _Service(guarded, Settings(**settings))
    app = FastAPI(title="guardgen", openapi_url=None, lifespan=service.lifespan)
    app.get("/health")(service.health)
    app.get("/ready")(service.ready)
    private = APIRouter(dependencies=[Depends(service.authorise)])
    private.get("/metrics")(service.metrics)
    private.get("/v1/models")(service.models)
    private.get("/v1/models/{name:path}")(service.model)
    private.post("/v1/chat/completions")(service.chat)
    private.post("/v1/completions")(service.complete)
    private.post("/v1/moderations")(service.moderate)
    private.post("/beta/litellm_basic_guardrail_api")(service.guardrail)
    app.include_router(private)
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, service.on_error)
    return app


class _Service:
    def __init__(self, guarded: GuardedModel, settings: Settings) -> None:
        self._settings = settings
        self._name = name_of(guarded.unguarded_model)
        self._created = int(time.time())
        self._intake = Intake(guarded, settings)
        self._metrics = metrics = Metrics()
        self._engine = engine = Engine(guarded, settings.max_batch, metrics.observe)
        metrics.waiting.set_function(lambda: engine.waiting)
        metrics.running.set_function(lambda: engine.running)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(self._engine.stop)

    async def authorise(self, request: Request) -> None:
        authorise(request, self._settings)

    async def health(self) -> Json:
        if not self._engine.alive:
            raise ApiError(503, "unavailable", "The engine has stopped.")
        return {"status": "ok"}

    async def ready(self) -> Json:
        if self._engine.waiting >= self._settings.max_queue:
            raise ApiError(503, "unavailable", "The queue is full.")
        return await self.health()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model()]}

    async def model(self) -> Json:
        return {"id": self._name, "object": "model", "created": self._created, "owned_by": "self"}

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, *await self._start(request, ChatRequest, Intake.chat))

    async def complete(self, request: Request) -> Response:
        started = await self._start(request, CompletionRequest, Intake.completion)
        return await self._answer(request, *started)

    async def moderate(self, request: Request) -> Response:
        verdicts = await self._verdicts(request, ModerationRequest)
        return JSONResponse(moderation(verdicts, self._name, self._settings.show_verdicts))

    async def guardrail(self, request: Request) -> Json:
        verdicts = await self._verdicts(request, GuardrailRequest)
        if any(verdict.action not in ("allow", "monitor") for verdict in verdicts):
            return {"action": "BLOCKED", "blocked_reason": _BLOCKED}
        return {"action": "NONE"}

    async def on_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "unknown_endpoint", f"{error.detail}.")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "client_left", "The client closed the connection.")
        elif not isinstance(error, ApiError):
            error = ApiError(400, "invalid_value", str(error))
        self._metrics.errors.labels(error.status).inc()
        return error.response()

    async def _start(
        self, request: Request, kind: type[Body], jobs_of: Callable[[Intake, Body], list[Job]]
    ) -> tuple[Body, Exchange]:
        await self.health()
        self._check_room(1)
        body = await read_body(request, kind, self._settings)
        if 0 < int(request.headers.get("content-length", 0)) < _INLINE_BYTES:
            jobs = jobs_of(self._intake, body)
        else:
            jobs = await asyncio.to_thread(jobs_of, self._intake, body)
        self._check_room(len(jobs))
        exchange = Exchange(jobs, self._metrics)
        self._engine.submit(jobs)
        return body, exchange

    def _check_room(self, count: int) -> None:
        if self._engine.waiting + count > self._settings.max_queue:
            raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly.")

    async def _verdicts(self, request: Request, kind: Any) -> list[Verdict]:
        _, exchange = await self._start(
            request, kind, lambda intake, body: intake.verdicts(body.chats())
        )
        await exchange.wait(request, to_the_end=True)
        exchange.close()
        return [exchange.verdicts[n] for n in range(len(exchange.jobs))]

    async def _answer(self, request: Request, body: Generation, exchange: Exchange) -> Response:
        show = self._settings.show_verdicts
        await exchange.wait(request, to_the_end=False)  # the status depends on the verdicts
        for verdict in exchange.verdicts.values():
            if verdict.action in ("block", "raise"):
                exchange.close()
                raise ApiError(400, "content_filter", _BLOCKED, **disclosed(verdict, show))
        answer = Answer(body, exchange, self._name, show)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            closing = BackgroundTask(exchange.close)
            return StreamingResponse(answer.stream(), 200, headers, "text/event-stream", closing)
        await exchange.wait(request, to_the_end=True)
        exchange.close()
        return JSONResponse(answer.whole())
