"""Keeping daemon threads out of other people's extensions while the interpreter exits.

CPython ends a daemon thread when it next asks for the GIL, by unwinding its stack. Through the
frames of Rust or C++ that is a crash. The guard sees to llama.cpp; this is for all else.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from pyllama._support.system.fork import at_fork

Returned = TypeVar("Returned")

PATIENCE = 3.0

_inside: set[int] = set()
_exiting_thread: list[int] = []
at_fork(after_in_child=_inside.clear)


def exit_waits_for(function: Callable[..., Returned], /, *args: object) -> Returned:
    """Call a callback or an extension. Exit lets the call finish, and lets no new one start."""
    thread = threading.get_ident()
    if thread in _inside:
        return function(*args)
    try:
        _inside.add(thread)  # before the flag is read: either exit sees this, or this sees exit
        if _exiting_thread and thread not in _exiting_thread:
            _inside.discard(thread)
            threading.Event().wait()
        return function(*args)
    finally:
        _inside.discard(thread)


def wait_for_calls() -> None:
    _exiting_thread.append(threading.get_ident())
    deadline = time.monotonic() + PATIENCE
    while _inside.difference(_exiting_thread) and time.monotonic() < deadline:
        time.sleep(0.001)
