"""The engine's thread, which is the only one that touches the context and the scheduler.

Other threads put functions into its `inbox`, and it calls them between steps. For
`engine.submit([1, 2, 3], max_tokens=2)` on an idle engine, its loop goes round three times:

1. It sleeps on the inbox until `add(job)` arrives. The scheduler admits the job, and the step
   prefills the three tokens and samples one. `Generation.take` publishes that token.
2. The step decodes that token and samples the second, which is the last. `_finish` takes the job
   out of the scheduler and ends its stream. Its tokens stay cached for later requests.
3. There is nothing to schedule, so the next round begins by sleeping on the inbox again.

Each round ends by waking the readers that have something new.
"""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

from pyllama._support.failures import copy_error, detached
from pyllama._support.faults import lasting_fault
from pyllama._support.logs import logger
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import draft_counts
from pyllama.core.context.shared_cache import SharedContext
from pyllama.core.context.step import Feed
from pyllama.core.model.model import Model, native_model
from pyllama.core.sampling.sampler import Sampler
from pyllama.core.system import release_threads
from pyllama.engine.batching import Scheduled
from pyllama.engine.encoder import PictureEncoder
from pyllama.engine.job import CachedText, Job, JobState
from pyllama.engine.lookups import Lookups
from pyllama.engine.pacing import Pacer, likely_speed
from pyllama.engine.read_ahead import ReadAhead
from pyllama.engine.scheduler import Scheduler
from pyllama.engine.stats import Counters
from pyllama.engine.store_io import StoreIO
from pyllama.errors import ClosedError, ContextFullError
from pyllama.generation.result import Result
from pyllama.generation.stream import Producer

# Requests often come in a burst. So an engine that wakes from idle pauses before its first step,
# and again for as long as more requests arrive, to prefill them in one batch. A pause lasts a tenth
# of the latest step, within this many seconds.
LONGEST_PAUSE, MAX_PAUSES = 0.002, 16
# After this many requests in a row that each had the engine to themselves, it does not pause. A
# program that makes one short call after another would only lose time.
LONE_REQUESTS = 3
_POLL_SECONDS = 0.1

Returned = TypeVar("Returned")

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
        self.inbox = queue.SimpleQueue[Callable[[], object]]()  # its `put` is safe in a finalizer
        self.unfinished: set[Job] = set()
        """Every job whose reader has yet to hear of its end, even one still in the inbox."""
        self.abort = Abort()
        self.producer = Producer()
        self.counters = Counters()
        self.stopping = False
        self.fault: BaseException | None = None
        """Why the model cannot decode at all, for as long as that is so."""
        self.scheduler = scheduler
        self._cache, self._memory = scheduler.cache, scheduler.cache.memory
        self._store_io = store_io
        self._encoder = PictureEncoder(model, self.inbox.put, self._finish)
        speed = likely_speed(model.n_params, context.n_threads, native_model(model).on_gpu)
        self._pacer = Pacer(context.n_ubatch, speed)
        self.lookups = store_io and Lookups(
            store_io, self._cache, self._pacer, self.inbox.put, self._encoder.add, store_timeout
        )
        self.read_ahead = ReadAhead(
            model, self._cache, context.capacity.max_length, self.inbox.put, self._apply_adapters
        )
        self._pause, self._lone_requests = LONGEST_PAUSE, 0
        self._applied_fingerprint = bytes.fromhex(context.fingerprint)
        self._checked_for_fault = False  # once a step is enough, however many jobs fail in it
        self._model, self._context = model, context
        self._context_parcel = context.send()

    def run(self) -> None:
        self.producer.thread = threading.current_thread()
        error = None
        try:
            with self._context_parcel.receive():
                self._serve()
        except BaseException as fatal:
            error = fatal
            _log.exception("the engine cannot go on, and closes")
        finally:
            # A `submit` may be under way. It adds its job to `unfinished` and then reads
            # `stopping`, and we do the reverse. So either we see its job and end it, or it sees
            # the flag and raises. No reader is left waiting for a thread that has gone.
            self.stopping = True
            for job in self.unfinished.copy():
                self._end_stream(job, error)
            self.producer.wake()
        if self._store_io:
            self._store_io.flush()

    def stop(self) -> None:
        """Any thread or finalizer may call this. `add` and `cancel` go through the inbox."""
        self.stopping = True
        self.abort.set()
        self.read_ahead.interrupt.set()
        self.inbox.put(self.abort.set)  # any message will do, to wake the thread if it is idle

    def call(self, function: Callable[[], Returned]) -> Returned:
        """Have the engine's thread call a function between two steps, and wait for its result."""
        self.producer.check_not_self("wait for its Engine")
        outcome = Future[Returned]()

        def run() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(detached(error))

        self.inbox.put(run)
        while not wait([outcome], _POLL_SECONDS).done:  # a thread that stops reads no more messages
            if self.stopping:
                raise ClosedError("this Engine is closed; make a new one")
        return outcome.result()

    def add(self, job: Job) -> None:
        self.scheduler.add(job)  # first, so that `_finish_all` ends the job if the rest fails
        self._note_arrival()
        job.generation.start()
        job.generation.stopwatch.started = None  # until its first batch
        if job.generation.ended:  # as with max_tokens=0
            self._finish(job)
        elif self.lookups:
            self.lookups.add(job)  # which hands it on to the encoder
        else:
            self._encoder.add(job)

    def cancel(self, job: Job) -> None:
        scheduler = self.scheduler
        if job in scheduler.waiting or job in scheduler.paused or job in scheduler.running:
            self._finish(job)

    def _pause_for_reader(self, job: Job) -> None:
        self.scheduler.pause(job, time.monotonic())
        job.generation.stream.on_demand = partial(self.inbox.put, partial(self._resume, job))
        self._resume(job)  # in case the reader has asked just before we set that

    def _resume(self, job: Job) -> None:
        stream = job.generation.stream
        if job in self.scheduler.paused and stream.room_ahead > 0:
            stream.on_demand = None
            self.scheduler.resume(job)
            self._note_arrival()

    def _note_arrival(self) -> None:
        is_alone = len(self.unfinished) - len(self.scheduler.paused) == 1
        self._lone_requests = self._lone_requests + 1 if is_alone else 0

    def _serve(self) -> None:
        idle = True
        while not self.stopping:
            try:
                if idle and not self._read_ahead():
                    self._wait_for_work()
                self._read_inbox()
                idle = not self._step()
            except BaseException as error:
                _log.exception("the engine failed, and ends the requests that it had")
                self._finish_all(error)
            self.producer.wake()
        self._finish_all(None)

    def _read_ahead(self) -> bool:
        # `submit` adds its job and then sets the flag, and we do the reverse. So either we see the
        # job, or the flag stays set and ends our batch.
        self.read_ahead.interrupt.clear()
        if self.unfinished or self.stopping or not self.read_ahead.step():
            return False
        self.counters.cells_used = self._cache.used()
        return True

    def _wait_for_work(self) -> None:
        """Sleep until a message comes or a deadline passes, and let a burst arrive."""
        release_threads()
        deadline = min(each.next_deadline for each in (self.scheduler, self.lookups) if each)
        if deadline == math.inf:
            self.inbox.get()()
        else:
            # This polls because `SimpleQueue.get(timeout=...)` can miss a short timeout, and then
            # wait for ever.
            while self.inbox.empty() and time.monotonic() < deadline:
                time.sleep(LONGEST_PAUSE)
        for _ in range(MAX_PAUSES):
            self._read_inbox()
            if self._lone_requests <= LONE_REQUESTS:
                time.sleep(self._pause)
            if self.inbox.empty():
                break

    def _read_inbox(self) -> None:
        # Only the messages that are there now. In a flood the inbox might never become empty.
        for _ in range(self.inbox.qsize()):
            self.inbox.get_nowait()()

    def _step(self) -> bool:
        """Schedule a batch and run it. Return False if the engine has nothing to do."""
        scheduler = self.scheduler
        if self.stopping or not (scheduler.running or scheduler.waiting):
            return False
        started, self._checked_for_fault = time.monotonic(), False
        if self.lookups and scheduler.waiting:
            upcoming = scheduler.upcoming(
                lambda job: job.state is not JobState.WAITING_FOR_PICTURES
            )
            self.lookups.update(upcoming, started)
        streams = sum(job.slice_start is not None for job in scheduler.running)
        budget = self._pacer.budget(streams, scheduler.backlog())
        cells = self._cache.cells
        try:
            batch = scheduler.schedule(started, budget)
        except ContextFullError as error:  # a job that runs alone has outgrown the memory
            [job] = scheduler.running
            job.generation.run_out_of_room(error.with_traceback(None))
            self._finish(job)
            return True
        self._encoder.update()
        if self._cache.cells != cells:
            started = time.monotonic()  # or the pacer would take growing for a slow batch
        if batch:
            self._run_batch(batch, started)
            self._pacer.record_speed(sum(each.size for each in batch), time.monotonic() - started)
        return bool(batch or scheduler.running)

    def _apply_adapters(self, text: CachedText) -> None:
        if text.fingerprint != self._applied_fingerprint:
            self._applied_fingerprint = b""  # if the switch fails, no one knows what is applied
            self._context.switch_adapters(text.adapters)
            self._applied_fingerprint = text.fingerprint

    def _run_batch(self, batch: list[Scheduled], started: float) -> None:
        self._apply_adapters(batch[0].job)  # all the jobs of a batch have the same
        scoring = [each for each in batch if each.job.generation.scorer.unscored]
        if scoring:
            batch = [each for each in batch if each not in scoring]
            for each in scoring:
                self._score(each)
            started = time.monotonic()  # the pacer is told the time of the batch alone
        if batch:
            self._generate(batch, started)

    def _score(self, scheduled: Scheduled) -> None:
        """Prefill a part of a prompt by itself, since logits for every token take much memory."""
        job, size, _ = scheduled
        assert job.seq is not None
        try:
            job.generation.score(self._context, job.seq, self._cached(job), size, self.abort)
        except Exception as error:
            if not self.abort.is_set():
                self._finish(job, error)
            return
        if job.generation.ended:
            self._finish(job)

    def _generate(self, batch: list[Scheduled], started: float) -> None:
        """Decode the batch in one native step, and give each job the tokens sampled for it."""
        counters = self.counters
        feeds = [self._feed(each, len(batch)) for each in batch]
        try:
            results = self._context.generate(feeds, self.abort)
        except Exception as error:
            if not self.abort.is_set():
                _log.error("a step failed, and ends the %d requests in it: %r", len(batch), error)
                for each in batch:
                    self._finish(each.job, error)
            return

        now, generated = time.monotonic(), 0
        counters.drafted_tokens, counters.accepted_tokens = draft_counts(self._context)
        sampled = [each.job for each in batch if each.limit]
        for job, drawn in zip(sampled, results, strict=True):
            length, previous = len(job.tokens), job.generation.stopwatch.latest_token
            if previous is None:
                counters.record_first_token(now - job.submitted)
            elif drawn.tokens:
                counters.token_gaps.add(now - previous, len(drawn.tokens))
            job.generation.take(drawn)
            generated += len(job.tokens) - length
        if any(drawn.tokens for drawn in results):
            self.fault = None
        prefills = [each.size for each in batch if each.size > 1]
        counters.record_step(generated, sum(prefills), now - started)
        counters.cells_used = self._cache.used()
        self._pacer.record(len(batch) - len(prefills), sum(prefills), now - started)
        self._pause = min((now - started) / 10, LONGEST_PAUSE)
        for job in sampled:
            if job.generation.ended:
                self._finish(job)
            elif job.generation.stream.room_ahead <= 0:
                self._pause_for_reader(job)

    def _feed(self, scheduled: Scheduled, streams: int) -> Feed:
        job, size, limit = scheduled
        assert job.seq is not None
        cached = self._cached(job)
        if limit:
            return job.generation.feed(job.seq, cached, limit, streams)
        return Feed(job.tokens[cached : cached + size], job.seq)

    def _cached(self, job: Job) -> int:
        """Cut the job's sequence back to the tokens that are cached, and return their number.

        A sequence can lose its cache, as after a failed decode. The context would then replay all
        the lost tokens in the next step, past the prefill budget. Once they are removed, the
        scheduler has them prefilled in chunks like any prompt.
        """
        assert job.seq is not None
        cached = self._memory.cached(job.seq)
        if cached < self._memory.length(job.seq):
            self._memory.remove(job.seq, cached)
        if job.generation.cached_tokens is None:  # this is the job's first batch
            job.generation.cached_tokens = cached
            job.generation.stopwatch.started = time.monotonic()
            self.counters.record_prompt(len(job.tokens), cached)
        return cached

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        """Take a job out of the scheduler, end its stream, and store its text."""
        failed = error is not None or job.generation.error is not None
        is_running = job not in self.scheduler.waiting and job not in self.scheduler.paused
        seq = job.seq if is_running else None
        self.scheduler.remove(job)
        if seq is not None and failed:
            if not self._memory.cached(seq):
                self._cache.distrust(job)
            self._memory.remove(seq)
            # This comes first, because a reader that gets an error may read `Engine.fault` next.
            self._check_for_fault(seq)
            self.counters.cells_used = self._cache.used()
        self._end_stream(job, error)
        if seq is None or self.stopping:
            return
        if job.expects_next_turn and isinstance(result := job.generation.stream.outcome, Result):
            self.read_ahead.add(job, result)
        if self._store_io:
            self.producer.wake()  # so that the reader does not wait while the cache is copied
            self._cache.write(seq, is_named=job.conversation is not None)

    def _finish_all(self, error: BaseException | None) -> None:
        """End every job that the scheduler has, and start again from an empty cache."""
        for job in [*self.scheduler.running, *self.scheduler.waiting, *self.scheduler.paused]:
            self._finish(job, error)
        self._memory.clear()
        self.counters.cells_used = 0

    def _end_stream(self, job: Job, error: BaseException | None) -> None:
        """Give the reader its outcome. This avoids the scheduler and cache, which may be broken."""
        job.move_to(JobState.FINISHED)
        self._encoder.remove(job)
        if self.lookups:
            self.lookups.remove(job)
        if job not in self.unfinished:  # its `submit` raised, so it has no reader
            return
        if error is not None:
            job.generation.error = copy_error(error)
        self.counters.finished += 1
        self.counters.failed += job.generation.error is not None
        # A reader that hears of the end may submit again at once. If this job still had its place
        # in a full queue then, that request would be refused.
        self.unfinished.discard(job)
        job.generation.finish()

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
            with Sampler(self._model) as sampler:  # NaN logits show only when they are sampled
                [drawn] = self._context.generate([Feed(tokens, seq, sampler)], self.abort)
            if drawn.error is not None:
                raise drawn.error
        finally:
            self._memory.remove(seq)
