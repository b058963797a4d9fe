"""Makes CFFI's objects in such a way that the heap (cffi_heap.py) can keep them alive."""

import functools
import operator
import weakref
from typing import Any

from pyllama.checked.cffi_heap import Heap
from pyllama.checked.views import plain

_LARGE = (
    2**16
)  # An array of this many bytes is freed when it is dropped, not at a later collection.


class Memory:
    def __init__(self, ffi: Any) -> None:
        self._ffi, self.heap = ffi, Heap()
        self._has_pointers = functools.cache(_has_pointers)
        self._uintptr = ffi.typeof("uintptr_t")

    def address(self, pointer: Any) -> int:
        return int(self._ffi.cast(self._uintptr, pointer))

    def new(self, cdecl: Any, init: Any = None) -> Any:
        ffi = self._ffi
        try:
            made = ffi.new(cdecl, plain(init))
        except TypeError:  # Views are so rare in an initializer that it is not searched at first.
            made = ffi.new(cdecl, _deeply_plain(init))
        ctype = ffi.typeof(made)
        if ctype.kind == "pointer":
            # A pointer to a struct holds that as an object, and the program may keep only that.
            self.track(made[0] if ctype.item.kind in ("struct", "union") else made)
        elif (size := ffi.sizeof(made)) < _LARGE:
            address = int(ffi.cast(self._uintptr, made))
            self.heap.hold(made, address, size, self._has_pointers(ctype))
        else:
            self.linger(stand_in := ffi.from_buffer(ctype, ffi.buffer(made)), made)
            return stand_in
        return made

    def track(self, cdata: Any) -> Any:
        """Have the heap hold a struct or an array that owns its memory, and return it."""
        ctype = self._ffi.typeof(cdata)
        pointer = cdata if ctype.kind in ("array", "pointer") else self._ffi.addressof(cdata)
        has_pointers = self._has_pointers(self._ffi.typeof(pointer).item)
        self.heap.hold(cdata, self.address(pointer), len(self._ffi.buffer(pointer)), has_pointers)
        return cdata

    def linger(self, array: Any, owner: Any) -> None:
        """Keep the owner of an array's memory alive while a struct points into that."""
        is_ours, item = isinstance(owner, self._ffi.CData), self._ffi.typeof(array).item
        size = self._ffi.sizeof(owner) if is_ours else memoryview(owner).nbytes
        # A buffer that is no longer exported can be resized, so only CFFI's own are ever searched.
        has_pointers = is_ours and self._has_pointers(item)
        allocation = self.heap.add(owner, self.address(array), size, has_pointers)
        weakref.finalize(array, self.heap.drop, allocation).atexit = False

    def lingering(self, pointer: Any) -> Any:
        """A second pointer to a callback or a handle, which lives on while a struct has it.

        The heap gets the first only when the second goes. It may refer to the object that holds
        the second, as a bound method does, and that cycle could otherwise never be collected.
        """
        heap, address = self.heap, self.address(pointer)
        return self._ffi.gc(pointer, lambda first: heap.drop(heap.add(first, address, 0, False)))

    def pin(self, cdata: Any) -> object:
        """An object that keeps alive what a struct or a pointer now points to."""
        ffi = self._ffi
        if ffi.typeof(cdata).kind == "struct":
            words = ffi.new("char[]", ffi.buffer(ffi.addressof(cdata))[:])
        else:
            words = ffi.new("void *[]", [ffi.cast("void *", cdata)])
        allocation = self.heap.add(words, self.address(words), ffi.sizeof(words), True)
        return ffi.gc(words, lambda _: self.heap.drop(allocation))

    def holding(self, pointer: Any, owner: object) -> Any:
        """A second pointer, which keeps `owner` alive. Its destructor runs no Python code."""
        return self._ffi.gc(pointer, functools.partial(operator.is_, owner))


def _has_pointers(ctype: Any) -> bool:
    if ctype.kind == "array":
        return _has_pointers(ctype.item)
    if ctype.kind in ("struct", "union"):
        return any(_has_pointers(field.type) for _, field in ctype.fields or ())
    return ctype.kind in ("pointer", "function")


def _deeply_plain(init: Any) -> Any:
    if isinstance(init := plain(init), dict):
        return {name: _deeply_plain(value) for name, value in init.items()}
    return list(map(_deeply_plain, init)) if isinstance(init, list | tuple) else init
