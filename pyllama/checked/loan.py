"""Loans: the pointer of a safe object, which checked functions accept for one `with` block.

    with context.pointer() as pointer:
        lib.llama_n_ctx(pointer)    # is checked as a method of `context` is
    lib.llama_n_ctx(pointer)        # raises ClosedError

The safe object is the *lender*. It stays the owner, so the borrower cannot free or move a loan.
"""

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

_open_loans: dict["_Loan", None] = {}  # used as an ordered set, with the oldest first


class _Loan(Whole):
    def __init__(self, kind: str, lender: Lender, address: int) -> None:
        # The caller's variable outlives the block, and keeps this pointee alive. It must not keep
        # the lender alive too, so the pointee has only a weak proxy.
        super().__init__(kind, weakref.proxy(lender), _dependencies_of(lender))
        self.address, self.thread = address, this_thread.owner


def _dependencies_of(lender: Lender) -> Dependencies:
    """The lender's `Dependencies`, which all of its loans share.

    A context that was given an adapter during one loan still uses it after that block has ended.
    So the dependencies are stored on the lender's resource, which releases them once it is freed.
    """
    resource = None if isinstance(lender, SharedHandle) else lender.__ownership__.resource
    if resource is None:  # No C function gives a shared object anything to keep.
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
        _open_loans[pointee] = None
        yield pointer
    finally:
        pointee.lifetime.ended = pointee.parts_lifetime.ended = _ENDED
        _open_loans.pop(pointee, None)


def loan_at(kind: str, address: int | None) -> Whole | None:
    """The open loan of the object at `address`, for a copy of a lent pointer.

    Several threads may have borrowed one model. The caller's own loan is preferred, since another
    thread can end its block at any moment, and the caller's pointer would go stale with it.
    """
    found = [each for each in _open_loans.copy() if each.address == address and each.kind == kind]
    own = [each for each in found if each.thread is this_thread.owner]
    return next(iter(own or found), None)
