"""What a forked child must not share with the threads that it does not have."""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Generic, TypeVar

Value = TypeVar("Value")

_IMPORT_PATIENCE = 10.0  # bounded, as the import may be waiting for the thread that forks

# Where there is no fork(), there is nothing to register.
at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)

_generation = 0  # not the process id, which a descendant may be given again


class PerProcess(Generic[Value]):
    """A value, such as a lock, that is made anew in each forked child."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[int, Value] = {}

    def get(self) -> Value:
        if _generation not in self._values:
            self._values.setdefault(_generation, self._make())  # of two threads, one wins
        return self._values[_generation]


def _next_generation() -> None:
    global _generation
    _generation += 1


def _imports_for_pyllama(frame: FrameType | None) -> bool:
    importing = False
    while frame:
        importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "pyllama":
            return True
        frame = frame.f_back
    return False


def _finish_imports() -> None:
    """A child would wait for ever for a module that another thread had half imported."""
    deadline, me = time.monotonic() + _IMPORT_PATIENCE, threading.get_ident()
    frames = sys._current_frames  # noqa: SLF001
    while time.monotonic() < deadline and any(
        _imports_for_pyllama(frame) for ident, frame in frames().items() if ident != me
    ):
        time.sleep(0.002)


at_fork(before=_finish_imports, after_in_child=_next_generation)
