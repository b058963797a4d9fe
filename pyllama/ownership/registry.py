"""What each C pointer object stands for, found by its identity.

Its address would not do: after a free, C gives the same address out again.
"""

import weakref
from typing import Any

pointees: dict[int, Any] = {}
_watchers: dict[int, weakref.ref[Any]] = {}


def register(pointer: object, pointee: object) -> None:
    key, tables = id(pointer), (pointees, _watchers)  # at exit, the globals may go first

    def forget(_: object) -> None:  # it runs before the id can be used again
        for table in tables:
            table.pop(key, None)

    _watchers[key] = weakref.ref(pointer, forget)
    pointees[key] = pointee


def pointers_to(pointee: object) -> list[Any]:
    """The pointer objects that stand for `pointee`."""
    watchers = [ref for key, ref in _watchers.copy().items() if pointees.get(key) is pointee]
    return [pointer for ref in watchers if (pointer := ref()) is not None]
