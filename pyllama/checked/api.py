"""`api`, the object through which the expressions of a rules file reach memory and handles."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

from pyllama.checked import structs
from pyllama.checked.backend import Backend, memory_at
from pyllama.checked.copies import write_back
from pyllama.checked.pointee import Pointee, pointees
from pyllama.checked.views import plain


class Library:
    """A binding's unchecked functions and its constants, as attributes."""

    def __init__(self, lookup: Callable[[str], Any]) -> None:
        self._lookup = lookup

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, self._lookup(name))


class Api:
    """There is one for each C function, so that errors can name it."""

    def __init__(
        self, function: str, backend: Backend, lib: Library, find: Callable[..., Pointee | None]
    ) -> None:
        self.function, self.backend, self.lib, self._find = function, backend, lib, find
        self.address, self.text = backend.address, backend.text

    def null(self, pointer: Any) -> bool:
        """Unlike `not pointer`, this is right for an empty string, which ctypes gives as bytes."""
        return self.address(pointer) == 0

    def items(self, pointer: Any, count: int | None) -> Sequence[Any]:
        return self.backend.items(pointer, max(count or 0, 0))

    def first(self, pointer: Any) -> Any:
        """The item that a pointer points to, or 0 if it is null."""
        return next(iter(self.backend.items(pointer, 1)), 0)

    def pointee(self, handle: Any) -> Pointee | None:
        """None for a handle that the checked API does not know, or that is freed."""
        return pointees.get(id(handle)) or self._find(handle)

    def is_freed(self, handle: Any) -> bool:
        """Whether a pointer that was read from a struct has the address of a freed object."""
        return bool(self._find(handle, closed=True))

    def notes(self, handle: Any) -> dict[str, Any]:
        """A dict that lives as long as the handle's object. A part has its holder's.

        Nothing is kept for a handle that the checked API does not know.
        """
        pointee = pointees.get(id(handle)) or self._find(handle)
        return pointee.notes if pointee else {}

    def can_allocate(self, size: int) -> bool:
        """Whether the system would give this many bytes, for C that does not test its malloc."""
        try:
            mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE).close()
        except (OSError, OverflowError):
            return False
        return True

    def array(self, type_name: str, memory: Any) -> Any:
        """A C array of the type with this name, on a Python buffer."""
        pointer_type = self.backend.type_named(type_name)
        return self.backend.from_memory(memoryview(memory).cast("B"), pointer_type)

    def scratch(self, type_name: str, count: int = 1) -> Any:
        """A new C array of zeros."""
        size = self.backend.item_size(self.backend.type_named(type_name))
        return self.array(type_name, bytearray(count * size))

    def read(self, handle: Any, pointer: Any, size: int) -> memoryview:
        """The bytes of a result that C has just given, with the program's changes to its copy."""
        address = self.address(pointer) or 0
        if pointee := self.pointee(handle):
            write_back(pointee, address, size)
        return memory_at(address, size)

    def field(
        self, struct: Any, name: str, count: int | None, item_size: int, nullable: bool = False
    ) -> None:
        """Raise unless the array that a struct's field points to has `count` items."""
        self.check_length(name, *self._extent(struct, name), count, item_size, nullable)

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        return structs.sizes_in(self.backend, struct)

    def _extent(self, struct: Any, name: str) -> tuple[int, int | None]:
        address = self.backend.field_address(plain(struct), name)
        return address, self.sizes_in(struct)(address) if address else None

    def string_field(self, struct: Any, name: str) -> None:
        address, size = self._extent(struct, name)
        if size is not None and b"\0" not in memory_at(address, size).tobytes():
            raise ValueError(f"{self.function}: the field {name} has no zero byte to end it")

    def check_length(
        self,
        name: str,
        address: int | None,
        size: int | None,
        count: int | None,
        item_size: int,
        nullable: bool = False,
    ) -> None:
        if count is not None and count < 0:
            problem = f"cannot have {count} items"
        elif not address and count != 0 and not nullable:
            problem = "is null, and C would use it"
        elif count and size is not None and count * item_size > size:
            problem = f"has room for {size // item_size} items, and C would use {count}"
        else:
            return
        raise ValueError(f"{self.function}: the field {name} {problem}")

    def until(
        self, struct: Any, name: str, item_size: int, is_last: Callable[[Any], bool]
    ) -> Sequence[Any]:
        """The items of a field's array up to the one that marks its end, if its length is known."""
        if (size := self._extent(struct, name)[1]) is None:
            return ()
        items = self.items(getattr(struct, name), size // item_size)
        if (count := next((at for at, it in enumerate(items) if is_last(it)), None)) is None:
            raise ValueError(
                f"{self.function}: C reads the field {name} up to an empty item, and it has none; "
                "make the array one longer"
            )
        return items[:count]
