"""Stopping a decode from another thread."""

from typing import Any

from pyllama._support.checks import instance
from pyllama.ownership import Unique
from pyllama.raw import ffi, lib


class Abort(Unique):
    """A flag that stops a decode. llama.cpp checks it between the operations of its graph.

    Any thread may set it, as may a signal handler or a finalizer.
    """

    __slots__ = ("__native__",)

    def __init__(self) -> None:
        self.__native__ = ffi.new("struct pyllama_flag *")

    def set(self) -> None:
        """Make every call that is given this flag raise `AbortedError`, until `clear`."""
        lib.pyllama_query_set_flag(self.__native__, True)

    def clear(self) -> None:
        lib.pyllama_query_set_flag(self.__native__, False)

    def is_set(self) -> bool:
        return lib.pyllama_query_flag(self.__native__)


def flag_of(abort: Abort | None) -> Any:
    """The pointer that native functions take for an optional `Abort`."""
    return ffi.NULL if abort is None else instance("abort", abort, Abort).__native__
