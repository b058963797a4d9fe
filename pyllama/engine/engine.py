"""Many users on one loaded model."""

import sys
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from pyllama._checks import Prompt, instance, integer, number
from pyllama._threads import Workers
from pyllama.core.context import Context
from pyllama.core.model import Model
from pyllama.core.params import MAX_SEQUENCES
from pyllama.core.sampling import Sampling
from pyllama.core.system import release_threads
from pyllama.engine.archive import Archive
from pyllama.engine.job import Cancelled, Job, Submitted
from pyllama.engine.runner import Runner
from pyllama.engine.stats import EngineStats
from pyllama.errors import ClosedError, ContextFullError, OverloadedError
from pyllama.generation.completion import Completion
from pyllama.generation.generation import Generation
from pyllama.generation.speculation import Drafter, speculation_for
from pyllama.ownership import Unique
from pyllama.stores import Store

DEFAULT_SEQUENCES = 64
DEFAULT_RECURRENT_SEQUENCES = 8  # each has a whole state of its own, used or not
_LAYOUT = ("n_seq_max", "kv_unified", "swa_full")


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
        speculate: bool | Drafter = False,
        max_parked_bytes: int = 1 << 30,
        store_timeout: float = 5.0,
        **context_params: Any,
    ) -> None:
        recurrent = instance("model", model, Model).is_recurrent
        if max_sequences is None:
            max_sequences = DEFAULT_RECURRENT_SEQUENCES if recurrent else DEFAULT_SEQUENCES
        seats = integer("max_sequences", max_sequences, 1, MAX_SEQUENCES)
        self._max_open = seats + integer("max_queued", max_queued)
        self._speculation = speculation_for(speculate, model)
        max_parked_bytes = integer("max_parked_bytes", max_parked_bytes, 0, sys.maxsize)
        store_timeout = number("store_timeout", store_timeout, 0, 3600)
        if store is not None and not isinstance(store, Store):
            raise TypeError(f"store must have get, put and delete methods, unlike {store!r:.80}")
        if fixed := [name for name in _LAYOUT if name in context_params]:
            raise TypeError(f"an Engine chooses {fixed[0]} itself; set max_sequences and n_ctx")

        # Spare sequences keep finished and parked conversations resident, and cost no cells.
        sequences = seats if recurrent else min(2 * seats, MAX_SEQUENCES)
        layout: dict[str, Any] = {"kv_unified": True, "swa_full": True}
        with Context(model, n_ctx, sequences, n_threads, **layout, **context_params) as context:
            if not context.can_generate:
                raise ValueError(
                    "an Engine needs a model that generates text, and embeddings=False"
                )
            self._n_ctx = min(n_ctx or context.n_ctx, context.n_ctx)
            self._max_length = min(self._n_ctx, context.max_length)
            self._model = context.model
            self._archive = None if store is None else Archive(store, context.fingerprint)
            runner = Runner(
                context, self._n_ctx, seats, max_parked_bytes, self._archive, store_timeout
            )
        self._runner = runner
        release_threads()  # from here on it is the engine's thread that computes
        self._closed = False
        self._lock = threading.RLock()  # so that two requests cannot both take the last place
        self._thread = threading.Thread(target=runner.run, name="pyllama-engine", daemon=True)
        weakref.finalize(self, runner.inbox.put, None).atexit = False
        self._thread.start()

    @property
    def n_ctx(self) -> int:
        return self._n_ctx

    @property
    def closed(self) -> bool:
        return self._closed

    def submit(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Iterable[str] | None = (),
        conversation: str | None = None,
        max_input_tokens: int | None = None,
    ) -> Completion:
        """Queue a request, without waiting for the model. `sampling=None` is greedy.

        The prompt is the whole conversation; `conversation` only names its entry in the store.
        Of a prompt longer than `max_input_tokens`, the end and any BOS are kept.
        """
        submitted, runner = time.monotonic(), self._runner
        self._check_has_room()
        key = None
        if conversation is not None:
            instance("conversation", conversation, str)
            key = self._archive.key(conversation) if self._archive else None
        try:
            tokens = self._prompt_tokens(prompt, max_input_tokens)
            generation = Generation(
                self._model,
                runner.producer,
                tokens,
                self._max_length,
                max_tokens,
                sampling,
                stop,
                self._speculation,
            )
        except ClosedError:
            self._check_open()  # to name the engine, and not its handle on the model
            raise
        job = Job(
            tokens,
            generation.max_length,
            ready=key is None,
            generation=generation,
            submitted=submitted,
            key=key,
        )
        completion = Completion(generation.stream, self)
        try:
            with self._lock:
                self._check_has_room()
                runner.open.add(job)
            generation.stream.on_cancel = partial(runner.inbox.put, Cancelled(job))
            runner.inbox.put(Submitted(job))
            self._check_open()  # or the order to stop may be ahead of it, and no one would end it
        except BaseException:  # a Ctrl-C too
            runner.open.discard(job)
            completion.cancel()
            raise
        return completion

    def stats(self) -> EngineStats:
        self._runner.producer.check_process("Engine")
        runner, archive = self._runner, self._archive
        scheduler, counters, lookups = runner.scheduler, runner.counters, runner.lookups
        running, parked = len(scheduler.running), scheduler.parked
        return EngineStats(
            queued=max(len(runner.open) - running - parked, 0),
            running=running,
            parked=parked,
            cells_used=scheduler.used,
            parked_bytes=runner.parked_bytes,
            finished=counters.finished,
            failed=counters.failed,
            times_parked=scheduler.times_parked,
            prompt_tokens=counters.prompt_tokens,
            cached_tokens=counters.cached_tokens,
            cache_hits=counters.cache_hits,
            generated_tokens=counters.generated_tokens,
            tokens_per_second=counters.rate(),
            time_to_first_token=counters.first_token_wait(0.5),
            time_to_first_token_p99=counters.first_token_wait(0.99),
            store_hits=lookups.hits if lookups else 0,
            store_misses=lookups.misses if lookups else 0,
            store_writes=archive.writes if archive else 0,
            store_errors=archive.errors if archive else 0,
        )

    def close(self) -> None:
        """End every open completion as cancelled, finish writing to the store, and free all."""
        if self._stop():
            self._thread.join()
            self._model.close()

    async def aclose(self) -> None:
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
        self._closed = True
        runner.inbox.put(None)
        runner.abort.set()
        return True

    def _prompt_tokens(self, prompt: Prompt, max_input_tokens: int | None) -> list[int]:
        if max_input_tokens is None:
            tokens = self._model.prompt_tokens(prompt, limit=self._max_length)
        else:
            most = integer("max_input_tokens", max_input_tokens, 1)
            tokens, bos = self._model.prompt_tokens(prompt), self._model.prompt_tokens("")
            start = len(bos) if tokens[:1] == bos else 0
            del tokens[start : max(len(tokens) - most + start, 0)]
        if not tokens:
            raise ValueError("the prompt is empty, so there is nothing to continue")
        if len(tokens) >= self._max_length:
            raise ContextFullError(
                f"the prompt has {len(tokens)} tokens, and it and its answer must fit in "
                f"{self._max_length}; shorten it, pass max_input_tokens, or raise n_ctx"
            )
        return tokens

    def _check_open(self) -> None:
        self._runner.producer.check_process("Engine")
        if self._closed:
            raise ClosedError("this Engine is closed; make a new one")

    def _check_has_room(self) -> None:
        self._check_open()
        if len(self._runner.open) >= self._max_open:
            raise OverloadedError(
                f"the engine has {self._max_open} requests running or queued; "
                "try again later, or raise max_queued"
            )
