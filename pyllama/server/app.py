"""The ASGI application, and its routes."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from importlib import metadata
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from pyllama import Context, Engine, Sampling
from pyllama.server import errors
from pyllama.server.answering import EventStream, whole_response
from pyllama.server.bodies import (
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    RerankBody,
)
from pyllama.server.errors import ApiError, json_response
from pyllama.server.metrics import EngineCollector, TimeRequests, request_durations
from pyllama.server.middleware import MAX_BODY_BYTES, RequireKey, Supervise
from pyllama.server.retrieval import Embedder, Reranker
from pyllama.server.starting import Started, Starter

Value = TypeVar("Value")

_ERRORS: dict[int | str, dict[str, Any]] = {
    kind: {"description": "OpenAI's error object", "content": {"application/json": {}}}
    for kind in ("4XX", "5XX")
}
_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def create_app(
    engine: Engine | None = None,
    *,
    embedder: Context | None = None,
    reranker: Context | None = None,
    name: str | None = None,
    sampling: Sampling | None = None,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
    max_requests: int = 1024,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """An ASGI application that speaks OpenAI's API, to run or to mount in your own.

    The engine stays yours to close. The application takes over the `embedder` and the `reranker`.
    `name` is what the engine's model is called, and `sampling` has the defaults of its requests.
    """
    if engine is None and embedder is None and reranker is None:
        raise ValueError("there is nothing to serve; give an engine, an embedder or a reranker")
    for argument, value, kind in (
        ("engine", engine, Engine),
        ("embedder", embedder, Context),
        ("reranker", reranker, Context),
        ("sampling", sampling, Sampling),
        ("api_key", api_key, str),
    ):
        if not isinstance(value, kind | None):
            raise TypeError(f"{argument} must be a {kind.__name__}, not a {type(value).__name__}")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("the API key is empty, or has white space around it")
    if isinstance(cors_origins, str):
        raise TypeError("cors_origins must be a list; put a single origin in one")
    if min(max_requests, max_body_bytes) < 1:
        raise ValueError("max_requests and max_body_bytes must be at least 1")

    version = metadata.version("pyllama-ffi")
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(
        title="pyllama", version=version, docs_url=None, redoc_url=None, responses=_ERRORS
    )
    registry, names = CollectorRegistry(), []
    starter = embedding = ranking = None
    if engine:
        names.append(name or engine.model.path.stem)
        starter = Starter(engine, names[0], sampling or Sampling())
        registry.register(EngineCollector(engine))
    if embedder:
        names.append((embedding := Embedder(embedder)).name)
    if reranker:
        names.append((ranking := Reranker(reranker)).name)
    _add_work(app, starter, embedding, ranking)
    _add_information(app, engine, names, registry)
    for error in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error, _error_response)

    # The last one that is added sees a request first.
    app.add_middleware(Supervise, max_requests=max_requests, max_body_bytes=max_body_bytes)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    if cors_origins:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, **allowed)
    app.add_middleware(TimeRequests, durations=request_durations(registry))
    return app


def _add_work(
    app: FastAPI, starter: Starter | None, embedder: Embedder | None, reranker: Reranker | None
) -> None:
    @app.post("/v1/chat/completions", responses=_EVENTS)
    async def chat_completions(body: ChatBody) -> Response:
        return await _generate(body, asyncio.to_thread(_served(starter, "chat model").chat, body))

    @app.post("/v1/completions", responses=_EVENTS)
    async def completions(body: CompletionBody) -> Response:
        start = _served(starter, "model that writes text").complete
        return await _generate(body, asyncio.to_thread(start, body))

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingBody) -> Response:
        return await _or_refusal(_served(embedder, "embedder").answer(body))

    @app.post("/v1/rerank")
    async def rerank(body: RerankBody) -> Response:
        return await _or_refusal(_served(reranker, "reranker").answer(body))


def _add_information(
    app: FastAPI, engine: Engine | None, names: list[str], registry: CollectorRegistry
) -> None:
    common = {"object": "model", "created": int(time.time()), "owned_by": "pyllama"}
    listed = {name: {"id": name, **common} for name in names}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(listed.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(_served(listed.get(name), f"model {name!r:.80}"))

    @app.get("/health")
    async def health() -> Response:
        if engine and engine.closed:
            raise errors.shutting_down()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _served(value: Value | None, what: str) -> Value:
    if value is None:
        raise ApiError(
            404, f"this server has no {what}; /v1/models lists its models", "model_not_found"
        )
    return value


async def _or_refusal(work: Awaitable[Value]) -> Value:
    try:
        return await work
    except Exception as error:
        raise errors.refusal(error) from None


async def _generate(body: GenerationBody, starting: Awaitable[Started]) -> Response:
    started = await _or_refusal(starting)
    if body.stream:
        return EventStream(started, bool(body.stream_options.include_usage))
    try:
        return await whole_response(started)
    except Exception as error:
        raise errors.failure(error) from None


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail).response(error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid(error).response()
    return errors.failure(error).response()


def _invalid(error: RequestValidationError) -> ApiError:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']}")
    if len(first["loc"]) == 1 and first["type"] == "value_error":
        return ApiError(400, str(first["ctx"]["error"]))
    if len(first["loc"]) == 1:
        return ApiError(
            400, 'the body must be a JSON object, with "Content-Type: application/json"'
        )
    field = str(first["loc"][1])[:80]
    if first["type"] == "extra_forbidden":
        return ApiError(
            400, f'"{field}" is not supported; leave it out', "unsupported_parameter", field
        )
    return ApiError(400, f'"{field}": {first["msg"]}', param=field)
