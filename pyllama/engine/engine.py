"""Many users on one loaded model."""

import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, Unpack

from pyllama._support.block import holding
from pyllama._support.cancellation import cancellation_point
from pyllama._support.checks import Prompt, instance, integer, number
from pyllama._support.failures import copy_error
from pyllama._support.no_effect import warn_no_effect
from pyllama._support.threads import Workers
from pyllama.chat.options import Chat, ChatOptions, Messages
from pyllama.core.context.footprint import Footprint
from pyllama.core.context.native import check_micro_batch
from pyllama.core.context.pages import Saved
from pyllama.core.context.shared_cache import SharedCache, SharedContext
from pyllama.core.context.state import State
from pyllama.core.media.chunks import chunk_around
from pyllama.core.model.adapter import Adapters, AdapterSet
from pyllama.core.model.model import Model
from pyllama.core.params import ComputeParams, with_checkpoints
from pyllama.core.sampling.sampling import Sampling
from pyllama.core.system import release_threads
from pyllama.engine.cache import CacheManager
from pyllama.engine.job import CachedText, Job
from pyllama.engine.layout import choose_layout
from pyllama.engine.runner import Runner
from pyllama.engine.scheduler import Scheduler
from pyllama.engine.stats import Counters, EngineStats
from pyllama.engine.store_io import StoreIO
from pyllama.errors import ClosedError, ContextFullError, OverloadedError
from pyllama.generation.completion import Completion
from pyllama.generation.fitting import prepare_to_fit
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest, Request, chat_of
from pyllama.generation.speculation.speculator import Speculate, Speculator
from pyllama.ownership import Unique
from pyllama.stores import Store

_LAYOUT_PARAMS = ("n_seq_max", "kv_unified", "swa_full")


class EngineParams(ComputeParams, total=False):
    adapters: Adapters
    parallel_gpu: bool


class Engine(Unique):
    """Serves requests from any threads and event loops, decoding them together in one context.

    `n_ctx` is the budget of tokens that all sequences share, and `max_sequences` run at once.
    With no `n_ctx`, the cache grows as requests need it. `max_length` limits each request.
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
        max_length: int | None = None,
        speculate: Speculate = True,
        max_parked_bytes: int | None = None,
        store_timeout: float = 5.0,
        **context_params: Unpack[EngineParams],
    ) -> None:
        layout = choose_layout(instance("model", model, Model), n_ctx, max_sequences)
        self._max_unfinished = layout.max_running + integer("max_queued", max_queued)
        longest = sys.maxsize if max_length is None else integer("max_length", max_length, 2)
        self._speculator = Speculator(speculate, model)
        if max_parked_bytes is not None:
            max_parked_bytes = integer("max_parked_bytes", max_parked_bytes, 0, sys.maxsize)
        store_timeout = number("store_timeout", store_timeout, 0, 3600)
        if store is not None and not isinstance(store, Store):
            raise TypeError(f"store must have get, put and delete methods, unlike {store!r:.80}")
        if fixed := [name for name in _LAYOUT_PARAMS if name in context_params]:
            raise TypeError(f"an Engine chooses {fixed[0]} itself; set max_sequences and n_ctx")

        params = with_checkpoints(context_params)
        params.update(
            n_seq_max=layout.sequences,
            n_threads=n_threads,
            kv_unified=True,
            swa_full=layout.swa_full,
        )
        with SharedContext(model, n_ctx, layout.max_running, params) as context:
            if not context.can_generate:
                raise ValueError(
                    "an Engine needs a model that generates text with no encoder; use a Session "
                    "for T5, and a Context with embeddings=True to embed or rank"
                )
            self._capacity = capacity = context.capacity
            # `n_ctx` is for all requests together, so it does not ask for longer ones.
            longest = min(longest, capacity.trained_length or sys.maxsize)
            if longest < capacity.max_length:
                capacity.max_length = longest
                capacity.max_length_was_given = longest == max_length
            self._speculator.attach(context, layout.max_running, params)
            self._model = context.model
            self._adapters = AdapterSet(self._model, context.adapters)
            self._n_ubatch = context.n_ubatch
            memory, self._store_io = SharedCache(context), None
            self._needs_snapshots = memory.needs_snapshots
            if store is not None:
                # Without flash attention the values are transposed, which a layout does not tell.
                transposed = bytes([params.get("flash_attn") is False])
                self._store_io = StoreIO(
                    store, memory.layout() + transposed, memory.needs_snapshots
                )
            cache = CacheManager(
                memory, context, layout.sequences - 1, max_parked_bytes, self._store_io
            )
            scheduler = Scheduler(cache, layout.max_running)
            runner = Runner(context, self._model, scheduler, self._store_io, store_timeout)
        self._runner = runner
        # This thread computes no more, and its idle worker threads would slow the engine's.
        release_threads()
        # Without a lock, two threads could both find the last place in the queue, and take it.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=runner.run, name="pyllama-engine", daemon=True)
        # The thread refers only to the runner, so an engine that is dropped is still collected.
        weakref.finalize(self, runner.stop).atexit = False
        self._thread.start()

    @property
    def n_ctx(self) -> int:
        """The most tokens of all requests together. `stats().cells` is what is allocated."""
        return self._capacity.max_cells

    @property
    def max_length(self) -> int:
        """The most tokens of one request, with its answer: `n_ctx`, up to the trained length."""
        return self._capacity.max_length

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
        cache_salt: str | None = None,
        max_ahead: int | None = None,
    ) -> Completion:
        """Queue a request, without waiting for the model. `sampling=None` is greedy.

        The prompt is the whole conversation, and its longest cached prefix is found by content.
        Requests with different `cache_salt` share no cache. One that names a `conversation` uses
        the store however short it is. Of a prompt longer than `max_input_tokens`, the end and any
        BOS are kept. `adapters` take the place of the engine's own, for this request. With
        `max_ahead`, it pauses when it is that many tokens ahead of its reader.
        """
        request = Request(
            prompt, max_tokens, sampling, stop, conversation, max_input_tokens, adapters, cache_salt
        )
        return self._start(request, max_ahead)

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
        adapters: Adapters | None = None,
        cache_salt: str | None = None,
        max_ahead: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Queue a request for the assistant's next message.

        `options` are those of docs/chat.md, such as `tools`, `response_format` and `drop_oldest`.
        """
        chat = chat_of(self.chat, messages, options)
        request = Request(
            chat, max_tokens, sampling, stop, conversation, None, adapters, cache_salt
        )
        return self._start(request, max_ahead)

    def save(self, prompt: Prompt) -> State | None:
        """The longest start of the prompt that is in the context now, or None if there is none.

        Just after a request with no salt or adapters, that is all but its last token.
        """
        self._check_open()
        text = self._own_text(self._model.prompt_tokens(prompt))
        return self._runner.call(partial(self._runner.scheduler.cache.save, text))

    def restore(self, state: State) -> None:
        """Add a state of any engine, session or context to the prefix cache, and wait for that."""
        self._check_open()
        tokens = instance("state", state, State).tokens
        if len(tokens) > self.max_length:
            problem = f"the state has {len(tokens)} tokens, and a request gets {self.max_length}"
            error = ContextFullError(problem, ["save a shorter one"], ["n_ctx"])
            raise self._capacity.explain(error)
        # A prompt must leave room for an answer, so no request could use a full state's last token.
        usable, _ = chunk_around(tokens, min(len(tokens), self.max_length - 1))
        text = self._own_text(tokens[:usable])
        cache = self._runner.scheduler.cache

        def is_missing() -> bool:
            cache.memory.check(state, text.adapters)
            return cache.at_hand(text) < len(text.tokens)

        if self._runner.call(is_missing):
            # As a request, it waits its turn for room, and leaves its sequence in the context.
            prepared = PreparedRequest(Request(text.tokens, 1), tuple(text.tokens))
            job = self._make_job(prepared, object(), time.monotonic())
            job.fetched = Saved(job.reusable, matched=job.reusable, state=state)
            self._enqueue(job).result()

    def _own_text(self, tokens: list[int]) -> CachedText:
        return CachedText(tokens, self._adapters, self._adapters.fingerprint)

    def _start(self, request: Request, max_ahead: int | None) -> Completion:
        ahead = sys.maxsize if max_ahead is None else integer("max_ahead", max_ahead, 1)
        [completion] = self._start_group([request], object(), time.monotonic(), False, ahead)
        return completion

    def _start_group(
        self,
        requests: Sequence[Request],
        group: object,
        submitted: float,
        reads_ahead: bool,
        max_ahead: int = sys.maxsize,
    ) -> list[Completion]:
        self._check_capacity()  # so that an overloaded engine spends no time on tokenizing
        jobs = []
        try:
            jobs = [self._make_job(each, group, submitted) for each in self._prepare(requests)]
            for job in jobs[:1]:  # the others are its choices, and would add nothing
                job.expects_next_turn = reads_ahead
                job.generation.stream.max_ahead = max_ahead
                self._note_system_prompt(job)
            return [self._enqueue(job) for job in jobs]
        except BaseException as error:
            for job in jobs:  # a traceback that is kept, as after a Ctrl-C, would keep them going
                job.generation.stream.cancel()
            if isinstance(error, ClosedError):
                self._check_open()  # so that it names the engine, and not its handle on the model
            raise

    def _prepare(self, requests: Sequence[Request]) -> Iterator[PreparedRequest]:
        """The choices of one prompt follow each other, and it is rendered once for all of them."""
        prepared = None
        for request in requests:
            cancellation_point()
            if prepared and request.is_choice_of(prepared.request):
                yield replace(prepared, request=request)
            else:
                yield (prepared := prepare_to_fit(request, self._model, self._capacity))

    def _make_job(self, prepared: PreparedRequest, group: object, submitted: float) -> Job:
        runner, request = self._runner, prepared.request
        adapters = self._adapters
        if request.adapters is not None:
            adapters = AdapterSet(self._model, request.adapters)
        if request.conversation is not None and not self._store_io:
            warn_no_effect("conversation", "on an Engine with no store")
        generation = Generation(
            self._model, prepared, self.max_length, runner.producer, self._speculator, runner.abort
        )
        generation.stopwatch.submitted = submitted
        check_micro_batch(generation.media, self._n_ubatch)
        return Job(generation, adapters, group, request.cache_salt, request.conversation)

    def _note_system_prompt(self, job: Job) -> None:
        """Without a snapshot where it ends, the next chat could not use it."""
        chat = job.generation.prepared.request.input
        if isinstance(chat, Chat) and self._needs_snapshots:
            from pyllama.chat.format import shared_start  # Jinja is slow to import

            job.likely_branch = shared_start(self._model, chat, job.tokens)

    def _enqueue(self, job: Job) -> Completion:
        runner, stream = self._runner, job.generation.stream
        completion = Completion(stream, self)
        try:
            with holding(self._lock):
                self._check_capacity()
                runner.unfinished.add(job)
            runner.read_ahead.interrupt.set()
            stream.on_cancel = partial(runner.inbox.put, partial(runner.cancel, job))
            runner.inbox.put(partial(runner.add, job))
            # The engine may have closed since the check above, and its thread may have ended all
            # the jobs that it could see, just before this one was added. No one would ever end it.
            self._check_open()
        except BaseException:  # after a Ctrl-C too, the job must give its place back
            runner.unfinished.discard(job)
            completion.cancel()
            raise
        return completion

    def stats(self) -> EngineStats:
        runner, scheduler = self._runner, self._runner.scheduler
        runner.producer.check_process("Engine")
        # The engine's thread goes on meanwhile, so this reads only lengths and counters. A job that
        # moves between two reads can be counted twice, which could make `queued` negative.
        running = len(scheduler.running)
        parked = scheduler.waiting.n_preempted + len(scheduler.paused)
        return runner.counters.stats(
            queued=max(len(runner.unfinished) - running - parked, 0),
            running=running,
            parked=parked,
            cells=self._capacity.cells,
            parked_bytes=scheduler.cache.parking.bytes,
            times_parked=scheduler.total_preemptions,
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

    def _stop(self) -> bool:
        """Tell the engine's thread to end. Return False if there is no thread to wait for."""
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

    def _check_capacity(self) -> None:
        self._check_open()
        if len(self._runner.unfinished) >= self._max_unfinished:
            raise OverloadedError(
                f"the engine has {self._max_unfinished} requests running or queued; "
                "try again later, or raise max_queued"
            )


class Sizes(NamedTuple):
    max_running: int
    footprint: Footprint
    draft_footprint: Footprint | None


def sizes_of(engine: Engine) -> Sizes:
    """For a server to say at start-up. The engine must stay open while they are used."""
    capacity, speculator = engine._capacity, engine._speculator  # noqa: SLF001
    running = engine._runner.scheduler.max_running  # noqa: SLF001
    return Sizes(running, capacity.footprint(capacity.cells), speculator.draft_footprint)


def has_store(engine: Engine) -> bool:
    return engine._store_io is not None  # noqa: SLF001


def counters_of(engine: Engine) -> Counters:
    """For the histograms, which `stats` leaves out."""
    return engine._runner.counters  # noqa: SLF001


def start_group(
    engine: Engine,
    requests: Sequence[Request],
    group: object = None,
    arrived: float | None = None,
    reads_ahead: bool = False,
) -> list[Completion]:
    """Start all the requests or none. Together they get the share of the engine that one user has.

    So do those of several calls with the same `group`, which is any object. Their wait counts
    from `arrived`, a `time.monotonic()`, if that is given. With `reads_ahead`, the engine prepares
    for a chat's next turn while it is idle.
    """
    group = object() if group is None else group
    arrived = arrived or time.monotonic()
    return engine._start_group(requests, group, arrived, reads_ahead)  # noqa: SLF001
