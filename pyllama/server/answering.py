"""Running completions as an HTTP response: one JSON object, or server-sent events."""

import asyncio
import contextlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyllama import Completion, Result
from pyllama.server.errors import ApiError, failure, json_response, json_text, shutting_down
from pyllama.server.openai_format import Json
from pyllama.server.starting import Started

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def event(data: Json) -> bytes:
    return f"data: {json_text(data)}\n\n".encode()


async def _result(completion: Completion) -> Result:
    try:
        result = await completion
    except ValueError as error:
        raise ApiError(500, f"the model's answer is invalid: {error}", "invalid_answer") from None
    if result.finish_reason == "cancelled":  # by the engine, as no one else has it
        raise shutting_down()
    return result


async def whole_response(started: Started) -> Response:
    with _cancelling(started):
        results = [await _result(each) for each in started.completions]
    return await asyncio.to_thread(lambda: json_response(started.answer.whole(results)))


def _cancelling(started: Started) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for completion in started.completions:
        stack.enter_context(completion)
    return stack


class EventStream(Response):
    """Each event is made only when the one before is sent, so none piles up for a slow reader."""

    def __init__(self, started: Started, include_usage: bool) -> None:
        super().__init__()
        self._started, self._include_usage = started, include_usage
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with _cancelling(self._started):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            last = b"data: [DONE]\n\n"
            try:
                await self._send_choices()
            except* Exception as errors:
                last = event(failure(errors.exceptions[0]).body)
        await send({"type": "http.response.body", "body": last})

    async def _send_choices(self) -> None:
        async with asyncio.TaskGroup() as group:
            choices = enumerate(self._started.completions)
            tasks = [group.create_task(self._send_choice(*choice)) for choice in choices]
        if self._include_usage:
            await self._emit(self._started.answer.usage_chunk([task.result() for task in tasks]))

    async def _send_choice(self, index: int, completion: Completion) -> Result:
        answer = self._started.answer
        if first := answer.first_chunk(index):
            await self._emit(first)
        if not self._started.scores_prompt:  # those scores come with the result, and must go first
            with contextlib.suppress(ValueError):  # it is raised again below
                async for delta in completion.stream_deltas():
                    await self._emit(answer.chunk(index, delta))
        result = await _result(completion)
        await self._emit(answer.last_chunk(index, result))
        return result

    async def _emit(self, chunk: Json) -> None:
        if self._include_usage:
            chunk.setdefault("usage", None)
        async with self._turn:
            await self._send(
                {"type": "http.response.body", "body": event(chunk), "more_body": True}
            )
