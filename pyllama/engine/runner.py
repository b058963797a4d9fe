"""The engine's thread: it plans, runs the step, and applies the outcome, until it is stopped."""

import queue
import threading
import time
from typing import cast

from pyllama._logging import logger
from pyllama.core.abort import Abort
from pyllama.core.context import Context
from pyllama.core.step import Feed
from pyllama.core.system import release_threads
from pyllama.engine.archive import Archive
from pyllama.engine.job import Cancelled, Job, LookedUp, Message, Submitted
from pyllama.engine.lookups import Lookups
from pyllama.engine.pacing import Pacer
from pyllama.engine.scheduler import Copy, Restore, Save, Scheduler, Share
from pyllama.engine.stats import Counters
from pyllama.errors import ContextFullError, Error, NativeError
from pyllama.generation.failure import twin_of
from pyllama.generation.stream import Producer

# Woken from idle, the engine pauses for a tenth of a step at a time while a burst comes in.
LONGEST_PAUSE, GATHER_ROUNDS = 0.002, 16
SPECULATIVE_BATCH = 16  # a larger batch gains nothing from drafts: it already fills the CPU

_log = logger.getChild("engine")


class Runner:
    def __init__(
        self,
        context: Context,
        n_ctx: int,
        seats: int,
        max_parked_bytes: int,
        archive: Archive | None,
        store_timeout: float,
    ) -> None:
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()  # a finalizer may put
        self.open: set[Job] = set()
        self.abort = Abort()
        self.producer = Producer()
        self.counters = Counters()
        self.parked_bytes = 0
        self.lookups = archive and Lookups(archive, self.inbox.put, store_timeout, n_ctx)
        self._memory = context.memory
        with context.model as model:
            can_cut = self._memory.can_truncate if model.sliding_window else None
            self.scheduler = Scheduler(n_ctx, seats, context.n_seq_max, can_cut, model.is_recurrent)
        self._max_parked_bytes = max_parked_bytes
        self._pacer = Pacer(context.n_ubatch)
        self._gather = LONGEST_PAUSE
        self._stopping = False
        self._context = context
        self._parcel = context.send()

    def run(self) -> None:
        self.producer.thread = threading.current_thread()
        with self._parcel.receive():
            idle = True
            while not self._stopping:
                try:
                    if idle:
                        self._wait_for_work()
                    self._read_inbox()
                    idle = not self._turn()
                except BaseException as error:
                    _log.exception("the engine failed, and ends the requests that it had")
                    self._end_all(error)
                self.producer.wake()
            self._end_all(None)
            self.producer.wake()
        if self.lookups:
            self.lookups.archive.flush()

    def _wait_for_work(self) -> None:
        # Never `get(timeout=...)`: SimpleQueue can let a short one pass, and wait for ever.
        release_threads()
        deadline = self.lookups.next_deadline() if self.lookups else None
        if deadline is None:
            self._handle(self.inbox.get())
        while deadline is not None and self.inbox.empty() and time.monotonic() < deadline:
            time.sleep(LONGEST_PAUSE)
        for _ in range(GATHER_ROUNDS):
            self._read_inbox()
            time.sleep(self._gather)
            if self.inbox.empty():
                break

    def _read_inbox(self) -> None:
        for _ in range(self.inbox.qsize()):  # not until it is empty, which a flood could prevent
            self._handle(self.inbox.get_nowait())

    def _handle(self, message: Message) -> None:
        match message:
            case None:
                self._stopping = True
            case Submitted(job):
                job.generation.start()
                self.scheduler.add(job)
                if job.generation.ending:
                    self._finish(job)
            case Cancelled(job) if job in self.scheduler.waiting or job in self.scheduler.running:
                self._finish(job)
            case LookedUp(job, state) if self.lookups:
                self.lookups.arrived(job, state)

    def _turn(self) -> bool:
        """Do one step's work, and say whether there was any."""
        scheduler = self.scheduler
        if self._stopping or not (scheduler.running or scheduler.waiting):
            return False
        started = time.monotonic()
        if self.lookups:
            self.lookups.expire(started)
            self.lookups.begin(cast("list[Job]", scheduler.upcoming()), started)
        streams = sum(job.streaming_since is not None for job in scheduler.running)
        budget = self._pacer.budget(streams, len(scheduler.running) + len(scheduler.waiting))
        edits, admitted = scheduler.arrange(started, budget)
        for edit in edits:
            self._edit(edit)
        for job in admitted:
            self._settle(cast("Job", job))
        shares = scheduler.batch(budget)
        if shares:
            self._step(shares, started)
        return bool(shares or scheduler.running)

    def _edit(self, edit: Copy | Save | Restore) -> None:
        memory = self._memory
        if isinstance(edit, Copy):
            memory.copy(*edit)
            return
        job = cast("Job", edit.request)
        if isinstance(edit, Save):
            room = self._max_parked_bytes - self.parked_bytes
            # The first size spares the copy, and the second counts the tokens too.
            if memory.size(edit.seq) <= room and (state := memory.save(edit.seq)).size <= room:
                job.state, job.parked_bytes = state, state.size
                self.parked_bytes += state.size
            else:  # it will be replayed
                job.saved_useful = job.saved_length = 0
        elif job.state:
            try:
                memory.restore(job.state, edit.seq)
                memory.remove(edit.seq, edit.length)
            except Error as error:
                assert self.lookups  # only a store's state can be refused
                self.lookups.archive.complain("holds a state that cannot be used", error)

    def _settle(self, job: Job) -> None:
        slot = self.scheduler.running[job]
        cached = self._memory.cached(slot.seq)
        if cached != len(slot.tokens) or job.state:
            self._memory.remove(slot.seq, cached)
            self.scheduler.settle(slot, job.tokens[:cached])
        self._drop_state(job)
        counters = self.counters
        if not job.counted:
            job.counted = True
            job.generation.cached = cached
            counters.prompt_tokens += len(job.tokens)
            counters.cached_tokens += cached
            counters.cache_hits += cached > 0

    def _drop_state(self, job: Job) -> None:
        self.parked_bytes -= job.parked_bytes
        job.state, job.parked_bytes = None, 0

    def _step(self, shares: list[Share], started: float) -> None:
        scheduler, counters = self.scheduler, self.counters
        draft_room = max(SPECULATIVE_BATCH // len(shares) - 1, 0)
        jobs = cast("list[Job]", [share.request for share in shares])
        feeds, streams, prompt_tokens = [], 0, 0
        for job, (_, size, limit) in zip(jobs, shares, strict=True):
            slot = scheduler.running[job]
            held = len(slot.tokens)
            if size == 1:
                streams += 1
            else:
                prompt_tokens += size
            if limit:
                feeds.append(job.generation.feed(slot.seq, held, limit, draft_room))
            else:
                feeds.append(Feed(job.tokens[held : held + size], slot.seq))
        try:
            results = iter(self._context.generate(feeds, self.abort))
        except Exception as error:
            self._recover(jobs, error)
            return

        now, generated, ended = time.monotonic(), 0, []
        for job, feed in zip(jobs, feeds, strict=True):
            if feed.sampler is None:
                scheduler.decoded(job, list(feed.tokens), False, now)
                continue
            drawn, generation = next(results), job.generation
            if len(job.tokens) == generation.prompt_length:
                counters.first_token_waits.append(now - job.submitted)
            scheduler.decoded(job, [*feed.tokens, *drawn.tokens[:-1]], True, now)
            generated -= len(job.tokens)
            generation.take(drawn)
            generated += len(job.tokens)
            if generation.ending:
                ended.append(job)
        counters.generated_tokens += generated
        counters.stepped(generated, now - started)
        self._pacer.measured(streams, prompt_tokens, now - started)
        self._gather = min((now - started) / 10, LONGEST_PAUSE)
        if not ended:
            return
        spoiled = any(isinstance(job.generation.ending, NativeError) for job in ended)
        for job in ended:
            self._finish(job)
        # After NaN logits the context drops every cache, and would replay each sequence into cells
        # of its own, while the scheduler went on counting them as shared.
        if spoiled:
            self._empty_cache()

    def _finish(self, job: Job) -> None:
        failed = isinstance(job.generation.ending, BaseException)
        slot = self.scheduler.running.get(job)
        self.scheduler.remove(job)
        self._drop_state(job)
        if self.lookups:
            self.lookups.abandon(job)
        self.counters.finished += 1
        self.counters.failed += failed
        self.open.discard(job)  # before the reader hears of it, and perhaps submits again
        job.generation.finish()
        if slot and failed:
            self._memory.remove(slot.seq)
            self.scheduler.settle(slot, [])
        elif slot and slot.tokens and job.key and self.lookups and not self._stopping:
            self.producer.wake()
            try:
                self.lookups.archive.write(job.key, self._memory.save(slot.seq))
            except Exception as error:  # out of memory or of threads, which must cost no answer
                self.lookups.archive.complain("cannot be given a conversation", error)

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        caches_lost = False
        for slot in self.scheduler.slots:
            cached = self._memory.cached(slot.seq)
            caches_lost |= cached < len(slot.tokens)
            self._memory.remove(slot.seq, cached)
            self.scheduler.settle(slot, slot.tokens[:cached])
        # A sequence that lost its cache, as a sliding window can to a wrong guess, may find no room
        # to be replayed if it had shared its cells. The next plan allows for that.
        if self.abort.is_set() or (caches_lost and isinstance(error, ContextFullError)):
            return
        _log.error("a step failed, and ends the %d requests in it: %r", len(jobs), error)
        for job in jobs:
            job.generation.ending = twin_of(error)
            self._finish(job)

    def _end_all(self, error: BaseException | None) -> None:
        """End every request that the scheduler has, and start again from an empty cache."""
        for job in cast("list[Job]", [*self.scheduler.running, *self.scheduler.waiting]):
            job.generation.ending = error and twin_of(error)
            self._finish(job)
        self._empty_cache()

    def _empty_cache(self) -> None:
        self._memory.clear()
        for slot in self.scheduler.slots:
            self.scheduler.settle(slot, [])
