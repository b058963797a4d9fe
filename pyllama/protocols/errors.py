"""Failures as a client is to see them: an HTTP status, a message, and a code for programs."""

import logging

from pyllama.errors import ClosedError, ContextFullError, GrammarError, OverloadedError

_log = logging.getLogger("pyllama.server")


class ApiError(Exception):
    """`param` names the field of the request that is at fault, if one is."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down; send the request again", "shutting_down")


def overloaded() -> ApiError:
    return ApiError(
        429, "the server has all the requests that it can take; try later", "overloaded"
    )


def refusal(error: Exception) -> ApiError:
    """For an error in reading or starting a request, which is usually the client's fault."""
    if isinstance(error, ContextFullError):
        # A client cannot raise the server's n_ctx, so it gets no advice about that.
        return ApiError(400, error.explain(JSON_ADVICE), "context_length_exceeded")
    if isinstance(error, OverloadedError):
        return overloaded()
    if isinstance(error, ValueError | TypeError | GrammarError):
        return ApiError(400, str(error))
    return failure(error)


def failure(error: Exception) -> ApiError:
    """For an error after the request started. Its message may hold a path, so it is only logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClosedError):
        return shutting_down()
    if isinstance(error, ContextFullError):  # it fitted when it came, so memory has gone since
        return ApiError(503, f"{error.problem}; try later", "overloaded")
    _log.error("a request failed", exc_info=error)
    return ApiError(
        500, f"the request failed with {type(error).__name__}; the server's log says why"
    )


JSON_ADVICE = {
    "drop_oldest": 'add "drop_oldest": true',
    "max_input_tokens": 'add a "max_input_tokens" that leaves room',
    "truncate": 'add "truncate": true',
}
"""The arguments of a `ContextFullError` that a JSON request can set, and how it sets them."""
