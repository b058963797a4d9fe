"""The routes that take a JSON body, and what /openapi.json says of those bodies."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from pyllama import Completion
from pyllama.engine.engine import start_group
from pyllama.protocols import errors
from pyllama.protocols.bodies import Body, GenerationBody, QueryBody
from pyllama.protocols.endpoints import ENDPOINTS, QUERIES
from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import Exchange, Service
from pyllama.protocols.retrieval import RERANK_ENDPOINTS, EmbeddingBody, RerankBody
from pyllama.server.event_stream import EventStream
from pyllama.server.preparation import Preparer
from pyllama.server.record import record_of
from pyllama.server.responses import json_response, whole_response
from pyllama.server.retrieval import Answer, ServedEmbedder, ServedReranker

Value = TypeVar("Value")
SomeBody = TypeVar("SomeBody", bound=Body)

_EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_BODIES: list[type[Body]] = [EmbeddingBody, *{**ENDPOINTS, **QUERIES, **RERANK_ENDPOINTS}.values()]
_SCHEMA_PLACE = "#/components/schemas/{model}"


def add_body_routes(
    app: FastAPI,
    service: Service | None,
    embedder: ServedEmbedder | None,
    reranker: ServedReranker | None,
) -> None:
    """A route whose model is None answers 404."""
    for path, body in ENDPOINTS.items():
        _add_generation_route(app, path, body, service)
    for path, query in QUERIES.items():
        _add_query_route(app, path, query, service)
    _add_retrieval_routes(app, embedder, reranker)
    _add_body_schemas(app)


def _add_generation_route(
    app: FastAPI, path: str, kind: type[GenerationBody], service: Service | None
) -> None:
    @app.post(path, name=_route_name(path), responses=_EVENTS, openapi_extra=_takes(kind))
    async def generate(request: Request) -> Response:
        record = record_of(request.scope)
        body = await _read(request, kind)
        writer = served(service, "model that writes text")

        # Rendering a chat or compiling a schema would hold up every stream on the event loop. These
        # are two steps so that a stream has its protocol's keep-alive while the slower one waits.
        async def translate() -> Exchange:
            return await _prepare(request, partial(body.translate, writer))

        async def start(exchange: Exchange) -> list[Completion]:
            submit = partial(
                start_group,
                writer.engine,
                exchange.requests,
                arrived=record.arrived,
                reads_ahead=True,
            )
            completions = await _prepare(request, submit)
            record.completions, record.n = completions, exchange.n
            return completions

        if body.stream:
            return EventStream(translate, start, record.arrived)
        exchange = await translate()
        completions = await start(exchange)
        try:
            return await whole_response(exchange, completions)
        except Exception as error:
            raise errors.failure(error) from None


def _add_query_route(
    app: FastAPI, path: str, kind: type[QueryBody], service: Service | None
) -> None:
    def respond(body: QueryBody) -> Response:
        return json_response(body.answer(served(service, "model that writes text")))

    @app.post(path, name=_route_name(path), openapi_extra=_takes(kind))
    async def query(request: Request) -> Response:
        return await _prepare(request, partial(respond, await _read(request, kind)))


def _route_name(path: str) -> str:
    return re.sub("[/-]", "_", path.removeprefix("/v1").removeprefix("/"))


def _add_retrieval_routes(
    app: FastAPI, embedder: ServedEmbedder | None, reranker: ServedReranker | None
) -> None:
    @app.post("/v1/embeddings", openapi_extra=_takes(EmbeddingBody))
    async def embeddings(request: Request) -> Response:
        body = await _read(request, EmbeddingBody)
        return await _retrieved(request, served(embedder, "embedder").answer(body))

    for path, kind in RERANK_ENDPOINTS.items():
        _add_rerank_route(app, path, kind, reranker)


def _add_rerank_route(
    app: FastAPI, path: str, kind: type[RerankBody], reranker: ServedReranker | None
) -> None:
    @app.post(path, name=_route_name(path), openapi_extra=_takes(kind))
    async def rerank(request: Request) -> Response:
        body = await _read(request, kind)
        return await _retrieved(request, served(reranker, "reranker").answer(body))


async def _retrieved(request: Request, answering: Awaitable[Answer]) -> Response:
    answer = await _or_refusal(answering)
    record_of(request.scope).retrieval = answer.work
    return answer


async def _read(request: Request, kind: type[SomeBody]) -> SomeBody:
    """Parse the body on another thread. FastAPI would parse it on the event loop."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not re.fullmatch(r"application/(.+\+)?json", media_type):
        # A page of another site can make a browser post plain text unasked. Before it posts JSON,
        # the browser asks the server whether that site may.
        message = 'the body must be JSON, with "Content-Type: application/json"'
        raise ApiError(400, message, reason="wrong_content_type")
    return await _prepare(request, partial(kind.read, await request.body()))


async def _prepare(request: Request, function: Callable[[], Value]) -> Value:
    preparer: Preparer = request.app.state.preparer
    return await _or_refusal(preparer.run(function, len(await request.body())))


def _takes(kind: type[Body]) -> dict[str, Any]:
    """What /openapi.json says of a route's body."""
    schema = {"$ref": _SCHEMA_PLACE.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _add_body_schemas(app: FastAPI) -> None:
    """Put the schemas that `_takes` refers to into /openapi.json."""
    describe = app.openapi

    def with_schemas() -> dict[str, Any]:
        _, schemas = models_json_schema(
            [(kind, "validation") for kind in _BODIES], ref_template=_SCHEMA_PLACE
        )
        document = describe()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = with_schemas  # type: ignore[method-assign]


def served(value: Value | None, what: str) -> Value:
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
