"""Which jobs run. It has no model, thread or clock of its own.

Before each step it admits waiting jobs in turn (`waiting.py`), and preempts running ones where
that is fair or the cache is full (`preemption.py`). `batching.py` then makes the step's batch.

A short prompt that arrives by itself is *urgent* until its first token. Someone is likely to be
waiting for it, and it costs the others little, so it goes ahead of the queue. Short prompts that
arrive in a burst are not urgent. If they were, a program that submits a thousand would have them
all preempt each other, and gain nothing by it.

Where the cache can grow and memory is plentiful, it grows rather than preempt a job. A job that
runs alone may take nearly all the memory. If even that is too little, `schedule` raises
`ContextFullError` for it.
"""

import contextlib
import math
from collections.abc import Callable
from itertools import islice

from pyllama._support.prefix import common_prefix
from pyllama.core.context.pages import Saved
from pyllama.engine import preemption
from pyllama.engine.batching import Batcher, Scheduled
from pyllama.engine.cache import CacheManager, Prefix
from pyllama.engine.job import SHORT_PROMPT, Job, JobState
from pyllama.engine.pacing import Budget
from pyllama.engine.waiting import WaitQueue
from pyllama.errors import ContextFullError

LOOKAHEAD = 16  # how many waiting jobs are considered, beyond one for each place
HEADROOM = 64  # cells kept for each answer, so that a short one is never preempted for lack of any
MIN_PREFIX_TO_WAIT_FOR = 8  # tokens that a job would be spared by waiting for another's prefill
# A short prompt is in a burst if this many others wait, and it comes this soon after the latest.
# Fewer are no sign of one, since the prompts of different users can come together by chance.
BURST_SIZE, BURST_SECONDS = 3, 0.25
# A job that pauses for its reader keeps its place for this many seconds. Most readers are back much
# sooner, and would otherwise wait out another job's time slice after every pause.
PLACE_KEPT_SECONDS = 0.5

_ADMISSIBLE = (JobState.WAITING, JobState.PREEMPTED)
_RUNNING = (JobState.ADMITTED, JobState.RUNNING)


class Scheduler:
    """Used by the engine's thread, except that `Engine.stats` reads its counts from any thread."""

    def __init__(self, cache: CacheManager, max_running: int) -> None:
        self.cache, self.max_running = cache, max_running
        self.waiting = WaitQueue()
        self.running: list[Job] = []  # in the order of their admission
        self.paused: set[Job] = set()  # preempted, and out of the queue until their readers ask
        self._kept_places: dict[Job, float] = {}  # of jobs that paused, each with when that ends
        self.total_preemptions = 0
        self._batcher = Batcher(cache)
        self._urgent: dict[Job, int] = {}  # those that wait, each with the tokens it has to prefill
        self._short: dict[Job, None] = {}  # the short prompts that wait, the oldest first
        self._overtaken_since: float | None = None  # None once a job is admitted in its turn

    def add(self, job: Job) -> None:
        is_first = not self.waiting.has_group(job.group)
        self.waiting.add(job)
        if not is_first or any(each.group is job.group for each in self.running):
            return
        size = len(job.tokens) - self.cache.at_hand(job)
        if size <= SHORT_PROMPT:
            if not self._is_in_burst(job):
                job.is_urgent, self._urgent[job] = True, size
            self._short[job] = None

    def remove(self, job: Job) -> None:
        if job in self.waiting:
            self._dequeue(job)
        elif job in self.paused:
            self.paused.remove(job)
        else:
            self.running.remove(job)
        self._kept_places.pop(job, None)
        self.cache.release(job)

    def pause(self, job: Job, now: float) -> None:
        self._stop_running(job)
        self.paused.add(job)
        self._kept_places[job] = now + PLACE_KEPT_SECONDS

    @property
    def next_deadline(self) -> float:
        """When a waiting job could get a place, even if nothing else happens."""
        return min(self._kept_places.values(), default=math.inf) if self.waiting else math.inf

    def resume(self, job: Job) -> None:
        self.paused.remove(job)
        self.waiting.add(job, at_front=True)

    def upcoming(self, wanted: Callable[[Job], bool]) -> list[Job]:
        """The wanted waiting jobs that are urgent, and a few more than there are free places."""
        count = self.max_running - len(self.running) + LOOKAHEAD
        in_turn = islice(self.waiting.in_turn(wanted), count)
        return [*filter(wanted, self._urgent), *(job for job in in_turn if not job.is_urgent)]

    def backlog(self) -> int:
        """About how many tokens the running jobs and the front of the queue have to prefill."""
        front = self.upcoming(lambda job: True)
        waiting = sum(len(job.tokens) for job in front if job.state is not JobState.PREEMPTED)
        return waiting + self._total_pending()

    def schedule(self, now: float, budget: Budget) -> list[Scheduled]:
        self._free_cells()
        if self.waiting:
            self._kept_places = {job: end for job, end in self._kept_places.items() if end > now}
            self._admit_urgent(now, budget.prefill)
            self._admit_in_turn(now, budget.prefill)
        batch = self._batcher.next_batch(self.running, now, budget)
        for job, _, limit in batch:
            if job.state is JobState.ADMITTED:
                job.move_to(JobState.RUNNING)
            if limit and job.slice_start is None:
                job.start_streaming(now)
        return batch

    def _is_in_burst(self, job: Job) -> bool:
        if len(self._short) < BURST_SIZE:
            return False
        return abs(job.submitted - next(reversed(self._short)).submitted) <= BURST_SECONDS

    def _admit_urgent(self, now: float, budget: int) -> None:
        """Admit urgent jobs ahead of their turn, the shortest first."""
        if self._only_overtakers_run():
            return  # if more came for ever, a job that needs the whole cache would starve
        for job in sorted(self._urgent, key=self._urgent.__getitem__):
            if job.state is not JobState.WAITING:
                continue
            size, overtakes = self._urgent[job], job is not next(iter(self.waiting))
            before = {
                each: n for each, n in self._prefills().items() if each.is_urgent and n <= size
            }
            if not self._try_admit(job, before, now, budget):
                break
            if overtakes and self._overtaken_since is None and job.state in _RUNNING:
                self._overtaken_since = now

    def _admit_in_turn(self, now: float, budget: int) -> None:
        """Admit jobs of the groups that have the fewest running, until one cannot be admitted."""
        cached = self.cache.memory.all_cached()

        def is_ready(job: Job) -> bool:
            if job.awaited_prefix:
                other, length = job.awaited_prefix
                if other.state in _RUNNING and other.seq is not None and cached[other.seq] < length:
                    return False
                job.awaited_prefix = None
            return job.state in _ADMISSIBLE

        # Up to `max_running` groups have a job running, so this many include some that have none.
        candidates = list(islice(self.waiting.in_turn(is_ready), self.max_running + LOOKAHEAD))
        while candidates:
            shares = preemption.shares(self.running)
            job = min(candidates, key=lambda each: shares.get(each.group, 0))
            if not self._try_admit(job, self._prefills(), now, budget):
                break  # if later and smaller jobs could pass this one, it might starve
            candidates.remove(job)
            if job.state in _RUNNING:
                self._overtaken_since = None

    def _only_overtakers_run(self) -> bool:
        """Whether all the running jobs went ahead of the queue, since it last moved."""
        since = self._overtaken_since
        return since is not None and all(job.admitted >= since for job in self.running)

    def _prefills(self) -> dict[Job, int]:
        """The running jobs that are prefilling, each with its number of pending tokens."""
        pending = self.cache.pending(self.running)
        return {job: n for job, n in pending.items() if n > 1 or job.state is JobState.ADMITTED}

    def _try_admit(self, job: Job, prefills: dict[Job, int], now: float, budget: int) -> bool:
        """Admit the job, or let it wait for a prefix. Return False if there is no room for it yet.

        A job is not admitted while `prefills` claim the whole budget, because by waiting it may
        find its prefix computed by one of them. A long prompt claims only a quarter of the budget,
        so that others can be admitted beside it. An urgent one claims only from other urgent ones.
        """
        claims = [n for each, n in prefills.items() if job.is_urgent or not each.is_urgent]
        if sum(min(count, max(budget // 4, 1)) for count in claims) >= budget:
            return False
        if not self._has_place(job) and not (self.running and self._victim_for(job, now)):
            return False
        prefix, saved = self.cache.best_prefix(job)
        job.awaited_prefix = _coming_prefix(job, max(prefix.length, saved.length), prefills)
        if job.awaited_prefix:
            return True
        if fits := self._preempt_until_fits(job, prefix, saved, now):
            self._admit(job, prefix, saved, now)
        return fits

    def _has_place(self, job: Job) -> bool:
        kept_for_others = len(self._kept_places) - (job in self._kept_places)
        return len(self.running) + kept_for_others < self.max_running

    def _victim_for(self, job: Job, now: float) -> Job | None:
        # While urgent jobs may not overtake, they wait for the queue's first, so it is urgent too.
        is_urgent = job.is_urgent or (bool(self._urgent) and self._only_overtakers_run())
        return preemption.victim_for(
            job.group, is_urgent, self.running, self.waiting, now, self.cache.can_park
        )

    def _preempt_until_fits(self, job: Job, prefix: Prefix, saved: Saved, now: float) -> bool:
        """Preempt the jobs that have to make way for this one, and return whether it then fits.

        Idle sequences do not count, because they can be evicted.
        """
        cache = self.cache
        needed = max(len(job.tokens) + _headroom(job), saved.cells) - prefix.length
        while True:
            if not self.running:
                return True  # waiting would gain it nothing
            if self._has_place(job):
                promised = self._total_pending() + sum(map(_headroom, self.running))
                if cache.context.try_reserve(cache.used_by_running(prefix) + promised + needed):
                    return True
            if not (victim := self._victim_for(job, now)):
                return False
            # A stream has had its turn. A prompt has not, and goes on as soon as it can.
            self._preempt(victim, to_front=victim.slice_start is None)

    def _admit(self, job: Job, prefix: Prefix, saved: Saved, now: float) -> None:
        self.cache.allocate(job, prefix)
        self._dequeue(job)
        self.running.append(job)
        job.move_to(JobState.ADMITTED)
        if self._kept_places.pop(job, None) is None:  # else its time slice goes on
            job.admitted, job.slice_start = now, None
        # The last page may reach too far for the memory, though the job's prompt does not.
        with contextlib.suppress(ContextFullError):
            if saved:
                self._free_cells(extra=max(saved.cells - len(job.tokens), 0))
            if job.state is JobState.ADMITTED:
                self.cache.load(job, saved)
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
                self._preempt(preemption.youngest_of_largest_share(self.running), to_front=True)

    def _total_pending(self) -> int:
        return sum(self.cache.pending(self.running).values())

    def _preempt(self, job: Job, to_front: bool = False) -> None:
        self._stop_running(job)
        self.waiting.add(job, to_front)
        self.total_preemptions += 1

    def _stop_running(self, job: Job) -> None:
        self.running.remove(job)
        self.cache.release(job, preempted=True)
        job.move_to(JobState.PREEMPTED)
        job.is_urgent = False

    def _dequeue(self, job: Job) -> None:
        self.waiting.remove(job)
        self._urgent.pop(job, None)
        self._short.pop(job, None)
        job.awaited_prefix = None


def _coming_prefix(job: Job, cached: int, prefills: dict[Job, int]) -> tuple[Job, int] | None:
    """A prefilling job that will compute more of this job's prompt than is `cached`, and how much.

    The job waits for that and then shares those cells. That is how requests that arrive together
    compute their system prompt once. `prefills` has each prefilling job's pending tokens.
    """
    for other, pending in prefills.items():
        # If the other's prefill is under way, even one more token is worth a step's wait.
        stop = cached + (1 if other.state is JobState.RUNNING else MIN_PREFIX_TO_WAIT_FOR)
        if (
            len(other.tokens) - pending < stop <= job.reusable
            and other.scope == job.scope
            and other.tokens[cached:stop] == job.tokens[cached:stop]  # the quick test first
            and (common := common_prefix(other.tokens, job.tokens)) >= stop
        ):
            return other, min(common, job.reusable)
    return None


def _headroom(job: Job) -> int:
    return min(job.generation.max_length - len(job.tokens), HEADROOM)
