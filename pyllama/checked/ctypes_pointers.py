"""The `Pointers` of ctypes, for a module that was generated with `--checked`."""

import ctypes
from collections.abc import Sequence
from typing import Any

from pyllama.checked.pointee import CPointer


class CtypesPointers:
    def address(self, pointer: Any) -> int | None:
        if pointer is None:
            return 0
        try:
            return ctypes.cast(pointer, ctypes.c_void_p).value or 0
        except ctypes.ArgumentError:
            return None

    def copy(self, pointer: CPointer) -> CPointer:
        kind: Any = type(pointer)
        return kind.from_buffer_copy(pointer)  # type: ignore[no-any-return]

    def items(self, array: Any, count: int) -> Sequence[Any]:
        if hasattr(array, "_obj"):  # `byref(x)` stands for an array whose only item is x.
            return [array._obj][:count]  # noqa: SLF001  (ctypes documents no other way to it)
        return array[:count] if self.address(array) and hasattr(array, "__getitem__") else ()
