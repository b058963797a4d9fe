"""Who runs, and what goes into the next batch. It has no model, thread or clock of its own."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from pyllama.core.media.chunks import chunk_around
from pyllama.engine.cache import CacheManager, Prefix
from pyllama.engine.job import Job

TILE = 64  # the CPU attends to a prompt in tiles of this many tokens, and to less far more slowly
LOOKAHEAD = 16  # how far past the free sequences the queue is searched for a job that can start
HEADROOM = 64  # cells set aside for an answer, so that a short one is never preempted for room
WORTH_WAITING = 8  # tokens of a prefix that another job is about to compute
# How long a stream runs before it is preempted, for each job that is waiting.
SLICE_BEFORE_NEW = 0.5
SLICE_BEFORE_PREEMPTED = 3.0
LONGEST_SLICE = 30.0
ADAPTER_SLICE = 0.25  # seconds for one set of adapters, as a switch has llama.cpp plan anew


class Scheduled(NamedTuple):
    """A job's part in a batch."""

    job: Job
    size: int
    """How many of its pending tokens to decode."""
    limit: int
    """The most tokens to sample after them: 0 if more are pending."""


class Scheduler:
    def __init__(self, cache: CacheManager, max_running: int) -> None:
        self.cache, self.max_running = cache, max_running
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.running: list[Job] = []  # oldest first
        self.preempted = 0  # those of `waiting` that have started
        self.preemptions = 0
        self._turns: dict[bytes, None] = {}  # the sets of adapters at work; the first has its turn
        self._turn_ends = 0.0

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self._dequeue(job)
        else:
            self.running.remove(job)
        self.cache.release(job)

    def head(self, jobs: Iterable[Job]) -> list[Job]:
        return list(islice(jobs, self.max_running - len(self.running) + LOOKAHEAD))

    def backlog(self) -> int:
        """About how many tokens of prompts are at hand, to be decoded."""
        waiting = sum(len(job.tokens) for job in self.head(self.waiting) if not job.started)
        return waiting + self._all_pending()

    def schedule(self, now: float, prefill_budget: int) -> list[Scheduled]:
        self._make_room()
        self._admit_waiting(now, prefill_budget)
        return self._batch(now, prefill_budget)

    def _admit_waiting(self, now: float, budget: int) -> None:
        # Jobs are admitted only as their prompts can be worked on, so that a later one finds what
        # an earlier one computed. A long prompt claims only a part, to let short ones by.
        largest_claim, cache = max(budget // 4, 1), self.cache
        for job in self.head(each for each in self.waiting if each.ready and not each.encoding):
            if len(self.running) == self.max_running and not self._overdue(now):
                break
            # Listed anew each time, since making room for one job can preempt another.
            pending = cache.pending(self.running)
            prefills = {each: n for each, n in pending.items() if n > 1 or not each.fed}
            if sum(min(count, largest_claim) for count in prefills.values()) >= budget:
                break
            prefix, saved = cache.best_prefix(job), job.saved.useful if job.saved else 0
            if self._prefix_is_coming(job, max(prefix.length, saved), prefills):
                continue
            if saved > prefix.length:
                prefix = Prefix()
            if not self._make_way(job, prefix, now):
                break  # and no one passes it, or a large request would starve
            self._admit(job, prefix)

    def _batch(self, now: float, budget: int) -> list[Scheduled]:
        """Decoding streams first, and then prompts within the budget."""
        free = self.cache.cells - self.cache.used()
        pending = self.cache.pending(self._in_turn(now))
        streams = [job for job, count in pending.items() if count == 1]
        prompts = [job for job, count in pending.items() if count > 1]
        batch = [Scheduled(job, 1, 1 if prompts else free // len(streams)) for job in streams]
        sizes = _share_budget({job: pending[job] for job in prompts}, budget) if prompts else {}
        for job, size in sizes.items():  # a picture's chunk is decoded whole
            cached = len(job.tokens) - pending[job]
            sizes[job] = chunk_around(job.tokens, cached + size)[1] - cached
        batch += [Scheduled(job, n, int(n == pending[job])) for job, n in sizes.items() if n]
        for job, _, limit in batch:
            job.fed = True
            if limit and job.streaming_since is None:
                job.streaming_since = now
        return batch

    def _in_turn(self, now: float) -> list[Job]:
        """The running jobs of one set of adapters. The sets take turns."""
        at_work = {job.weights: None for job in self.running}
        before = next(iter(self._turns), None)
        turns = {weights: None for weights in self._turns if weights in at_work} | at_work
        if before in turns and now >= self._turn_ends:
            turns[before] = turns.pop(before)
        self._turns, first = turns, next(iter(turns), None)
        if first != before or now >= self._turn_ends:
            self._turn_ends = now + ADAPTER_SLICE
        return self.running if len(turns) < 2 else [j for j in self.running if j.weights == first]

    def _prefix_is_coming(self, job: Job, known: int, prefills: dict[Job, int]) -> bool:
        for other in prefills:
            # Of a prompt that is under way, even the last few tokens are worth a step's wait.
            stop = known + (1 if other.fed else WORTH_WAITING)
            if (
                len(other.tokens) - prefills[other] < stop <= job.reusable
                and other.weights == job.weights
                and other.tokens[known:stop] == job.tokens[known:stop]
                and other.tokens[:known] == job.tokens[:known]
            ):
                return True
        return False

    def _overdue(self, now: float) -> Job | None:
        """The stream that is furthest past its time slice, if any is."""
        each = SLICE_BEFORE_NEW if len(self.waiting) > self.preempted else SLICE_BEFORE_PREEMPTED
        longest, since = None, now - min(each * len(self.waiting), LONGEST_SLICE)
        for job in self.running:
            if job.streaming_since is not None and job.streaming_since < since:
                longest, since = job, job.streaming_since
        return longest

    def _make_way(self, job: Job, prefix: Prefix, now: float) -> bool:
        """Preempt overdue streams until the job fits, and say whether it does."""
        cache = self.cache
        wanted = len(job.tokens) - prefix.length + _headroom(job)
        if job.saved and not prefix.length:
            wanted = max(wanted, job.saved.length)
        while True:
            if len(self.running) < self.max_running:
                promised = self._all_pending() + sum(map(_headroom, self.running))
                if cache.used_by_running(prefix) + promised + wanted <= cache.cells:
                    return True
            if not (overdue := self._overdue(now)):
                return False
            self._preempt(overdue)

    def _admit(self, job: Job, prefix: Prefix) -> None:
        restores = job.saved if not prefix.length else None
        self.cache.allocate(job, prefix)
        self._dequeue(job)
        self.running.append(job)
        if restores:  # for which `_make_way` has seen that evicting is enough
            self._make_room(max(restores.length - len(job.tokens), 0))
            self.cache.restore(job)
        self.cache.drop_saved(job)
        job.started, job.fed, job.streaming_since = True, False, None
        self._make_room()

    def _make_room(self, extra: int = 0) -> None:
        """Free cells until every running job can decode all the tokens it has."""
        cache = self.cache
        while cache.used() + extra + self._all_pending() > cache.cells:
            if not cache.evict():
                self._preempt(youngest := self.running[-1])
                self.waiting.move_to_end(youngest, last=False)

    def _all_pending(self) -> int:
        return sum(self.cache.pending(self.running).values())

    def _preempt(self, job: Job) -> None:
        self.running.remove(job)
        self.cache.release(job, preempted=True)
        self.waiting[job] = None
        self.preempted += 1
        self.preemptions += 1

    def _dequeue(self, job: Job) -> None:
        del self.waiting[job]
        self.preempted -= job.started


def _share_budget(pending: dict[Job, int], budget: int) -> dict[Job, int]:
    """Half goes to the oldest prompt, so that it cannot starve, and the rest to the shortest."""
    unit, oldest = TILE if budget >= 2 * TILE else 1, next(iter(pending))
    sizes = dict.fromkeys(pending, 0)
    sizes[oldest] = min(pending[oldest], (budget + 1) // 2 // unit * unit)
    budget -= sizes[oldest]
    for job in sorted(pending, key=lambda each: pending[each] - sizes[each]):
        left = pending[job] - sizes[job]
        sizes[job] += (more := left if left <= budget else budget // unit * unit)
        budget -= more
    return sizes


def _headroom(job: Job) -> int:
    return min(job.max_length - len(job.tokens), HEADROOM)
