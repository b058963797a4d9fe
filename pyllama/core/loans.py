"""Lending a safe object's pointer, in a way that the checked API can follow."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyllama.checked.loan import loan
from pyllama.checked.pointee import CPointer
from pyllama.raw import ffi


def lend(handle: Any, pointer: CPointer) -> "AbstractContextManager[CPointer, None]":
    """Each loan has a pointer object of its own, so that one which was kept too long is known."""
    untyped: Any = ffi
    ctype = untyped.typeof(pointer)
    if not pointer:
        return nullcontext(pointer)
    kind, address = ctype.item.cname.removeprefix("struct "), untyped.cast("uintptr_t", pointer)
    return loan(handle, kind, untyped.cast(ctype, pointer), int(address))
