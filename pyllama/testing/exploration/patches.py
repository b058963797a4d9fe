"""Puts the scheduled locks, clocks and event loop in place of the real ones, for a while."""

import _thread
import asyncio
import contextlib
import queue
import threading
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from pyllama.testing.exploration import event_loop, primitives
from pyllama.testing.exploration.primitives import STAND_INS, ScheduledLock, scheduled
from pyllama.testing.exploration.scheduler import Run
from pyllama.testing.exploration.values import is_library

_REAL_LOCKS = _thread.LockType, _thread.RLock
_BY_ID = {id(real): stand_in for real, stand_in in STAND_INS.items()}
_METHODS = [
    (threading.Thread, "start", primitives.start),
    (threading.Thread, "join", primitives.join),
    (Future, "set_exception", primitives.set_exception),
    (Future, "result", primitives.reading(Future.result)),
    (Future, "exception", primitives.reading(Future.exception)),
    (asyncio.BaseEventLoop, "call_soon", event_loop.call_soon),
    (asyncio.BaseEventLoop, "_run_once", event_loop.run_once),
    (asyncio.BaseEventLoop, "default_exception_handler", event_loop.exception_handler),
]
_MAX_DEPTH, _MAX_ITEMS = 4, 500  # of the search for locks that were made earlier
# Looking into a thread-local would run its __init__, which is a step of the code under test.
_NOT_SEARCHED = ScheduledLock, Run, types.ModuleType, threading.local, threading.Thread


class Patches:
    """Puts the stand-ins in place of the real primitives, and undoes that when its block ends."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._seen: dict[int, object] = {}

    def __enter__(self) -> "Patches":
        for cls, name, stand_in in _METHODS:
            self._put(setattr, cls, name, getattr(cls, name), stand_in)
        for module in _thread, threading, queue, time:
            for name, value in list(vars(module).items()):
                # `threading` goes on starting its own threads in the real way.
                if id(value) in _BY_ID and name not in ("_start_new_thread", "LockType"):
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
                self._put(put, owner, key, value, scheduled(value))
            elif type(value) is types.BuiltinMethodType and type(value.__self__) in _REAL_LOCKS:
                # A Condition stores the bound `acquire` and `release` of its lock.
                method = getattr(scheduled(value.__self__), value.__name__)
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


class _Defaults:
    """A function's default arguments, as if they were a list."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, index: int) -> object:
        return self._function.__defaults__[index]

    def __setitem__(self, index: int, value: object) -> None:
        old = self._function.__defaults__
        self._function.__defaults__ = (*old[:index], value, *old[index + 1 :])


def _slots(holder: Any) -> Iterator[tuple[Callable[..., None], Any, Any, object]]:
    """For each `value` that `holder` refers to, yield `(put, owner, key, value)`.

    `put(owner, key, new)` replaces that value.
    """
    kind = type(holder)
    if kind in (dict, list) and len(holder) <= _MAX_ITEMS:
        for key, value in list(holder.items() if kind is dict else enumerate(holder)):
            if key != "__builtins__":
                yield kind.__setitem__, holder, key, value
    elif kind is defaultdict:
        yield setattr, holder, "default_factory", holder.default_factory
    elif kind is types.FunctionType:
        yield from _slots(holder.__kwdefaults__)
        for index, value in enumerate(holder.__defaults__ or ()):
            yield _Defaults.__setitem__, _Defaults(holder), index, value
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
