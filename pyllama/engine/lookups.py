"""Holding requests back, for a bounded time, while their conversations are read from the store."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from pyllama._support.prefix import common_prefix
from pyllama.core.context.state import State
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.engine.job import Job, SavedCache
from pyllama.engine.store_io import READERS, StoreIO


class Lookups:
    """Used by the engine's thread alone."""

    def __init__(
        self,
        store_io: StoreIO,
        post: Callable[[Callable[[], None]], object],
        timeout: float,
        cells: int,
    ) -> None:
        self.store_io = store_io
        self.hits = self.misses = 0
        self.next_deadline: float | None = None
        self._post, self._timeout, self._cells = post, timeout, cells
        self._reading: set[Job] = set()
        self._overdue: set[Job] = set()
        # Since when the store has owed an answer. A request's patience runs from then, and not
        # from its own read, or each one in a queue would wait all of it again.
        self._behind_since = math.inf

    def update(self, upcoming: Iterable[Job], resident: set[str | None], now: float) -> None:
        """Start reads for the head of the queue, and mark who need not wait for one."""
        tokens, deadlines = 0, []
        for job in upcoming:
            if tokens > 2 * self._cells:  # so that a long queue costs no memory
                break
            tokens += len(job.tokens)
            if job.key is None or job.started:
                continue
            if not job.looked_up:
                job.ready = job.key in resident  # asked again until it starts: it may be evicted
                if not job.ready:
                    self._read(job, job.key, now)
            if not job.ready:
                deadline = max(job.submitted, self._behind_since) + self._timeout
                if deadline > now:
                    deadlines.append(deadline)
                else:
                    self._overdue.add(job)
                    self._miss(job)
                    self.store_io.warn("is slow", f"no answer in {self._timeout:g} seconds")
        self.next_deadline = min(deadlines, default=None)

    def arrived(self, job: Job, state: State | None, failed: bool) -> None:
        self._reading.discard(job)
        self._overdue.discard(job)
        if not failed and not self._reading:
            self._behind_since = math.inf
        if job.ready:
            return
        saved = state.tokens if state else []
        useful = min(common_prefix(saved, job.tokens), job.reusable)
        if state and useful and len(saved) <= self._cells:
            job.saved = SavedCache(state, len(saved), useful)
            job.ready = True
            self.hits += 1
        else:
            self._miss(job)

    def _read(self, job: Job, key: str, now: float) -> None:
        job.looked_up = True
        if len(self._overdue) >= READERS:  # they are all stuck, and so would this be
            return self._miss(job)
        self._behind_since = min(self._behind_since, now)
        self._reading.add(job)
        self.store_io.read(
            key,
            lambda: not job.ready,
            lambda *found: self._post(partial(self.arrived, job, *found)),
            Fingerprint(job.weights, job.sampled_weights),
        )

    def _miss(self, job: Job) -> None:
        job.ready = True
        self.misses += 1
