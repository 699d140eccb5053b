"""Errors in OpenAI's shape."""

import logging
import traceback
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from guardgen.errors import GuardError, InputError, TooLong

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

_log = logging.getLogger("guardgen")


class ApiError(GuardError):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, **extra: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(min(status, 500), "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.body["error"] |= extra

    @classmethod
    def of_validation(cls, error: ValidationError) -> "ApiError":
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:100] or None
        if first["type"] == "extra_forbidden":
            message = f"`{param}` is not supported by this server. Leave it out."
            return cls(400, "unsupported_parameter", message, param)
        return cls(400, "invalid_value", f"`{param or 'body'}`: {first['msg']}.", param)

    @classmethod
    def of_input(cls, error: InputError) -> "ApiError":
        code = "context_length_exceeded" if isinstance(error, TooLong) else "invalid_value"
        return cls(400, code, str(error))

    @classmethod
    def internal(cls) -> "ApiError":
        return cls(500, "internal_error", "The request failed. The server's log says why.")

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


def log_failure(error: Exception) -> None:
    # Others' messages could quote the prompt, so only ours are logged.
    said = error if isinstance(error, GuardError) else type(error).__name__
    _log.error("A request failed: %s\n%s", said, "".join(traceback.format_tb(error.__traceback__)))


def check_count(count: int, limit: int) -> None:
    if count > limit:
        message = f"One request may hold {limit} prompts, but this has {count}. Split it."
        raise ApiError(400, "too_many_prompts", message)
