"""Who owns an object and whether it is borrowed, and the error when a call is refused."""

import threading
import weakref
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from pyllama._support.system.fork import PerProcess
from pyllama.errors import BusyError, ClosedError, MovedError, OwnershipError, WrongThreadError
from pyllama.ownership.owner import Owner, fork_error, this_thread
from pyllama.ownership.resource import Resource

# Held while an object that no running thread owns is taken, so that two threads cannot both win.
# No finalizer takes it.
reclaim_lock = PerProcess(threading.RLock)


class Ownership:
    __slots__ = ("__weakref__", "borrows", "cell", "holder", "name", "owner", "parts", "resource")

    def __init__(self, name: str) -> None:
        self.name = name
        self.owner: Owner | None = this_thread.owner  # None once closed
        self.parts: list[Any] = []  # the adopted objects
        self.holder: weakref.ref[Any] | None = None  # the adopter's record, or the mutex
        # A call takes the pointer out of the cell and puts it back, so no two can borrow it.
        self.cell: dict[str, Any] = {"pointer": None}
        self.borrows: set[object] = set()  # open `with pointer()` blocks
        self.resource: Resource[Any] | None = None

    def end(self) -> None:
        self.owner = None
        try:  # taken for good: even a finalizer that revives the object cannot use the pointer
            del self.cell["pointer"]
        except KeyError:
            return
        if self.resource:
            try:
                self.resource.release(None)
            except BaseException:  # a signal handler raised halfway
                self.resource.release(None)
                raise

    def __del__(self) -> None:
        if hasattr(self, "resource"):  # or a Ctrl-C cut __init__ short
            self.end()

    def check(self) -> None:
        if self.owner is not this_thread.owner:
            raise self.access_error()

    def with_parts(self) -> Iterator["Ownership"]:
        """This record and those of all its open parts."""
        if self.owner is not None:
            yield self
            for part in self.parts:
                yield from part.__ownership__.with_parts()

    def check_idle(self) -> None:
        self.check()
        for ownership in self.with_parts():
            if not ownership.cell or ownership.borrows:
                raise ownership.busy()

    def check_free_to_move(self) -> None:
        self.check_idle()
        self.check_not_a_part()

    def check_not_a_part(self) -> None:
        if self.holder and (holder := self.holder()):
            name = holder.name if isinstance(holder, Ownership) else type(holder).__name__
            raise MovedError(f"this {self.name} is part of a {name}, and moves only with it")

    def move(self, owner: Owner) -> None:
        if self.parts:  # looped in C, where no KeyboardInterrupt can leave a part behind
            list(map(setattr, list(self.with_parts()), repeat("owner"), repeat(owner)))
        elif self.owner is not None:
            self.owner = owner

    def busy(self) -> BusyError:
        return BusyError(
            f"this {self.name} is in the middle of a call, or its pointer is borrowed; "
            "use it after the callback or the `with pointer()` block has ended"
        )

    def access_error(self) -> OwnershipError:
        owner, caller = self.owner, this_thread.owner
        if owner is None:
            return ClosedError(f"this {self.name} is closed; make a new one")
        if owner.pid != caller.pid:
            return fork_error(self.name)
        if not owner.is_thread:
            way_out = "" if owner.alive else "; as that is gone, call reclaim() to take it over"
            return MovedError(f"this {self.name} was moved into {owner.name}{way_out}")
        way_out = (
            "Hand it over with send() and receive(), share it through a Mutex, "
            "or give each thread its own"
            if owner.alive
            else "That thread has ended: call reclaim() to take it over"
        )
        return WrongThreadError(
            f"this {self.name} belongs to {owner.name}, and was used from {caller.name}. {way_out}"
        )
