"""What ties an object to its owner, and the explanation when a call is refused."""

import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from pyllama.errors import BusyError, ClosedError, MovedError, OwnershipError, WrongThreadError
from pyllama.ownership.owner import Owner, fork_error, here
from pyllama.ownership.resource import Resource

POINTER = "pointer"

# Held while an object that no running thread owns is taken, so that two threads cannot both win.
# No finalizer takes it.
taking = threading.RLock()


def _renew_lock() -> None:
    global taking
    taking = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Bond:
    __slots__ = ("__weakref__", "holder", "loans", "name", "owner", "parts", "resource", "shelf")

    def __init__(self, name: str) -> None:
        self.name = name
        self.owner: Owner | None = here.owner  # None once closed
        self.parts: list[Any] = []  # the adopted objects
        self.holder: weakref.ref[Any] | None = None  # the adopter's bond, or the mutex
        # A call takes the pointer off the shelf and puts it back, so no two calls can have it.
        self.shelf: dict[str, Any] = {POINTER: None}
        self.loans: set[object] = set()  # open `with pointer()` blocks
        self.resource: Resource[Any] | None = None

    def end(self) -> None:
        self.owner = None
        # The pointer is taken for good: even a finalizer that revives the object cannot use it.
        if self.shelf.pop(POINTER, self) is not self and self.resource:
            self.resource.free_if_unclaimed()

    __del__ = end

    def check(self) -> None:
        if self.owner is not here.owner:
            raise self.refusal()

    def family(self) -> Iterator["Bond"]:
        """This bond and those of all its open parts."""
        if self.owner is not None:
            yield self
            for part in self.parts:
                yield from part._bond.family()

    def check_idle(self) -> None:
        self.check()
        for bond in self.family():
            if not bond.shelf or bond.loans:
                raise bond.busy()

    def check_free_to_move(self) -> None:
        self.check_idle()
        self.check_not_a_part()

    def check_not_a_part(self) -> None:
        if self.holder and (holder := self.holder()):
            name = holder.name if isinstance(holder, Bond) else type(holder).__name__
            raise MovedError(f"this {self.name} is part of a {name}, and moves only with it")

    def move(self, owner: Owner) -> None:
        for bond in list(self.family()):
            bond.owner = owner

    def busy(self) -> BusyError:
        return BusyError(
            f"this {self.name} is in the middle of a call, or its pointer is on loan; "
            "use it after the callback or the `with pointer()` block has ended"
        )

    def refusal(self) -> OwnershipError:
        owner, caller = self.owner, here.owner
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
