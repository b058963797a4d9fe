"""`Embedder`, which embeds or ranks for any number of threads and event loops.

Callers tokenize before they queue. So a text that does not fit is refused before anything is
computed, and the embedder's thread never waits for anyone's tokenizing.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeAlias, Unpack

from pyllama._support.cancellation import call_with_hook
from pyllama._support.checks import Prompt, flag, instance
from pyllama._support.failures import copy_error
from pyllama._support.threads import Workers
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import Context
from pyllama.core.context.embeddings import EmbeddingTokenizer, Tokenized
from pyllama.core.context.settings import is_reranker
from pyllama.core.model.adapter import Adapters
from pyllama.core.model.model import Model, native_model
from pyllama.core.params import ContextParams
from pyllama.core.system import release_threads
from pyllama.embedder.runner import Runner, closed_error
from pyllama.embedder.schedule import Job, Rows, count_tokens
from pyllama.errors import AbortedError, BusyError, ClosedError
from pyllama.ownership import Unique

Tokenize: TypeAlias = Callable[[EmbeddingTokenizer], Tokenized]

# An `Abort` is only a flag, and wakes nobody, so a caller that gave one looks at it this often.
_ABORT_POLL_SECONDS = 0.01
# Up to these sizes, tokenizing on the event loop takes less time than handing it to a thread.
_FEW_TEXTS, _FEW_CHARACTERS = 16, 1024
_TOKENIZING_THREADS = 4


class EmbedderParams(ContextParams, total=False):
    n_ctx: int | None
    n_seq_max: int
    n_threads: int | None
    adapters: Adapters
    parallel_gpu: bool


class Work(NamedTuple):
    """What a call took. The seconds include the turns of other calls."""

    tokens: int
    started: float
    """When its first batch began, by `time.monotonic()`."""
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class Embedder(Unique):
    """Embeds or ranks for any threads and event loops, and computes their texts together.

    It takes the parameters of a `Context`. With a reranker it ranks, and otherwise it embeds.
    """

    def __init__(self, model: Model, **context_params: Unpack[EmbedderParams]) -> None:
        if context_params.get("embeddings") is False:
            raise ValueError("an Embedder always has embeddings=True; to generate, use an Engine")
        context_params["embeddings"] = True
        with instance("model", model, Model).share() as model:
            if context_params.get("pooling") is None and is_reranker(native_model(model)):
                context_params["pooling"] = "rank"
            with Context(model, **context_params) as context:
                self._start(context)

    def _start(self, context: Context) -> None:
        self._model, self._max_length = context.model, context.max_length
        self._runner = runner = Runner(context)
        self._tokenizing = Workers("pyllama-tokenize", _TOKENIZING_THREADS)
        # This thread's idle workers, if it has computed before, would slow the embedder's.
        release_threads()
        self._thread = threading.Thread(target=runner.run, name="pyllama-embedder", daemon=True)
        # The thread refers only to the runner, so an embedder that is dropped is still collected.
        weakref.finalize(self, runner.stop).atexit = False
        self._thread.start()

    @property
    def model(self) -> Model:
        """A new handle on the model, which works even if the one that was given is closed."""
        self._check_open()
        try:
            return self._model.share()
        except ClosedError:  # another thread has closed the embedder since the check
            raise closed_error() from None

    @property
    def max_length(self) -> int:
        """The most tokens in one text, or in a query together with one document."""
        return self._max_length

    @property
    def fault(self) -> BaseException | None:
        """The error that every call now fails with, as after a GPU's failure, or else None."""
        fault = self._runner.fault
        return None if fault is None else copy_error(fault)

    @property
    def closed(self) -> bool:
        return self._runner.stopping

    def embed(
        self,
        texts: Sequence[Prompt],
        normalize: bool = True,
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> Rows:
        """A row for each text, of unit length; with `pooling="none"`, a row for each token.

        With `truncate`, a text past `max_length` tokens loses its end, and is not refused.
        """
        tokenized = self._tokenize(self._for_embedding(texts, truncate), abort)
        return self._compute(tokenized, flag("normalize", normalize), abort)

    def rank(
        self,
        query: str | None,
        documents: Sequence[Prompt],
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> Rows:
        """The model's raw score for each document: higher is more relevant to the query.

        An encoder with several labels gives a row of them for each document. With `truncate`, a
        document that does not fit beside the query loses its end, and is not refused.
        """
        pairs = self._tokenize(self._for_ranking(query, documents, truncate), abort)
        return self._compute(pairs, False, abort)

    async def embed_async(
        self,
        texts: Sequence[Prompt],
        normalize: bool = True,
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> Rows:
        """`embed`, without blocking the event loop. Cancelling the task cancels the work."""
        tokenized = await self._tokenize_async(self._for_embedding(texts, truncate), abort, texts)
        rows, _ = await self._compute_async(tokenized, flag("normalize", normalize), abort)
        return rows

    async def rank_async(
        self,
        query: str | None,
        documents: Sequence[Prompt],
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> Rows:
        """`rank`, without blocking the event loop. Cancelling the task cancels the work."""
        tokenize = self._for_ranking(query, documents, truncate)
        pairs = await self._tokenize_async(tokenize, abort, documents, [query])
        scores, _ = await self._compute_async(pairs, False, abort)
        return scores

    def close(self) -> None:
        """Free the context. Calls that are under way raise `ClosedError`."""
        if self._stop():
            # A finalizer that closes the embedder can run on the embedder's own thread.
            if self._thread is not threading.current_thread():
                self._thread.join()
            self._model.close()

    async def aclose(self) -> None:
        """`close`, off the event loop. If the task is cancelled, the closing goes on without it."""
        if self._stop():
            await Workers("pyllama-close").run(self.close, must_run=True)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _for_embedding(self, texts: Sequence[Prompt], truncate: bool) -> Tokenize:
        self._check_can_wait()
        if self._runner.ranks:
            raise ValueError(
                "this model is a reranker, and gives no embeddings; call rank(), or use an embedder"
            )
        return partial(EmbeddingTokenizer.texts, texts=texts, truncate=flag("truncate", truncate))

    def _for_ranking(
        self, query: str | None, documents: Sequence[Prompt], truncate: bool
    ) -> Tokenize:
        self._check_can_wait()
        if not self._runner.ranks:
            raise ValueError(
                'this Embedder embeds; to rank, use a reranker, and pass pooling="rank" if its '
                "file names another pooling"
            )
        truncate = flag("truncate", truncate)
        return lambda tokenizer: tokenizer.pairs(query, documents, truncate)

    def _tokenize(self, tokenize: Tokenize, *aborts: Abort | None) -> Tokenized:
        """It stops before the next text if one of `aborts` is set, or the embedder is closed."""
        given = [instance("abort", each, Abort) for each in aborts if each is not None]

        def check() -> None:
            if self.closed:
                raise closed_error()
            for each in given:
                _check_not_aborted(each)

        return call_with_hook(check, partial(tokenize_with, self, tokenize))

    async def _tokenize_async(
        self, tokenize: Tokenize, abort: Abort | None, *lists: object
    ) -> Tokenized:
        """`lists` are the texts that `tokenize` reads, not yet checked."""
        if all(map(_is_little_text, lists)):
            return self._tokenize(tokenize, abort)
        abandoned = Abort()
        try:
            return await self._tokenizing.run(partial(self._tokenize, tokenize, abort, abandoned))
        finally:
            abandoned.set()  # stops the work if the task was cancelled

    def _compute(self, texts: Tokenized, normalize: bool, abort: Abort | None) -> Rows:
        runner, poll = self._runner, _poll_seconds(abort)
        ended = threading.Lock()  # this thread sleeps on it until the runner releases it
        ended.acquire()
        job = Job(texts, normalize, runner.batch_size, ended)
        try:
            runner.submit(job)
            while not ended.acquire(timeout=poll or -1):
                _check_not_aborted(abort)
        finally:
            runner.cancel(job)
        return _rows_of(job)

    async def _compute_async(
        self, texts: Tokenized, normalize: bool, abort: Abort | None
    ) -> tuple[Rows, Work]:
        import asyncio  # takes longer to import than the rest of pyllama

        runner, poll = self._runner, _poll_seconds(abort)
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        job = Job(texts, normalize, runner.batch_size, ended)
        try:
            runner.submit(job)
            while poll and not ended.done():
                _check_not_aborted(abort)
                await asyncio.wait([ended], timeout=poll)
            await ended
        finally:
            runner.cancel(job)
        return _rows_of(job), Work(count_tokens(texts), job.started, time.monotonic() - job.started)

    def _stop(self) -> bool:
        """Tell the embedder's thread to end. Return False if there is no thread to wait for."""
        if not self._runner.producer.can_be_waited_for():
            return False
        self._runner.stop()
        return True

    def _check_open(self) -> None:
        self._runner.producer.check_process("Embedder")
        if self._runner.stopping:
            raise closed_error()

    def _check_can_wait(self) -> None:
        self._check_open()
        if sys.is_finalizing():
            raise ClosedError("the interpreter is exiting, so this Embedder's thread has stopped")
        if self._thread is threading.current_thread():
            raise BusyError(
                "this is the Embedder's own thread, as in a log handler or a finalizer, and it "
                "would wait for itself; make the call on another thread"
            )


def _is_little_text(texts: object) -> bool:
    return (
        isinstance(texts, list | tuple)
        and len(texts) <= _FEW_TEXTS
        and all(isinstance(text, str) for text in texts)
        and sum(map(len, texts)) <= _FEW_CHARACTERS
    )


def _poll_seconds(abort: Abort | None) -> float | None:
    if abort is None:
        return None
    _check_not_aborted(abort)
    return _ABORT_POLL_SECONDS


def _check_not_aborted(abort: Abort | None) -> None:
    if abort is not None and abort.is_set():
        raise AbortedError("the call was stopped by its Abort; clear() that to use it again")


def _rows_of(job: Job) -> Rows:
    if isinstance(job.outcome, BaseException):
        raise copy_error(job.outcome)
    assert job.outcome is not None
    return job.outcome


def embedder_on(context: Context) -> Embedder:
    """An embedder that takes over a context, which was made with `embeddings=True`."""
    embedder = Embedder.__new__(Embedder)
    embedder._start(context)  # noqa: SLF001
    return embedder


def tokenize_with(embedder: Embedder, tokenize: Tokenize) -> Tokenized:
    """Call `tokenize` with the embedder's tokenizer, which is valid only during that call."""
    with embedder.model:  # so that a `close` on another thread does not free the vocabulary
        return tokenize(embedder._runner.tokenizer)  # noqa: SLF001


async def compute_timed(embedder: Embedder, texts: Tokenized) -> tuple[Rows, Work]:
    """For a server, which tokenizes on threads of its own, and logs what each request took."""
    normalize = not embedder._runner.ranks  # noqa: SLF001
    return await embedder._compute_async(texts, normalize, None)  # noqa: SLF001
