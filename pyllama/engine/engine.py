"""Many users on one loaded model."""

import sys
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Self, Unpack

from pyllama._support.block import holding
from pyllama._support.checks import Prompt, instance, integer, number
from pyllama._support.failures import copy_error
from pyllama._support.no_effect import warn_no_effect
from pyllama._support.threads import Workers
from pyllama.chat.options import Chat, ChatOptions, Messages
from pyllama.core.context.native import check_micro_batch
from pyllama.core.context.shared_cache import SharedCache, SharedContext
from pyllama.core.context.trained_length import trained_length
from pyllama.core.model.adapter import Adapters, AdapterSet
from pyllama.core.model.model import Model, native_model
from pyllama.core.params import ComputeParams, with_checkpoints
from pyllama.core.sampling.sampling import Sampling
from pyllama.core.system import release_threads
from pyllama.engine.cache import CacheManager
from pyllama.engine.job import Job
from pyllama.engine.layout import choose_layout
from pyllama.engine.runner import Runner
from pyllama.engine.scheduler import Scheduler
from pyllama.engine.stats import EngineStats
from pyllama.engine.store_io import StoreIO, store_key
from pyllama.errors import ClosedError, ContextFullError, OverloadedError
from pyllama.generation.completion import Completion
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest, Request, prepare
from pyllama.generation.speculation.drafters import Speculate, Speculator
from pyllama.generation.stream import Stream
from pyllama.ownership import Unique
from pyllama.stores import Store

_LAYOUT = ("n_seq_max", "kv_unified", "swa_full")


class EngineParams(ComputeParams, total=False):
    adapters: Adapters
    parallel_gpu: bool


class Engine(Unique):
    """Serves requests from any threads and event loops, decoding them together in one context.

    `n_ctx` is the budget of tokens that all sequences share, and `max_sequences` run at once.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int | None = None,
        max_sequences: int | None = None,
        store: Store | None = None,
        max_queued: int = 4096,
        n_threads: int | None = None,
        *,
        speculate: Speculate = False,
        max_parked_bytes: int = 1 << 30,
        store_timeout: float = 5.0,
        **context_params: Unpack[EngineParams],
    ) -> None:
        layout = choose_layout(instance("model", model, Model), n_ctx, max_sequences)
        self._max_open = layout.max_running + integer("max_queued", max_queued)
        self._speculator = Speculator(speculate, model)
        max_parked_bytes = integer("max_parked_bytes", max_parked_bytes, 0, sys.maxsize)
        store_timeout = number("store_timeout", store_timeout, 0, 3600)
        if store is not None and not isinstance(store, Store):
            raise TypeError(f"store must have get, put and delete methods, unlike {store!r:.80}")
        if fixed := [name for name in _LAYOUT if name in context_params]:
            raise TypeError(f"an Engine chooses {fixed[0]} itself; set max_sequences and n_ctx")

        params = with_checkpoints(context_params)
        params.update(kv_unified=True, swa_full=layout.swa_full)
        with SharedContext(model, n_ctx, layout.sequences, n_threads, **params) as context:
            if not context.can_generate:
                raise ValueError(
                    "an Engine needs a model that generates text with no encoder; use a Session "
                    "for T5, and a Context with embeddings=True to embed or rank"
                )
            self._n_ctx = min(n_ctx or context.n_ctx, context.n_ctx)
            trained = trained_length(native_model(model), params)
            self._max_length = min(self._n_ctx, context.max_length, trained or self._n_ctx)
            self._speculator.attach(context, layout.max_running, params | {"n_threads": n_threads})
            self._model = context.model
            self._adapters = AdapterSet(self._model, context.adapters)
            self._n_ubatch = context.n_ubatch
            self._store_io = None if store is None else StoreIO(store)
            cache = CacheManager(
                SharedCache(context),
                self._n_ctx,
                layout.sequences,
                max_parked_bytes,
                self._store_io,
            )
            scheduler = Scheduler(cache, layout.max_running)
            runner = Runner(context, self._model, scheduler, self._store_io, store_timeout)
        self._runner = runner
        release_threads()  # from here on it is the engine's thread that computes
        self._lock = threading.RLock()  # so that two requests cannot both take the last place
        self._thread = threading.Thread(target=runner.run, name="pyllama-engine", daemon=True)
        weakref.finalize(self, runner.stop).atexit = False
        self._thread.start()

    @property
    def n_ctx(self) -> int:
        return self._n_ctx

    @property
    def max_length(self) -> int:
        """The most tokens of one request, with its answer: `n_ctx`, up to the trained length."""
        return self._max_length

    @property
    def fault(self) -> BaseException | None:
        """The error that every request now fails with, as after a GPU's failure, or else None.

        The failure of one request never sets it, and the next token that is generated clears it.
        """
        fault = self._runner.fault
        return None if fault is None else copy_error(fault)

    @property
    def model(self) -> Model:
        """A new handle on the model, which works even if the one that was given is closed."""
        self._check_open()
        return self._model.share()

    @property
    def closed(self) -> bool:
        return self._runner.stopping

    def submit(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
        max_input_tokens: int | None = None,
        *,
        adapters: Adapters | None = None,
    ) -> Completion:
        """Queue a request, without waiting for the model. `sampling=None` is greedy.

        The prompt is the whole conversation; `conversation` only names its entry in the store.
        Of a prompt longer than `max_input_tokens`, the end and any BOS are kept. `adapters`
        take the place of the engine's own, for this request.
        """
        request = Request(
            prompt, max_tokens, sampling, stop, conversation, max_input_tokens, adapters
        )
        return self._start(request)

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
        adapters: Adapters | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Queue a request for the assistant's next message.

        `options` are those of docs/chat.md, such as `tools`, `response_format` and `drop_oldest`.
        """
        chat = Chat(messages, **options)
        return self._start(Request(chat, max_tokens, sampling, stop, conversation, None, adapters))

    def _start(self, request: Request) -> Completion:
        submitted = time.monotonic()
        self._check_has_room()
        try:
            return self._enqueue(prepare(request, self._model, self._max_length), submitted)
        except ClosedError:
            self._check_open()  # so that the error names the engine, not its handle on the model
            raise
        except ContextFullError as error:
            if self._max_length == self._n_ctx:
                raise
            raise _past_trained_length(error) from None

    def _enqueue(self, prepared: PreparedRequest, submitted: float) -> Completion:
        runner, request, key = self._runner, prepared.request, None
        adapters = request.adapters
        applied = self._adapters if adapters is None else AdapterSet(self._model, adapters)
        if request.conversation is not None and self._store_io:
            key = store_key(applied.fingerprint, request.conversation)
        elif request.conversation is not None:
            warn_no_effect("conversation", "on an Engine with no store")
        stream = Stream(runner.producer)
        speculation = partial(self._speculator.for_completion, runner.abort)
        generation = Generation(self._model, prepared, stream, self._max_length, speculation)
        check_micro_batch(generation.media, self._n_ubatch)
        job = Job(generation, generation.tokens, generation.max_length, submitted, key, key is None)
        job.weights, job.unscored = applied.fingerprint, generation.unscored
        job.adapters = applied
        job.sampled_weights = applied.sampled_fingerprint
        completion = Completion(stream, self)
        try:
            with holding(self._lock):
                self._check_has_room()
                runner.open.add(job)
            stream.on_cancel = partial(runner.inbox.put, partial(runner.cancel, job))
            runner.inbox.put(partial(runner.add, job))
            self._check_open()  # or the order to stop may be ahead of it, and no one would end it
        except BaseException:  # a Ctrl-C too
            runner.open.discard(job)
            completion.cancel()
            raise
        return completion

    def stats(self) -> EngineStats:
        self._runner.producer.check_process("Engine")
        runner = self._runner
        scheduler = runner.scheduler
        running, parked = len(scheduler.running), scheduler.preempted
        return runner.counters.stats(
            queued=max(len(runner.open) - running - parked, 0),
            running=running,
            parked=parked,
            parked_bytes=scheduler.cache.swapped_bytes,
            times_parked=scheduler.preemptions,
            drafted_tokens=self._speculator.counts.drafted,
            accepted_tokens=self._speculator.counts.accepted,
            store_hits=runner.lookups.hits if runner.lookups else 0,
            store_misses=runner.lookups.misses if runner.lookups else 0,
            store_writes=self._store_io.writes if self._store_io else 0,
            store_errors=self._store_io.errors if self._store_io else 0,
        )

    def close(self) -> None:
        """End every open completion as cancelled, finish writing to the store, and free all."""
        if self._stop():
            self._thread.join()
            self._adapters.close()
            self._model.close()

    async def aclose(self) -> None:
        """`close`, off the event loop."""
        if self._stop():  # before the first await, where the task may be cancelled
            await Workers("pyllama-close").run(self.close)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _stop(self) -> bool:
        """Tell the engine's thread to end, and say whether it is there to be waited for."""
        runner = self._runner
        if not runner.producer.can_be_waited_for():
            return False
        runner.producer.check_not_self("close its Engine")
        runner.stop()
        return True

    def _check_open(self) -> None:
        self._runner.producer.check_process("Engine")
        if self._runner.stopping:
            raise ClosedError("this Engine is closed; make a new one")

    def _check_has_room(self) -> None:
        self._check_open()
        if len(self._runner.open) >= self._max_open:
            raise OverloadedError(
                f"the engine has {self._max_open} requests running or queued; "
                "try again later, or raise max_queued"
            )


def start_request(engine: Engine, request: Request) -> Completion:
    """What `submit` and `chat` do, for the protocols, which make their own `Request`."""
    return engine._start(request)  # noqa: SLF001


def _past_trained_length(error: ContextFullError) -> ContextFullError:
    """The same error for a limit that the model sets, where a larger `n_ctx` would not help."""
    return ContextFullError(
        f"{error.problem}, which is the length that the model was trained on",
        [*error.remedies, "use a model with a longer context"],
        [name for name in error.arguments if name != "n_ctx"],
    )
