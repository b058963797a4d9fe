"""A Ray Serve deployment with an `Engine` in each replica (docs/scaling-out.md)."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pyllama._support.extras import needs_extra
from pyllama.core.model.model import Model
from pyllama.embedder.embedder import Embedder
from pyllama.engine.engine import Engine, start_group
from pyllama.generation.completion import Completion, TextStream
from pyllama.hub.source import locate_model
from pyllama.protocols import plain
from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import Service
from pyllama.stores import RedisStore

with needs_extra("ray", "pyllama.ray"):
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from pyllama.server.app import create_app
    from pyllama.server.health import Health
    from pyllama.server.ray_router import BoundedLoadRouter

_ROUTING: dict[str, Any] = {"request_router_class": BoundedLoadRouter}


class _Replica:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        filename: str | None = None,
        revision: str | None = None,
        redis_url: str | None = None,
        redis_params: Mapping[str, Any] | None = None,
        model_params: Mapping[str, Any] | None = None,
        embedder: str | os.PathLike[str] | None = None,
        reranker: str | os.PathLike[str] | None = None,
        server_params: Mapping[str, Any] | None = None,
        **engine_params: Any,
    ) -> None:
        _log_through_serve()
        if redis_url is not None:
            if "store" in engine_params:
                raise ValueError("give a redis_url or a store, not both")
            engine_params["store"] = RedisStore(redis_url, **(redis_params or {}))
        # Ray does not confine a replica to its CPUs, so each would otherwise use them all.
        runtime: Any = ray.get_runtime_context()
        cpus = runtime.get_assigned_resources().get("CPU", 1)
        engine_params.setdefault("n_threads", max(int(cpus), 1))
        model_params = dict(model_params or {})
        if model_params.get("n_gpu_layers") is None:
            model_params.setdefault("fit_ctx", engine_params.get("n_ctx"))
        with Model(locate_model(model, filename, revision), **model_params) as loaded:
            self._engine = Engine(loaded, **engine_params)
        self._service = Service(self._engine)
        threads = engine_params["n_threads"]
        self._app = create_app(
            self._engine,
            embedder=_embedder(embedder, threads),
            reranker=_embedder(reranker, threads, pooling="rank"),
            **(server_params or {}),
        )
        self._health: Health = self._app.state.health

    async def check_health(self) -> None:
        """Serve calls this every few seconds, and replaces a replica that goes on raising."""
        try:
            await self._health.check()
        except ApiError as error:  # Serve's controller could not unpickle this class
            raise RuntimeError(str(error)) from None

    async def __del__(self) -> None:
        """Serve awaits this when it stops a replica, so the last turns reach the store."""
        if hasattr(self, "_engine"):
            await self._engine.aclose()

    async def complete(self, **fields: Any) -> dict[str, Any]:
        return await _result(await self._submit(fields))

    async def stream(self, **fields: Any) -> AsyncIterator[dict[str, Any]]:
        with await self._submit(fields) as completion:
            async for piece in TextStream(completion):
                yield {"text": piece}
            yield {"result": await _result(completion)}

    async def stats(self) -> dict[str, Any]:
        replica = serve.get_replica_context().replica_id.unique_id
        return {"replica": replica, **dataclasses.asdict(self._engine.stats())}

    async def asgi(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """What the OpenAI application sends for a request that `OpenAIDeployment` passes on."""
        inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None](maxsize=1)
        inbox.put_nowait({"type": "http.request", "body": body})

        async def answer() -> None:
            with contextlib.suppress(Exception):  # the application has logged it, and sent a 500
                await self._app(scope, inbox.get, outbox.put)
            await outbox.put(None)

        answering = asyncio.create_task(answer())
        try:
            while message := await outbox.get():
                yield message
        finally:
            answering.cancel()

    async def __call__(self, request: Request) -> Response:
        """HTTP that reaches the replica with no `OpenAIDeployment` gets the same application."""
        return _Delegate(self._app)

    async def _submit(self, fields: Mapping[str, Any]) -> Completion:
        # Tokenizing a long prompt or compiling a schema would hold up every stream on the loop.
        return await asyncio.to_thread(
            lambda: start_group(
                self._engine, [plain.read_request(fields, self._service)], reads_ahead=True
            )[0]
        )


class _Delegate(Response):
    """Serve runs a response as an ASGI application, so this one can hand the request on unread."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _log_through_serve() -> None:
    """Put the server's line for each request, and its tracebacks, in the replica's log.

    pyllama's other loggers are left alone, since they may quote a user's text.
    """
    replica_log = logging.getLogger("ray.serve")
    for name in ("pyllama.access", "pyllama.server"):
        log = logging.getLogger(name)
        log.setLevel(replica_log.level)
        log.propagate = False
        for handler in replica_log.handlers:
            log.addHandler(handler)


def _embedder(
    source: str | os.PathLike[str] | None, threads: int, **params: Any
) -> Embedder | None:
    if source is None:
        return None
    with Model(locate_model(source)) as model:
        return Embedder(model, n_threads=threads, **params)


async def _result(completion: Completion) -> dict[str, Any]:
    await completion
    return plain.result_fields(completion)


EngineDeployment: Any = serve.deployment(
    _Replica,
    name="pyllama",
    max_ongoing_requests=256,  # Serve's default of 5 would leave the engine's batches empty
    request_router_config=RequestRouterConfig(**_ROUTING),
)
