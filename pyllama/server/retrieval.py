"""The embedder and the reranker, as the routes see them.

A request has three stages: it is tokenized, computed, and written as JSON. The second is the
`Embedder`'s, in turns with other requests. The other two run on the preparer's threads.
"""

from functools import partial

from starlette.responses import Response

from pyllama import Context, Embedder
from pyllama._support.faults import TRIAL_TEXTS
from pyllama.core.context.embeddings import EmbeddingTokenizer, Tokenized, probabilities
from pyllama.core.model.model import native_model
from pyllama.embedder.embedder import Tokenize, Work, compute_timed, embedder_on, tokenize_with
from pyllama.embedder.runner import closed_error
from pyllama.embedder.schedule import Rows
from pyllama.protocols.retrieval import EmbeddingBody, RerankBody
from pyllama.server.preparation import Preparer

_BYTES_PER_NUMBER = 20  # in JSON


class Answer(Response):
    """A reply, with what the model did for it."""

    media_type = "application/json"

    def __init__(self, text: str, work: Work) -> None:
        super().__init__(text)
        self.work = work


class _Served:
    def __init__(self, source: Embedder | Context, preparer: Preparer) -> None:
        self.embedder = source if isinstance(source, Embedder) else embedder_on(source)
        with self.embedder.model as model:
            self.name = model.path.stem
        self._preparer = preparer

    @property
    def fault(self) -> BaseException | None:
        return closed_error() if self.embedder.closed else self.embedder.fault

    async def try_again(self) -> None:
        texts = tokenize_with(self.embedder, lambda each: each.texts(TRIAL_TEXTS[:1], True))
        await compute_timed(self.embedder, texts)

    async def _compute(self, tokenize: Tokenize, size: int) -> tuple[Rows, Work]:
        """`size` is how many characters the texts have in all."""
        texts = await self._preparer.run(partial(tokenize_with, self.embedder, tokenize), size)
        return await compute_timed(self.embedder, texts)


class ServedEmbedder(_Served):
    def __init__(self, source: Embedder | Context, preparer: Preparer) -> None:
        rows, self._width = source.embed([[0, 0]]).shape
        if rows != 1:
            raise ValueError('an embedder must give one vector for a text; its pooling is "none"')
        super().__init__(source, preparer)

    async def answer(self, body: EmbeddingBody) -> Answer:
        texts = body.texts(self._width)
        tokenize = partial(EmbeddingTokenizer.texts, texts=texts, truncate=body.truncate)
        vectors, work = await self._compute(tokenize, sum(map(len, texts)))

        def write() -> Answer:
            return Answer(body.answer(vectors, self.name, work.tokens), work)

        return await self._preparer.run(write, vectors.size * _BYTES_PER_NUMBER)


class ServedReranker(_Served):
    def __init__(self, source: Embedder | Context, preparer: Preparer) -> None:
        if source.rank("", []).ndim != 1:
            raise ValueError(
                "a reranker must give one score for a document; this has several labels"
            )
        super().__init__(source, preparer)

    async def answer(self, body: RerankBody) -> Answer:
        size = len(body.query) + sum(map(len, body.texts))
        scores, work = await self._compute(partial(self._tokenize, body), size)

        def write() -> Answer:
            with self.embedder.model as model:
                native = native_model(model)
                shown = probabilities(native, scores) if body.GIVES_PROBABILITIES else scores
            return Answer(body.answer(shown.tolist(), self.name, work.tokens), work)

        return await self._preparer.run(write, size if body.return_documents else scores.size)

    def _tokenize(self, body: RerankBody, tokenizer: EmbeddingTokenizer) -> Tokenized:
        query = body.query
        if body.truncate and body.TRUNCATES_QUERY:
            query = tokenizer.start_of(query, self.embedder.max_length // 2)
        return tokenizer.pairs(query, body.texts, body.truncate, body.max_tokens_per_doc)
