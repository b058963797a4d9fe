"""Native memory that is freed exactly once, when the last reference to it is released.

Suppose that a context was made from a model. The model's `Resource` then has two references: one
of the model's handle, and one in the `parents` of the context's `Resource`. Closing the model
releases the first, and frees nothing. Closing the context frees the context and then releases the
second, which frees the model.

Finalizers release references too. A finalizer can run on any thread at any allocation, even while
that thread holds a lock, so nothing here takes one. Instead each step that could race is a single
operation on a set or a list, which is atomic with or without the GIL. The references are a set of
tokens and not a count, so that a release which a Ctrl-C interrupted can safely be repeated.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

Pointer = TypeVar("Pointer")

# All resources that are not yet freed. The set also keeps their `parents` reachable. The garbage
# collector finalizes a cycle in any order, and could otherwise free a parent before its child.
unfreed: set["Resource[Any]"] = set()


def live_resources() -> Counter[str]:
    """How many native objects are not yet freed, by the class that made them."""
    return Counter(resource.kind for resource in unfreed.copy())


class Releasable(Protocol):
    def release(self) -> None: ...


class Resource(Generic[Pointer]):
    # At exit a finalizer can call `release` after Python has cleared this module's globals. So the
    # class has its own references to the two globals that `release` needs.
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
        # Like `parents`, this is released after the free, but it can be attached at any time.
        self.dependencies: Releasable | None = None
        # What other layers record about the object, or keep alive for it. Cleared after the free.
        self.notes: dict[Any, Any] = {}
        self._free = [free]
        self._pid = os.getpid()
        unfreed.add(self)

    def release(self, reference: object) -> None:
        """Drop `reference`, and free the pointer if that was the last. Safe to call again."""
        self.references.discard(reference)
        if self.references or not self._free:
            return
        # A forked child frees nothing that it inherited. Another thread of the parent may have
        # been in the middle of a call at the fork, which leaves the child's copy half changed.
        ours = self._pid == self._getpid()
        try:
            # Two threads that release the last two references can both find the set empty, and
            # both read `free`. But `del` is atomic, so only the first gets past it.
            free = self._free[0]
            del self._free[0]
        except IndexError:
            return
        try:
            if ours:
                free(self.pointer)
        finally:
            try:
                self._release_parents()
            except BaseException:  # A signal handler raised halfway, so release the rest.
                self._release_parents()
                raise

    def _release_parents(self) -> None:
        self._unfreed.discard(self)
        self.notes.clear()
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
        # The order matters. If we tested `held` first, another thread could release this reference
        # and free the pointer before the new one was added. As it is, either that thread sees the
        # new reference and frees nothing, or we see that this one was released.
        reference = Reference(self.resource)
        return reference if self.held else None

    def release(self) -> None:
        try:
            self.resource.release(id(self))
        except BaseException:  # A signal handler raised halfway, so finish the release.
            self.resource.release(id(self))
            raise

    def __del__(self) -> None:
        if hasattr(self, "resource"):  # It is missing if a Ctrl-C interrupted __init__.
            self.release()
