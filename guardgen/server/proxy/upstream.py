"""Talking to the upstream server. Only this file knows its key."""

import os
import re
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from urllib.parse import quote

import httpx
from fastapi import Response

from guardgen.server.errors import ApiError
from guardgen.server.settings import UPSTREAM_KEY_VARIABLE, Settings
from guardgen.server.waiting import CLIENT, total_against

_PASSED_HEADERS = re.compile(r"retry-after(-ms)?|x-should-retry|x-ratelimit-.*")
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_CONNECT_SECONDS = 10


class Answer:
    def __init__(self, response: httpx.Response, key: str) -> None:
        self._response = response
        self._key = key
        self.is_error = response.status_code >= 400
        self._type = response.headers.get("content-type")
        self.is_stream = (self._type or "").startswith("text/event-stream") and not self.is_error
        self.headers = {k: v for k, v in response.headers.items() if _PASSED_HEADERS.fullmatch(k)}

    async def whole(self) -> Response:
        with _failures():
            body = await self._response.aread()
        body = self.without_key(body) if self.is_error else body
        return Response(body, self._response.status_code, self.headers, self._type)

    async def events(self) -> AsyncIterator[bytes]:
        """Each as it was sent. httpx would also end lines at characters that JSON may hold."""
        rest = b""
        with _failures():
            async for chunk in self._response.aiter_bytes():
                *events, rest = _EVENT_END.split(rest + chunk)
                for event in events:
                    yield event
        if rest.strip():
            yield rest + b"\n\n"

    def without_key(self, error: bytes) -> bytes:
        """Some servers quote the key that they reject."""
        return error.replace(self._key.encode(), b"***") if self._key else error


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._key = key = os.environ.get(UPSTREAM_KEY_VARIABLE, "")
        self._most = settings.max_queue
        self._open: Counter[str] = Counter()  # requests, by client
        seconds = settings.upstream_seconds
        # It follows no redirect and takes no proxy from the environment, so the key goes only here.
        self._client = httpx.AsyncClient(
            base_url=str(settings.upstream),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            # A kept connection may be closed just as it is used, and a request cannot be repeated.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    @asynccontextmanager
    async def ask(self, path: str, body: bytes | None, request_id: str) -> AsyncIterator[Answer]:
        """Leaving it closes the connection, which is how a request is cancelled."""
        headers = {"X-Request-Id": request_id, "Content-Type": "application/json"}
        method = "GET" if body is None else "POST"
        request = self._client.build_request(method, path, content=body, headers=headers)
        request.headers.pop("Cookie", None)  # it would be one that another client was given
        with self._place():
            with _failures():
                response = await self._client.send(request, stream=True)
            async with aclosing(response):
                if 300 <= response.status_code < 400:
                    message = "The upstream redirects. Give its new address as --upstream."
                    raise ApiError(502, "upstream_error", message)
                yield Answer(response, self._key)

    async def models(self, name: str | None, request_id: str) -> Response:
        if name is not None and ".." in name.split("/"):
            raise ApiError(404, "model_not_found", "There is no model of that name.")
        path = "models" if name is None else f"models/{quote(name, safe='')}"
        async with self.ask(path, None, request_id) as answer:
            return await answer.whole()

    async def close(self) -> None:
        await self._client.aclose()

    @contextmanager
    def _place(self) -> Iterator[None]:
        self._open += (own := Counter([client := CLIENT.get()]))
        try:
            if total_against(client, self._open) > self._most:
                message = "Too many requests are waiting for the upstream. Try again shortly."
                raise ApiError(429, "queue_full", message)
            yield
        finally:
            self._open -= own


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException:
        raise ApiError(504, "upstream_timeout", "The upstream did not answer in time.") from None
    except httpx.HTTPError as error:
        message = f"The connection to the upstream failed ({type(error).__name__})."
        raise ApiError(502, "upstream_error", message) from None
