"""A reply as server-sent events, with a keep-alive whenever there has been nothing else to send.

A proxy or a client drops a connection that stays silent, and a request may be silent for minutes:
while it is prepared, while it is queued, and while its prompt is decoded.

The status goes out with the first bytes. Usually those are the reply's opening, so a request that
is refused gets its proper status. If a keep-alive falls due before the request is prepared, the
status has to be 200, and a refusal then comes as the stream's last event.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyllama import Completion, Result
from pyllama.protocols.endpoints import error_event
from pyllama.protocols.errors import failure
from pyllama.protocols.exchange import KEEP_ALIVE_COMMENT, Exchange, events_of
from pyllama.server.record import record_of
from pyllama.server.responses import cancelled_on_exit, route_path
from pyllama.server.tasks import child_task

KEEP_ALIVE_SECONDS = 10.0
"""The manual promises 15, which leaves a margin for a busy event loop."""

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # without this, nginx holds the events back
]


class _Connection:
    """Sends parts in the order in which they are given, and the status before the first."""

    def __init__(self, send: Send, silent_since: float) -> None:
        self._send, self._sending = send, asyncio.Lock()
        self.silent_since, self.has_begun = silent_since, False

    async def send(self, data: bytes, is_last: bool = False) -> None:
        async with self._sending:
            if not self.has_begun:
                self.has_begun = True
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": _HEADERS}
                )
            elif not data and not is_last:
                return  # nothing would reach the client, so the silence goes on
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
            self.silent_since = time.monotonic()


class EventStream(Response):
    """Each event is written only when the one before is sent, so none pile up for a slow client.

    `translate` and `start` prepare the request, and raise an `ApiError` to refuse it. The client
    has been waiting since `received`, by `time.monotonic()`.
    """

    def __init__(
        self,
        translate: Callable[[], Awaitable[Exchange]],
        start: Callable[[Exchange], Awaitable[list[Completion]]],
        received: float,
    ) -> None:
        super().__init__()
        self._translate, self._start, self._received = translate, start, received
        self._exchange: Exchange | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _Connection(send, self._received)
        try:
            async with child_task(self._reply(connection)) as replying:
                await self._keep_alive(connection, replying)
            last = replying.result()
        except Exception as cause:
            if not connection.has_begun:
                raise failure(cause) from None
            error, exchange = failure(cause), self._exchange
            record_of(scope).error = error
            last = exchange.on_error(error) if exchange else error_event(route_path(scope), error)
        await connection.send(last, is_last=True)

    async def _keep_alive(self, connection: _Connection, replying: asyncio.Future[bytes]) -> None:
        """Break each silence, until the reply is done."""
        while True:
            since = connection.silent_since
            await asyncio.wait([replying], timeout=since + KEEP_ALIVE_SECONDS - time.monotonic())
            if replying.done():
                return
            if connection.silent_since == since:
                exchange = self._exchange
                await connection.send(exchange.keep_alive() if exchange else KEEP_ALIVE_COMMENT)

    async def _reply(self, connection: _Connection) -> bytes:
        """Prepare the request and send its events, all but the last bytes, which are returned."""
        self._exchange = exchange = await self._translate()
        completions = await self._start(exchange)

        async def send_events(index: int) -> Result:
            async for event in events_of(completions[index]):
                if data := exchange.on_event(index, event):
                    await connection.send(data)
            assert isinstance(event, Result)
            return event

        with cancelled_on_exit(completions):
            await connection.send(exchange.opening([each.prompt_tokens for each in completions]))
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(send_events(n)) for n in range(len(completions))]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return exchange.closing([task.result() for task in tasks])
