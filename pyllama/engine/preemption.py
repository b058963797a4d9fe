"""Which running job makes way, when a waiting job has no place or the cache has no room.

A group's *share* is how many of its jobs are running. The job that makes way is always from a
group with the largest share, so a lone stream is never preempted for a request's hundredth choice.
"""

from collections import Counter
from collections.abc import Callable

from pyllama.engine.job import Job
from pyllama.engine.waiting import WaitQueue

# A stream's time slice is so many seconds for each waiting group. It is short while some waiting
# job has never run, so that its first token comes soon, and long once they have all had a turn.
SLICE_BEFORE_NEW = 0.5
SLICE_BEFORE_PREEMPTED = 3.0
LONGEST_SLICE = 30.0


def shares(running: list[Job]) -> Counter[object]:
    return Counter(job.group for job in running)


def youngest_of_largest_share(running: list[Job]) -> Job:
    """`running` is in the order of admission, here and below."""
    counts = shares(running)
    return max(reversed(running), key=lambda job: counts[job.group])


def victim_for(
    group: object,
    is_urgent: bool,
    running: list[Job],
    waiting: WaitQueue,
    now: float,
    can_park: Callable[[Job], bool],
) -> Job | None:
    """The job to preempt so that a job of `group` can run, or None if that has to wait."""
    counts = shares(running)
    if max(counts.values()) > counts[group] + 1:  # the swap makes their shares more even
        return youngest_of_largest_share(running)
    if counts[group]:
        return None
    overdue, since = None, now - _time_slice(waiting, is_urgent)
    for each in running:
        if each.slice_start is not None and each.slice_start < since:
            overdue, since = each, each.slice_start
    if overdue or not is_urgent:
        return overdue
    # A prompt that lost its cache each time would never be finished, so it must be able to keep it.
    prompts = (each for each in reversed(running) if each.slice_start is None)
    return next(
        (
            each
            for each in prompts
            if each.admitted < since and not each.is_urgent and can_park(each)
        ),
        None,
    )


def _time_slice(waiting: WaitQueue, is_urgent: bool) -> float:
    any_new = len(waiting) > waiting.n_preempted
    per_group = SLICE_BEFORE_NEW if any_new else SLICE_BEFORE_PREEMPTED
    return min(SLICE_BEFORE_NEW if is_urgent else per_group * waiting.n_groups, LONGEST_SLICE)
