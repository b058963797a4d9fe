"""Holding jobs back, for a bounded time, while their conversations are read from the store."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from pyllama._support.prefix import common_prefix
from pyllama.core.context.capacity import Capacity
from pyllama.core.context.state import State
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.engine.job import Job, JobState, SavedCache
from pyllama.engine.store_io import READERS, StoreIO


class Lookups:
    """Ends each job's WAITING_FOR_STORE: with a hit in `job.saved`, with a miss, or by a timeout.

    Only the engine's thread uses it. The store's threads report back through `post`, which has the
    engine's thread call a function. `done` is called with each job that is WAITING again.
    """

    def __init__(
        self,
        store_io: StoreIO,
        post: Callable[[Callable[[], None]], object],
        done: Callable[[Job], object],
        timeout: float,
        capacity: Capacity,
    ) -> None:
        self.hits = self.misses = 0
        self.next_deadline: float | None = None
        """When `update` must be called next, even if the engine is otherwise idle."""
        self._store_io, self._post, self._done = store_io, post, done
        self._timeout, self._capacity = timeout, capacity
        self._looked_up: set[Job] = set()  # a job's conversation is read once at most
        self._reading: set[Job] = set()  # those whose reads have not returned
        self._timed_out: set[Job] = set()  # those of `_reading` that have stopped waiting
        # Since when the store has been asked without catching up. A job's timeout runs from then,
        # or from its submission if that is later. If it ran from the job's own read, each job in a
        # long queue would in turn wait the whole timeout for a store that is down.
        self._behind_since = math.inf

    def update(self, upcoming: Iterable[Job], resident: set[str], now: float) -> None:
        """Start reads for the jobs at the front of the queue, and time out those that are late.

        `resident` has the keys of the conversations that are in the cache, which need no read.
        """
        tokens, deadlines = 0, []
        for job in upcoming:
            if tokens > 2 * self._capacity.cells:
                break  # or a long queue would fill memory with stored states
            tokens += len(job.tokens)
            if job.key is None or job.state is JobState.PREEMPTED:
                continue
            # This is asked at every step until the job is admitted. Its conversation may be
            # evicted while it waits, or be brought into the cache by another job.
            if job not in self._looked_up:
                if job.key not in resident:
                    self._read(job, job.key, now)
                elif job.state is JobState.WAITING_FOR_STORE:
                    self._end_wait(job)
            if job.state is JobState.WAITING_FOR_STORE:
                deadline = max(job.submitted, self._behind_since) + self._timeout
                if deadline > now:
                    deadlines.append(deadline)
                else:
                    self._timed_out.add(job)
                    self._miss(job)
                    self._store_io.warn("is slow", f"no answer in {self._timeout:g} seconds")
        self.next_deadline = min(deadlines, default=None)

    def remove(self, job: Job) -> None:
        self._looked_up.discard(job)

    def _read(self, job: Job, key: str, now: float) -> None:
        self._looked_up.add(job)
        if job.state is JobState.WAITING:  # its conversation was resident, and has been evicted
            job.move_to(JobState.WAITING_FOR_STORE)
        if len(self._timed_out) >= READERS:  # every reader thread is stuck, so no read could start
            return self._miss(job)
        self._behind_since = min(self._behind_since, now)
        self._reading.add(job)
        self._store_io.read(
            key,
            Fingerprint(job.fingerprint, job.adapters.sampled_fingerprint),
            wanted=lambda: job.state is JobState.WAITING_FOR_STORE,
            done=lambda state, failed: self._post(partial(self._arrived, job, state, failed)),
        )

    def _arrived(self, job: Job, state: State | None, failed: bool) -> None:
        self._reading.discard(job)
        self._timed_out.discard(job)
        if not failed and not self._reading:
            self._behind_since = math.inf
        if job.state is not JobState.WAITING_FOR_STORE:  # it has timed out, or was cancelled
            return
        stored = state.tokens if state else []
        reusable = min(common_prefix(stored, job.tokens), job.generation.reusable)
        if state and reusable and len(stored) <= self._capacity.max_cells:
            job.saved = SavedCache(state, len(stored), reusable, swapped_out=False)
            self.hits += 1
            self._end_wait(job)
        else:
            self._miss(job)

    def _miss(self, job: Job) -> None:
        self.misses += 1
        self._end_wait(job)

    def _end_wait(self, job: Job) -> None:
        job.move_to(JobState.WAITING)
        self._done(job)
