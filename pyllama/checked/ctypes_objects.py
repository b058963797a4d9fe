"""Looks inside ctypes' objects, for what they keep alive and how large that is.

A ctypes object has all that was stored in it in its `_objects`. So after `stream.next_in = array`,
the array is found there, and with it the number of bytes that follow `stream.next_in`.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

from pyllama.checked.backend import owned_arrays

# ctypes documents these classes, but gives them no public names.
Pointer: Any = vars(ctypes)["_Pointer"]
Function: Any = vars(ctypes)["_CFuncPtr"]
Simple: Any = vars(ctypes)["_SimpleCData"]
Data: Any = ctypes.Array.__base__
Reference: Any = type(ctypes.byref(ctypes.c_int()))
RECORDS = ctypes.Structure, ctypes.Union
POINTERS = Pointer, Function, ctypes.c_void_p, ctypes.c_char_p


def cast_to_address(value: Any) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0


def is_python_buffer(value: Any) -> bool:
    """Whether it is one that a struct's field can share, as a NumPy array is."""
    return not isinstance(value, Data) and (
        isinstance(value, bytearray | memoryview) or hasattr(value, "__array_interface__")
    )


def check_fits(ctype: Any, value: Any, what: str) -> None:
    """Refuse an integer that ctypes would wrap around."""
    letter = getattr(ctype, "_type_", None)
    is_integer = isinstance(letter, str) and letter in "bBhHiIlLqQ"
    if is_integer and hasattr(value, "__index__") and ctype(value).value != value:
        raise OverflowError(f"{what} is a {ctype.__name__}, which cannot hold {value}")


def objects_of(value: Any) -> Any:
    """What a ctypes object keeps alive. For an item or a field, its container has that."""
    while getattr(value, "_b_base_", None) is not None:
        value = value._b_base_
    return getattr(value, "_objects", None)


def walk(start: Any) -> Iterator[Any]:
    """All that is reached from `start` through `_objects`."""
    seen, stack = set(), [start]
    while stack:
        if (each := stack.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, dict | tuple):
            stack += each.values() if isinstance(each, dict) else each
        else:
            yield each
            if isinstance(each, Data):
                stack += each._objects, each._b_base_


class Extents:
    """Says how many bytes follow an address, if it lies in an object that `start` reaches."""

    def __init__(self, start: Any) -> None:
        self._sizes: dict[int, int] = {}
        for each in walk(start):
            if isinstance(each, bytes):
                address, size = cast_to_address(each), len(each)
            # An item that lies in other memory may be the first of many, so it bounds nothing.
            elif isinstance(each, ctypes.Array) or getattr(each, "_b_needsfree_", False):
                address, size = ctypes.addressof(each), ctypes.sizeof(each)
            else:
                continue
            self._sizes[address] = max(size, self._sizes.get(address, 0))

    def __call__(self, address: int) -> int | None:
        if (size := owned_arrays.get(address, self._sizes.get(address))) is not None:
            return size
        ends = (start + n for start, n in self._sizes.items() if start <= address < start + n)
        return end - address if (end := max(ends, default=0)) else None
