"""The checks before every endpoint: who may ask, how much, and whether they still wait."""

import asyncio
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllama.protocols.errors import ApiError, overloaded
from pyllama.server.body_reader import CLIENT_TIMEOUT, BodyReader
from pyllama.server.record import record_of
from pyllama.server.responses import error_response, route_path
from pyllama.server.tasks import child_task
from pyllama.server.web_pages import WebPageGuard


def _is_health_check(scope: Scope) -> bool:
    return route_path(scope) == "/health"


def _digest(key: bytes) -> bytes:
    """Keys are compared by their hashes, so that the time it takes does not reveal their length."""
    return hashlib.sha256(key).digest()


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not _is_health_check(scope):
            headers = Headers(scope=scope)
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            if not hmac.compare_digest(_digest(given.encode("latin-1")), self._digest):
                message = 'the API key is missing or wrong; send "Authorization: Bearer KEY"'
                app = error_response(scope, ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, send)


class RefuseWebPages:
    """Stands in for `RequireKey` on a server that has no key."""

    def __init__(self, app: ASGIApp, guard: WebPageGuard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and not _is_health_check(scope)
        refusal = self._guard.refusal(scope) if is_guarded else None
        await (error_response(scope, refusal) if refusal else self._app)(scope, receive, send)


class LimitRequests:
    """Holds POST requests to the limits, and cancels one whose client leaves or stops reading."""

    def __init__(self, app: ASGIApp, max_requests: int, max_body_bytes: int) -> None:
        self._app, self._free_places, self._bodies = app, max_requests, BodyReader(max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        self._free_places -= 1
        try:
            if self._free_places < 0:
                raise overloaded()
            async with self._bodies.reading(Request(scope, receive)) as body:
                await self._run_until_disconnect(scope, body, receive, send)
        except ApiError as error:
            await error_response(scope, error)(scope, receive, send)
        finally:
            self._free_places += 1

    async def _run_until_disconnect(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        record, inbox = record_of(scope), asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": body})

        def give_up() -> None:
            record.error = ApiError(408, "the client reads nothing", "client_stalled")
            answering.cancel()

        async def send_with_timeout(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(CLIENT_TIMEOUT, give_up)
            try:
                await send(message)
            finally:
                timer.cancel()

        async with child_task(self._app(scope, inbox.get, send_with_timeout)) as answering:
            disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
            disconnect.add_done_callback(lambda _: answering.cancel())
            try:
                await asyncio.wait([answering])
            finally:
                disconnect.cancel()
        if not answering.cancelled():
            answering.result()
