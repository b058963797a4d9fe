"""Waiting in real time, for what the scheduler does not control."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from pyllama.testing.exploration.steps import Site
from pyllama.testing.exploration.values import is_library
from pyllama.testing.interleaving import PATIENCE

IDLE_SECONDS = 3.0  # A process that uses no CPU for so long is blocked, and not just computing.
_INTERVAL = 0.25
_real_join, _real_monotonic = threading.Thread.join, time.monotonic


def comes_true(wait: Callable[[float], object], progress: Callable[[], object]) -> bool:
    """Call `wait(seconds)` until it succeeds, or until nothing seems to happen any more.

    A long native call makes no `progress()` either. It uses the CPU, so it is given more time.
    """
    seen, cpu = progress(), time.process_time()
    progressed = worked = _real_monotonic()
    while not wait(_INTERVAL):
        now, seen_before, cpu_before = _real_monotonic(), seen, cpu
        seen, cpu = progress(), time.process_time()
        if seen != seen_before:
            progressed = worked = now
        if cpu - cpu_before > _INTERVAL / 10:
            worked = now
        if now - worked > IDLE_SECONDS or now - progressed > 2 * PATIENCE:
            return False
    return True


class OutsideThreads:
    """The threads that a run has not started. If it waits for one, its failure is not real.

    Finding that out takes seconds of waiting. So it is done before the first deadlock, and before a
    timeout only when a run has failed and is repeated with `is_patient`.
    """

    def __init__(self) -> None:
        self.is_patient = False
        self.passed_over = ""  # the names of those that a timeout of the last run did not wait for
        self._harmless: set[threading.Thread] = set()

    def wakes(
        self, ours: Iterable[threading.Thread], can_go_on: Callable[[], object], is_deadlock: bool
    ) -> str:
        """Give them some time. If that lets the run go on, return their names."""
        # A `_DummyThread` stands for one that `threading` did not start, and cannot be joined.
        others = {each for each in threading.enumerate() if type(each).__name__ != "_DummyThread"}
        others -= {*ours, *self._harmless, threading.main_thread()}
        names = ", ".join(sorted(repr(each.name) for each in others))
        if not (is_deadlock or self.is_patient):
            self.passed_over = names or self.passed_over
            return ""

        def is_decided(seconds: float) -> bool:
            if living := [each for each in others if each.is_alive()]:
                _real_join(living[0], seconds)
            return not living or bool(can_go_on())

        if others and comes_true(is_decided, progress=lambda: None) and can_go_on():
            return names
        self._harmless |= others
        return ""

    @staticmethod
    def blame(names: str) -> str:
        return (
            f"the code waits for a thread that began before this run ({names}); "
            "have setup make the pool, engine or whatever else starts it"
        )


def where_is(thread: threading.Thread) -> Site:
    frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001
    return innermost_site(traceback.walk_stack(frame) if frame else ())


def innermost_site(frames: Iterable[tuple[FrameType, int]]) -> Site:
    """The first of these lines that is in traced code. They go from the innermost call outwards."""
    for frame, line in frames:
        if not is_library(frame.f_globals.get("__name__")):
            return Site(frame.f_code.co_qualname, frame.f_code.co_filename, line)
    return Site("")
