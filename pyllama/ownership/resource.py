"""Native memory that is freed exactly once, when the last claim on it is released.

Finalizers release claims, on any thread and at any allocation, so nothing here takes a lock. Each
step that could race is a single operation on a set or a list, which is atomic with the GIL or
without it.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

Pointer = TypeVar("Pointer")

# Also keeps the claims on parents reachable: in a garbage cycle they might be finalized first.
unfreed: set["Resource[Any]"] = set()


def live_resources() -> Counter[str]:
    """How many native objects are not yet freed, by the class that made them."""
    return Counter(resource.kind for resource in unfreed.copy())


class Resource(Generic[Pointer]):
    def __init__(
        self,
        kind: str,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        parents: Iterable["Claim[Any]"],
    ) -> None:
        self.kind = kind
        self.pointer = pointer
        self.claims: set[int] = set()
        self._parents = list(parents)
        self._free = [free]
        self._pid = os.getpid()
        unfreed.add(self)

    def free_if_unclaimed(self) -> None:
        if self.claims:
            return
        try:
            free = self._free.pop()  # two threads may both find it unclaimed; one gets this
        except IndexError:
            return
        try:
            if self._pid == os.getpid():  # a child's copy may be frozen in mid-call
                free(self.pointer)
        finally:
            unfreed.discard(self)
            for parent in self._parents:
                parent.release()


class Claim(Generic[Pointer]):
    """Keeps a resource alive until released or dropped."""

    __slots__ = ("resource",)

    def __init__(self, resource: Resource[Pointer]) -> None:
        self.resource = resource
        resource.claims.add(id(self))

    @property
    def held(self) -> bool:
        return id(self) in self.resource.claims

    def another(self) -> "Claim[Pointer] | None":
        """A second claim, or None if this one is released."""
        claim = Claim(self.resource)
        # Asked only now: if this claim is still held, whoever releases it will see the new one.
        return claim if self.held else None

    def release(self) -> None:
        self.resource.claims.discard(id(self))
        self.resource.free_if_unclaimed()

    __del__ = release
