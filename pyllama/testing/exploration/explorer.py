"""The search as a user calls it: many runs, until one fails or none is left."""

import _thread
import contextlib
import functools
import gc
import itertools
import random
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from pyllama._support.checks import integer
from pyllama.errors import BusyError
from pyllama.testing.deferred import NEVER_AWAITED
from pyllama.testing.exploration.outcomes import CannotExploreError, Exploration
from pyllama.testing.exploration.patches import Patches
from pyllama.testing.exploration.report import failure
from pyllama.testing.exploration.scenario import Cancelling, Scenario
from pyllama.testing.exploration.schedule import Schedule, parse_schedule
from pyllama.testing.exploration.scheduler import Run
from pyllama.testing.exploration.search import Search

State = TypeVar("State")
Attempt = Callable[[Schedule], Run]

_PROGRESS_SECONDS = 1.0
_exploring = _thread.allocate_lock()  # `Patches` changes the whole process, so only one may run.


def explore(
    setup: Callable[[], Awaitable[State] | State],
    *threads: Callable[[State], object],
    check: Callable[[State], object] | None = None,
    runs: int = 1000,
    seed: int | None = None,
    replay: str | None = None,
) -> Exploration:
    """Look for an order of the workers' steps in which one raises, all wait, or `check` fails.

    Each run calls `setup()`, gives its result to each of `threads`, and then to `check`, which
    fails by raising or by returning False. A plain function gets a thread of its own, and async
    functions are tasks on one event loop. A failure is an `ExplorationFailure`, whose `schedule` is
    what `replay` takes.
    """
    __tracebackhide__ = True
    if not threads:
        raise TypeError("give explore the functions to run after setup, one for each thread")
    return _explore(Scenario(setup, threads, check), runs, seed, replay)


def explore_cancellations(
    setup: Callable[[], Awaitable[State] | State],
    call: Callable[[State], Awaitable[object]],
    check: Callable[[State], object] | None = None,
    *,
    runs: int = 1000,
    seed: int | None = None,
    replay: str | None = None,
) -> Exploration:
    """Cancel `call(setup())` at each `await` in turn, also in the tasks that it has started.

    As soon as the call has ended, `check(state)` must not raise, return False or wait for ever. It
    may be async, and by default it is `call` again. Threads that the call has left behind are
    explored against it, as by `explore`.
    """
    __tracebackhide__ = True
    return _explore(Cancelling(setup, call, check), runs, seed, replay)


def _explore(scenario: Scenario, runs: int, seed: int | None, replay: str | None) -> Exploration:
    __tracebackhide__ = True
    runs = integer("runs", runs, 1)
    seed = (
        random.SystemRandom().getrandbits(32) if seed is None else integer("seed", seed, 0, 2**64)
    )
    schedule = None if replay is None else parse_schedule(replay)
    if not _exploring.acquire(False):
        raise BusyError("explore() changes `threading` for the whole process; use one at a time")
    collecting = gc.isenabled()
    gc.disable()  # A collection runs finalizers at points that a replay could not repeat.
    try:
        with Patches() as patches, warnings.catch_warnings():
            # A function that turns out to need a loop may drop a coroutine at its first try.
            warnings.filterwarnings("ignore", NEVER_AWAITED, module=Scenario.__module__)
            for each in scenario.functions:
                patches.patch_reachable(each)
                patches.patch_reachable(getattr(each, "__globals__", None))
            attempt = functools.partial(scenario.run, patches)
            return _search(attempt, runs, seed) if schedule is None else _replay(attempt, schedule)
    finally:
        if collecting:
            gc.enable()
        _exploring.release()


def _search(attempt: Attempt, runs: int, seed: int) -> Exploration:
    __tracebackhide__ = True
    search, count = Search(seed), 0
    with _progress(search) as show:
        # The first run fills caches and imports modules, so no later one could follow its path.
        warm_up: list[Schedule] = [()] if runs > 1 else []
        schedules = itertools.chain(warm_up, search)
        for count, schedule in enumerate(itertools.islice(schedules, runs), 1):
            if _fault_of(run := attempt(schedule)):
                raise failure(_shrunk(attempt, run), f"Found in run {count} with seed={seed}.")
            if count > len(warm_up):
                search.learn(run)
            if count % 50 == 0:
                gc.collect(1)
            show(count)
    return Exploration(
        seed,
        count,
        single_preemptions=search.single_preemptions,
        preemptions=search.preemptions,
        untried=search.untried,
        diverged=search.diverged,
        cancellations=search.cancellations,
    )


def _replay(attempt: Attempt, schedule: Schedule) -> Exploration:
    __tracebackhide__ = True
    for _ in range(2):  # the first run may take another path, while it fills caches
        if _fault_of(run := attempt(schedule)):
            raise failure(run, "This is a replay.")
    return Exploration(None, 2, (0, 0), diverged=int(len(run.taken) < len(schedule)))


def _fault_of(run: Run) -> object:
    """Something that is equal for two runs that failed in the same way, and false for a pass."""
    __tracebackhide__ = True
    if run.is_uncontrolled:
        raise CannotExploreError(run.stuck)
    return type(run.errors[0][1]) if run.errors else run.stuck


def _shrunk(attempt: Attempt, run: Run) -> Run:
    """Take decisions out of a failed run's schedule, for as long as it fails without them too."""
    for schedule in _simpler_schedules(run.decisions):
        simpler = attempt(schedule)
        if not simpler.is_uncontrolled and _fault_of(simpler) == _fault_of(run):
            return _shrunk(attempt, simpler)
    return run


def _simpler_schedules(schedule: Schedule) -> Iterator[Schedule]:
    for at in range(len(schedule)):
        yield schedule[:at] + schedule[at + 1 :]
    for at, (first, second) in enumerate(itertools.pairwise(schedule)):
        # Two may be needless only together, as when one switches to a thread and one switches back.
        yield schedule[:at] + schedule[at + 2 :]
        # The first may only make two threads with the same code swap their roles.
        merged = first._replace(point=second.point._replace(strand=first.point.strand))
        if first.action >= 0 and second.action >= 0:
            yield (*schedule[:at], merged, *schedule[at + 2 :])


@contextlib.contextmanager
def _progress(search: Search) -> Iterator[Callable[[int], None]]:
    """On a terminal, keep one line up to date during a long search, and erase it at the end."""
    shown, width = time.perf_counter(), 0

    def show(count: int) -> None:
        nonlocal shown, width
        if time.perf_counter() - shown >= _PROGRESS_SECONDS and sys.stderr and sys.stderr.isatty():
            line = f"explore: {count:,} runs, {search.untried:,} schedules known and untried"
            shown, width = time.perf_counter(), max(width, len(line))
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
