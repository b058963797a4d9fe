"""Short explorations of pyllama's async code. PYLLAMA_TEST_RUNS makes them go further."""

import asyncio
import contextlib
import functools
import os
import time
from unittest import mock

from pyllama import Sampling
from pyllama.testing import assert_no_leaks, explore, explore_cancellations
from pyllama.testing.exploration import effects, values

RUNS = int(os.environ.get("PYLLAMA_TEST_RUNS", "0"))

# The modules in which tasks and threads meet. With FastAPI, the templates and all of an engine's
# step traced as well, a run would take up to a second.
_SHARED_STATE = (
    *("tests.server", "tests.testing", "tests.ownership.toys", "pyllama._support.threads"),
    *("pyllama.ownership.mutex", "pyllama.generation.stream", "pyllama.generation.completion"),
    *("pyllama.session.session", "pyllama.engine.engine", "pyllama.engine.runner"),
    *("pyllama.embedder", "pyllama.server"),
)


@contextlib.contextmanager
def _exploring(traced):
    """Look for races only in the modules `traced`, and for leaks everywhere."""
    is_library = functools.cache(lambda module: not str(module).startswith(traced))
    effects._instances_hide_state.cache_clear()  # which goes by `is_library`
    try:
        with mock.patch.object(values, "is_library", is_library), assert_no_leaks():
            yield
    finally:
        effects._instances_hide_state.cache_clear()


def cancel_everywhere(setup, call, check, preempted=0):
    """Cancel at every point, and then try `preempted` schedules that also switch threads."""
    preempted = max(preempted, RUNS)

    async def honouring_cancellation(it):
        await call(it)
        assert not asyncio.current_task().cancelling(), "the cancellation was swallowed"

    def search(runs):
        return explore_cancellations(setup, honouring_cancellation, check, runs=runs, seed=0)

    with _exploring(_SHARED_STATE if preempted else __name__):  # only preempting needs the races
        _, points = search(2).cancellations
        print(report := search(2 + points + preempted))
    assert report.cancellations == (points, points) and points, report
    assert not report.diverged, report


def interleave(setup, *workers, check, runs):
    with _exploring(_SHARED_STATE):
        print(report := explore(setup, *workers, check=check, runs=max(runs, RUNS), seed=0))
    assert report.runs > 2 and not report.diverged, report


async def settled():
    """Returns once every other task and thread is idle, as no long timer passes before that."""
    await asyncio.sleep(1000)


class SlowWork:
    """Threads call `step` in their work, so that a task can be cancelled in the middle of that."""

    def __init__(self):
        self._loop, self.steps = asyncio.get_running_loop(), 0

    def step(self):
        self.steps += 1
        self._loop.call_soon_threadsafe(int)  # A cancellation comes only after some callback.
        time.sleep(0)

    def sampling(self):
        """Greedy, with a step for each token."""
        return Sampling(temperature=0, custom=lambda *_: self.step())
