"""Keeping a forked child from waiting for a lock that nobody will release.

A child has only the thread that called `fork()`. A lock that another thread held at that moment
stays held in the child for ever. `PerProcess` gives the child new locks in place of pyllama's own.
Python's locks on modules that are being imported cannot be replaced, so importing this module also
makes `fork()` wait while another thread imports a part of pyllama or another library.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_IMPORT_TIMEOUT = 10.0  # there must be one, since the import may wait for the thread that forks
_stuck_imports: set[str] = set()  # those that have timed out once are not waited for again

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


def _is_library(name: str) -> bool:
    """Whether a module is one that pyllama might import, and not one of the user's program.

    A program may do all its work inside the import of one of its own modules, so there is no use
    in waiting for those.
    """
    package = name.partition(".")[0]
    if package == "pyllama" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(name), "__file__", None)  # there is none until it is found
    return file is None or "site-packages" in file or "dist-packages" in file


def _imports_on_other_threads() -> set[str]:
    """The names of the library modules whose import locks other threads hold.

    The threads' stacks would tell us too, but reading the frames of a running thread can crash
    Python 3.11, and is not safe without the GIL.
    """
    references = vars(sys.modules["_frozen_importlib"])["_module_locks"].copy()
    return {
        name
        for name, reference in references.items()
        if (lock := reference())
        and lock.owner not in (None, threading.get_ident())
        and _is_library(name)
    }


def wait_for_imports() -> None:
    deadline = time.monotonic() + _IMPORT_TIMEOUT
    while pending := _imports_on_other_threads() - _stuck_imports:
        if time.monotonic() > deadline:
            _stuck_imports.update(pending)
            return
        time.sleep(0.002)


at_fork(before=wait_for_imports, after_in_child=_next_generation)
