"""The embedder and the reranker: each is one context, which requests use in turn."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response

from pyllama import Abort, Context, Mutex
from pyllama.engine.faults import lasting_fault
from pyllama.protocols.json_text import Json
from pyllama.protocols.retrieval import EmbeddingBody, RerankBody
from pyllama.server.responses import json_response


class _SharedContext(abc.ABC):
    def __init__(self, context: Context) -> None:
        self.name = context.model.path.stem
        self.fault: BaseException | None = None
        self._mutex = Mutex(context)

    async def try_again(self) -> None:
        await self._mutex.run(self._check_for_fault)

    @abc.abstractmethod
    def _compute_trial(self, context: Context, text: str) -> object:
        """Run the model on a trivial text, to see whether it fails on everything."""

    def _check_for_fault(self, context: Context) -> None:
        self.fault = lasting_fault(partial(self._compute_trial, context))

    async def _answer(
        self, compute: Callable[[Context, Abort], Any], write: Callable[[Any, str, int], Json]
    ) -> Response:
        """`write` is given what was computed, the model's name and the number of tokens."""

        def respond(context: Context) -> Response:
            context.performance(reset=True)
            try:
                computed = compute(context, abort)
            except Exception:
                self._check_for_fault(context)
                raise
            self.fault = None
            counts = context.performance()
            tokens = counts.prompt_tokens + counts.generated_tokens
            return json_response(write(computed, self.name, tokens))

        abort = Abort()
        try:
            return await self._mutex.run(respond)
        finally:
            abort.set()  # if the work is still running, then the client has left


class Embedder(_SharedContext):
    def __init__(self, context: Context) -> None:
        rows, self._width = context.embed([[0, 0]]).shape
        if rows != 1:
            raise ValueError('an embedder must give one vector for a text; its pooling is "none"')
        super().__init__(context)

    async def answer(self, body: EmbeddingBody) -> Response:
        texts = body.texts(self._width)

        def embed(context: Context, abort: Abort) -> object:
            return context.embed(texts, abort=abort, truncate=body.truncate)

        return await self._answer(embed, body.answer)

    def _compute_trial(self, context: Context, text: str) -> object:
        return context.embed([text])


class Reranker(_SharedContext):
    def __init__(self, context: Context) -> None:
        if context.rank("", []).ndim != 1:
            raise ValueError(
                "a reranker must give one score for a document; this has several labels"
            )
        super().__init__(context)

    async def answer(self, body: RerankBody) -> Response:
        def rank(context: Context, abort: Abort) -> object:
            return context.rank(body.query, body.texts(), abort, truncate=body.truncate).tolist()

        return await self._answer(rank, body.answer)

    def _compute_trial(self, context: Context, text: str) -> object:
        return context.rank(text, [text])
