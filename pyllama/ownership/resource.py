"""Native memory that is freed exactly once, when its reference count reaches zero.

Finalizers release references, on any thread and at any allocation, so nothing here takes a lock.
Each step that could race is a single operation on a set or a list, which is atomic with the GIL or
without it. The count is a set, so that releasing one reference twice does no harm.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

Pointer = TypeVar("Pointer")

# Also keeps references to parents reachable: in a garbage cycle they might be finalized first.
unfreed: set["Resource[Any]"] = set()


def live_resources() -> Counter[str]:
    """How many native objects are not yet freed, by the class that made them."""
    return Counter(resource.kind for resource in unfreed.copy())


class Releasable(Protocol):
    def release(self) -> None: ...


class Resource(Generic[Pointer]):
    # At exit a finalizer can run after this module's globals are gone, so `release` reads none.
    _getpid, _unfreed = staticmethod(os.getpid), unfreed

    def __init__(
        self,
        kind: str,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        parents: Iterable["Reference[Any]"],
    ) -> None:
        self.kind = kind
        self.pointer = pointer
        self.references: set[object] = set()
        self.parents = list(parents)
        self.dependencies: Releasable | None = None  # those that it gains while it is on loan
        self._free = [free]
        self._pid = os.getpid()
        unfreed.add(self)

    def release(self, reference: object) -> None:
        """Drop a reference, and free if none is left. It may be called again."""
        self.references.discard(reference)
        if self.references or not self._free:
            return
        ours = self._pid == self._getpid()  # a child's copy may be frozen in mid-call
        try:
            # Not pop(): a KeyboardInterrupt can land after a call, and would lose the function.
            free = self._free[0]
            del self._free[0]  # two threads may both find it unused; one gets past this
        except IndexError:
            return
        try:
            if ours:
                free(self.pointer)
        finally:
            try:
                self._release_parents()
            except BaseException:  # a signal handler raised halfway
                self._release_parents()
                raise

    def _release_parents(self) -> None:
        self._unfreed.discard(self)
        if self.dependencies:
            self.dependencies.release()
        for parent in self.parents:
            parent.release()


class Reference(Generic[Pointer]):
    """Keeps a resource alive until released or dropped."""

    __slots__ = ("resource",)

    def __init__(self, resource: Resource[Pointer]) -> None:
        self.resource = resource
        resource.references.add(id(self))

    @property
    def held(self) -> bool:
        return id(self) in self.resource.references

    def clone(self) -> "Reference[Pointer] | None":
        """A second reference, or None if this one is released."""
        reference = Reference(self.resource)
        # Asked only now: if this one is still held, whoever releases it will see the new one.
        return reference if self.held else None

    def release(self) -> None:
        try:
            self.resource.release(id(self))
        except BaseException:  # a signal handler raised halfway
            self.resource.release(id(self))
            raise

    def __del__(self) -> None:
        if hasattr(self, "resource"):  # or a Ctrl-C cut __init__ short
            self.release()
