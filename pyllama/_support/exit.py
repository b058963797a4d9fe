"""Keeping daemon threads out of other people's extensions while the interpreter exits.

During exit, CPython ends a daemon thread the next time that the thread asks for the GIL, by
unwinding its stack. If the stack has frames of Rust or C++, the process crashes. The native guard
prevents that for calls into llama.cpp. This module prevents it for other code that our threads
call, such as a user's callback or store, which may be inside any extension.

For example, a store's thread calls `exit_waits_for(store.put, key, data)`, and the program then
ends. The guard's exit handler calls `wait_for_calls`, which returns when the `put` does, or after
3 seconds. If the thread goes on to another `put`, it sleeps for ever in place of making the call.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from pyllama._support.system.fork import at_fork

Returned = TypeVar("Returned")

_EXIT_TIMEOUT = 3.0

_threads_in_calls: set[int] = set()
_exiting_thread: list[int] = []  # empty until exit begins
at_fork(after_in_child=_threads_in_calls.clear)


def exit_waits_for(function: Callable[..., Returned], /, *args: object) -> Returned:
    """Call a callback or an extension. Exit lets the call finish, and lets no new one start."""
    thread = threading.get_ident()
    if thread in _threads_in_calls:  # a nested call, for which exit waits already
        return function(*args)
    try:
        # This thread registers and then looks for exit, while `wait_for_calls` announces exit and
        # then looks for threads. So in a race, at least one of the two sees the other.
        _threads_in_calls.add(thread)
        if _exiting_thread and thread not in _exiting_thread:
            _threads_in_calls.discard(thread)
            threading.Event().wait()  # until the process ends
        return function(*args)
    finally:
        _threads_in_calls.discard(thread)


def wait_for_calls() -> None:
    """Begin the exit: stop other threads from starting calls, and wait for those in progress."""
    _exiting_thread.append(threading.get_ident())
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while _threads_in_calls.difference(_exiting_thread) and time.monotonic() < deadline:
        time.sleep(0.001)
