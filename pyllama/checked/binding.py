"""CFFI's `ffi` and `lib`, behind the rules that the build derived from the headers."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama import raw
from pyllama.checked.checks import Checks
from pyllama.checked.pointee import CPointer, pointees, register
from pyllama.raw.load import built

_TYPES, _RULES = json.loads(Path(built.__file__).with_name("rules.json").read_bytes())

_ffi: Any = raw.ffi


class _CffiPointers:
    """The `Pointers` of CFFI."""

    def address(self, pointer: Any) -> int | None:
        is_pointer = isinstance(pointer, _ffi.CData) and _ffi.typeof(pointer).kind != "struct"
        return int(_ffi.cast("uintptr_t", pointer)) if is_pointer else None

    def copy(self, pointer: CPointer) -> CPointer:
        return _ffi.cast(_ffi.typeof(pointer), pointer)  # type: ignore[no-any-return]

    def items(self, array: Any, count: int) -> Sequence[Any]:
        if isinstance(array, list | tuple):
            return array[:count]
        return [array[index] for index in range(count)] if self.address(array) else ()


_checks = Checks(_CffiPointers(), _TYPES, functools.partial(getattr, raw.lib))
bare = _checks.bare


class _Lib:
    """Wraps each function when it is first used, which keeps the import quick."""

    def __getattr__(self, name: str) -> Any:
        rule = _RULES.get(name)
        value = _checks.wrap(name, **rule) if rule else getattr(raw.lib, name)
        return vars(self).setdefault(name, value)

    def __dir__(self) -> list[str]:
        return dir(raw.lib)


class _FFI:
    """CFFI's `ffi`, with the two methods changed that have to know about the checked API."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(_ffi, name))

    def __dir__(self) -> list[str]:
        return dir(_ffi)

    def addressof(self, target: Any, *path: Any) -> Any:
        return _ffi.addressof(raw.lib if target is lib else target, *path)

    def gc(self, pointer: Any, destructor: Any, size: int = 0) -> Any:
        """CFFI returns a new pointer object, which must stand for the same pointee as the old."""
        copy = _ffi.gc(pointer, destructor, size)
        if copy is not None and id(pointer) in pointees:
            register(copy, pointees[id(pointer)])
        return copy


if TYPE_CHECKING:
    ffi, lib = raw.ffi, raw.lib
else:
    ffi, lib = _FFI(), _Lib()
