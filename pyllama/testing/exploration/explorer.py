"""Many short runs on fresh state, each under another schedule.

Take two threads that each do `state.count += 1`, and a check that the count ends at 2:

1. In the first two runs each thread goes first in turn, and runs to its end. Both runs pass. They
   record each instruction at which another thread could have taken over.
2. Each later run preempts a thread at one or more of those instructions.
3. One of them stops a thread after it has read `count`, and before it writes it. The other thread
   then adds 1, and the first overwrites that. The check fails, and the report shows both turns.

`schedule.py` chooses the schedules, `scheduler.py` carries one out, and `primitives.py` keeps locks
and sleeps from blocking where the scheduler cannot see it.
"""

import _thread
import functools
import gc
import inspect
import itertools
import math
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pyllama._support.checks import integer
from pyllama.errors import BusyError
from pyllama.testing.exploration.primitives import Patches
from pyllama.testing.exploration.report import Exploration, failure
from pyllama.testing.exploration.schedule import Schedule, Search
from pyllama.testing.exploration.scheduler import Abandoned, Run, current

State = TypeVar("State")

_exploring = _thread.allocate_lock()  # `Patches` changes the whole process, so only one may run.


def explore(
    setup: Callable[[], State],
    *threads: Callable[[State], object],
    check: Callable[[State], object] | None = None,
    runs: int = 1000,
    seed: int | None = None,
    replay: str | None = None,
) -> Exploration:
    """Look for an order of the threads' steps in which one raises, all wait, or `check` fails.

    Each run calls `setup()`, gives its result to each of `threads` on a thread of its own, and
    then to `check`, which fails by raising or by returning False. A failure is an
    `AssertionError`, whose `schedule` is what `replay` takes.
    """
    __tracebackhide__ = True
    if not threads:
        raise TypeError("give explore the functions to run after setup, one for each thread")
    for function in setup, *threads, check or setup:
        check_runs_when_called(function)
    runs = integer("runs", runs, 1)
    seed = (
        random.SystemRandom().getrandbits(32) if seed is None else integer("seed", seed, 0, 2**64)
    )
    if not _exploring.acquire(False):
        raise BusyError("explore() changes `threading` for the whole process; use one at a time")
    collecting = gc.isenabled()
    gc.disable()  # A collection runs finalizers at points that a replay could not repeat.
    try:
        with Patches() as patches:
            for each in setup, *threads:
                patches.patch_reachable(each)
                patches.patch_reachable(getattr(each, "__globals__", None))
            attempt = functools.partial(_attempt, patches, setup, threads, check)
            if replay is None:
                return _search(attempt, Search(len(threads), seed), runs, seed)
            for _ in range(2):  # the first run may take another path, while it fills caches
                if (run := attempt(Schedule.parse(replay))).failed:
                    raise failure(run, "This is a replay.")
            return Exploration(None, 2, (0, 0))
    finally:
        if collecting:
            gc.enable()
        _exploring.release()


def check_runs_when_called(function: object) -> None:
    """Refuse a generator or an async function, whose body would not run, so that all would pass."""
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r:.80}; give each by itself")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"calling {function!r:.80} would not run it; wrap it in a plain function")


def run_check(check: Callable[[State], object], state: State) -> None:
    __tracebackhide__ = True
    if isinstance(outcome := check(state), bool | np.bool_) and not outcome:
        raise AssertionError("check returned False")


def _search(
    attempt: Callable[[Schedule], Run], search: Search, runs: int, seed: int
) -> Exploration:
    __tracebackhide__ = True
    count = 0
    for count, schedule in enumerate(itertools.islice(search, runs), 1):
        if (run := attempt(schedule)).failed:
            raise failure(_simplest(attempt, run), f"Found in run {count} with seed={seed}.")
        search.learn(schedule, run.points, len(run.tasks) - 1)
        if count % 50 == 0:
            gc.collect(1)
    return Exploration(seed, count, search.single_preemptions())


def _simplest(attempt: Callable[[Schedule], Run], run: Run) -> Run:
    """Take each preemption out of a failed run's schedule in turn, if it fails without it too."""
    for point in run.schedule.preemptions:
        fewer = tuple(each for each in run.schedule.preemptions if each != point)
        if (simpler := attempt(run.schedule._replace(preemptions=fewer))).failed:
            run = simpler
    return run


def _attempt(
    patches: Patches,
    setup: Callable[[], Any],
    functions: Sequence[Callable[[Any], object]],
    check: Callable[[Any], object] | None,
    schedule: Schedule,
) -> Run:
    """Do one run: `setup`, the threads under `schedule`, and then `check`."""
    __tracebackhide__ = True
    run, given = Run(schedule, patches.patch_reachable), []
    try:
        state = setup()
        for number, function in enumerate(functions):
            name = f"thread {number + 1} ({getattr(function, '__name__', 'function')})"
            threading.Thread(target=function, args=(state,), name=name, daemon=True).start()
            given.append(run.tasks[-1])
            given[-1].priority = schedule.priorities[number % len(schedule.priorities)]
        run.exploring = True
        run.wait(lambda: all(task.done for task in given), math.inf, "the threads")
        run.exploring = False
        try:
            if check and not run.errors:
                run_check(check, state)
            del state
            run.sleep(0)  # Let the threads that the code under test started get as far as they can.
        except Exception as error:
            run.errors.append((run.tasks[0], error))
    except Abandoned:
        pass
    finally:
        run.finish()
        current.run = None
    for task in given:
        task.thread.join(1)  # so that they have released their locks before the next run
    return run
