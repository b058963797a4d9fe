"""Running the application under uvicorn, until a signal ends it."""

import asyncio
import ipaddress
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from pyllama import Engine

_BACKLOG = 2048
_LAST_WRITES = 5  # seconds for the requests that were cut off to tell their clients


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    # Each connection inherits TCP_NODELAY. Without it, the kernel holds a token back until the
    # token before it is acknowledged, which can take 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, engine: Engine | None, grace: int, verbose: bool) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                backlog=_BACKLOG,
                log_level="info" if verbose else "warning",
                timeout_graceful_shutdown=grace + _LAST_WRITES,
            )
        )
        self._engine, self._grace = engine, grace

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        finishing = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([finishing], timeout=self._grace)
        if self._engine:
            await self._engine.aclose()  # which ends the open requests, and flushes the store
        await finishing


def serve(
    app: ASGIApp, listener: socket.socket, engine: Engine | None, grace: int, verbose: bool
) -> None:
    # uvicorn raises the signal again when it is done, and by default that would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _Server(app, engine, grace, verbose).run([listener])
