"""A safe object's pointer, which checked functions accept until a `with pointer()` block ends."""

import weakref
from collections.abc import Generator
from typing import Any

from pyllama._support.block import block
from pyllama.checked.pointee import CPointer, Dependencies, Lifetime, Whole, register, shared_view
from pyllama.ownership.handle import Handle, Part
from pyllama.ownership.owner import this_thread
from pyllama.ownership.shared import SharedHandle

Lender = Handle[Any] | Part | SharedHandle[Any]

_ENDED = "was lent by a `with pointer()` block that has ended"

_open: dict["_Loan", None] = {}  # oldest first


class _Loan(Whole):
    def __init__(self, kind: str, lender: Lender, address: int) -> None:
        # Weakly, or a pointer that outlives the block would keep the lender from being freed.
        super().__init__(kind, weakref.proxy(lender), _dependencies_of(lender))
        self.address, self.thread = address, this_thread.owner


def _dependencies_of(lender: Lender) -> Dependencies:
    """The same for all loans of an object, as what one block gives it is still needed later."""
    resource = None if isinstance(lender, SharedHandle) else lender.__ownership__.resource
    if resource is None:  # no call gives a shared object anything to keep
        return Dependencies()
    if isinstance(resource.dependencies, Dependencies):
        return resource.dependencies
    dependencies = Dependencies()
    dependencies.add(shared_view(it.resource.kind, it, Lifetime()) for it in resource.parents)
    resource.dependencies = dependencies
    return dependencies


@block
def loan(
    lender: Lender, kind: str, pointer: CPointer, address: int
) -> Generator[CPointer, None, None]:
    """Let checked functions take this pointer object, and copies of it, until the block ends."""
    pointee = _Loan(kind, lender, address)
    try:
        register(pointer, pointee)
        _open[pointee] = None
        yield pointer
    finally:
        pointee.lifetime.ended = pointee.parts_lifetime.ended = _ENDED
        _open.pop(pointee, None)


def loan_at(kind: str, address: int | None) -> Whole | None:
    """The open loan that a copy of a pointer stands for.

    Several threads may have borrowed one model. The caller's own loan is preferred, since the
    others can end at any moment.
    """
    found = [each for each in _open.copy() if each.address == address and each.kind == kind]
    own = [each for each in found if each.thread is this_thread.owner]
    return next(iter(own or found), None)
