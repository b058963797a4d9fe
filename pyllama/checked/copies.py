"""Results such as logits, which point into memory that C will overwrite or free.

The program gets a view of a copy. So a NumPy array that it makes of the logits stays right after
the next decode, and after the context is freed. But C programs also write to logits before they
sample, so changes have to get back to C:

- An assignment to the view is written through at once.
- A change that the view cannot see, as through NumPy, is written when a checked function next
  asks C for those bytes. `llama_sampler_sample` is one that does.

A copy is never written to an address that it merely remembers. An unchecked call may have decoded
meanwhile, so C is asked for the address again, and the bytes there must be those that were copied.
"""

from collections.abc import Callable
from typing import Any

from pyllama.checked.backend import memory_at
from pyllama.checked.pointee import Pointee
from pyllama.checked.views import Source
from pyllama.errors import ClosedError


class Copy(Source):
    def __init__(
        self, owner: Pointee, address: int, size: int, ask: Callable[[], int | None]
    ) -> None:
        """`ask` calls the C function again, and gives the address that it returns."""
        self._owner, self._ask = owner, ask
        self.start, self.stop = address, address + size
        self.data = bytearray(memory_at(address, size))
        self._original = self.data.copy()  # what C has, as far as we know

    def end(self, reason: str) -> None:
        self.stale = f"this result went with {reason}; get it again"
        self._original = bytearray()

    def wrote(self, offset: int, size: int) -> None:
        start = self.start + offset
        if self._owner.lifetime.ended:
            raise self._owner.stale_error()
        self._owner.run(self._owner.handle, (self._write_through, (start, start + size)))

    def _write_through(self, start: int, stop: int) -> None:
        if self._ask() == self.start:
            self.write_back(start, stop)
        else:
            self.end("a call that was not checked")
        if self.stale:
            raise ClosedError(self.stale)

    def write_back(self, start: int, stop: int) -> None:
        """Give C the program's changes between two addresses, which must be valid now."""
        start, stop = max(start, self.start), min(stop, self.stop)
        if start >= stop or self.stale:
            return
        part, theirs = slice(start - self.start, stop - self.start), memory_at(start, stop - start)
        # `startswith` compares with memcmp and copies nothing, which `==` on memoryviews does not.
        if not self._original.startswith(theirs, part.start):
            self.end("a call that was not checked")
        elif not self.data.startswith(theirs, part.start):
            theirs[:] = self._original[part] = self.data[part]


def write_back(owner: Pointee, start: int, size: int) -> list[Copy]:
    """Give C the changes to these bytes, and return the owner's copies that are still valid."""
    copies: list[Copy] = owner.notes.get("copies", [])
    for copy in copies:
        if copy.start < start + size and start < copy.stop:
            copy.write_back(start, start + size)
    return [copy for copy in copies if not copy.stale]


def find_copy(owner: Pointee, start: int, size: int) -> Copy | None:
    copies = write_back(owner, start, size)
    return next((it for it in copies if it.start <= start and start + size <= it.stop), None)


def new_copy(owner: Pointee, start: int, size: int, ask: Callable[[], Any]) -> Copy:
    """The owner holds it for as long as C's pointer would be valid."""
    copy, others = Copy(owner, start, size, ask), owner.notes.get("copies", [])
    owner.notes["copies"] = [*(each for each in others if not each.stale), copy]
    return copy


def end_copies(owner: Pointee, function: str) -> None:
    """Make the owner's results stale, because the C function `function` overwrites them."""
    for copy in owner.notes.pop("copies", ()):
        copy.end(f"a later call of {function}")
