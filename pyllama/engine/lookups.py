"""Holding requests back, for a bounded time, while their conversations are read from the store."""

from collections.abc import Callable, Iterable

from pyllama.core.state import State
from pyllama.engine.archive import READERS, Archive
from pyllama.engine.job import Job, LookedUp, Message
from pyllama.generation.prefix import common_prefix


class Lookups:
    """Used by the engine's thread alone."""

    def __init__(
        self, archive: Archive, post: Callable[[Message], object], timeout: float, cells: int
    ) -> None:
        self.archive = archive
        self.hits = self.misses = 0
        self._post, self._timeout, self._cells = post, timeout, cells
        self._deadlines: dict[Job, float] = {}  # earliest first
        self._overdue: set[Job] = set()

    def next_deadline(self) -> float | None:
        return next(iter(self._deadlines.values()), None)

    def begin(self, upcoming: Iterable[Job], now: float) -> None:
        """Read ahead only as far as the cache could soon take, so a long queue costs no memory."""
        tokens = 0
        for job in upcoming:
            if tokens > 2 * self._cells:
                break
            tokens += len(job.tokens)
            if job.ready or job in self._deadlines:
                continue
            if len(self._overdue) >= READERS:  # they are all stuck, and so would this be
                job.ready = True
                self.misses += 1
            else:
                self._read(job, now)

    def _read(self, job: Job, now: float) -> None:
        assert job.key
        self._deadlines[job] = now + self._timeout
        post = self._post
        self.archive.read(job.key, lambda: not job.ready, lambda state: post(LookedUp(job, state)))

    def expire(self, now: float) -> None:
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            job = next(iter(self._deadlines))
            self.abandon(job)
            self._overdue.add(job)
            self.misses += 1
            self.archive.complain("is slow", f"no answer to a read in {self._timeout:g} seconds")

    def abandon(self, job: Job) -> None:
        self._deadlines.pop(job, None)
        job.ready = True

    def arrived(self, job: Job, state: State | None) -> None:
        self._overdue.discard(job)
        if job.ready:
            return
        self.abandon(job)
        saved = state.tokens if state else []
        useful = min(common_prefix(saved, job.tokens), len(job.tokens) - 1)
        if useful and len(saved) <= self._cells:
            job.state, job.saved_useful, job.saved_length = state, useful, len(saved)
            self.hits += 1
        else:
            self.misses += 1
