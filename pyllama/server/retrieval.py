"""Embeddings and reranking, each on a context that requests take turns with."""

import abc
import base64
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from pyllama import Abort, Context, Mutex
from pyllama.engine.faults import lasting_fault
from pyllama.server.bodies import MAX_INPUTS, EmbeddingBody, RerankBody
from pyllama.server.errors import ApiError, json_response
from pyllama.server.openai_format import Json

Body = TypeVar("Body")


class _OnContext(abc.ABC):
    def __init__(self, context: Context) -> None:
        self.name = context.model.path.stem
        self.fault: BaseException | None = None
        self._mutex = Mutex(context)

    async def try_again(self) -> None:
        await self._mutex.run(self._check_for_fault)

    @abc.abstractmethod
    def _compute_trial(self, context: Context, text: str) -> object: ...

    def _check_for_fault(self, context: Context) -> None:
        self.fault = lasting_fault(partial(self._compute_trial, context))

    async def _answer(self, work: Callable[[Context, Body, Abort], Json], body: Body) -> Response:
        def respond(context: Context) -> Response:
            context.performance(reset=True)
            try:
                fields = work(context, body, abort)
            except Exception:
                self._check_for_fault(context)
                raise
            self.fault = None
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
        _check_input(body.input)
        return await self._answer(_embed, body)

    def _compute_trial(self, context: Context, text: str) -> object:
        return context.embed([text])


class Reranker(_OnContext):
    def __init__(self, context: Context) -> None:
        if context.rank("", []).ndim != 1:
            raise ValueError(
                "a reranker must give one score for a document; this has several labels"
            )
        super().__init__(context)

    async def answer(self, body: RerankBody) -> Response:
        return await self._answer(_rank, body)

    def _compute_trial(self, context: Context, text: str) -> object:
        return context.rank(text, [text])


def _check_input(given: object) -> None:
    items = given if isinstance(given, list) else [given]
    kinds = {*map(type, items[:MAX_INPUTS])}
    if isinstance(given, list) and kinds & {int, list}:
        # Clients make them with OpenAI's tokenizer, and nothing in the ids shows that.
        raise ApiError(
            400,
            '"input" must be text, not token ids, which mean something else to each model. '
            "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings",
            param="input",
        )
    if kinds != {str}:
        raise ApiError(400, '"input" must be a text or a list of texts, not empty', param="input")
    if len(items) > MAX_INPUTS:
        raise ValueError(f'"input" has {len(items)} items, past the limit of {MAX_INPUTS}')


def _embed(context: Context, body: EmbeddingBody, abort: Abort) -> Json:
    def written(row: NDArray[np.float32]) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return row.tolist()

    texts = [body.input] if isinstance(body.input, str) else body.input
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
