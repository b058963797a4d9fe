"""CFFI's `ffi` and `lib`, behind the checks that the build derived from the headers."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama import raw
from pyllama.checked.cffi_backend import CffiBackend
from pyllama.checked.checks import Checks
from pyllama.checked.facts import read_table
from pyllama.checked.pointee import pointees, register
from pyllama.checked.views import View, plain
from pyllama.raw.load import REBUILD, built

_ffi: Any = raw.ffi
_table = read_table(Path(built.__file__).with_name("rules.json").read_bytes(), REBUILD)
_backend = CffiBackend(_ffi, _table.on_error)
_checks = Checks(_backend, _table, functools.partial(getattr, raw.lib))
bare = _checks.bare


class _Lib:
    """Wraps each function when it is first used, which keeps the import quick."""

    def __getattr__(self, name: str) -> Any:
        value = _checks.wrap(name) if name in _table.functions else getattr(raw.lib, name)
        return vars(self).setdefault(name, value)

    def __dir__(self) -> list[str]:
        return dir(raw.lib)


class _FFI:
    """CFFI's `ffi`. What it makes lives while C uses it, and what it reads stays in bounds."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(_ffi, name))

    def __dir__(self) -> list[str]:
        return dir(_ffi)

    def new(self, cdecl: Any, init: Any = None) -> Any:
        return _backend.memory.new(cdecl, init)

    def new_handle(self, x: object) -> Any:
        return _backend.memory.lingering(_ffi.new_handle(x))

    def callback(
        self, cdecl: Any, python_callable: Any = None, error: Any = None, onerror: Any = None
    ) -> Any:
        def decorate(function: Callable[..., Any]) -> Any:
            return _backend.new_callback(cdecl, function, error, onerror)

        return decorate if python_callable is None else decorate(python_callable)

    def from_buffer(
        self, cdecl: Any, python_buffer: Any = None, require_writable: bool = False
    ) -> Any:
        if python_buffer is None:
            cdecl, python_buffer = "char[]", cdecl
        array = _ffi.from_buffer(cdecl, python_buffer, require_writable)
        _backend.memory.linger(array, python_buffer)
        return array

    def gc(self, cdata: Any, destructor: Any, size: int = 0) -> Any:
        """CFFI returns a new pointer object, which must stand for the same pointee as the old."""
        copy = _ffi.gc(plain(cdata), destructor, size)
        if copy is not None and id(cdata) in pointees:
            register(copy, pointees[id(cdata)])
        return copy

    def cast(self, cdecl: Any, source: Any) -> Any:
        result = _ffi.cast(cdecl, plain(source))
        is_pointer = isinstance(source, View) and _ffi.typeof(result).kind == "pointer"
        return _backend.memory.holding(result, source) if is_pointer else result

    def addressof(self, target: Any, *path: Any) -> Any:
        return _ffi.addressof(raw.lib if target is lib else plain(target), *path)

    def typeof(self, cdecl: Any) -> Any:
        return _ffi.typeof(getattr(cdecl, "__c_function__", None) or plain(cdecl))

    def sizeof(self, cdecl: Any) -> Any:
        return _ffi.sizeof(plain(cdecl))

    def string(self, cdata: Any, maxlen: int = -1) -> Any:
        return _ffi.string(plain(cdata), maxlen)

    def buffer(self, cdata: Any, size: int = -1) -> Any:
        cdata = _within(cdata, size, "buffer")
        return _ffi.buffer(cdata, size) if size >= 0 else _ffi.buffer(cdata)

    def unpack(self, cdata: Any, length: int) -> Any:
        size = length * _backend.item_size(_ffi.typeof(plain(cdata)))
        return _ffi.unpack(_within(cdata, size, "unpack"), length)

    def memmove(self, dest: Any, src: Any, n: int) -> None:
        _ffi.memmove(_within(dest, n, "memmove"), _within(src, n, "memmove"), n)


def _within(value: Any, size: int, method: str) -> Any:
    """`value` for CFFI, unless it is null or is known to have fewer than `size` bytes."""
    value = plain(value)
    if not isinstance(value, _ffi.CData):
        known: int | None = memoryview(value).nbytes
    elif size and not value:
        raise ValueError(f"ffi.{method} was given a null pointer")
    else:
        known = _backend.size(value)
    if known is not None and size > known:
        raise ValueError(f"ffi.{method} would use {size} bytes of an array that has {known}")
    return value


if TYPE_CHECKING:
    ffi, lib = raw.ffi, raw.lib
else:
    ffi, lib = _FFI(), _Lib()
