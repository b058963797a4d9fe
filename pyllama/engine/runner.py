"""The engine's thread: it plans, runs the step, and applies the outcome, until it is stopped."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from pyllama._support.failures import copy_error
from pyllama._support.logs import logger
from pyllama.core.context.abort import Abort
from pyllama.core.context.shared_cache import SharedContext
from pyllama.core.context.step import Feed
from pyllama.core.model.model import Model
from pyllama.core.sampling.sampler import Sampler
from pyllama.core.system import release_threads
from pyllama.engine.encoder import PictureEncoder
from pyllama.engine.faults import lasting_fault
from pyllama.engine.job import Job
from pyllama.engine.lookups import Lookups
from pyllama.engine.pacing import Pacer
from pyllama.engine.scheduler import Scheduled, Scheduler
from pyllama.engine.stats import Counters
from pyllama.engine.store_io import StoreIO
from pyllama.generation.stream import Producer

# Woken from idle, the engine pauses for a tenth of a step at a time while a burst comes in.
LONGEST_PAUSE, GATHER_ROUNDS = 0.002, 16
SPECULATIVE_BATCH = 16  # a larger batch gains nothing from drafts: it already fills the CPU

_log = logger.getChild("engine")


class Runner:
    def __init__(
        self,
        context: SharedContext,
        model: Model,
        scheduler: Scheduler,
        store_io: StoreIO | None,
        store_timeout: float,
    ) -> None:
        self.inbox = queue.SimpleQueue[Callable[[], object]]()  # a finalizer may put
        self.open: set[Job] = set()
        self.abort = Abort()
        self.producer = Producer()
        self.counters = Counters()
        self.scheduler, self._cache, self._memory = (
            scheduler,
            scheduler.cache,
            scheduler.cache.memory,
        )
        cells = scheduler.cache.cells
        self.lookups = store_io and Lookups(store_io, self.inbox.put, store_timeout, cells)
        self._encoder = PictureEncoder(model, self.inbox.put, self._encoded)
        self._weights = bytes.fromhex(context.fingerprint)  # of the adapters that are applied
        self._pacer = Pacer(context.n_ubatch)
        self._gather = LONGEST_PAUSE
        self.stopping = False
        self.fault: BaseException | None = None
        """Why the model cannot decode at all, for as long as that is so."""
        self._checked_for_fault = False  # in this step, where many requests may fail together
        self._model, self._context = model, context
        self._parcel = context.send()

    def run(self) -> None:
        self.producer.thread = threading.current_thread()
        error = None
        try:
            with self._parcel.receive():
                self._serve()
        except BaseException as fatal:
            error = fatal
            _log.exception("the engine cannot go on, and closes")
        finally:
            # Set before `open` is read: a submit either is in there, or sees this and raises.
            self.stopping = True
            for job in self.open.copy():
                self._end(job, error)
            self.producer.wake()
        if self.lookups:
            self.lookups.store_io.flush()

    def _serve(self) -> None:
        idle = True
        while not self.stopping:
            try:
                if idle:
                    self._wait_for_work()
                self._read_inbox()
                idle = not self._step()
            except BaseException as error:
                _log.exception("the engine failed, and ends the requests that it had")
                self._end_all(error)
            self.producer.wake()
        self._end_all(None)

    def _wait_for_work(self) -> None:
        # Never `get(timeout=...)`: SimpleQueue can let a short one pass, and wait for ever.
        release_threads()
        deadline = self.lookups.next_deadline if self.lookups and self.scheduler.waiting else None
        if deadline is None:
            self.inbox.get()()
        while deadline is not None and self.inbox.empty() and time.monotonic() < deadline:
            time.sleep(LONGEST_PAUSE)
        for _ in range(GATHER_ROUNDS):
            self._read_inbox()
            time.sleep(self._gather)
            if self.inbox.empty():
                break

    def _read_inbox(self) -> None:
        for _ in range(self.inbox.qsize()):  # not until it is empty, which a flood could prevent
            self.inbox.get_nowait()()

    def add(self, job: Job) -> None:
        self.scheduler.add(job)  # first, so that it is ended should the rest fail
        job.ready = job.ready or job.key in self._cache.resident()
        job.generation.start()
        self._encoder.add(job)
        if job.generation.ended:
            self._finish(job)

    def _encoded(self, job: Job, error: BaseException | None) -> None:
        if error is not None:
            self._finish(job, error)

    def cancel(self, job: Job) -> None:
        if job in self.scheduler.waiting or job in self.scheduler.running:
            self._finish(job)

    def stop(self) -> None:
        """The one method for any thread, and for a finalizer. Others go through the inbox."""
        self.stopping = True
        self.abort.set()
        self.inbox.put(self.abort.set)  # anything that wakes it

    def _step(self) -> bool:
        """Schedule a batch and run it, and say whether there was any work."""
        scheduler = self.scheduler
        if self.stopping or not (scheduler.running or scheduler.waiting):
            return False
        started, self._checked_for_fault = time.monotonic(), False
        if self.lookups and scheduler.waiting:
            upcoming = scheduler.head(
                job for job in scheduler.waiting if not job.encoding or not job.ready
            )
            self.lookups.update(upcoming, self._cache.resident(), started)
        self._encoder.update()
        streams = sum(job.streaming_since is not None for job in scheduler.running)
        prompts = len(scheduler.running) + len(scheduler.waiting)
        budget = self._pacer.budget(streams, prompts, scheduler.backlog())
        if batch := scheduler.schedule(started, budget):
            self._run(batch, started)
        return bool(batch or scheduler.running)

    def _held(self, job: Job) -> int:
        """How many of a job's tokens its sequence has."""
        assert job.seq is not None
        cached = self._memory.cached(job.seq)
        if cached < self._memory.length(job.seq):  # or the context would replay it all at once
            self._memory.remove(job.seq, cached)
        if not job.counted:
            job.counted, job.generation.cached = True, cached
            self.counters.admitted(len(job.tokens), cached)
        return cached

    def _score(self, scheduled: Scheduled) -> None:
        """Decode a part of a prompt alone, as logits for every token take much room."""
        job, size, _ = scheduled
        assert job.seq is not None
        try:
            job.generation.score(self._context, job.seq, self._held(job), size, self.abort)
        except Exception as error:
            if not self.abort.is_set():
                self._finish(job, error)
            return
        job.unscored = job.generation.unscored
        if job.generation.ended:
            self._finish(job)

    def _feed(self, scheduled: Scheduled, draft_room: int) -> Feed:
        job, size, limit = scheduled
        assert job.seq is not None
        cached = self._held(job)
        if limit:
            return job.generation.feed(job.seq, cached, limit, draft_room)
        return Feed(job.tokens[cached : cached + size], job.seq)

    def _run(self, batch: list[Scheduled], started: float) -> None:
        first = batch[0].job
        if first.weights != self._weights and (adapters := first.adapters):
            self._weights = b""  # unknown, should this fail
            self._context.switch_adapters(adapters)
            self._weights = first.weights
        scoring = [each for each in batch if each.job.unscored]
        batch = [each for each in batch if not each.job.unscored]
        for each in scoring:
            self._score(each)
        if batch:
            self._generate(batch, time.monotonic() if scoring else started)

    def _generate(self, batch: list[Scheduled], started: float) -> None:
        draft_room, counters = max(SPECULATIVE_BATCH // len(batch) - 1, 0), self.counters
        feeds = [self._feed(each, draft_room) for each in batch]
        try:
            results = self._context.generate(feeds, self.abort)
        except Exception as error:
            if not self.abort.is_set():
                _log.error("a step failed, and ends the %d requests in it: %r", len(batch), error)
                for each in batch:
                    self._finish(each.job, error)
            return

        now, generated = time.monotonic(), 0
        sampled = [each.job for each in batch if each.limit]
        for job, drawn in zip(sampled, results, strict=True):
            if len(job.tokens) == job.generation.prompt_length:
                counters.first_token_waits.append(now - job.submitted)
            generated -= len(job.tokens)
            job.generation.take(drawn)
            generated += len(job.tokens)
        if any(drawn.tokens for drawn in results):
            self.fault = None
        counters.stepped(generated, now - started)
        counters.cells_used = self._cache.used()
        prompts = [each.size for each in batch if each.size > 1]
        self._pacer.measured(len(batch) - len(prompts), sum(prompts), now - started)
        self._gather = min((now - started) / 10, LONGEST_PAUSE)
        for job in sampled:
            if job.generation.ended:
                self._finish(job)

    def _end(self, job: Job, error: BaseException | None = None) -> None:
        """Tell the reader. It touches neither scheduler nor cache, which may be what failed."""
        if job not in self.open:
            return
        if error is not None:
            job.generation.error = copy_error(error)
        self._encoder.remove(job)
        job.ready = True  # so that its conversation is not read any more
        self.counters.finished += 1
        self.counters.failed += job.generation.error is not None
        self.open.discard(job)  # before the reader hears of it, and perhaps submits again
        job.generation.finish()

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        failed = error is not None or job.generation.error is not None
        seq = None if job in self.scheduler.waiting else job.seq
        self.scheduler.remove(job)
        if seq is not None and failed:
            self._memory.remove(seq)
            self._check_for_fault(seq)  # before the reader hears, and asks whether all is well
            self.counters.cells_used = self._cache.used()
        self._end(job, error)
        if seq is None or not job.key or self.stopping or not self._memory.cached(seq):
            return
        assert self.lookups
        self.producer.wake()
        try:
            self.lookups.store_io.write(job.key, self._memory.save_under(job.weights, seq))
        except Exception as error:  # out of memory or of threads, which must cost no answer
            self.lookups.store_io.warn("cannot be given a conversation", error)

    def _check_for_fault(self, seq: int) -> None:
        """See whether the model still works, in the empty sequence that a failed request left."""
        if self._checked_for_fault or self.stopping:
            return
        self._checked_for_fault = True
        fault = lasting_fault(partial(self._decode_trial, seq))
        if fault is not None and self.fault is None:
            _log.error("the model cannot decode any more: %r", fault)
        self.fault = fault

    def _decode_trial(self, seq: int, text: str) -> None:
        tokens = self._model.tokenize(text, add_special=False)[-1:] or [0]
        try:
            with Sampler(self._model) as sampler:  # it is the sampler that finds a NaN
                [drawn] = self._context.generate([Feed(tokens, seq, sampler)], self.abort)
            if drawn.error is not None:
                raise drawn.error
        finally:
            self._memory.remove(seq)

    def _end_all(self, error: BaseException | None) -> None:
        """End every request that the scheduler has, and start again from an empty cache."""
        for job in [*self.scheduler.running, *self.scheduler.waiting]:
            self._finish(job, error)
        self._memory.clear()
        self.counters.cells_used = 0
