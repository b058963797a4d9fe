"""A Ray Serve deployment with an `Engine` in each replica (docs/scaling-out.md)."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pyllama._support.checks import flag
from pyllama._support.extras import needs_extra
from pyllama.core.context.context import Context
from pyllama.core.model.model import Model
from pyllama.engine.engine import Engine
from pyllama.errors import ClosedError, Error, OverloadedError
from pyllama.generation.completion import Completion, TextStream
from pyllama.hub.source import locate_model
from pyllama.server import json_api
from pyllama.stores import RedisStore

with needs_extra("ray", "pyllama.ray"):
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig
    from starlette.requests import Request
    from starlette.responses import Response, StreamingResponse
    from starlette.types import Message, Scope

    from pyllama.server.app import create_app
    from pyllama.server.errors import ApiError
    from pyllama.server.health import Health
    from pyllama.server.web_pages import WebPageGuard

_MAX_BODY = 16 << 20
_ROUTING: dict[str, Any] = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
}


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
        if redis_url is not None:
            if "store" in engine_params:
                raise ValueError("give a redis_url or a store, not both")
            engine_params["store"] = RedisStore(redis_url, **(redis_params or {}))
        self._has_store = engine_params.get("store") is not None
        # Ray does not confine a replica to its CPUs, so each would otherwise use them all.
        runtime: Any = ray.get_runtime_context()
        cpus = runtime.get_assigned_resources().get("CPU", 1)
        engine_params.setdefault("n_threads", max(int(cpus), 1))
        self._model = Model(locate_model(model, filename, revision), **(model_params or {}))
        self._engine = Engine(self._model, **engine_params)
        threads = engine_params["n_threads"]
        self._app = create_app(
            self._engine,
            embedder=_context(embedder, threads),
            reranker=_context(reranker, threads, pooling="rank"),
            **(server_params or {}),
        )
        self._health: Health = self._app.state.health
        self._guard: WebPageGuard = self._app.state.web_page_guard

    async def check_health(self) -> None:
        """Serve calls this every few seconds, and replaces a replica that goes on raising."""
        try:
            await self._health.check()
        except ApiError as error:  # which could not be unpickled in Serve's controller
            raise RuntimeError(str(error)) from None

    async def __del__(self) -> None:
        """Serve awaits this when it stops a replica, so the last turns reach the store."""
        if hasattr(self, "_engine"):
            await self._engine.aclose()

    async def complete(self, **fields: Any) -> dict[str, Any]:
        return await _result(await self._submit(fields))

    async def stream(self, **fields: Any) -> AsyncIterator[dict[str, Any]]:
        with await self._submit(fields) as completion:
            async for event in _events(completion):
                yield event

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
        if refusal := self._guard.refusal(request.scope):  # this protocol never has a key
            return _refusal(refusal.status, refusal)
        if request.method != "POST":
            return _refusal(405, "send a JSON object with POST", {"Allow": "POST"})
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_BODY:
                return _refusal(413, f"the request is past the limit of {_MAX_BODY} bytes")
        try:
            fields = await asyncio.to_thread(json_api.parse, bytes(body))
            streamed = fields.pop("stream", None)
            streamed = streamed is not None and flag("stream", streamed)
            if self._has_store:
                fields.setdefault("conversation", request.headers.get("x-session-id") or None)
            completion = await self._submit(fields)
        except json_api.REFUSALS as error:
            return _refusal(400, error)
        except (OverloadedError, ClosedError) as error:
            return _refusal(503, error)
        if streamed:
            return StreamingResponse(_lines(completion), media_type="application/x-ndjson")
        try:
            return _response(200, await _result(completion))
        except (Error, ValueError) as error:
            return _refusal(500, error)

    async def _submit(self, fields: Mapping[str, Any]) -> Completion:
        # Tokenizing a long prompt or compiling a schema would hold up every stream on the loop.
        return await asyncio.to_thread(json_api.submit, self._engine, self._model, fields, {})


def _context(source: str | os.PathLike[str] | None, threads: int, **params: Any) -> Context | None:
    if source is None:
        return None
    return Context(Model(locate_model(source)), n_threads=threads, embeddings=True, **params)


async def _result(completion: Completion) -> dict[str, Any]:
    await completion
    return json_api.result_fields(completion)


async def _events(completion: Completion) -> AsyncIterator[dict[str, Any]]:
    async for piece in TextStream(completion):
        yield {"text": piece}
    yield {"result": await _result(completion)}


async def _lines(completion: Completion) -> AsyncIterator[bytes]:
    with completion:
        try:
            async for event in _events(completion):
                yield json_api.json_line(event)
        except (Error, ValueError) as error:  # too late for a status
            yield json_api.json_line({"error": str(error)})


def _response(status: int, body: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_api.json_line(body), status, headers, "application/json")


def _refusal(status: int, reason: object, headers: Mapping[str, str] | None = None) -> Response:
    return _response(status, {"error": str(reason)}, headers)


EngineDeployment: Any = serve.deployment(
    _Replica,
    name="pyllama",
    max_ongoing_requests=256,  # Serve's default of 5 would leave the engine's batches empty
    request_router_config=RequestRouterConfig(**_ROUTING),
)
