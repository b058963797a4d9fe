"""Lending a safe object's pointer, in a way that the checked API can follow."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyllama.checked.loan import loan
from pyllama.checked.pointee import CPointer
from pyllama.raw import ffi


def lend(handle: Any, pointer: CPointer) -> "AbstractContextManager[CPointer, None]":
    """A `with` block during which checked functions accept `pointer`, which `handle` owns.

    The block gets a new pointer object, because the checked API knows a pointer by its identity.
    A pointer that was kept from an earlier block is so refused, even while a later one is open.
    """
    untyped: Any = ffi
    ctype = untyped.typeof(pointer)
    if not pointer:
        return nullcontext(pointer)
    kind, address = ctype.item.cname.removeprefix("struct "), untyped.cast("uintptr_t", pointer)
    return loan(handle, kind, untyped.cast(ctype, pointer), int(address))
