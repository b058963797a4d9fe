"""The C object behind a plain pointer, held in one of this package's handles."""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from pyllama.errors import ClosedError, MovedError
from pyllama.ownership.bound import (
    Parcel,
    ThreadBound,
    bound_of,
    not_thread_bound_error,
    resolvers,
)
from pyllama.ownership.handle import Handle, borrows
from pyllama.ownership.resource import Reference, Resource
from pyllama.ownership.shared import SharedHandle, reads

CPointer = TypeVar("CPointer")
Task: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


def _run(_handle: Any, _pointer: object, task: Task) -> Any:
    return task[0](*task[1])


_borrowing, _reading = borrows(_run), reads(_run)


class Lifetime:
    """That of a pointer which goes stale while its handle lives on."""

    __slots__ = ("ended", "freed")

    def __init__(self) -> None:
        self.ended = ""  # or how it ended
        self.freed = False  # a loan's memory outlives it for as long as something keeps it


class Dependencies:
    """The other C objects that one points to. They are not freed before it is."""

    def __init__(self) -> None:
        # By the function that gave them, or under None for those that it was made from.
        self._groups: dict[str | None, list[tuple[Pointee, Reference[Any]]]] = {}
        self.thread_bound: list[Pointee] = []  # a call on the object must borrow these too
        self.adopted: list[Owned] = []  # C frees these together with the object

    def all(self) -> list["Pointee"]:
        return [each for group in self._groups.values() for each, _ in group]

    def add(
        self, others: Iterable["Pointee"], function: str | None = None, replace: bool = False
    ) -> None:
        """The caller is inside a call that borrows them, or has something that keeps them."""
        old = self._groups.get(function, [])
        known = set() if replace else {reference.resource for _, reference in old}
        new = [(it, Reference(it.resource)) for it in others if it.resource not in known]
        self._groups[function] = new if replace else old + new
        self.thread_bound[:] = [each for each in self.all() if not each.is_shared]
        for _, reference in old if replace else ():
            reference.release()

    def shared_origin(self) -> Reference[Any] | None:
        """What keeps the shared object that this one was made from, as a context from a model."""
        return next((kept for each, kept in self._groups.get(None, ()) if each.is_shared), None)

    def release(self) -> None:
        """Call it once the object is freed. It may run on any thread, and more than once."""
        for part in self.adopted:
            for ownership in list(part.handle.__ownership__.with_parts()):
                ownership.end()
        for group in self._groups.values():
            for _, reference in group:
                reference.release()
        self._groups, self.thread_bound[:], self.adopted = {}, [], []


class Pointee:
    """All or part of what `handle` owns. `run(handle, task)` does a task under its checks."""

    def __init__(
        self, kind: str, handle: Any, lifetime: Lifetime, dependencies: Dependencies
    ) -> None:
        self.kind, self.handle, self.lifetime = kind, handle, lifetime
        self.dependencies = dependencies
        self.is_shared = isinstance(handle, SharedHandle)
        self.run: Callable[[Any, Task], Any] = _reading if self.is_shared else _borrowing
        record = handle.__reference__ if self.is_shared else handle.__ownership__
        self.resource: Resource[Any] = record.resource
        self.parts_lifetime = lifetime
        self._last_part: Pointee | None = None
        self.uses: list[Pointee] = []  # the thread-bound ones that its functions also touch

    @property
    def closed(self) -> bool:
        if self.lifetime.ended:
            return True
        handle = self.handle
        return bool(handle.closed if self.is_shared else handle.__ownership__.owner is None)

    def open_handle(self) -> object | None:
        """What a dependent borrows a thread-bound object by, or None if its handle is gone.

        A dependent may outlast a loan, so whether the loan has ended does not matter here.
        """
        try:
            ownership = self.handle.__ownership__
        except ReferenceError:  # a loan holds its lender weakly
            return None
        return None if ownership.owner is None else SimpleNamespace(__ownership__=ownership)

    def part(self, kind: str) -> "Pointee":
        part = self._last_part
        if not part or part.kind != kind or part.lifetime is not self.parts_lifetime:
            part = Pointee(kind, self.handle, self.parts_lifetime, self.dependencies)
            self._last_part = part
        return part

    def stale_error(self) -> ClosedError:
        return ClosedError(f"this {self.kind} {self.lifetime.ended}")

    def check_owned(self) -> "Owned":
        if not isinstance(self, Owned):
            raise MovedError(
                f"this {self.kind} is borrowed from a {self.handle.__class__.__name__}, "
                "which will free it; free or move only what you made"
            )
        return self


class Whole(Pointee):
    """An object with a handle of its own, unlike a part. Calls can change what it holds."""

    def __init__(self, kind: str, handle: Any, dependencies: Dependencies) -> None:
        super().__init__(kind, handle, Lifetime(), dependencies)
        self.parts_lifetime = Lifetime()
        self.uses = dependencies.thread_bound

    def clear_parts(self, function: str) -> None:
        self.parts_lifetime.ended = f"went with a later call of {function}; get it again"
        self.parts_lifetime.freed = True
        self.parts_lifetime = Lifetime()

    def adopt(self, part: "Owned") -> None:
        self.handle.adopt(part.handle)
        self.dependencies.adopted.append(part)
        part.is_adopted = True

    def give_up(self, part: "Owned") -> None:
        self.handle.__ownership__.parts.remove(part.handle)
        self.dependencies.adopted.remove(part)
        part.handle.__ownership__.holder, part.is_adopted = None, False


class _Freeing:
    """Frees on `close()` alone. A C program may well drop its last pointer and not mean that."""

    asked = False

    def close(self) -> None:
        self.asked = True
        try:
            super().close()  # type: ignore[misc]
        finally:
            self.asked = self.closed  # type: ignore[attr-defined]


@functools.cache
def _handle_class(kind: str, shared: bool) -> Any:
    """Errors and `live_resources` go by the class's name."""
    return type(kind, (_Freeing, SharedHandle if shared else Handle), {})


def shared_view(kind: str, reference: Reference[Any], lifetime: Lifetime) -> Pointee:
    """A shared object that any thread may use for as long as someone else holds `reference`."""
    handle = object.__new__(_handle_class(kind, True))
    handle.__reference__ = reference
    return Pointee(kind, handle, lifetime, Dependencies())


class Owned(Whole):
    """One that the program made, and has to free."""

    def __init__(self, kind: str, shared: bool, free: Callable[[], object]) -> None:
        super().__init__(kind, _handle_class(kind, shared)(free, self._free), Dependencies())
        self._unfreed = [True]
        self.is_adopted = False
        self.freed_along: list[Owned] = []

    def free(self) -> None:
        """At once, or else when the last call or dependent is gone."""
        if self.is_shared:
            try:
                self.run(self.handle, (self._unfreed.pop, ()))  # of two threads, one gets past this
            except IndexError:
                raise ClosedError(f"this {self.kind} is closed; make a new one") from None
        else:
            self.handle.__ownership__.check()
            if self.is_adopted:
                self.handle.__ownership__.check_not_a_part()
        for each in (*self.freed_along, self):
            each.handle.close()

    def _free(self, free: Callable[[], object]) -> None:
        if self.handle.asked or self.is_adopted:
            try:
                if not self.is_adopted:  # its holder's own function frees it
                    free()
            finally:
                self.dependencies.release()
                self.freed_along = []


# The pointee of each pointer object, by the object's `id`. The C address would not do as the key,
# since C gives a freed address out again. A pointer from `bare` has None, and is never checked.
pointees: dict[int, Pointee | None] = {}
_pointer_refs: dict[int, weakref.ref[Any]] = {}


def register(pointer: object, pointee: Pointee | None) -> None:
    """Make `pointer` stand for `pointee`, for as long as that Python object lives."""
    # `forget` has its own references to the tables, as it can run at exit when globals are gone.
    key, tables = id(pointer), (pointees, _pointer_refs)

    def forget(_: object) -> None:  # Python calls this before it gives the id to another object.
        for table in tables:
            table.pop(key, None)

    _pointer_refs[key] = weakref.ref(pointer, forget)
    pointees[key] = pointee


def pointers_to(pointee: Pointee) -> list[Any]:
    """The pointer objects that stand for `pointee`."""
    refs = [ref for key, ref in _pointer_refs.copy().items() if pointees.get(key) is pointee]
    return [pointer for ref in refs if (pointer := ref()) is not None]


def _handle_to_move(pointer: object) -> ThreadBound | None:
    """Find the handle that a parcel, a mutex or `adopt` moves when it is given a C pointer."""
    if not (pointee := pointees.get(id(pointer))):
        return None
    if not isinstance(pointee, Owned) or pointee.is_shared:
        raise not_thread_bound_error(pointee.kind)
    return pointee.handle  # type: ignore[no-any-return]


resolvers.append(_handle_to_move)


def send(handle: CPointer) -> Parcel[CPointer]:
    """Give a thread-bound handle up. The thread that calls `receive()` on the parcel gets it."""
    return Parcel(handle)


def reclaim(handle: CPointer) -> CPointer:
    """Take a handle over from an owner that is gone: an ended thread, a dropped parcel or mutex."""
    bound_of(handle).reclaim()
    return handle
