"""Locks, threads and clocks that tell the scheduler when they would block.

Conditions, events, semaphores, queues and futures are built on these. On a thread that no
scheduler has, each is the real thing.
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


def _run() -> Run | None:
    run = current.run
    return run if run and not run.over and not current.task.atomic else None


class ScheduledLock:
    """It has no state but the real lock's, so the two can be used side by side."""

    def __init__(self, real: Any) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if (run := _run()) and blocking:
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
        if (run := _run()) and not self._is_free():
            run.wait(self._is_free, math.inf, "a lock")
        self._real._acquire_restore(state)  # noqa: SLF001


def _scheduled(real: Any) -> ScheduledLock:
    return (ScheduledLock if type(real) is _thread.LockType else ScheduledRLock)(real)


def _lock() -> Any:
    return _scheduled(_thread.allocate_lock()) if _run() else _thread.allocate_lock()


class _LikeLockType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _thread.LockType)


class _Lock(metaclass=_LikeLockType):
    """From Python 3.13 on, `threading.Lock` is a class, which `isinstance` may be given."""

    def __new__(cls) -> Any:
        return _lock()


def _rlock() -> Any:
    return _scheduled(_thread.RLock()) if _run() else _thread.RLock()


def _start(thread: threading.Thread) -> None:
    if not (run := _run()) or thread.ident is not None:
        return _real_start(thread)
    run.add(thread)
    current.task.atomic += 1  # it waits for the new thread, which is not yet the scheduler's
    try:
        _real_start(thread)
    finally:
        current.task.atomic -= 1


def _join(thread: threading.Thread, timeout: float | None = None) -> None:
    run = _run()
    task = next((each for each in run.tasks if each.thread is thread), None) if run else None
    if run and task and task is not current.task:
        run.wait(lambda: task.done, math.inf if timeout is None else timeout, task.name)
        if not task.done and not run.over:
            return
    _real_join(thread, timeout)


def _sleep(seconds: float) -> None:
    run.sleep(seconds) if (run := _run()) else _real_sleep(seconds)


def _monotonic() -> float:
    """It stands still but for waits, so that a run does not depend on the machine's speed."""
    return run.now() if (run := _run()) else _real_monotonic()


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
    """Puts these in place of the real ones, and back again."""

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

    def take_over(self, holder: object, depth: int = 0) -> None:
        """Reach the locks that were made before, and names such as `from threading import Lock`."""
        if id(holder) in self._seen or depth > _MAX_DEPTH:
            return
        if not depth:
            self._seen[id(holder)] = holder
        for put, owner, key, value in _slots(holder):
            if type(value) in _REAL_LOCKS:
                self._put(put, owner, key, value, _scheduled(value))
            elif type(value) is types.BuiltinMethodType and type(value.__self__) in _REAL_LOCKS:
                method = getattr(_scheduled(value.__self__), value.__name__)  # a Condition has some
                self._put(put, owner, key, value, method)
            elif id(value) in _BY_ID:
                self._put(put, owner, key, value, _BY_ID[id(value)])
            elif not issubclass(type(value), _NOT_SEARCHED):
                self.take_over(value, depth + 1)

    def _put(
        self, put: Callable[..., None], owner: Any, key: Any, old: object, new: object
    ) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # it cannot be changed
            put(owner, key, new)
            self._undo.callback(_put_back, put, owner, key, old, new)


def _put_back(put: Callable[..., None], owner: Any, key: Any, old: object, new: object) -> None:
    """Unless the code under test has removed or replaced it since."""
    with contextlib.suppress(LookupError, AttributeError, ValueError):  # the last: an empty cell
        if (getattr(owner, key) if put is setattr else owner[key]) is new:
            put(owner, key, old)


def _slots(holder: Any) -> Iterator[tuple[Callable[..., None], Any, Any, object]]:
    """Each thing that `holder` refers to, with the way to replace it."""
    kind = type(holder)
    if kind in (dict, list) and len(holder) <= _MAX_ITEMS:
        for key, value in list(holder.items() if kind is dict else enumerate(holder)):
            if key != "__builtins__":
                yield kind.__setitem__, holder, key, value
    elif kind is types.FunctionType:
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield setattr, cell, "cell_contents", cell.cell_contents
    elif kind is types.MethodType:
        yield from _slots(holder.__self__)
    elif issubclass(kind, type):
        if not is_library(holder.__module__):
            yield from ((setattr, holder, name, it) for name, it in list(vars(holder).items()))
    elif kind.__dictoffset__ and not issubclass(kind, _NOT_SEARCHED):
        with contextlib.suppress(AttributeError):
            yield from _slots(object.__getattribute__(holder, "__dict__"))
