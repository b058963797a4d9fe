"""Keeps what `ffi` allocated alive for as long as a struct points to it.

CFFI frees an object with its last Python reference, even if its address was stored in a struct:

    message.content = ffi.new("char[]", b"hello")    # freed at the end of this line

ctypes would keep the text, but CFFI has no hook for the assignment. So the heap holds each
allocation too. One that the program has dropped is *dead*. The heap lets go of it once no live
allocation has its address among its words, as a conservative garbage collector does. Only
allocations whose type has pointers in it are searched.

The heap only ever delays freeing: what the program still holds is safe whatever the heap decides.
It runs in finalizers, on any thread, so it takes no lock, and two collections may run at once.
"""

import bisect
import itertools
import struct
import sys
from typing import Any

from pyllama.checked.backend import memory_at

_WORD = struct.calcsize("P")
# A collection takes about as long for each allocation as it takes to search this many bytes. It is
# put off until what was allocated since outweighs its cost, so each allocation takes constant time.
_OVERHEAD = 256
_LEAST_TO_COLLECT = 2**14


class Allocation:
    """Some memory, and the object that owns it.

    If the program has that very object, its reference count tells when it is dead. That is quick,
    and needs no finalizer, in which Python would swallow a Ctrl-C. If the program has another
    object, `is_dropped` is set when that goes.
    """

    __slots__ = ("address", "has_pointers", "is_dropped", "owner", "size", "unshared_count")

    def __init__(self, owner: object, address: int, size: int, has_pointers: bool) -> None:
        self.owner, self.address, self.size = owner, address, size
        self.has_pointers, self.is_dropped, self.unshared_count = has_pointers, False, 0

    def count(self) -> int:
        return sys.getrefcount(self.owner)


# What `count` gives when only the allocation has its owner. It differs between Python versions.
_UNSHARED = Allocation(object(), 0, 0, False).count()


class Heap:
    def __init__(self) -> None:
        self._all: set[Allocation] = set()
        self._largest_at: dict[int, Allocation] = {}
        self._debt = self._cost = 0

    def size_at(self, address: int) -> int | None:
        """The size of the allocation that starts at this address."""
        allocation = self._largest_at.get(address)
        return allocation.size if allocation else None

    def hold(self, owner: Any, address: int, size: int, has_pointers: bool) -> None:
        """Hold an object that the program has too."""
        self.add(owner, address, size, has_pointers).unshared_count = _UNSHARED
        self._charge(size)

    def add(self, owner: object, address: int, size: int, has_pointers: bool) -> Allocation:
        """Hold an object that the program has a stand-in for. Call `drop` when that goes."""
        allocation = Allocation(owner, address, size, has_pointers)
        self._all.add(allocation)
        if size and size >= (self.size_at(address) or 0):
            self._largest_at[address] = allocation
        return allocation

    def drop(self, allocation: Allocation) -> None:
        """It may be large or hold on to Python objects, so it is collected now if that is quick."""
        allocation.is_dropped = True
        self._charge(allocation.size + 4 * _LEAST_TO_COLLECT)

    def _charge(self, size: int) -> None:
        self._debt += size + _OVERHEAD
        if self._debt > self._cost + _LEAST_TO_COLLECT and not sys.is_finalizing():
            self.collect()

    def collect(self) -> None:
        self._debt = 0
        dead = {it for it in self._all.copy() if it.is_dropped or it.count() <= it.unshared_count}
        # The order matters. Another thread can make a struct, point it at an array and drop the
        # array at any time. If the array was found dead, the struct is in this second snapshot.
        live = self._all.copy() - dead
        reached = _reached(sorted(dead, key=lambda each: each.address), list(live))
        kept = [*live, *reached]
        self._cost = _OVERHEAD * len(kept) + sum(it.size for it in kept if it.has_pointers)
        for each in dead - reached:
            self._all.discard(each)
            if self._largest_at.get(each.address) is each:
                self._largest_at.pop(each.address, None)


def _reached(dead: list[Allocation], to_search: list[Allocation]) -> set[Allocation]:
    """Those of `dead`, which is sorted, that `to_search` point into, directly or not."""
    starts, reached = [each.address for each in dead], set()
    # Views of one buffer can overlap, so the nearest start may not be the only match.
    ends = list(itertools.accumulate((each.address + each.size for each in dead), max))
    while to_search and dead:
        if not (each := to_search.pop()).has_pointers:
            continue
        for word in set(memory_at(each.address, each.size // _WORD * _WORD).cast("P")):
            index = bisect.bisect(starts, word) - 1
            while index >= 0 and word <= ends[index]:
                target, index = dead[index], index - 1
                if word <= target.address + target.size and target not in reached:
                    reached.add(target)
                    to_search.append(target)
    return reached
