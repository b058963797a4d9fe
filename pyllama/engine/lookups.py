"""Holding jobs back while the store is searched for their prompts.

A job waits about as long as computing what it lacks would take, and no longer than the engine's
`store_timeout`. Then it goes on without the store.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
# Reading stops after this share of the time, so that what has been read is in time to be used.
_READING_SHARE = 0.8
_TRIPS = 16  # about as many as a lookup takes


@dataclass
class _Lookup:
    """One job's lookup. It waits in a queue until a reader's thread calls `begin`."""

    patience: float
    """The seconds that it may take from then."""
    deadline: float
    began: float | None = None
    stop_at: float = math.inf
    is_over: bool = False
    """Whether its job has stopped waiting."""

    def begin(self) -> None:
        now = time.monotonic()
        self.deadline = min(self.deadline, now + self.patience)
        self.began, self.stop_at = now, now + (self.deadline - now) * _READING_SHARE

    def may_go_on(self) -> bool:
        return not self.is_over and time.monotonic() < self.stop_at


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
        self._waiting: dict[Job, _Lookup] = {}
        self._overdue: set[Job] = set()  # those that have gone on, though their read has not ended
        self._encoding: set[Job] = set()  # those that hold pages, and wait for their pictures
        self._is_late = False  # whether the latest lookup took too long

    @property
    def next_deadline(self) -> float:
        """When `update` must be called next, even if the engine is otherwise idle."""
        return min((each.deadline for each in self._waiting.values()), default=math.inf)

    def add(self, job: Job) -> None:
        """Take on a WAITING job. One that has little to gain from the store is done at once."""
        if _has_much_to_gain(job, self._cache.at_hand(job)):
            job.move_to(JobState.WAITING_FOR_STORE)
        else:
            self._done(job)

    def remove(self, job: Job) -> None:
        if lookup := self._waiting.pop(job, None):
            lookup.is_over = True
        self._encoding.discard(job)

    def update(self, upcoming: Iterable[Job], now: float) -> None:
        """Start reads for the jobs at the front of the queue, and time out those that are late."""
        tokens = 0
        for job in upcoming:
            if tokens > 2 * self._cache.cells:
                break  # or a long queue would fill memory with what was read for it
            if job.state is JobState.WAITING_FOR_STORE and job not in self._waiting:
                self._start(job, now)
            if job.fetched or job in self._waiting:
                tokens += len(job.tokens)
        for job, lookup in list(self._waiting.items()):  # those that have begun come first
            if lookup.deadline <= now or len(self._overdue) >= READERS:
                if lookup.began is not None:
                    self._overdue.add(job)
                    self._note_lateness(True)
                self.misses += 1
                self._end_wait(job)

    def _start(self, job: Job, now: float) -> None:
        at_hand = self._cache.at_hand(job)  # others may have computed more since it was added
        if not _has_much_to_gain(job, at_hand):
            return self._end_wait(job)
        if len(self._overdue) >= READERS:  # every reader thread is stuck, so no read could start
            self.misses += 1
            return self._end_wait(job)
        patience = (job.reusable - at_hand) / self._pacer.prefill_speed
        if self._is_late:
            # Its time in the queue counts too. Otherwise each job of a long queue would in turn
            # wait for a store that is down.
            patience -= now - job.submitted
        else:
            patience = max(patience, GRACE_SECONDS)
        patience = min(patience, self._timeout)
        # Waiting for a reader is like waiting for the prompts ahead, which an urgent job does not.
        in_a_hurry = job.is_urgent or self._is_late
        lookup = _Lookup(patience, now + (patience if in_a_hurry else self._timeout))
        self._waiting[job] = lookup
        tokens = job.tokens[: job.reusable]
        parked = self._cache.parking.contents(job.scope, tokens)

        text, max_cells = self._store_io.text(job.scope, tokens), self._cache.max_cells
        wanted = Wanted(text, parked, at_hand, max_cells, lookup.may_go_on)
        self._store_io.read(
            partial(self._fetch, job, lookup, wanted),
            lambda saved: self._post(partial(self._arrived, job, lookup, saved, time.monotonic())),
        )

    def _fetch(self, job: Job, lookup: _Lookup, wanted: Wanted) -> Saved:
        """This runs on a reader's thread.

        Even with no time left it makes one trip, which shows whether a late store has recovered.
        """
        if lookup.is_over and self._store_io.has_backlog:
            return Saved()
        lookup.begin()
        prefixes, length = self._store_io.prefixes, len(wanted.text.ids)
        saved = prefixes.read(wanted)
        # An entry under a name is from before there were salts, so it is not a salted request's.
        is_unsalted = job.scope == job.fingerprint
        is_enough = saved and length - saved.length < MIN_TOKENS
        if job.conversation is None or not is_unsalted or is_enough or not wanted.go_on():
            return saved
        fingerprint = Fingerprint(job.fingerprint, job.adapters.sampled_fingerprint)
        if state := prefixes.read_named(job.conversation, fingerprint):
            shared = common_prefix(stored := state.tokens, job.tokens[:length])
            if shared > max(saved.length, wanted.at_hand) and len(stored) <= wanted.max_cells:
                return Saved(shared, matched=shared, state=state)
        return saved

    def _arrived(self, job: Job, lookup: _Lookup, saved: Saved, now: float) -> None:
        self._overdue.discard(job)
        if lookup.began is not None:
            is_quick = now - lookup.began < GRACE_SECONDS / _TRIPS  # even if it had no time at all
            self._note_lateness(now >= lookup.stop_at and not is_quick)
        self._cache.parking.add(job.scope, job.tokens, saved)  # if it is too late, for the next
        if job in self._waiting:
            self.hits += bool(saved)
            self.misses += not saved
            job.fetched = saved  # there may have been no room to park it
            self._end_wait(job)

    def _note_lateness(self, is_late: bool) -> None:
        if is_late and not self._is_late:
            self._store_io.warn("is slow", "prompts are decoded rather than wait for it")
        self._is_late = is_late

    def _end_wait(self, job: Job) -> None:
        self.remove(job)
        job.move_to(JobState.WAITING)
        self._done(job)
        if job.fetched and job.state is JobState.WAITING_FOR_PICTURES:
            # `update` does not see such jobs, so what they hold has a limit of its own.
            self._encoding = {each for each in self._encoding if each.fetched}
            if sum(len(each.tokens) for each in self._encoding) > 2 * self._cache.cells:
                job.fetched = Saved()
            else:
                self._encoding.add(job)


def _has_much_to_gain(job: Job, at_hand: int) -> bool:
    """To name a conversation asks for the store, however short it is, unless most is at hand."""
    missing = job.reusable - at_hand
    return missing >= MIN_TOKENS or (job.conversation is not None and missing > at_hand)
