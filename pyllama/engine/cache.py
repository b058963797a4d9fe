"""Which sequence of the context each job has, and what moves in and out of the context for it.

A sequence is *busy* while a running job has it. When that job finishes or is preempted, the
sequence becomes *idle* and keeps its tokens, for a later job to reuse. It becomes *empty* only when
it is evicted, because its cells are needed. For example:

1. Job A finishes with 40 tokens cached. Its sequence, 0, is idle.
2. Job B has A's first 30 tokens and 5 of its own. It gets the empty sequence 1, which shares those
   30 cells with sequence 0. After B's prefill, 45 cells are used.
3. Job C continues all 40 of A's tokens. Nothing would be lost, so it takes over sequence 0 itself.
4. B is preempted. Sequence 1 is idle, and B could resume there at no cost.
5. Sequence 1 is evicted. Only now is its cache *parked* in memory (`parking.py`).
6. B is admitted again. It looks for its longest prefix like any other job, and finds it parked.

The only difference that a preempted job makes is that its parked cache is pinned while it waits.

This module keeps no count of tokens or cells. It asks the context each time, so it cannot be wrong
about them after a failure.
"""

from dataclasses import replace
from typing import NamedTuple

from pyllama._support.logs import logger
from pyllama.core.context.growing import GrowingContext
from pyllama.core.context.pages import PAGE_TOKENS, Saved, in_use
from pyllama.core.context.shared_cache import SharedCache
from pyllama.core.context.state import State
from pyllama.core.media.chunks import chunk_around
from pyllama.engine.job import CachedText, Job
from pyllama.engine.parking import Parking
from pyllama.engine.store_io import StoreIO

# The cache grows rather than evict until it has this many cells, or room for this many sequences
# like its longest. So a few agents that take turns keep their histories, and small jobs stay small.
KEPT_CELLS, KEPT_SEQUENCES = 4096, 4
MIN_TOKENS = 32
"""Fewer are computed in about one step, and are not worth a copy or a trip to the store."""
_CELLS_PER_TOKEN = 32  # the most cells that are loaded to spare computing one token
_MAX_PAGES_IN_BLOCK = 3

_log = logger.getChild("engine")


class Prefix(NamedTuple):
    """The first `length` tokens of the sequence `seq`."""

    seq: int = 0
    length: int = 0


class CacheManager:
    def __init__(
        self,
        memory: SharedCache,
        context: GrowingContext,
        sequences: int,
        max_parked_bytes: int | None,
        store_io: StoreIO | None = None,
    ) -> None:
        self.memory, self.context = memory, context
        self.parking = Parking(max_parked_bytes, memory.needs_snapshots)
        self._store_io = store_io
        self._empty = list(reversed(range(sequences)))
        self._busy: dict[int, None] = {}  # a set that keeps its order
        # The least recently used comes first. The value is the preempted job whose tokens the
        # sequence holds, or None if its job has finished.
        self._idle: dict[int, CachedText | None] = {}
        self._scopes = [b""] * sequences  # of the last job that had each sequence

    @property
    def cells(self) -> int:
        return self.context.cells

    @property
    def max_cells(self) -> int:
        return self.context.capacity.max_cells

    def used(self) -> int:
        """The cells in use. A cell that several sequences share counts once."""
        return self.memory.cells([*self._busy, *self._idle])

    def used_by_running(self, prefix: Prefix) -> int:
        """The cells that would be in use if only the busy sequences and this prefix were kept."""
        return self.memory.cells(self._busy, prefix)

    def pending(self, jobs: list[Job]) -> dict[Job, int]:
        """How many of each running job's tokens are still to be decoded."""
        cached = self.memory.all_cached()
        return {job: len(job.tokens) - cached[job.seq] for job in jobs if job.seq is not None}

    def at_hand(self, job: CachedText) -> int:
        """How many of the job's tokens need neither computing nor a trip to the store."""
        prefix, saved = self.best_prefix(job)
        return max(prefix.length, saved.length)

    def best_prefix(self, job: CachedText) -> tuple[Prefix, Saved]:
        """The job's longest prefix: a part that it shares in the context, and a part to load."""
        prefix = self._resident_prefix(job)
        parked = self.parking.find(job.scope, job.tokens, job.reusable)
        saved = max(parked, job.fetched, key=lambda each: each.length).after(prefix.length)
        gain = saved.length - prefix.length
        if gain > 0 and gain * _CELLS_PER_TOKEN >= saved.cells - saved.start:
            prefix = Prefix(prefix.seq, saved.start)
        else:
            saved = Saved()
        matched = max(parked.matched, job.fetched.matched)
        return prefix, saved if matched == saved.matched else replace(saved, matched=matched)

    def allocate(self, job: CachedText, prefix: Prefix) -> None:
        """Give the job a sequence that holds the prefix and nothing else."""
        self._detach(job)
        seq = self._choose_sequence(prefix)
        # Copying a sequence onto itself cuts it back to the given length.
        self.memory.copy(prefix.seq if prefix.length else seq, seq, prefix.length)
        job.seq = seq
        self._busy[seq] = None
        self._scopes[seq] = job.scope
        self.memory.set_scope(seq, job.scope)

    def load(self, job: CachedText, saved: Saved) -> None:
        """Load the rest of the job's prefix into its sequence. If that fails, it prefills."""
        assert job.seq is not None
        if saved and self.memory.cached(job.seq) == saved.start:  # growing may have lost those
            try:
                self.memory.load(job.seq, job.tokens, saved, job.fingerprint)
                self.parking.add(job.scope, job.tokens, saved)
            except Exception as error:
                self.memory.remove(job.seq)
                self._discard(job, saved)
                if self._store_io:
                    self._store_io.warn("may hold a cache that cannot be used", error)
                else:
                    _log.warning("a parked cache cannot be used, and is computed again: %r", error)
        if self.memory.needs_snapshots:
            # If a saved text matched further than it had a snapshot for, then later texts are
            # likely to part at that place too.
            far_enough = self.memory.cached(job.seq) + MIN_TOKENS
            branches = (each for each in (saved.matched, job.likely_branch) if each >= far_enough)
            self.memory.expect_branch(job.seq, next(branches, 0))

    def save(self, text: CachedText) -> State | None:
        """The longest start of the text that the context holds."""
        seq, length = self._resident_prefix(text)
        return self.memory.save_start(seq, length, text.fingerprint) if length else None

    def release(self, job: CachedText, preempted: bool = False) -> None:
        """Make the sequence of a finished or preempted job idle. Its tokens stay cached."""
        if job.seq in self._busy:
            del self._busy[job.seq]
            self._idle[job.seq] = job if preempted else None
        if not preempted:
            self._detach(job)

    def write(self, seq: int, is_named: bool = False) -> None:
        """Have the sequence written to the store, if there is one."""
        if not self._store_io or self.memory.cached(seq) < (1 if is_named else MIN_TOKENS):
            return
        try:
            tokens, saved, new_from = self._park(seq, self.memory.cached(seq))
            saved = self._merge_pages(seq, tokens, saved, new_from)
            text = self._store_io.text(self._scopes[seq], tokens)
            self._store_io.write(text, saved, self.parking.limit)
        except Exception as error:  # out of memory or of threads, which must not fail other jobs
            self._store_io.warn("cannot be given a text", error)

    def distrust(self, job: Job) -> None:
        """After a failure that lost its cache, as NaN logits do: its saved prefix may be why."""
        if saved := self.parking.contents(job.scope, job.tokens):
            self._discard(job, saved)

    def grow_or_evict(self, cells: int, running: list[Job]) -> bool:
        """Take one step towards room for this many cells. Return False if there is none to take.

        Growing spares the idle sequences, but they alone must not make the cache ever larger.
        """
        longest = max(*self.memory.all_cached(), *(len(job.tokens) for job in running))
        if cells <= max(KEPT_CELLS, KEPT_SEQUENCES * longest) and self.context.try_reserve(cells):
            return True
        return self.evict() or self.context.try_reserve(cells)

    def evict(self) -> bool:
        """Empty the least recently used idle sequence. Return False if none is idle."""
        if not self._idle:
            return False
        seq = self._take_idle(next(iter(self._idle)))
        self._empty.append(seq)
        self.memory.remove(seq)
        return True

    def can_park(self, job: Job) -> bool:
        """Whether there is room to park this running job's cache, so that it is not lost."""
        assert job.seq is not None
        return self.memory.size(job.seq) <= self.parking.room

    def _resident_prefix(self, job: CachedText) -> Prefix:
        lengths = self.memory.prefixes(job.tokens[: job.reusable])
        if self._scopes.count(job.scope) < len(self._scopes):
            lengths = [  # a cache of other adapters, or of another tenant, must not be used
                length if scope == job.scope else 0
                for length, scope in zip(lengths, self._scopes, strict=False)
            ]
        # In a tie the job's own sequence wins, and then an idle one, as these can be taken over.
        own = [] if job.seq is None else [job.seq]
        seq = max([*own, *self._idle, *self._busy], key=lengths.__getitem__, default=0)
        return Prefix(seq, lengths[seq])

    def _detach(self, job: CachedText) -> None:
        """End the job's claims on its idle sequence, and on what was saved for it."""
        if job.seq in self._idle:
            self._idle[job.seq] = None
        job.seq, job.fetched = None, Saved()
        self.parking.unpin(job)

    def _choose_sequence(self, prefix: Prefix) -> int:
        """The prefix's own sequence if it can be spared, else an empty one, else the oldest idle.

        Taking over the prefix's sequence evicts what it has after the prefix. That is accepted if
        some sequence has to go anyway, and no more tokens go than stay.
        """
        is_unclaimed = prefix.seq in self._idle and self._idle[prefix.seq] is None
        if prefix.length and is_unclaimed:
            lost = self.memory.cached(prefix.seq) - prefix.length
            if lost == 0 or (lost <= prefix.length and not self._empty):
                return self._take_idle(prefix.seq, prefix.length)
        return self._empty.pop() if self._empty else self._take_idle(next(iter(self._idle)))

    def _take_idle(self, seq: int, staying: int = 0) -> int:
        """Take a sequence off the idle list, and park as much of it as there is room for."""
        job, cached = self._idle.pop(seq), self.memory.cached(seq)
        if job:
            job.seq = None
        if cached - staying >= (1 if job else MIN_TOKENS):
            try:
                self._park(seq, cached * self.parking.room // self.memory.size(seq), pin=job)
            except Exception as error:
                _log.warning("a cache cannot be parked, and is computed again: %r", error)
        return seq

    def _park(
        self, seq: int, at_most: int, pin: CachedText | None = None
    ) -> tuple[list[int], Saved, int]:
        """Copy out what is not parked yet of the first tokens.

        Returns those tokens, all their parts, and how many of them were parked already.
        """
        memory, scope, cached = self.memory, self._scopes[seq], self.memory.cached(seq)
        tokens, lengths = memory.tokens(seq), list[int]()
        length = chunk_around(tokens, min(cached, at_most))[0]
        if memory.needs_snapshots:
            lengths = sorted(each for each in memory.snapshot_lengths(seq) if each <= length)
            length = max(lengths, default=0)
        del tokens[length:]
        old = self.parking.contents(scope, tokens)
        self.parking.add(scope, tokens, replace(old, snapshots=()))  # now they are the last to go
        self.parking.make_room(memory.size(seq) * (length - old.length) // cached)

        pages, start = list(old.pages), old.length
        while start < length:
            # The pages of all texts end at the same indices, so that equal ones have equal keys.
            _, stop = chunk_around(tokens, min(start - start % PAGE_TOKENS + PAGE_TOKENS, length))
            pages.append(memory.save_page(seq, start, tokens[start:stop]))
            start = stop
        known = {each.length: each for each in old.snapshots}
        snapshots = tuple(known.get(each) or memory.save_snapshot(seq, each) for each in lengths)
        saved = Saved(length, in_use(pages, length), snapshots)
        self.parking.add(scope, tokens, saved, pin)
        return tokens, saved, old.length

    def _merge_pages(self, seq: int, tokens: list[int], saved: Saved, new_from: int) -> Saved:
        """Short turns make small pages, and each would take a trip to the store to read.

        So when a text fills a block of `PAGE_TOKENS`, its pages there are stored again as one.
        The first is left as it is, since it may be a system prompt that other texts share.
        """
        block = new_from // PAGE_TOKENS
        before = [page for page in saved.pages if page.start // PAGE_TOKENS < block]
        inside = [page for page in saved.pages if page.start // PAGE_TOKENS == block]
        after = saved.pages[len(before) + len(inside) :]
        if len(inside) <= _MAX_PAGES_IN_BLOCK or saved.length < (block + 1) * PAGE_TOKENS:
            return saved
        start, stop = inside[1].start, after[0].start if after else saved.length
        merged = self.memory.save_page(seq, start, tokens[start:stop])
        return replace(saved, pages=(*before, inside[0], merged, *after))

    def _discard(self, job: CachedText, saved: Saved) -> None:
        self.parking.discard(saved)
        if self._store_io:
            self._store_io.prefixes.discard(self._store_io.text(job.scope, job.tokens), saved)
