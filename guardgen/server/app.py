"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from guardgen.bundle.binding import name_of
from guardgen.errors import GuardError, InputError
from guardgen.model import GuardedModel
from guardgen.server.access import authorise, read_body, request_id
from guardgen.server.answering import Answering
from guardgen.server.connection import unless_gone
from guardgen.server.engine import Engine
from guardgen.server.errors import ApiError
from guardgen.server.guardrail import guardrail
from guardgen.server.judge import Judge
from guardgen.server.metrics import Metrics
from guardgen.server.moderation import moderate
from guardgen.server.proxy.forwarding import Proxy
from guardgen.server.schemas import Json
from guardgen.server.settings import Settings
from guardgen.server.waiting import CLIENT

Handler = Callable[[bytes, str], Coroutine[Any, Any, Response]]  # of a body and a request id


def create_app(guarded: GuardedModel, **settings: Any) -> FastAPI:
    """An ASGI app that serves `guarded`. docs/server.md lists the settings."""
    service = _Service(guarded, chosen := Settings(**settings))
    app = FastAPI(title="guardgen", openapi_url=None, lifespan=service.lifespan)
    app.state.engine = service.engine
    app.get("/health")(service.health)
    app.get("/ready")(service.ready)
    private = APIRouter(dependencies=[Depends(service.admit)])
    private.get("/metrics")(service.metrics)
    private.get("/v1/models")(service.models)
    private.get("/v1/models/{name:path}")(service.model)
    for path, handler in service.handlers.items():
        private.post(path)(service.endpoint(handler))
    app.include_router(private)
    for kind in (ApiError, InputError, ValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, service.on_error)
    if chosen.allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=chosen.allow_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "X-Guardgen", "Retry-After"],
        )
    return app


class _Service:
    def __init__(self, guarded: GuardedModel, settings: Settings) -> None:
        runner = guarded.runner
        self._settings = settings
        self._name = name = name_of(runner.model)
        self._audit_log = runner.guard.audit_log
        self._created = int(time.time())
        self._metrics = metrics = Metrics()
        self.engine = engine = Engine(runner, settings, metrics)
        judge = Judge(runner.guard, settings, engine, metrics)
        self._proxy = Proxy(judge, settings) if settings.upstream else None
        replier = self._proxy or Answering(guarded, settings, engine, metrics)
        self.handlers: dict[str, Handler] = {
            "/v1/chat/completions": replier.chat,
            "/v1/completions": replier.completion,
            "/v1/responses": replier.response,
            "/v1/moderations": partial(moderate, judge, name, settings.show_verdicts),
            "/beta/litellm_basic_guardrail_api": partial(guardrail, judge, settings.allow_media),
        }

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        yield
        if self._proxy:
            await self._proxy.upstream.close()
        await asyncio.to_thread(self.engine.stop)

    def endpoint(self, handler: Handler) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def answer(request: Request) -> Response:
            self.engine.check_health()
            self.engine.check_room(1)
            name, body = request_id(request), await read_body(request, self._settings)
            response = await unless_gone(request.receive, handler(body, name))
            if response.status_code >= 400:  # the upstream's
                self._metrics.errors.labels(response.status_code).inc()
            response.headers["X-Request-Id"] = name
            return response

        return answer

    async def admit(self, request: Request) -> None:
        authorise(request, self._settings)
        CLIENT.set(request.client.host if request.client else "")

    async def health(self) -> Json:
        self.engine.check_health()
        return {"status": "ok"}

    async def ready(self) -> Json:
        if not self.engine.has_room(1):
            raise ApiError(503, "unavailable", "The queue is full.")
        try:
            if self._audit_log is not None:
                await asyncio.to_thread(self._audit_log.check)
        except GuardError:
            raise ApiError(503, "unavailable", "The audit log cannot be written.") from None
        return await self.health()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        if self._proxy:
            return await self._proxy.upstream.models(None, request_id(request))
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, request: Request, name: str) -> Response:
        if self._proxy:
            return await self._proxy.upstream.models(name, request_id(request))
        return JSONResponse(self._card())

    async def on_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, "unknown_endpoint", f"{error.detail}.")
        elif isinstance(error, InputError):
            error = ApiError.of_input(error)
        elif isinstance(error, ValidationError):
            error = ApiError.of_validation(error)
        elif not isinstance(error, ApiError):
            error = ApiError(499, "client_left", "The client closed the connection.")
        self._metrics.errors.labels(error.status).inc()
        response = error.response()
        with suppress(ApiError):
            response.headers["X-Request-Id"] = request_id(request)
        return response

    def _card(self) -> Json:
        return {"id": self._name, "object": "model", "created": self._created, "owned_by": "self"}
