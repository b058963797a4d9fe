"""Locks, threads and clocks that tell the scheduler when they would block.

Only one thread runs at a time. If it blocked on a real lock, the thread that holds the lock would
never get its turn. So `ScheduledLock.acquire` tries the real lock without blocking, and if that
fails, asks the scheduler to run other threads until the lock is free.

Conditions, events, semaphores, queues and futures are built on these primitives, and so need no
stand-ins of their own. On a thread that is not part of a run, each behaves as the real thing does.
"""

import _thread
import functools
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pyllama.errors import OwnershipError
from pyllama.testing.exploration.scheduler import active_run, current
from pyllama.testing.exploration.steps import WHOLE, Access, Kind
from pyllama.testing.exploration.strands import ThreadStrand

_real_lock, _real_rlock = _thread.allocate_lock, _thread.RLock
_LockType, _real_set_exception = _thread.LockType, Future.set_exception
_real_start, _real_join = threading.Thread.start, threading.Thread.join
_real_start_new, _real_sleep, _real_monotonic = _thread.start_new_thread, time.sleep, time.monotonic


class ScheduledLock:
    """Wraps a real lock and adds no state, so code that has the real lock can go on using it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        self._note(Kind.READ)
        return getattr(self._real, name)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        waits = blocking and timeout != 0
        if waits and (run := active_run()) and not self._is_free_for_me():
            run.wait(self._is_free, math.inf if timeout < 0 else timeout, "a lock")
        acquired: bool = self._real.acquire(*((False,) if active_run() else (blocking, timeout)))
        self._note(Kind.READ if not acquired else Kind.ACQUIRE if waits else Kind.WRITE)
        return acquired

    def release(self, *exception: object) -> None:
        self._note(Kind.WRITE if self._is_free() else Kind.RELEASE)
        self._real.release()

    __enter__, __exit__ = acquire, release

    def _is_free(self) -> bool:
        return not self._real.locked()

    def _is_free_for_me(self) -> bool:
        return self._is_free()

    def _note(self, kind: Kind) -> None:
        if run := active_run():
            run.synchronize(Access(run.identity(self._real), WHOLE, kind))


class ScheduledRLock(ScheduledLock):
    def _is_free(self) -> bool:
        return repr(self._real).startswith("<unlocked")  # It has no locked() before Python 3.14.

    def _is_free_for_me(self) -> bool:
        return self._is_free() or self._real._is_owned()  # noqa: SLF001

    # A `Condition` calls these two before and after it waits.

    def _release_save(self) -> object:
        self._note(Kind.RELEASE)
        return self._real._release_save()  # noqa: SLF001

    def _acquire_restore(self, state: object) -> None:
        if (run := active_run()) and not self._is_free():
            run.wait(self._is_free, math.inf, "a lock")
        self._real._acquire_restore(state)  # noqa: SLF001
        self._note(Kind.ACQUIRE)


def scheduled(real: Any) -> ScheduledLock:
    return (ScheduledLock if type(real) is _LockType else ScheduledRLock)(real)


def _maker_of(make: Callable[[], object]) -> type:
    """A stand-in for a function or class that makes locks, which `isinstance` can be given too."""

    class Like(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, type(make()))

        def __call__(cls) -> object:
            return scheduled(make()) if active_run() else make()

    return Like("Lock", (), {})


def start(thread: threading.Thread) -> None:
    if not (run := active_run()) or thread.ident is not None:
        return _real_start(thread)
    run.start(thread)
    # `Thread.start` waits on an event until the new thread is up. The new thread sets that event
    # before it comes under the scheduler, so this wait has to be a real one.
    current.thread.tracer.paused += 1
    try:
        _real_start(thread)
    finally:
        current.thread.tracer.paused -= 1


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    if run := active_run():
        for it in run.strands:
            if isinstance(it, ThreadStrand) and it.real is thread and it is not current.thread:
                if not it.done:
                    limit = math.inf if timeout is None else timeout
                    run.wait(lambda it=it: it.done, limit, it.name)  # type: ignore[misc]
                if not it.done and not run.over:
                    return
                run.synchronize(Access(("ended", it.number), WHOLE, Kind.ACQUIRE))
                break
    _real_join(thread, timeout)


def set_exception(future: Future[Any], error: BaseException) -> None:
    """A pool's thread keeps its error in a future, and nobody reads that of a cancelled call."""
    # A class of the code's own is taken for its signal to stop.
    is_fault = type(error).__module__ == "builtins" or isinstance(error, OwnershipError)
    if (
        (run := active_run())
        and is_fault
        and not isinstance(error, InterruptedError | TimeoutError)
    ):
        run.unread[id(future)] = f"{current.thread.name}, whose result nobody read,", error
    _real_set_exception(future, error)


def reading(real: Callable[..., object]) -> Callable[..., object]:
    def read(future: Future[Any], timeout: float | None = None) -> object:
        try:
            return real(future, timeout)
        finally:
            if (run := active_run()) and future._state == "FINISHED":  # noqa: SLF001
                run.unread.pop(id(future), None)
            del future  # Its error's traceback has this frame.

    return read


def _start_new_thread(function: Any, args: tuple[Any, ...], kwargs: Any = None) -> int | None:
    if not active_run():
        return _real_start_new(function, args, kwargs or {})
    (thread := threading.Thread(None, function, None, args, kwargs, daemon=True)).start()
    return thread.ident


def _sleep(seconds: float) -> None:
    run.sleep(seconds) if (run := active_run()) else _real_sleep(seconds)


def _clock(real: Callable[[], float], unit: float) -> Callable[[], float]:
    """Simulated time, which waits and sleeps move on, so that the machine's speed has no effect."""
    offset = 0 if real is _real_monotonic else real() * unit - _real_monotonic()

    def now() -> float:
        if not (run := active_run()):
            return real()
        return run.now() + offset if unit == 1 else int((run.now() + offset) / unit)

    return functools.partial(now)  # which, like the real one, does not become a method in a class


STAND_INS: dict[Any, Any] = {
    threading.Lock: _maker_of(_real_lock),
    _real_lock: _maker_of(_real_lock),
    _real_rlock: _maker_of(_real_rlock),  # `threading.RLock` calls this one
    _real_start_new: _start_new_thread,
    _real_sleep: _sleep,
    **{real: _clock(real, 1) for real in (time.monotonic, time.perf_counter, time.time)},
    **{
        real: _clock(real, 1e-9) for real in (time.monotonic_ns, time.perf_counter_ns, time.time_ns)
    },
    queue.SimpleQueue: queue._PySimpleQueue,  # type: ignore[attr-defined]  # noqa: SLF001
}
