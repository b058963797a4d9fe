"""Who can own an object: a thread, or the parcel or mutex that it was moved into."""

import os
import threading
import weakref
from typing import NoReturn

from pyllama.errors import ForkError


class Owner:
    """A token compared by identity. Thread ids would not do, as new threads reuse them."""

    __slots__ = ("_keeper", "is_thread", "name", "pid")

    def __init__(self, keeper: object, name: str, *, is_thread: bool = False) -> None:
        self._keeper = weakref.ref(keeper)
        self.name = name
        self.is_thread = is_thread
        self.pid = os.getpid()

    @property
    def alive(self) -> bool:
        return self._keeper() is not None


class _Lifeline:
    """Referred to by one thread's local storage alone, so it goes when that thread ends."""


class _Here(threading.local):
    def __init__(self) -> None:
        self._lifeline = _Lifeline()
        name = f"thread {threading.current_thread().name!r}"
        self.owner = Owner(self._lifeline, name, is_thread=True)


here = _Here()
# The thread that forked is a new owner in the child, so it fails the check on all it inherited.
os.register_at_fork(after_in_child=lambda: _Here.__init__(here))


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
