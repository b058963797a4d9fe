"""Locks, threads and clocks that tell the scheduler when they would block.

Only one thread runs at a time. If it blocked on a real lock, the thread that holds the lock would
never get its turn. So `ScheduledLock.acquire` tries the real lock without blocking, and if that
fails, asks the scheduler to run other threads until the lock is free.

Conditions, events, semaphores, queues and futures are built on these primitives, and so need no
patches of their own. On a thread that is not part of a run, each behaves as the real thing does.
"""

import _thread
import contextlib
import math
import queue
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from pyllama.testing.exploration.scheduler import Run, current, is_library

_REAL_LOCKS = _thread.LockType, _thread.RLock
_real_start, _real_join = threading.Thread.start, threading.Thread.join
_real_sleep, _real_monotonic = time.sleep, time.monotonic
_MAX_DEPTH, _MAX_ITEMS = 4, 500  # of the search for locks that were made earlier


def _active_run() -> Run | None:
    """The run that schedules this thread, or None if the thread should really block."""
    run = current.run
    return run if run and not run.over and not current.task.atomic else None


class ScheduledLock:
    """Wraps a real lock and adds no state, so code that has the real lock can go on using it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if (run := _active_run()) and blocking:
            if self._real.acquire(False):
                return True
            run.wait(self._is_free, math.inf if timeout < 0 else timeout, "a lock")
            if not run.over:
                return self._real.acquire(False)  # type: ignore[no-any-return]
        return self._real.acquire(blocking, timeout)  # type: ignore[no-any-return]

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self._real.release()

    def _is_free(self) -> bool:
        return repr(self._real).startswith("<unlocked")  # an RLock has no locked() before 3.14


class ScheduledRLock(ScheduledLock):
    def _acquire_restore(self, state: object) -> None:
        """What a `Condition` calls after its wait."""
        if (run := _active_run()) and not self._is_free():
            run.wait(self._is_free, math.inf, "a lock")
        self._real._acquire_restore(state)  # noqa: SLF001


def _scheduled(real: Any) -> ScheduledLock:
    return (ScheduledLock if type(real) is _thread.LockType else ScheduledRLock)(real)


def _lock() -> Any:
    return _scheduled(_thread.allocate_lock()) if _active_run() else _thread.allocate_lock()


class _LikeLockType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _thread.LockType)


class _Lock(metaclass=_LikeLockType):
    """From Python 3.13 on, `threading.Lock` is a class, which `isinstance` may be given."""

    def __new__(cls) -> Any:
        return _lock()


def _rlock() -> Any:
    return _scheduled(_thread.RLock()) if _active_run() else _thread.RLock()


def _start(thread: threading.Thread) -> None:
    if not (run := _active_run()) or thread.ident is not None:
        return _real_start(thread)
    run.add(thread)
    # `Thread.start` waits on an event until the new thread is up. The new thread sets that event
    # before it comes under the scheduler, so this wait has to be a real one.
    current.task.atomic += 1
    try:
        _real_start(thread)
    finally:
        current.task.atomic -= 1


def _join(thread: threading.Thread, timeout: float | None = None) -> None:
    run = _active_run()
    task = next((each for each in run.tasks if each.thread is thread), None) if run else None
    if run and task and task is not current.task:
        run.wait(lambda: task.done, math.inf if timeout is None else timeout, task.name)
        if not task.done and not run.over:
            return
    _real_join(thread, timeout)


def _sleep(seconds: float) -> None:
    run.sleep(seconds) if (run := _active_run()) else _real_sleep(seconds)


def _monotonic() -> float:
    """Simulated time, which waits and sleeps move on, so that the machine's speed has no effect."""
    return run.now() if (run := _active_run()) else _real_monotonic()


_STAND_INS: dict[Any, Any] = {
    threading.Lock: _Lock,
    threading.RLock: _rlock,
    time.sleep: _sleep,
    time.monotonic: _monotonic,
    queue.SimpleQueue: queue._PySimpleQueue,  # type: ignore[attr-defined]  # noqa: SLF001
}
_BY_ID = {id(real): stand_in for real, stand_in in _STAND_INS.items()}


# Looking into a thread-local would run its __init__, which is a step of the code under test.
_NOT_SEARCHED = ScheduledLock, Run, types.ModuleType, threading.local, threading.Thread


class Patches:
    """Puts the stand-ins in place of the real primitives, and undoes that when its block ends."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._seen: dict[int, object] = {}

    def __enter__(self) -> "Patches":
        self._put(setattr, threading.Thread, "start", _real_start, _start)
        self._put(setattr, threading.Thread, "join", _real_join, _join)
        self._put(setattr, threading, "_allocate_lock", _thread.allocate_lock, _lock)
        for module in threading, queue, time:
            for name, value in list(vars(module).items()):
                if id(value) in _BY_ID:
                    self._put(setattr, module, name, value, _BY_ID[id(value)])
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def patch_reachable(self, holder: object, depth: int = 0) -> None:
        """Patch the real primitives that can be reached from `holder`.

        Patching `threading` affects neither a lock that was made earlier, nor a name that was bound
        by `from threading import Lock`. This finds those in globals, closures and attributes.
        """
        if id(holder) in self._seen or depth > _MAX_DEPTH:
            return
        if not depth:
            self._seen[id(holder)] = holder
        for put, owner, key, value in _slots(holder):
            if type(value) in _REAL_LOCKS:
                self._put(put, owner, key, value, _scheduled(value))
            elif type(value) is types.BuiltinMethodType and type(value.__self__) in _REAL_LOCKS:
                # A Condition stores the bound `acquire` and `release` of its lock.
                method = getattr(_scheduled(value.__self__), value.__name__)
                self._put(put, owner, key, value, method)
            elif id(value) in _BY_ID:
                self._put(put, owner, key, value, _BY_ID[id(value)])
            elif not issubclass(type(value), _NOT_SEARCHED):
                self.patch_reachable(value, depth + 1)

    def _put(
        self, put: Callable[..., None], owner: Any, key: Any, old: object, new: object
    ) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # The attribute is read-only.
            put(owner, key, new)
            self._undo.callback(_put_back, put, owner, key, old, new)


def _put_back(put: Callable[..., None], owner: Any, key: Any, old: object, new: object) -> None:
    """Undo one patch, unless the code under test has removed or replaced the stand-in since."""
    # Reading a closure's cell raises ValueError if its variable was deleted.
    with contextlib.suppress(LookupError, AttributeError, ValueError):
        if (getattr(owner, key) if put is setattr else owner[key]) is new:
            put(owner, key, old)


def _slots(holder: Any) -> Iterator[tuple[Callable[..., None], Any, Any, object]]:
    """For each `value` that `holder` refers to, yield `(put, owner, key, value)`.

    `put(owner, key, new)` replaces that value.
    """
    kind = type(holder)
    if kind in (dict, list) and len(holder) <= _MAX_ITEMS:
        for key, value in list(holder.items() if kind is dict else enumerate(holder)):
            if key != "__builtins__":
                yield kind.__setitem__, holder, key, value
    elif kind is types.FunctionType:
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not bound.
                yield setattr, cell, "cell_contents", cell.cell_contents
    elif kind is types.MethodType:
        yield from _slots(holder.__self__)
    elif issubclass(kind, type):
        if not is_library(holder.__module__):
            yield from ((setattr, holder, name, it) for name, it in list(vars(holder).items()))
    elif kind.__dictoffset__ and not issubclass(kind, _NOT_SEARCHED):
        with contextlib.suppress(AttributeError):
            yield from _slots(object.__getattribute__(holder, "__dict__"))
