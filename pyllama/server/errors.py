"""Failures as OpenAI's error objects."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from pyllama import ClosedError, ContextFullError, GrammarError, OverloadedError

log = logging.getLogger("pyllama.server")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_text(body), status, headers, "application/json")


def json_text(body: Any) -> str:
    """In ASCII, so that no client splits a line at U+2028, and half a surrogate pair can pass."""
    return json.dumps(body, separators=(",", ":"))


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; send the request again", "shutting_down")


def overloaded() -> ApiError:
    return ApiError(
        429, "the server has all the requests that it can take; try later", "overloaded"
    )


def refusal(error: Exception) -> ApiError:
    """For what was raised while a request was being started."""
    if isinstance(error, ContextFullError):  # the rest of its message is advice for Python callers
        return ApiError(400, str(error).partition("; ")[0], "context_length_exceeded")
    if isinstance(error, OverloadedError):
        return overloaded()
    if isinstance(error, ValueError | TypeError | GrammarError):
        return ApiError(400, str(error))
    return failure(error)


def failure(error: Exception) -> ApiError:
    """For what was raised later. Only the log gets its message, which may hold a path."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClosedError):
        return shutting_down()
    log.error("a request failed", exc_info=error)
    return ApiError(
        500, f"the request failed with {type(error).__name__}; the server's log says why"
    )
