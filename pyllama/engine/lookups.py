"""Holding jobs back while the store is searched for their prompts.

A job waits about as long as computing what it lacks would take, and no longer than the engine's
`store_timeout`. Then it goes on without the store.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial

from pyllama._support.prefix import common_prefix
from pyllama.core.context.pages import Saved
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.engine.cache import MIN_TOKENS, CacheManager
from pyllama.engine.job import Job, JobState
from pyllama.engine.pacing import Pacer
from pyllama.engine.store_io import READERS, StoreIO
from pyllama.engine.stored import Wanted

# However quick the model is, a store that has not been late gets this many seconds. On a busy
# machine it can take that long for its thread just to get a turn.
GRACE_SECONDS = 0.25


class Lookups:
    """Ends each job's WAITING_FOR_STORE: with a hit in `job.fetched`, a miss, or a timeout.

    Only the engine's thread uses it. The store's threads report back through `post`, which has the
    engine's thread call a function. `done` is called with each job that is WAITING again.
    """

    def __init__(
        self,
        store_io: StoreIO,
        cache: CacheManager,
        pacer: Pacer,
        post: Callable[[Callable[[], None]], object],
        done: Callable[[Job], object],
        timeout: float,
    ) -> None:
        self.hits = self.misses = 0
        self._store_io, self._cache, self._post, self._done = store_io, cache, post, done
        self._timeout, self._pacer = timeout, pacer
        self._deadlines: dict[Job, float] = {}  # of the jobs that wait for a read
        self._overdue: set[Job] = set()  # those that have gone on, though their read has not ended
        self._is_late = False  # whether the latest read to end or time out took too long

    @property
    def next_deadline(self) -> float | None:
        """When `update` must be called next, even if the engine is otherwise idle."""
        return min(self._deadlines.values(), default=None)

    def add(self, job: Job) -> None:
        """Take on a WAITING job. One that has little to gain from the store is done at once."""
        if _has_much_to_gain(job, self._cache.at_hand(job)):
            job.move_to(JobState.WAITING_FOR_STORE)
        else:
            self._done(job)

    def remove(self, job: Job) -> None:
        self._deadlines.pop(job, None)

    def update(self, upcoming: Iterable[Job], now: float) -> None:
        """Start reads for the jobs at the front of the queue, and time out those that are late."""
        tokens = 0
        for job in upcoming:
            if tokens > 2 * self._cache.cells:
                break  # or a long queue would fill memory with what was read for it
            if job.state is JobState.WAITING_FOR_STORE and job not in self._deadlines:
                self._read(job, now)
            if job.fetched or job in self._deadlines:
                tokens += len(job.tokens)
        for job in [job for job, deadline in self._deadlines.items() if deadline <= now]:
            self._overdue.add(job)
            self._is_late = True
            self.misses += 1
            self._end_wait(job)
            self._store_io.warn("is slow", "a prompt is decoded rather than wait for it")

    def _read(self, job: Job, now: float) -> None:
        at_hand = self._cache.at_hand(job)  # others may have computed more since it was added
        if not _has_much_to_gain(job, at_hand):
            return self._end_wait(job)
        if len(self._overdue) >= READERS:  # every reader thread is stuck, so no read could start
            self.misses += 1
            return self._end_wait(job)
        patience = (job.reusable - at_hand) / self._pacer.prefill_speed
        if self._is_late:
            # This counts the job's time in the queue. Otherwise each job of a long queue would in
            # turn wait for a store that is down.
            self._deadlines[job] = job.submitted + min(patience, self._timeout)
        else:
            self._deadlines[job] = now + min(max(patience, GRACE_SECONDS), self._timeout)
        tokens = job.tokens[: job.reusable]
        wanted = Wanted(
            self._store_io.text(job.scope, tokens),
            self._cache.parking.contents(job.scope, tokens),
            at_hand,
            self._cache.max_cells,
            lambda: job.state is JobState.WAITING_FOR_STORE,
        )
        self._store_io.read(
            partial(self._fetch, job, tokens, wanted),
            lambda saved: self._post(partial(self._arrived, job, saved, time.monotonic() - now)),
        )

    def _fetch(self, job: Job, tokens: list[int], wanted: Wanted) -> Saved:
        """This runs on a reader's thread."""
        prefixes = self._store_io.prefixes
        saved = prefixes.read(wanted)
        # An entry under a name is from before there were salts, so it is not a salted request's.
        is_unsalted = job.scope == job.fingerprint
        if job.conversation is None or not is_unsalted or not wanted.go_on():
            return saved
        if len(tokens) - saved.length < MIN_TOKENS and saved:
            return saved
        fingerprint = Fingerprint(job.fingerprint, job.adapters.sampled_fingerprint)
        if state := prefixes.read_named(job.conversation, fingerprint):
            length = common_prefix(stored := state.tokens, tokens)
            if length > max(saved.length, wanted.at_hand) and len(stored) <= wanted.max_cells:
                return Saved(length, matched=length, state=state)
        return saved

    def _arrived(self, job: Job, saved: Saved, seconds: float) -> None:
        self._overdue.discard(job)
        is_waiting = job in self._deadlines
        if is_waiting or seconds < GRACE_SECONDS:
            self._is_late = False
        if is_waiting:
            self.hits += bool(saved)
            self.misses += not saved
            self._cache.add_fetched(job, saved)
            self._end_wait(job)

    def _end_wait(self, job: Job) -> None:
        self.remove(job)
        job.move_to(JobState.WAITING)
        self._done(job)
        # `update` does not count a job that waits for its pictures, so that must hold no pages.
        if job.state is JobState.WAITING_FOR_PICTURES and not job.fetched.state:
            job.fetched = Saved(matched=job.fetched.matched)


def _has_much_to_gain(job: Job, at_hand: int) -> bool:
    """To name a conversation asks for the store, however short it is, unless most is at hand."""
    missing = job.reusable - at_hand
    return missing >= MIN_TOKENS or (job.conversation is not None and missing > at_hand)
