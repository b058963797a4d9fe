"""Keeps what `ffi` allocated alive for as long as a struct points to it.

CFFI frees an object with its last Python reference, even if its address was stored in a struct:

    message.content = ffi.new("char[]", b"hello")    # freed at the end of this line

ctypes would keep the text, but CFFI has no hook for the assignment. So the checked `ffi` hands out
a second object for each allocation, and holds the first. When the program drops its object, the
allocation becomes *dead*. It is freed once no live allocation has its address among its words, as
by a conservative garbage collector. Only allocations whose type has pointers in it are searched.

This code runs in finalizers, on any thread, so it takes no lock. Two collections may run at once:
each works on its own snapshot, which also keeps the addresses in it from being given out again.
"""

import bisect
import struct
from typing import Any

from pyllama.checked.backend import memory_at

_WORD = struct.calcsize("P")
# A collection takes about as long for each allocation as it takes to search this many bytes. It is
# put off until the dead outweigh its cost, so that the time for each allocation is constant.
_OVERHEAD = 256
_LEAST_TO_COLLECT = 2**14


class Allocation:
    __slots__ = ("address", "has_pointers", "is_dead", "owner", "size")

    def __init__(self, owner: object, address: int, size: int, has_pointers: bool) -> None:
        self.owner, self.address, self.size = owner, address, size
        self.has_pointers, self.is_dead = has_pointers, False


class Heap:
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        """The size of each of `ffi.new`'s allocations, by its address."""
        self._all: set[Allocation] = set()
        self._debt = self._cost = 0
        self._memory_at, self._bisect = memory_at, bisect.bisect  # Globals are gone at exit.

    def add(self, owner: object, address: int, size: int, has_pointers: bool = False) -> Allocation:
        allocation = Allocation(owner, address, size, has_pointers)
        self._all.add(allocation)
        return allocation

    def drop(self, allocation: Allocation, is_urgent: bool = False) -> None:
        """The program has let go of it. It `is_urgent` if it holds on to Python objects."""
        allocation.is_dead = True
        self._debt += allocation.size + _OVERHEAD + 4 * _LEAST_TO_COLLECT * is_urgent
        if self._debt > self._cost + _LEAST_TO_COLLECT:
            self.collect()

    def collect(self) -> None:
        self._debt = 0
        dead: list[Allocation] = []
        to_search: list[Allocation] = []
        for each in (everything := self._all.copy()):
            (dead if each.is_dead else to_search).append(each)
        dead.sort(key=lambda each: each.address)
        starts, reached, searched = [each.address for each in dead], set(), 0
        longest = max((each.size for each in dead), default=0)
        while to_search and dead:
            if not (each := to_search.pop()).has_pointers:
                continue
            searched += each.size
            for word in set(self._memory_at(each.address, each.size // _WORD * _WORD).cast("P")):
                # Views of one buffer can overlap, so the nearest start may not be the only match.
                index = self._bisect(starts, word) - 1
                while index >= 0 and word - starts[index] <= longest:
                    target, index = dead[index], index - 1
                    if word - target.address <= target.size and target not in reached:
                        reached.add(target)
                        to_search.append(target)
        self._cost = searched + _OVERHEAD * (len(everything) - len(dead) + len(reached))
        for each in dead:
            if each not in reached:
                self._all.discard(each)
                if isinstance(each.owner, Owner):
                    self.sizes.pop(each.address, None)


class Owner:
    """Marks the memory of `ffi.new`, whose size is in `Heap.sizes`."""

    __slots__ = ("memory",)

    def __init__(self, memory: Any) -> None:
        self.memory = memory
