"""Which jobs run, and what goes into the next batch. It has no model, thread or clock of its own.

A running job's *pending* tokens are those that are not yet in the cache. A job with one pending
token is a *stream*: it is decoding its answer. A job with more is *prefilling* its prompt.

Say that A is a stream, and then B arrives with a prompt of 20 tokens and C with one of 3. With a
prefill budget of 8 tokens, the next three batches are:

    step   A   B   C
      1    1   5   3    B, the oldest prompt, gets half of the budget. The rest goes to the
                        shortest first, so C finishes its prompt and samples, and 1 is left for B.
      2    1   8   1    C is a stream, and streams are not counted against the budget.
      3    1   7   1    B finishes its prompt and samples.

A job is preempted for one of two reasons. If the answers outgrow the cache, the youngest job goes
to the front of the waiting queue. If a stream has used up its time slice and a waiting job does
not fit, that stream goes to the back.

Where the cache can grow and memory is plentiful, it grows instead. A job that runs alone may take
nearly all the memory. If even that is too little, `schedule` raises `ContextFullError` for it.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from pyllama.core.media.chunks import chunk_around
from pyllama.engine.cache import CacheManager, Prefix
from pyllama.engine.job import Job, JobState
from pyllama.errors import ContextFullError

# The CPU attends to a prompt in tiles of this many tokens, and to a part of a tile far more slowly.
TILE = 64
LOOKAHEAD = 16  # how many waiting jobs are considered, beyond one for each free place
HEADROOM = 64  # cells kept for each answer, so that a short one is never preempted for lack of any
MIN_PREFIX_TO_WAIT_FOR = 8  # tokens that a job would be spared by waiting for another's prefill

# A stream's time slice is so many seconds for each waiting job. It is short while some waiting job
# has never run, so that its first token comes soon, and long once they have all had a turn.
SLICE_BEFORE_NEW = 0.5
SLICE_BEFORE_PREEMPTED = 3.0
LONGEST_SLICE = 30.0
# The seconds that one set of adapters runs for. At each switch llama.cpp plans its graph again.
ADAPTER_SLICE = 0.25

_ADMISSIBLE = (JobState.WAITING, JobState.PREEMPTED)


class Scheduled(NamedTuple):
    """A job's part in a batch."""

    job: Job
    size: int
    """How many of its pending tokens to decode."""
    limit: int
    """The most tokens to sample after them. It is 0 if more tokens are still pending."""


class Scheduler:
    """Used by the engine's thread, except that `Engine.stats` reads its counts from any thread."""

    def __init__(self, cache: CacheManager, max_running: int) -> None:
        self.cache, self.max_running = cache, max_running
        self.waiting: OrderedDict[Job, None] = OrderedDict()  # a queue that is quick to remove from
        self.running: list[Job] = []  # in the order of their admission
        self.n_preempted = 0
        """How many waiting jobs are PREEMPTED. `stats` cannot count them itself, since iterating
        over `waiting` would raise if this thread changed it meanwhile."""
        self.total_preemptions = 0
        # The fingerprints of the running jobs, as a queue. The first one's jobs have their turn.
        self._turns: dict[bytes, None] = {}
        self._turn_ends = 0.0

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self._dequeue(job)
        else:
            self.running.remove(job)
        self.cache.release(job)

    def front(self, jobs: Iterable[Job]) -> list[Job]:
        """The first of these waiting jobs: as many as are considered for admission in one step."""
        return list(islice(jobs, self.max_running - len(self.running) + LOOKAHEAD))

    def backlog(self) -> int:
        """About how many tokens the running jobs and the front of the queue have to prefill."""
        front = self.front(self.waiting)
        waiting = sum(len(job.tokens) for job in front if job.state is not JobState.PREEMPTED)
        return waiting + self._total_pending()

    def schedule(self, now: float, prefill_budget: int) -> list[Scheduled]:
        self._free_cells()
        self._admit_waiting(now, prefill_budget)
        return self._batch(now, prefill_budget)

    def _admit_waiting(self, now: float, budget: int) -> None:
        """Admit jobs in the order of the queue, until the budget is claimed or one does not fit.

        A job is not admitted before there is budget to prefill it, because by waiting it may find
        its prefix computed by an earlier job. A long prompt claims only a quarter of the budget,
        so that short ones can be admitted beside it.
        """
        largest_claim, cache = max(budget // 4, 1), self.cache
        for job in self.front(each for each in self.waiting if each.state in _ADMISSIBLE):
            if len(self.running) == self.max_running and not self._most_overdue(now):
                break
            # This is listed again for each job, since admitting one job can preempt another.
            prefills = {
                each: count
                for each, count in cache.pending(self.running).items()
                if count > 1 or each.state is JobState.ADMITTED
            }
            if sum(min(count, largest_claim) for count in prefills.values()) >= budget:
                break
            prefix, saved = cache.best_prefix(job), job.saved.reusable if job.saved else 0
            if self._prefix_is_coming(job, max(prefix.length, saved), prefills):
                continue
            if saved > prefix.length:
                prefix = Prefix()  # with no prefix, `_admit` restores the saved cache
            if not self._preempt_until_fits(job, prefix, now):
                break  # if later and smaller jobs could pass this one, it might starve
            self._admit(job, prefix)

    def _batch(self, now: float, budget: int) -> list[Scheduled]:
        """One token of every stream, followed by chunks of the prompts within the budget."""
        free = self.cache.cells - self.cache.used()
        pending = self.cache.pending(self._jobs_in_turn(now))
        streams = [job for job, count in pending.items() if count == 1]
        prompts = [job for job, count in pending.items() if count > 1]
        # With no prompt to prefill, the step may sample on for as long as the free cells last.
        batch = [Scheduled(job, 1, 1 if prompts else free // len(streams)) for job in streams]
        sizes = _share_budget({job: pending[job] for job in prompts}, budget) if prompts else {}
        for job, size in sizes.items():  # a picture's chunk is decoded whole, even past the budget
            cached = len(job.tokens) - pending[job]
            sizes[job] = chunk_around(job.tokens, cached + size)[1] - cached
        batch += [Scheduled(job, n, int(n == pending[job])) for job, n in sizes.items() if n]
        for job, _, limit in batch:
            if job.streaming_since is None:
                if job.state is JobState.ADMITTED:
                    job.move_to(JobState.RUNNING)
                if limit:
                    job.streaming_since = now
        return batch

    def _jobs_in_turn(self, now: float) -> list[Job]:
        """The running jobs whose adapters have the turn, since a batch can have only one set."""
        in_use = {job.fingerprint: None for job in self.running}
        previous = next(iter(self._turns), None)
        # Sets with no jobs leave the queue, and new ones join at the back.
        turns = {each: None for each in self._turns if each in in_use} | in_use
        if previous in turns and now >= self._turn_ends:
            turns[previous] = turns.pop(previous)  # to the back
        self._turns, current = turns, next(iter(turns), None)
        if current != previous or now >= self._turn_ends:
            self._turn_ends = now + ADAPTER_SLICE
        if len(turns) < 2:
            return self.running
        return [job for job in self.running if job.fingerprint == current]

    def _prefix_is_coming(self, job: Job, cached: int, prefills: dict[Job, int]) -> bool:
        """Whether a prefilling job will soon compute more of this job's prompt than is `cached`.

        If so, the job waits and then shares those cells. That is how requests that arrive together
        compute their system prompt once. `prefills` has each prefilling job's pending tokens.
        """
        for other, pending in prefills.items():
            # If the other's prefill is under way, even one more token is worth a step's wait.
            stop = cached + (1 if other.state is JobState.RUNNING else MIN_PREFIX_TO_WAIT_FOR)
            if (
                len(other.tokens) - pending < stop <= job.generation.reusable
                and other.fingerprint == job.fingerprint
                and other.tokens[cached:stop] == job.tokens[cached:stop]  # the quick test first
                and other.tokens[:cached] == job.tokens[:cached]
            ):
                return True
        return False

    def _most_overdue(self, now: float) -> Job | None:
        """The stream that is furthest past its time slice, if any is past it."""
        any_new = len(self.waiting) > self.n_preempted
        per_job = SLICE_BEFORE_NEW if any_new else SLICE_BEFORE_PREEMPTED
        overdue, since = None, now - min(per_job * len(self.waiting), LONGEST_SLICE)
        for job in self.running:
            if job.streaming_since is not None and job.streaming_since < since:
                overdue, since = job, job.streaming_since
        return overdue

    def _preempt_until_fits(self, job: Job, prefix: Prefix, now: float) -> bool:
        """Preempt overdue streams until the job fits, and return whether it does.

        Idle sequences do not count, because they can be evicted.
        """
        cache = self.cache
        needed = len(job.tokens) - prefix.length + _headroom(job)
        if job.saved and not prefix.length:  # it is restored whole, and only then cut back
            needed = max(needed, job.saved.length)
        while True:
            if not self.running:
                return True  # waiting would gain it nothing
            if len(self.running) < self.max_running:
                promised = self._total_pending() + sum(map(_headroom, self.running))
                if cache.context.try_reserve(cache.used_by_running(prefix) + promised + needed):
                    return True
            if not (overdue := self._most_overdue(now)):
                return False
            self._preempt(overdue)

    def _admit(self, job: Job, prefix: Prefix) -> None:
        to_restore = job.saved if not prefix.length else None
        self.cache.allocate(job, prefix)
        self._dequeue(job)
        self.running.append(job)
        job.move_to(JobState.ADMITTED)
        job.streaming_since = None
        if to_restore:
            # A stored conversation may be too long for the memory, and the job's prompt not.
            with contextlib.suppress(ContextFullError):
                self._free_cells(extra=max(to_restore.length - len(job.tokens), 0))
                if job.state is JobState.ADMITTED:
                    self.cache.restore(job)
        self.cache.drop_saved(job)
        self._free_cells()

    def _free_cells(self, extra: int = 0) -> None:
        """Grow, evict or else preempt, until all pending tokens and `extra` more fit."""
        cache = self.cache
        while (cells := cache.used() + extra + self._total_pending()) > cache.cells:
            if cache.grow_or_evict(cells, self.running):
                continue
            if len(self.running) == 1:
                cache.context.reserve(cells)
            else:
                self._preempt(youngest := self.running[-1])
                self.waiting.move_to_end(youngest, last=False)

    def _total_pending(self) -> int:
        return sum(self.cache.pending(self.running).values())

    def _preempt(self, job: Job) -> None:
        self.running.remove(job)
        self.cache.release(job, preempted=True)
        self.waiting[job] = None
        job.move_to(JobState.PREEMPTED)
        self.n_preempted += 1
        self.total_preemptions += 1

    def _dequeue(self, job: Job) -> None:
        del self.waiting[job]
        if job.state is JobState.PREEMPTED:
            self.n_preempted -= 1


def _share_budget(pending: dict[Job, int], budget: int) -> dict[Job, int]:
    """How many tokens each prompt may prefill. `pending` has the oldest job first.

    Half of the budget goes to the oldest prompt, so that it cannot starve, and the rest to the
    shortest ones. A prompt that cannot finish gets whole tiles, if the budget has two or more.
    """
    unit, oldest = TILE if budget >= 2 * TILE else 1, next(iter(pending))
    sizes = dict.fromkeys(pending, 0)
    sizes[oldest] = min(pending[oldest], (budget + 1) // 2 // unit * unit)
    budget -= sizes[oldest]
    for job in sorted(pending, key=lambda each: pending[each] - sizes[each]):
        left = pending[job] - sizes[job]
        more = left if left <= budget else budget // unit * unit
        sizes[job] += more
        budget -= more
    return sizes


def _headroom(job: Job) -> int:
    return min(job.generation.max_length - len(job.tokens), HEADROOM)
