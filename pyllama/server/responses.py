"""What a protocol writes, as HTTP responses: one JSON object, or server-sent events."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyllama import Completion, Result
from pyllama.protocols.endpoints import error_object
from pyllama.protocols.errors import ApiError, failure
from pyllama.protocols.exchange import Exchange, events_of, result_of
from pyllama.protocols.json_text import json_text

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # without this, nginx holds the events back
]


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json_text(body), status, headers, "application/json")


def route_path(scope: Scope) -> str:
    """The request's path, without that at which the application is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> Response:
    headers = headers or _ERROR_HEADERS.get(error.status)
    return json_response(error_object(route_path(scope), error), error.status, headers)


async def whole_response(exchange: Exchange, completions: Sequence[Completion]) -> Response:
    with _cancelled_on_exit(completions):
        results = [await result_of(each) for each in completions]
    return await asyncio.to_thread(lambda: json_response(exchange.whole(results)))


class EventStream(Response):
    """Each event is written only when the one before is sent, so none pile up for a slow client."""

    def __init__(self, exchange: Exchange, completions: Sequence[Completion]) -> None:
        super().__init__()
        self._exchange, self._completions = exchange, completions
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _cancelled_on_exit(self._completions):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                lengths = [each.prompt_tokens for each in self._completions]
                await self._send_part(send, self._exchange.opening(lengths))
                async with asyncio.TaskGroup() as group:
                    indices = range(len(self._completions))
                    tasks = [group.create_task(self._send_events(send, each)) for each in indices]
                last = self._exchange.closing([task.result() for task in tasks])
            except* Exception as errors:
                last = self._exchange.on_error(failure(errors.exceptions[0]))
        await send({"type": "http.response.body", "body": last})

    async def _send_events(self, send: Send, index: int) -> Result:
        async for event in events_of(self._completions[index]):
            await self._send_part(send, self._exchange.on_event(index, event))
        assert isinstance(event, Result)
        return event

    async def _send_part(self, send: Send, data: bytes) -> None:
        if data:
            async with self._sending:
                await send({"type": "http.response.body", "body": data, "more_body": True})


def _cancelled_on_exit(completions: Sequence[Completion]) -> contextlib.ExitStack:
    """So that generation stops when the client leaves, or when one of the choices fails."""
    stack = contextlib.ExitStack()
    for completion in completions:
        stack.enter_context(completion)
    return stack
