"""Embeddings and reranking, each on a context that requests take turns with."""

import base64
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from pyllama import Abort, Context, Mutex
from pyllama.server.bodies import MAX_INPUTS, EmbeddingBody, RerankBody, each_text
from pyllama.server.errors import json_response
from pyllama.server.openai_format import Json

Body = TypeVar("Body")


class _OnContext:
    def __init__(self, context: Context) -> None:
        self.name = context.model.path.stem
        self._mutex = Mutex(context)

    async def _answer(self, work: Callable[[Context, Body, Abort], Json], body: Body) -> Response:
        def respond(context: Context) -> Response:
            context.performance(reset=True)
            fields = work(context, body, abort)
            counts = context.performance()
            tokens = counts.prompt_tokens + counts.generated_tokens
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return json_response({"object": "list", "model": self.name, **fields, "usage": usage})

        abort = Abort()
        try:
            return await self._mutex.run(respond)
        finally:
            abort.set()  # if it is still running, its client has left


class Embedder(_OnContext):
    def __init__(self, context: Context) -> None:
        rows, self._width = context.embed([[0, 0]]).shape
        if rows != 1:
            raise ValueError('an embedder must give one vector for a text; its pooling is "none"')
        super().__init__(context)

    async def answer(self, body: EmbeddingBody) -> Response:
        if body.dimensions not in (None, self._width):
            raise ValueError(f'"dimensions" can only be {self._width} with this model')
        return await self._answer(_embed, body)


class Reranker(_OnContext):
    def __init__(self, context: Context) -> None:
        if context.rank("", []).ndim != 1:
            raise ValueError(
                "a reranker must give one score for a document; this has several labels"
            )
        super().__init__(context)

    async def answer(self, body: RerankBody) -> Response:
        return await self._answer(_rank, body)


def _embed(context: Context, body: EmbeddingBody, abort: Abort) -> Json:
    def written(row: NDArray[np.float32]) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return row.tolist()

    texts = each_text("input", body.input, MAX_INPUTS)
    rows = enumerate(context.embed(texts, abort=abort, truncate=body.truncate))
    return {"data": [{"object": "embedding", "index": n, "embedding": written(r)} for n, r in rows]}


def _rank(context: Context, body: RerankBody, abort: Abort) -> Json:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    scores = context.rank(body.query, texts, abort, truncate=body.truncate).tolist()
    results = []
    for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": scores[index], **document})
    return {"results": results}
