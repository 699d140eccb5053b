"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from guardgen.bundle.binding import name_of
from guardgen.errors import GuardError, InputError, MediaError, TooLong
from guardgen.generation.runner import Runner
from guardgen.guard.policy import Decided
from guardgen.model import GuardedModel
from guardgen.prompts.messages import Message
from guardgen.server.access import Body, authorise, read_body, request_id
from guardgen.server.engine import Engine
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Job
from guardgen.server.metrics import Metrics
from guardgen.server.pending import Pending
from guardgen.server.planning import Planner
from guardgen.server.responses import Completion, Json, disclosed, moderation
from guardgen.server.schemas import (
    ChatRequest,
    CompletionRequest,
    Generation,
    GuardrailRequest,
    ModerationRequest,
)
from guardgen.server.settings import Settings

_BLOCKED = "The prompt was blocked by the content filter."
_UNREADABLE = "The prompt has an image, a sound or a file that the content filter cannot read."
_INLINE_BYTES = 4096  # a longer body is tokenised on a thread, so that streams keep flowing


def create_app(guarded: GuardedModel, **settings: Any) -> FastAPI:
    """An ASGI app that serves `guarded`. docs/server.md lists the settings."""
    service = _Service(guarded.runner, Settings(**settings))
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
    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._settings = settings
        self._name = name_of(runner.model)
        self._audit_log = runner.guard.audit_log
        self._created = int(time.time())
        self._planner = Planner(runner, settings)
        self._metrics = metrics = Metrics()
        self._engine = engine = Engine(runner, settings.max_batch, metrics.observe)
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
        try:
            if self._audit_log is not None:
                await asyncio.to_thread(self._audit_log.check)
        except GuardError:
            raise ApiError(503, "unavailable", "The audit log cannot be written.") from None
        return await self.health()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model()]}

    async def model(self) -> Json:
        return {"id": self._name, "object": "model", "created": self._created, "owned_by": "self"}

    async def chat(self, request: Request) -> Response:
        started = await self._start(request, ChatRequest, self._planner.chat)
        return await self._answer(request, *started)

    async def complete(self, request: Request) -> Response:
        started = await self._start(request, CompletionRequest, self._planner.completion)
        return await self._answer(request, *started)

    async def moderate(self, request: Request) -> Response:
        decisions = await self._decisions(request, ModerationRequest, ModerationRequest.chats)
        verdicts = [decided.verdict for decided in decisions]
        return _json(request, moderation(verdicts, self._name, self._settings.show_verdicts))

    async def guardrail(self, request: Request) -> Response:
        chats = partial(GuardrailRequest.chats, allow_media=self._settings.allow_media)
        try:
            decisions = await self._decisions(request, GuardrailRequest, chats)
        except MediaError:  # not an error, which LiteLLM may be set to pass unchecked
            return _json(request, {"action": "BLOCKED", "blocked_reason": _UNREADABLE})
        if all(decided.allowed for decided in decisions):
            return _json(request, {"action": "NONE"})
        return _json(request, {"action": "BLOCKED", "blocked_reason": _BLOCKED})

    async def on_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "unknown_endpoint", f"{error.detail}.")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "client_left", "The client closed the connection.")
        elif not isinstance(error, ApiError):
            code = "context_length_exceeded" if isinstance(error, TooLong) else "invalid_value"
            error = ApiError(400, code, str(error))
        self._metrics.errors.labels(error.status).inc()
        response = error.response()
        with suppress(ApiError):
            response.headers["X-Request-Id"] = request_id(request)
        return response

    async def _start(
        self, request: Request, kind: type[Body], jobs_of: Callable[[Body, str], list[Job]]
    ) -> tuple[Body, Pending]:
        await self.health()
        self._check_room(1)
        body = await read_body(request, kind, self._settings)
        if 0 < int(request.headers.get("content-length", 0)) < _INLINE_BYTES:
            jobs = jobs_of(body, request_id(request))
        else:
            jobs = await asyncio.to_thread(jobs_of, body, request_id(request))
        pending = Pending(jobs, self._metrics)
        self._check_room(len(pending.jobs))
        self._engine.submit(jobs)
        return body, pending

    def _check_room(self, count: int) -> None:
        if self._engine.waiting + count > self._settings.max_queue:
            raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly.")

    async def _decisions(
        self, request: Request, kind: type[Body], chats_of: Callable[[Body], list[list[Message]]]
    ) -> list[Decided]:
        _, pending = await self._start(
            request, kind, lambda body, name: self._planner.verdicts(chats_of(body), name)
        )
        await pending.wait(request, to_the_end=True)
        pending.close()
        return [pending.decisions[n] for n in range(len(pending.jobs))]

    async def _answer(self, request: Request, body: Generation, pending: Pending) -> Response:
        show = self._settings.show_verdicts
        await pending.wait(request, to_the_end=False)  # the status depends on the verdicts
        for decided in pending.decisions.values():
            if not decided.allowed and decided.refusal is None:
                pending.close()
                raise ApiError(400, "content_filter", _BLOCKED, **disclosed(decided.verdict, show))
        completion = Completion(body, pending, self._name, show)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            headers["X-Request-Id"], closing = request_id(request), BackgroundTask(pending.close)
            return StreamingResponse(
                completion.stream(), 200, headers, "text/event-stream", closing
            )
        await pending.wait(request, to_the_end=True)
        pending.close()
        return _json(request, completion.whole())


def _json(request: Request, body: Json) -> Response:
    return JSONResponse(body, headers={"X-Request-Id": request_id(request)})
