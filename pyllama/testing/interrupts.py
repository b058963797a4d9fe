"""A Ctrl-C at each point in turn where Python runs signal handlers.

Python offers no list of those points, so we let it show them. We mark a signal as pending, and its
handler marks it as pending again. The handler is therefore called at every point, and counts them.
`interrupted_at(2, action)` lets two points pass, and raises `KeyboardInterrupt` at the third.
`explore_interrupts` tries 0, 1, 2 and so on, until the call ends before it reaches the point.
"""

import _thread
import contextlib
import gc
import inspect
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from pyllama._support.checks import number
from pyllama.testing.exploration.scenario import check_is_function, check_outcome

State = TypeVar("State")


def explore_interrupts(
    setup: Callable[[], State],
    call: Callable[[State], object],
    check: Callable[[State], object] | None = None,
    *,
    patience: float = 10,
) -> int:
    """Interrupt `call(setup())` at each point where Python could, and return how many there are.

    After each, while the exception is kept alive as a REPL keeps it, `check(state)` must not raise,
    return False or take over `patience` seconds. By default it is `call` again.
    """
    __tracebackhide__ = True
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("only the main thread gets a KeyboardInterrupt; call this from there")
    for function in setup, call, check or call:
        check_is_function(function)
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{function!r:.80} is async; use explore_cancellations for it")
    patience = number("patience", patience, 0.001, threading.TIMEOUT_MAX)
    # The first call is not interrupted, so that it can finish its imports. An interrupt during an
    # import can leave Python's own import lock held.
    call(setup())
    for point in itertools.count():
        state = setup()
        reached, kept = interrupted_at(point, call, state)
        try:
            with _time_limit(patience):
                check_outcome(check(state)) if check else call(state)
        except Exception as error:
            frames = traceback.extract_tb(kept.__traceback__)[1:-1] if kept else []
            where = "".join(traceback.format_list(frames)) if reached else "  none\n"
            raise AssertionError(f"{error!r}, after an interrupt at:\n{where}") from error
        if not reached:
            break
    return point


def _is_under_a_global_lock(frame: FrameType | None) -> bool:
    """An interrupt in these modules can leave a lock of theirs held, and hang every later test."""
    frames = traceback.walk_stack(frame) if frame else ()
    return any(each.f_globals.get("__name__") in ("logging", "threading") for each, _ in frames)


class _PendingSignal:
    """`instance[number]` marks that signal as pending.

    It is a subscript because Python runs pending handlers straight after a call. The handler would
    then be called inside itself, and not at the next point of the code under test.
    """

    __getitem__ = staticmethod(_thread.interrupt_main)


def interrupted_at(
    point: int, action: Callable[..., object], *args: object
) -> tuple[bool, KeyboardInterrupt | None]:
    """Run `action`, with a KeyboardInterrupt at its `point`th check for signals.

    Returns whether it got that far, and the exception unless a finalizer swallowed it.
    """
    left, running, set_pending = point, True, _PendingSignal()

    def handler(number: int, frame: FrameType | None) -> None:
        nonlocal left
        if running:
            if left or not _is_under_a_global_lock(frame):
                left -= 1
            if left < 0:
                raise KeyboardInterrupt
            set_pending[signal.SIGUSR2]

    previous, hook = signal.signal(signal.SIGUSR2, handler), sys.unraisablehook
    sys.unraisablehook = lambda raised: left < 0 or hook(raised)
    collecting, kept = gc.isenabled(), None
    gc.disable()
    try:
        set_pending[signal.SIGUSR2]
        action(*args)
        running = False
    except KeyboardInterrupt as error:
        if left >= 0:  # The user really pressed Ctrl-C.
            raise
        kept = error
    finally:
        running = False
        signal.signal(signal.SIGUSR2, previous)
        sys.unraisablehook = hook
        if collecting:
            gc.enable()
    return left < 0, kept


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def give_up(number: int, frame: object) -> None:
        raise TimeoutError(f"no end after {seconds:g} s; a lock may have been left held")

    previous = signal.signal(signal.SIGUSR2, give_up)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, previous)
