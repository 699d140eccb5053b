"""Reading an HTTP request: who may ask, and how much."""

import asyncio
import re
import secrets
import uuid

from fastapi import Request

from guardgen.server.errors import ApiError
from guardgen.server.settings import KEY_VARIABLE, Settings, is_loopback

_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?")


def authorise(request: Request, settings: Settings) -> None:
    if not settings.api_key:
        # A web page can point its own name at 127.0.0.1, and then call this server.
        named = _HOST.fullmatch(request.headers.get("host", "").lower())
        host = named[1].strip("[]") if named else ""
        known = is_loopback(host) or host in map(str.lower, settings.allow_hosts)
        if not (known and all(map(is_loopback, (request.scope.get("server") or ())[:1]))):
            message = (
                f"Without {KEY_VARIABLE} set, the server answers only at localhost, and at the "
                "names given with --allow-host."
            )
            raise ApiError(403, "host_not_allowed", message)
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = request.headers.get("x-api-key") or (key if scheme.lower() == "bearer" else "")
    if not secrets.compare_digest(given.encode("latin-1"), settings.api_key.encode()):
        raise ApiError(401, "invalid_api_key", "Send the API key as `Authorization: Bearer KEY`.")


async def read_body(request: Request, settings: Settings) -> bytes:
    limit = settings.max_body_bytes
    too_large = ApiError(413, "request_too_large", f"A body may have at most {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    # A web page may post other types to any address without the browser asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "unsupported_media_type", "Send `Content-Type: application/json`.")
    body = bytearray()
    try:
        async with asyncio.timeout(settings.body_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        message = f"The body did not arrive within {settings.body_seconds:g} seconds."
        raise ApiError(408, "request_timeout", message) from None
    return bytes(body)


def request_id(request: Request) -> str:
    """The client's own `X-Request-Id`, or else a new one. The audit log has it too."""
    if not hasattr(request.state, "id"):
        request.state.id = uuid.uuid4().hex
        if (given := request.headers.get("x-request-id")) is not None:
            if not re.fullmatch(r"[!-~]{1,200}", given):
                message = "X-Request-Id must be 1 to 200 ASCII characters, without spaces."
                raise ApiError(400, "invalid_value", message)
            request.state.id = given
    return str(request.state.id)
