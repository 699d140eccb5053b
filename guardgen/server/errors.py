"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from guardgen.errors import GuardError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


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

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))
