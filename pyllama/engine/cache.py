"""Which sequence of the context each job has, and what is evicted or swapped out for it.

What a sequence holds, and the cells that it takes, are asked of the context each time.
"""

from typing import NamedTuple

from pyllama._support.logs import logger
from pyllama.core.context.shared_cache import SharedCache
from pyllama.engine.job import Job, SavedCache
from pyllama.engine.store_io import StoreIO

_log = logger.getChild("engine")


class Prefix(NamedTuple):
    seq: int = 0
    length: int = 0


class CacheManager:
    def __init__(
        self,
        memory: SharedCache,
        cells: int,
        sequences: int,
        max_swapped_bytes: int,
        store_io: StoreIO | None = None,
    ) -> None:
        self.memory, self.cells = memory, cells
        self.swapped_bytes = 0
        self._max_swapped_bytes, self._store_io = max_swapped_bytes, store_io
        self._empty = list(reversed(range(sequences)))
        self._busy: dict[int, None] = {}
        # Least recently used first, each with the preempted job that still has its tokens there.
        self._idle: dict[int, Job | None] = {}
        self._keys: dict[int, str | None] = {}  # of the conversation that last ran in each
        self._weights = [b""] * sequences  # that each was computed under

    def used(self) -> int:
        return self.memory.cells([*self._busy, *self._idle])

    def used_by_running(self, prefix: Prefix) -> int:
        """What would be left if all else were evicted, but for the prefix."""
        return self.memory.cells(self._busy, prefix)

    def pending(self, jobs: list[Job]) -> dict[Job, int]:
        """How many of each running job's tokens are still to be decoded."""
        cached = self.memory.all_cached()
        return {job: len(job.tokens) - cached[job.seq] for job in jobs if job.seq is not None}

    def resident(self) -> set[str | None]:
        """The conversations that the cache holds."""
        cached = self.memory.all_cached()
        return {key for seq, key in self._keys.items() if key and cached[seq]}

    def best_prefix(self, job: Job) -> Prefix:
        lengths = self.memory.prefixes(job.tokens[: job.reusable])
        if self._weights.count(job.weights) < len(lengths):
            lengths = [
                n * (own == job.weights) for n, own in zip(lengths, self._weights, strict=True)
            ]
        own = [] if job.seq is None else [job.seq]
        seq = max([*own, *self._idle, *self._busy], key=lengths.__getitem__, default=0)
        return Prefix(seq, lengths[seq])

    def allocate(self, job: Job, prefix: Prefix) -> None:
        """Give the job a sequence that starts with the prefix."""
        self._disown(job)
        seq = self._sequence_for(prefix)
        self.memory.copy(prefix.seq if prefix.length else seq, seq, prefix.length)
        job.seq, self._busy[seq], self._keys[seq] = seq, None, job.key
        self._weights[seq] = job.weights

    def restore(self, job: Job) -> None:
        assert job.saved and job.seq is not None
        try:
            self.memory.restore_under(job.weights, job.saved.state, job.seq)
            self.memory.remove(job.seq, job.saved.useful)
        except Exception as error:  # its tokens are decoded again, and no one else is affected
            self.memory.remove(job.seq)
            if self._store_io and not job.started:
                self._store_io.warn("holds a state that cannot be used", error)
            else:
                _warn_of_loss(error)

    def drop_saved(self, job: Job) -> None:
        if job.saved and job.started:
            self.swapped_bytes -= job.saved.state.size
        job.saved = None

    def release(self, job: Job, preempted: bool = False) -> None:
        """Its tokens stay until their room is needed. Only then are a preempted job's saved."""
        if job.seq in self._busy:
            del self._busy[job.seq]
            self._idle[job.seq] = job if preempted else None
        if not preempted:
            self._disown(job)
            self.drop_saved(job)

    def evict(self) -> bool:
        """Empty the least recently used idle sequence, and say whether there was one."""
        if not self._idle:
            return False
        self._empty.append(seq := self._take_idle(next(iter(self._idle))))
        self.memory.remove(seq)
        return True

    def _disown(self, job: Job) -> None:
        if job.seq in self._idle:
            self._idle[job.seq] = None
        job.seq = None

    def _sequence_for(self, prefix: Prefix) -> int:
        if prefix.length and self._idle.get(prefix.seq, True) is None:
            lost = self.memory.cached(prefix.seq) - prefix.length
            if lost == 0 or (lost <= prefix.length and not self._empty):
                return self._take_idle(prefix.seq)
        return self._empty.pop() if self._empty else self._take_idle(next(iter(self._idle)))

    def _take_idle(self, seq: int) -> int:
        if job := self._idle.pop(seq):
            job.seq = None
            try:
                self._swap_out(job, seq)
            except Exception as error:
                _warn_of_loss(error)
        return seq

    def _swap_out(self, job: Job, seq: int) -> None:
        memory, room = self.memory, self._max_swapped_bytes - self.swapped_bytes
        # The first size spares the copy, and the second counts the tokens too.
        if (
            0 < memory.size(seq) <= room
            and (state := memory.save_under(job.weights, seq)).size <= room
        ):
            job.saved = SavedCache(state, length := memory.cached(seq), min(length, job.reusable))
            self.swapped_bytes += state.size


def _warn_of_loss(error: Exception) -> None:
    _log.warning("a parked request's cache is lost, and is computed again: %r", error)
