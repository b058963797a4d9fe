"""Checks one pointer argument against what C will do with it."""

import sys
from collections.abc import Mapping
from typing import Any

from pyllama.checked.backend import Backend, memory_at
from pyllama.checked.pointee import is_bare
from pyllama.checked.views import plain

# For each kind of item, the `struct` module's letters that a Python buffer may have.
_FORMATS: Mapping[str, str] = {
    "byte": "bBc?s",
    "signed": "hilqn",
    "unsigned": "HILQN",
    "float": "fdg",
    "pointer": "P",
    "struct": "T",
}
IF_NULL_IS_RIGHT = "if C takes null there, pass it through bare(), or give it a `nullable` rule"
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">")


def kind_of(format_: str) -> str:
    """The kind of item that a buffer with this format has."""
    letter = format_.lstrip(_NATIVE_ORDER)[:1]
    return next((kind for kind, letters in _FORMATS.items() if letter in letters), "other")


class Buffer:
    def __init__(
        self,
        backend: Backend,
        pointer_type: Any,
        label: str,
        kind: str,
        item_size: int,
        writes: bool,
        nullable: bool,
        length: str | None,
    ) -> None:
        """`kind` is `void` or one of `_FORMATS`. `length` is the rule's expression, for errors."""
        self._backend, self._type = backend, pointer_type
        self._label, self._kind, self._item_size = label, kind, item_size
        self._writes, self._nullable, self._length = writes, nullable, length
        self._exact_length = backend.exact_length(pointer_type)

    def __call__(self, value: Any, count: int | None) -> Any:
        """`value` as C can be given it, if it has room for `count` items. None is any count."""
        if is_bare(value) or (count is not None and 0 <= count <= self._exact_length(value)):
            return value
        value, size = self._convert(value)
        if count is not None and count < 0:
            raise ValueError(f"{self._label} cannot have {count} items ({self._length})")
        if self._backend.address(value) == 0:
            if count != 0 and not self._nullable:
                use = "write to" if self._writes else "read from"
                raise ValueError(f"{self._label} is null, and C would {use} it; {IF_NULL_IS_RIGHT}")
        elif count and size is not None and count * self._item_size > size:
            verb, why = "write" if self._writes else "read", self._length or "one"
            raise ValueError(
                f"{self._label} has room for {size // self._item_size} items, "
                f"and C would {verb} up to {count} ({why})"
            )
        return value

    def convert(self, value: Any) -> Any:
        """`value` as C can be given it, whatever its length."""
        return self._convert(value)[0]

    def string(self, value: Any) -> Any:
        """The same for a C string, whose end is marked by a zero byte."""
        if is_bare(value):
            return value
        value, size = self._convert(value)
        address = self._backend.address(value)
        if address == 0 and not self._nullable:
            raise ValueError(f"{self._label} is null, and C would read it; {IF_NULL_IS_RIGHT}")
        if address and size is not None and b"\0" not in memory_at(address, size).tobytes():
            raise ValueError(f"{self._label} has no zero byte to end it; pass bytes")
        return value

    def _convert(self, value: Any) -> tuple[Any, int | None]:
        """The argument for C, and how many bytes it has, if that is known."""
        backend, value = self._backend, self._backend.origin(plain(value))
        try:
            native = backend.convert(value, self._type)
        except TypeError as error:
            raise TypeError(f"{self._label} {error}") from None
        if native is not None or value is None:
            if self._writes and backend.is_read_only(native):
                raise self._read_only_error("made from bytes")
            if value is None and backend.address(None) is None:
                raise TypeError(f"{self._label} cannot be None; a null pointer is ffi.NULL")
            return native, backend.size(native)
        if isinstance(value, list | tuple):
            # CFFI programs pass `[0]` for a single output that they do not want.
            if self._writes and self._length not in (None, "1"):
                raise self._read_only_error(f"a {type(value).__name__}")
            native = backend.from_list(value, self._type)
            return native, backend.size(native)
        memory = self._memory_of(value)
        return backend.from_memory(memory, self._type), memory.nbytes

    def _memory_of(self, value: Any) -> memoryview:
        try:
            memory = memoryview(value)
        except TypeError:
            wanted = "bytes or an array" if self._kind == "byte" else "an array"
            raise TypeError(f"{self._label} must be {wanted}, not {type(value).__name__}") from None
        if self._writes and memory.readonly:
            raise self._read_only_error(f"a read-only {type(value).__name__}")
        if not memory.c_contiguous:
            raise TypeError(f"{self._label} has gaps; pass numpy.ascontiguousarray of it")
        if self._kind != "void" and (
            kind_of(memory.format) != self._kind or memory.itemsize != self._item_size
        ):
            raise TypeError(
                f"{self._label} needs {self._kind} items of {self._item_size} bytes, and has "
                f"{getattr(value, 'dtype', None) or f'the format {memory.format!r}'}; convert it"
            )
        return memory.cast("B") if memory.nbytes else memoryview(bytearray())

    def _read_only_error(self, what: str) -> TypeError:
        return TypeError(
            f"{self._label} is {what}, and C writes to it; "
            "pass a C array, a bytearray or a NumPy array"
        )
