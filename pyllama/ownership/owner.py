"""Who can own an object: a thread, or the parcel or mutex that it was moved into."""

import os
import threading
import weakref
from functools import partial
from typing import NoReturn

from pyllama._support.system.fork import at_fork
from pyllama.errors import ForkError

# An entry goes when its thread, parcel or mutex does. The references are never called: a thread
# that was switched out with the result in hand would keep it alive, and fail another's reclaim().
_living: dict[object, weakref.ref[object]] = {}


class Owner:
    """A token compared by identity. Thread ids would not do, as new threads reuse them."""

    __slots__ = ("_key", "is_thread", "name", "pid")

    def __init__(self, referent: object, name: str, *, is_thread: bool = False) -> None:
        self._key = key = object()
        _living[key] = weakref.ref(referent, partial(_living.pop, key))
        self.name = name
        self.is_thread = is_thread
        self.pid = os.getpid()

    @property
    def alive(self) -> bool:
        return self._key in _living


class _ThreadSentinel:
    """Referred to by one thread's local storage alone, so it goes when that thread ends."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self._sentinel = _ThreadSentinel()
        name = f"thread {threading.current_thread().name!r}"
        self.owner = Owner(self._sentinel, name, is_thread=True)


this_thread = _ThisThread()
# The thread that forked is a new owner in the child, so it fails the check on all it inherited.
at_fork(after_in_child=lambda: _ThisThread.__init__(this_thread))


def fork_error(name: str) -> ForkError:
    return ForkError(
        f"this {name} was made before fork(), and belongs to the parent process; "
        'make a new one in the child, or use the "spawn" start method'
    )


class Unique:
    """A base for objects that stand for something which a copy or a pickle could not carry."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled; "
            "pass the object itself, or make a new one where it is needed"
        )
