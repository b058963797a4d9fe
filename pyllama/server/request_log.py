"""One line in the log for each request, and its duration for the metrics.

    127.0.0.1 POST /v1/messages 200 tokens_in=37 cached=24 tokens_out=9 wait=0.02s ...
    127.0.0.1 POST /v1/messages 400 error=invalid_field field=max_tokens time=0.00s

A line holds no text that a client chose. A client chooses even its method, its path and, through a
proxy's header, its address. So each of these is shown only if it is one that we know.
"""

import asyncio
import contextlib
import ipaddress
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from http import HTTPMethod

from prometheus_client import Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllama import Completion, Result
from pyllama._support.logs import logger
from pyllama.protocols.errors import ApiError, client_left, failure
from pyllama.protocols.usage import Usage
from pyllama.server.record import RequestRecord, drop_record, record_of
from pyllama.server.responses import error_response, route_path

_PROBES = ("/health", "/metrics")
_CLIENT_LEFT = client_left().status
_CANCELLING_SECONDS = 5.0

_log, _details = logger.getChild("access"), logger.getChild("requests")


class LogRequests:
    """`paths` are those of the application's routes."""

    def __init__(self, app: ASGIApp, paths: Collection[str], durations: Histogram) -> None:
        self._app, self._paths, self._durations = app, paths, durations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record, status, is_complete = record_of(scope), _CLIENT_LEFT, False

        async def noting_progress(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, noting_progress)
        except Exception as error:
            # It goes no further, because the web server would log its message.
            record.error = failure(error)
            if status == _CLIENT_LEFT:  # nothing has been sent
                await error_response(scope, record.error)(scope, receive, noting_progress)
        finally:
            if not is_complete and not record.error:
                record.error = client_left()
            drop_record(scope)
            await self._report(scope, record, status)

    async def _report(self, scope: Scope, record: RequestRecord, status: int) -> None:
        seconds, route = time.monotonic() - record.arrived, self._route(scope)
        self._durations.labels(route, status).observe(seconds)
        level = logging.DEBUG if route in _PROBES and status == 200 else logging.INFO
        if _log.isEnabledFor(level):
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
            results: list[Result] = []
            try:
                results = await _results(record.completions)
            finally:  # A request that is cancelled just now has its line too, with fewer counts.
                outcome = [*_counts(record, results), *_error(record)]
                words = [_address(scope.get("client")), method, route or "-", str(status), *outcome]
                _log.log(level, "%s time=%.2fs", " ".join(words), seconds)
        if record.error:
            _details.debug("its error says %.2000r", record.error.message)

    def _route(self, scope: Scope) -> str:
        """The route's pattern, or "". A request that the middleware refused was never routed."""
        path = route_path(scope)
        return path if path in self._paths else getattr(scope.get("route"), "path", "")


def log_unparsed(client: tuple[str, int] | None, error: ApiError) -> None:
    """The line of a request that was refused before it reached the application."""
    _log.info("%s - - %d error=%s", _address(client), error.status, error.reason)


async def _results(completions: Sequence[Completion]) -> list[Result]:
    """Empty if any has failed. One that was cancelled has its result after the engine's step."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_CANCELLING_SECONDS):
            return [await each for each in completions]
    return []


def _counts(record: RequestRecord, results: Sequence[Result]) -> Iterator[str]:
    if results:
        usage = Usage.of(results, record.n)
        yield f"tokens_in={usage.prompt_tokens} cached={usage.cached_tokens}"
        yield f"tokens_out={usage.generated_tokens}"
        yield f"wait={usage.wait_seconds:.2f}s"
        if usage.generated_tokens or not record.error:  # or else a part of the prompt was unread
            yield f"prompt={usage.prompt_speed:.1f}/s generation={usage.generation_speed:.1f}/s"
        if len(results) > 1:
            yield f"choices={len(results)}"
        yield f"finish={','.join(sorted({each.finish_reason for each in results}))}"
    elif record.completions:
        yield f"tokens_in={sum(each.prompt_tokens for each in record.completions[:: record.n])}"
    elif work := record.retrieval:
        yield f"tokens_in={work.tokens} wait={work.started - record.arrived:.2f}s"
        yield f"prompt={work.tokens_per_second:.1f}/s"


def _error(record: RequestRecord) -> list[str]:
    return [f"error={record.error.reason}"] if record.error else []


def _address(client: tuple[str, int] | None) -> str:
    host, _ = client or ("", 0)
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))  # IPv6 allows any text after a %
    except ValueError:
        return "-"
