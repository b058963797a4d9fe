"""The ASGI application: its models, its middleware, and the routes that tell of its state."""

from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, TypedDict

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from pyllama import Context, Embedder, Engine, Sampling
from pyllama._support.checks import instance, known_names
from pyllama.protocols import errors
from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.models import model_list, model_object
from pyllama.server.body_reader import MAX_BODY_BYTES
from pyllama.server.health import Health
from pyllama.server.metrics import EngineCollector, request_durations
from pyllama.server.middleware import LimitRequests, RefuseWebPages, RequireKey
from pyllama.server.preparation import Preparer
from pyllama.server.request_log import LogRequests
from pyllama.server.responses import error_response, json_response
from pyllama.server.retrieval import ServedEmbedder, ServedReranker
from pyllama.server.routes import add_body_routes, served
from pyllama.server.shutdown import Shutdown
from pyllama.server.web_pages import WebPageGuard

_ERRORS: dict[int | str, dict[str, Any]] = {
    kind: {"description": "The protocol's error object", "content": {"application/json": {}}}
    for kind in ("4XX", "5XX")
}


class RequestDefaults(TypedDict, total=False):
    """Arguments of `Engine.chat`, for requests that leave them out."""

    max_tokens: int | None
    stop: Sequence[str]
    reasoning_effort: str | None
    reasoning_budget: int | None
    template_variables: Mapping[str, Any] | None


def create_app(
    engine: Engine | None = None,
    *,
    embedder: Embedder | Context | None = None,
    reranker: Embedder | Context | None = None,
    name: str | None = None,
    sampling: Sampling | None = None,
    defaults: RequestDefaults | None = None,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] = (),
    max_requests: int = 1024,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """An ASGI application that speaks OpenAI's and Anthropic's APIs, to run or to mount.

    An `Engine` or an `Embedder` stays yours to use and to close, and a `Context` is taken over.
    `name` is what the engine's model is called. `sampling` has the defaults of its requests, in
    place of those that the model's file recommends, and `defaults` has the others. Without an
    `api_key`, it refuses web pages that are not from `cors_origins`, and on loopback a public name
    not in `allowed_hosts`.
    """
    if engine is None and embedder is None and reranker is None:
        raise ValueError("there is nothing to serve; give an engine, an embedder or a reranker")
    for argument, value, kind in (
        ("engine", engine, Engine),
        ("sampling", sampling, Sampling),
        ("defaults", defaults, dict),
        ("api_key", api_key, str),
    ):
        if value is not None:
            instance(argument, value, kind)
    for argument, source in (("embedder", embedder), ("reranker", reranker)):
        if not isinstance(source, Embedder | Context | None):
            raise TypeError(f"{argument} must be an Embedder, not {type(source).__name__}")
    known_names("defaults", defaults or {}, RequestDefaults.__annotations__)
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("the API key is empty, or has white space around it")
    for argument, values in (("cors_origins", cors_origins), ("allowed_hosts", allowed_hosts)):
        if isinstance(values, str):
            raise TypeError(f"{argument} must be a list; put a single one in a list")
    if min(max_requests, max_body_bytes) < 1:
        raise ValueError("max_requests and max_body_bytes must be at least 1")

    version = metadata.version("pyllama-ffi")
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(
        title="pyllama", version=version, docs_url=None, redoc_url=None, responses=_ERRORS
    )
    app.state.shutdown = shutdown = Shutdown()
    app.state.preparer = preparer = Preparer(is_closing=lambda: shutdown.is_overdue)
    registry, listed = CollectorRegistry(), []
    service = None
    if engine:
        service = Service(engine, name, vars(sampling) if sampling else None, **defaults or {})
        service.check_defaults()
        listed.append(model_object(service.name, service.model, engine.max_length))
        registry.register(EngineCollector(engine))
    for source in filter(None, (embedder, reranker)):
        with source.model as model:
            listed.append(model_object(model.path.stem, model, source.max_length))
    embedding = ServedEmbedder(embedder, preparer) if embedder else None
    ranking = ServedReranker(reranker, preparer) if reranker else None
    add_body_routes(app, service, embedding, ranking)
    # A Ray replica's health check uses this too.
    app.state.health = Health(engine, [each for each in (embedding, ranking) if each])
    _add_information_routes(app, app.state.health, listed, registry)
    for error in (ApiError, HTTPException):
        app.add_exception_handler(error, _error_response)

    # The middleware that is added last sees a request first.
    app.add_middleware(LimitRequests, max_requests=max_requests, max_body_bytes=max_body_bytes)
    app.add_middleware(shutdown.middleware)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    else:
        app.add_middleware(RefuseWebPages, guard=WebPageGuard(cors_origins, allowed_hosts))
    if cors_origins:
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, **allowed)
    paths = {route.path for route in app.routes if isinstance(route, Route)}
    app.add_middleware(LogRequests, paths=paths, durations=request_durations(registry))
    return app


def _add_information_routes(
    app: FastAPI, health: Health, objects: list[Json], registry: CollectorRegistry
) -> None:
    listed: dict[str, Json] = {}
    for each in objects:
        listed.setdefault(each["id"], each)  # one file may serve as two of the models

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(model_list(list(listed.values())))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(served(listed.get(name), f"model {name!r:.80}"))

    @app.get("/health", name="health")
    async def check_health() -> Response:
        await health.check()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(
            request.scope, ApiError(error.status_code, error.detail), error.headers
        )
    return error_response(request.scope, errors.failure(error))
