"""A number for each object that a run touches.

`id()` will not do: a list that one thread has dropped and a list that another makes later often
have the same address, and would seem to be shared. Keeping every object alive will not do either,
since the code under test may count on a finalizer.
"""

import itertools
import sys
import weakref

_MAX_HELD = 300  # since `release_unused` looks at all of them before every step
_UNUSED = min(map(sys.getrefcount, {0: [0]}.values()))  # the count of what only a dict refers to


class Identities:
    def __init__(self) -> None:
        self._numbers: dict[int, tuple[int, weakref.ref[object] | None]] = {}
        self._held: dict[int, object] = {}  # lists, dicts and others that have no weak references
        self._counter = itertools.count()

    def __call__(self, value: object) -> int:
        known = self._numbers.get(id(value))
        if known and (known[1] is None or known[1]() is value):
            return known[0]
        reference = None
        if type(value).__weakrefoffset__:
            reference = weakref.ref(value)
        else:
            self._held[id(value)] = value
            if len(self._held) > _MAX_HELD:  # The oldest goes by its address from now on.
                del self._held[next(iter(self._held))]
        self._numbers[id(value)] = (number := next(self._counter)), reference
        return number

    def release_unused(self) -> None:
        """Let go of the objects that the code under test has dropped."""
        held = self._held
        while held and min(map(sys.getrefcount, held.values())) <= _UNUSED:
            counts = list(map(sys.getrefcount, held.values()))
            address = list(held)[counts.index(min(counts))]
            del self._numbers[address], held[address]

    def release_all(self) -> None:
        self._numbers.clear()
        self._held.clear()
