"""Keeping a forked child from waiting for a lock that nobody will release.

A child has only the thread that called `fork()`. A lock that another thread held at that moment
stays held in the child for ever. `PerProcess` gives the child new locks in place of pyllama's own.
Python's locks on modules that are being imported cannot be replaced, so importing this module also
makes `fork()` wait for the imports that pyllama has started on other threads.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Generic, TypeVar

Value = TypeVar("Value")

_IMPORT_TIMEOUT = 10.0  # there must be one, since the import may wait for the thread that forks

# Where there is no fork(), there is nothing to register.
at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

# The number of forks between the first process and this one. A process id would not do as the key,
# because a descendant may be given the id of an ancestor that has exited.
_generation = 0


class PerProcess(Generic[Value]):
    """A value, such as a lock, that is made anew in each forked child."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[int, Value] = {}

    def get(self) -> Value:
        if _generation not in self._values:
            # If two threads get here at once, `setdefault` makes both use the same value.
            self._values.setdefault(_generation, self._make())
        return self._values[_generation]


def _next_generation() -> None:
    global _generation
    _generation += 1


def _is_importing_for_pyllama(frame: FrameType | None) -> bool:
    """Whether a thread's stack has an import in progress that pyllama's code started."""
    importing = False
    while frame:
        importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "pyllama":
            return True
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    deadline, me = time.monotonic() + _IMPORT_TIMEOUT, threading.get_ident()
    frames = sys._current_frames  # noqa: SLF001
    while time.monotonic() < deadline and any(
        _is_importing_for_pyllama(frame) for ident, frame in frames().items() if ident != me
    ):
        time.sleep(0.002)


at_fork(before=_wait_for_imports, after_in_child=_next_generation)
