"""The C object behind a plain pointer, held in one of this package's handles."""

import functools
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeAlias, TypeVar

from pyllama._support.block import block
from pyllama.errors import ClosedError, MovedError
from pyllama.ownership.bound import Parcel, ThreadBound, bound_of
from pyllama.ownership.handle import Handle, Part, borrows
from pyllama.ownership.registry import register
from pyllama.ownership.resource import Reference, Resource
from pyllama.ownership.shared import SharedHandle, reads

CPointer = TypeVar("CPointer")
Task: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


def _run(_handle: Any, _pointer: object, task: Task) -> Any:
    return task[0](*task[1])


_borrowing, _reading = borrows(_run), reads(_run)

# The loans that are open, for finding one from a copy of its pointer.
loans: dict["Pointee", object] = {}


class Lifetime:
    """That of a pointer which goes stale while its handle lives on."""

    __slots__ = ("ended", "freed")

    def __init__(self) -> None:
        self.ended = ""  # or how it ended
        self.freed = False  # a loan's memory outlives it for as long as something keeps it


class Pointee:
    """A part or a loan of what `handle` owns. `run(handle, task)` does a task under its checks."""

    def __init__(self, kind: str, handle: Any, lifetime: Lifetime) -> None:
        self.kind, self.handle, self.lifetime = kind, handle, lifetime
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

    @property
    def bound(self) -> ThreadBound | None:
        """What `send` and `Mutex` move in its place."""
        return None

    def part(self, kind: str) -> "Pointee":
        part = self._last_part
        if not part or part.kind != kind or part.lifetime is not self.parts_lifetime:
            self._last_part = part = Pointee(kind, self.handle, self.parts_lifetime)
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


class Owned(Pointee):
    """One that the program made, and has to free."""

    def __init__(self, kind: str, shared: bool, free: Callable[[], object]) -> None:
        super().__init__(kind, _handle_class(kind, shared)(free, self._free), Lifetime())
        if not shared:  # its own, which closing releases; or a dependent's would be the last
            self.resource.references.add(None)
        self._unfreed = [True]
        self.parts_lifetime = Lifetime()
        self.kept: dict[object, list[tuple[Pointee, Reference[Any]]]] = {}
        self.is_adopted = False
        self.freed_along: list[Owned] = []

    @property
    def bound(self) -> ThreadBound | None:
        return None if self.is_shared else self.handle

    def keep(self, others: Iterable[Pointee], key: object, replace: bool = False) -> None:
        """The caller is inside a call that borrows them, or has something that keeps them."""
        old = self.kept.get(key, [])
        known = set() if replace else {reference.resource for _, reference in old}
        new = [(it, Reference(it.resource)) for it in others if it.resource not in known]
        self.kept[key] = new if replace else old + new
        self.uses = [each for each in self.all_kept() if not each.is_shared]
        for _, reference in old if replace else ():
            reference.release()

    def all_kept(self) -> list[Pointee]:
        return [each for group in self.kept.values() for each, _ in group]

    def clear_parts(self, function: str) -> None:
        self.parts_lifetime.ended = f"went with a later call of {function}; get it again"
        self.parts_lifetime.freed = True
        self.parts_lifetime = Lifetime()

    def adopt(self, part: "Owned") -> None:
        self.handle.adopt(part.handle)
        part.is_adopted = True

    def give_up(self, part: "Owned") -> None:
        self.handle.__ownership__.parts.remove(part.handle)
        part.handle.__ownership__.holder, part.is_adopted = None, False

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
        if self.handle.asked:
            try:
                if not self.is_adopted:  # its holder's own function frees it
                    free()
            finally:
                for key in list(self.kept):
                    self.keep((), key, replace=True)
                self.freed_along = []


@block
def loan(
    handle: Handle[Any] | Part | SharedHandle[Any], kind: str, pointer: CPointer
) -> Generator[CPointer, None, None]:
    """Let checked functions take this very pointer object, until the block ends."""
    # Weakly, or a pointer that outlives the block would keep the lender from being freed.
    pointee = Pointee(kind, weakref.proxy(handle), Lifetime())
    try:
        register(pointer, pointee)
        loans[pointee] = pointer
        yield pointer
    finally:
        pointee.lifetime.ended = "was lent by a `with pointer()` block that has ended"
        loans.pop(pointee, None)


def send(handle: CPointer) -> Parcel[CPointer]:
    """Give a thread-bound handle up. The thread that calls `receive()` on the parcel gets it."""
    return Parcel(handle)


def reclaim(handle: CPointer) -> CPointer:
    """Take a handle over from an owner that is gone: an ended thread, a dropped parcel or mutex."""
    bound_of(handle).reclaim()
    return handle
