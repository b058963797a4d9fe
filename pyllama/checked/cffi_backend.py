"""The `Backend` of CFFI."""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

from pyllama.checked.backend import owned_arrays
from pyllama.checked.callbacks import defer
from pyllama.checked.cffi_memory import Heap, Owner
from pyllama.checked.views import Source, View, plain


class CffiBackend:
    def __init__(self, ffi: Any, on_error: Mapping[str, str]) -> None:
        self._ffi, self._heap, self._on_error = ffi, Heap(), on_error
        self.type_of = ffi.typeof
        self._cdata, self._cast, self._uintptr = ffi.CData, ffi.cast, ffi.typeof("uintptr_t")
        # CFFI has a class for each way in which an object holds its memory.
        self._owning, self._from_buffer = type(ffi.new("int *")), type(ffi.from_buffer(b""))
        self._collected = type(ffi.gc(ffi.NULL, id))
        self._attached: dict[int, tuple[weakref.ref[Any], list[Any]]] = {}
        self._array_of = functools.cache(lambda it: ffi.typeof(ffi.getctype(it.item, "[]")))
        self._pointer_to = functools.cache(lambda it: ffi.typeof(ffi.getctype(it, "*")))
        self._has_pointers = functools.cache(_has_pointers)

    # What the checked `ffi` allocates.

    def new(self, cdecl: Any, init: Any = None) -> Any:
        ffi, heap, made = self._ffi, self._heap, []
        ctype = ffi.typeof(cdecl) if isinstance(cdecl, str) else cdecl

        def allocate(size: int) -> Any:
            memory = ffi.new("char[]", size or 1)
            address = int(self._cast(self._uintptr, memory))
            heap.sizes[address] = size
            made.append(heap.add(Owner(memory), address, size, self._has_pointers(ctype.item)))
            return memory

        new = ffi.new_allocator(allocate, lambda _: heap.drop(made.pop()), False)
        try:
            return new(ctype, init)
        except TypeError:  # Views are so rare in an initializer that it is not searched at first.
            return new(ctype, _deeply_plain(init))

    def lingering(self, pointer: Any) -> Any:
        """A second pointer to a callback or a handle, which lives on while a struct has it."""
        allocation = self._heap.add(pointer, self.address(pointer) or 0, 0)
        return self._ffi.gc(pointer, lambda _: self._heap.drop(allocation, is_urgent=True))

    def linger(self, array: Any, python_buffer: object) -> None:
        """Keep the buffer under `array` alive while a struct points into it."""
        allocation = self._heap.add(python_buffer, self.address(array) or 0, self.size(array) or 0)
        weakref.finalize(array, self._heap.drop, allocation, True).atexit = False

    def new_callback(self, cdecl: Any, function: Any, error: Any, onerror: Any) -> Any:
        ffi, maker = self._ffi, threading.get_ident()

        def keep_for_caller(kind: object, exception: Any, traceback: Any) -> None:
            caller = sys._getframe().f_back  # noqa: SLF001
            if not isinstance(exception, BaseException):
                exception = kind(exception)  # type: ignore[operator]
            if not defer(exception.with_traceback(traceback), caller, maker):
                raise exception

        ctype = ffi.typeof(cdecl) if isinstance(cdecl, str) else cdecl
        for name, expression in self._on_error.items():
            if error is None and ctype is ffi.typeof(name):
                error = eval(expression)
        return self.lingering(ffi.callback(ctype, function, error, onerror or keep_for_caller))

    def track(self, struct: Any) -> Any:
        """A copy of a struct that C returned, whose fields keep what they point to alive."""
        return self.new(self._pointer_to(self.type_of(struct)), struct)[0]

    def holding(self, pointer: Any, owner: object) -> Any:
        """A second pointer, which keeps `owner` alive."""
        return self._ffi.gc(pointer, lambda _: owner)

    def null(self, pointer_type: Any) -> Any:
        return self._cast(pointer_type, 0)

    # The `Backend` protocol.

    def address(self, pointer: Any) -> int | None:
        if isinstance(pointer, View):
            pointer = plain(pointer)
        if isinstance(pointer, self._cdata) and self.type_of(pointer).kind in _POINTERS:
            return int(self._cast(self._uintptr, pointer))
        return None

    def copy(self, pointer: Any) -> Any:
        ctype = self.type_of(pointer)
        if ctype.kind == "struct":
            return self.track(pointer)
        return self._cast(self._pointer_to(ctype.item) if ctype.kind == "array" else ctype, pointer)

    def bare(self, value: Any) -> Any:
        if not isinstance(value, self._cdata):
            raise TypeError(
                f"bare() takes a C pointer, array or struct, not {type(value).__name__}"
            )
        copy = self.copy(value)
        return self.holding(copy, value) if self.type_of(value).kind == "array" else copy

    def items(self, array: Any, count: int) -> Sequence[Any]:
        return self._ffi.unpack(array, count) if array else ()

    def text(self, pointer: Any) -> bytes:
        return pointer if pointer.__class__ is bytes else self._ffi.string(pointer)

    def scalar(self, value: Any) -> Any:
        is_number = isinstance(value, self._cdata) and self.type_of(value).kind not in _POINTERS
        return int(value) if is_number else value

    def struct_name(self, pointer: Any) -> str:
        return str(self.type_of(plain(pointer)).item.cname).removeprefix("struct ")

    def parameter_type(self, function: Any, position: int) -> Any:
        return self.type_of(function).args[position]

    def type_named(self, name: str) -> Any:
        return self.type_of(f"{name} *")

    def item_size(self, pointer_type: Any) -> int:
        return 1 if pointer_type.item.kind == "void" else int(self._ffi.sizeof(pointer_type.item))

    def is_numeric(self, pointer_type: Any) -> bool:
        return bool(pointer_type.item.kind == "primitive")

    def origin(self, value: Any) -> Any:
        return value

    def convert(self, value: Any, pointer_type: Any) -> Any:
        if not isinstance(value, self._cdata):
            return None
        ctype = self.type_of(value)
        if ctype.kind not in _POINTERS:
            raise TypeError(f"must be a pointer, not a {ctype.cname}; take its ffi.addressof")
        given, wanted = getattr(ctype, "item", None), pointer_type.item
        # CFFI itself lets `char *` pass for any pointer, with a warning.
        is_other = (
            given is not None and given is not wanted and "void" not in (given.kind, wanted.kind)
        )
        if given and is_other and not {given.cname, wanted.cname} <= _BYTES:
            raise TypeError(f"needs items of {wanted.cname}, not of {given.cname}")
        return value

    def from_list(self, items: Sequence[Any], pointer_type: Any) -> Any:
        return self.new(self._array_of(pointer_type), items)

    def from_memory(self, memory: memoryview, pointer_type: Any) -> Any:
        # An array that was made straight from the memoryview would have it exported. Before Python
        # 3.12.7, the garbage collector crashes on an exported memoryview in a cycle.
        ffi = self._ffi
        start = self.holding(self._cast("char *", ffi.from_buffer(memory)), memory)
        array_type = "char[]" if pointer_type.item.kind == "void" else self._array_of(pointer_type)
        return ffi.from_buffer(array_type, ffi.buffer(start, memory.nbytes))

    def size(self, pointer: Any) -> int | None:
        kind = type(pointer)
        # `ffi.gc` loses an array's length, so only the heap can vouch for such an object.
        if kind is self._owning or (
            kind is not self._collected and self.type_of(pointer).kind == "array"
        ):
            return len(self._ffi.buffer(pointer))
        return self._size_at(int(self._cast(self._uintptr, pointer)))

    def _size_at(self, address: int) -> int | None:
        return self._heap.sizes.get(address, owned_arrays.get(address))

    def is_read_only(self, pointer: Any) -> bool:
        if type(pointer) is not self._from_buffer:
            return False
        return any(memoryview(each).readonly for each in gc.get_referents(pointer))

    def struct(self, value: Any, struct_type: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return self.new(self._pointer_to(struct_type), value)[0]
        if not isinstance(value, self._cdata) or self.type_of(value) is not struct_type:
            raise TypeError(f"expected a {struct_type.cname}, not {value!r}")
        return value

    def field_address(self, struct: Any, field: str) -> int:
        return int(self._cast(self._uintptr, getattr(struct, field)))

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        if not (attached := self._attached.get(id(struct))):
            return self._size_at
        sizes = {self.address(each): self.size(each) for each in attached[1]}
        return lambda address: sizes[address] if address in sizes else self._size_at(address)

    def pointer_fields(self, struct: Any) -> list[str]:
        if not isinstance(struct, self._cdata):
            return []
        fields = getattr(self.type_of(struct), "fields", None) or ()
        return [name for name, field in fields if field.type.kind == "pointer"]

    def attach(self, struct: Any, array: Any) -> None:
        key, attached = id(struct), self._attached
        if key not in attached:
            attached[key] = weakref.ref(struct, lambda _: attached.pop(key, None)), []
        attached[key][1].append(array)

    def referents(self, argument: Any) -> dict[Hashable, object]:
        if not isinstance(argument, self._cdata):
            return {id(argument): argument}
        if self.type_of(argument).kind == "struct":
            # The program may change its struct afterwards, and C has made a copy.
            return {self._ffi.buffer(self._ffi.addressof(argument))[:]: self.track(argument)}
        # A pointer that was made by a cast keeps nothing alive, but a word on the heap does.
        address = self.address(argument)
        word = self.new("uintptr_t *[]", [self._cast("uintptr_t *", address)])
        return {(address, type(argument)): (argument, word)}

    def callback(self, value: Any, pointer_type: Any) -> Any:
        value = getattr(value, "__c_function__", value)
        if callable(value) and not isinstance(value, self._cdata | BuiltinFunctionType):
            return self.new_callback(pointer_type, value, None, None)
        return value

    def view(self, memory: memoryview | None, pointer_type: Any, source: Source) -> View:
        return CffiView(self, memory, pointer_type, source)

    def instance(self, mixin: type, struct: Any) -> Any:
        return object.__new__(_with_fields(mixin, self.type_of(struct)))


_POINTERS = "pointer", "array", "function"
_BYTES = {"char", "signed char", "unsigned char", "int8_t", "uint8_t"}


def _has_pointers(ctype: Any) -> bool:
    if ctype.kind == "array":
        return _has_pointers(ctype.item)
    if ctype.kind in ("struct", "union"):
        return any(_has_pointers(field.type) for _, field in ctype.fields or ())
    return ctype.kind in _POINTERS


def _deeply_plain(init: Any) -> Any:
    if isinstance(init, dict):
        return {name: _deeply_plain(value) for name, value in init.items()}
    return list(map(_deeply_plain, init)) if isinstance(init, list | tuple) else plain(init)


@functools.cache
def _with_fields(mixin: type, ctype: Any) -> type:
    fields = {name: property(lambda it, name=name: it.__field__(name)) for name, _ in ctype.fields}  # type: ignore[misc]
    return type(ctype.cname.removeprefix("struct "), (mixin,), fields)


class CffiView(View):
    """CFFI's objects cannot be subclassed, so the checked `ffi` unwraps a view that it is given."""

    def __init__(
        self, backend: CffiBackend, memory: memoryview | None, pointer_type: Any, source: Source
    ) -> None:
        self._backend, self._memory, self._type = backend, memory, pointer_type
        self._source, self._offset, self._is_null = source, 0, memory is None
        self._item_size = backend.item_size(pointer_type)
        if memory is None:
            self._items, self._count = backend.null(pointer_type), 0
        else:
            self._items = backend.from_memory(memory, pointer_type)
            self._count = len(self._items)

    def _slice(self, indices: range) -> Any:
        if indices.step != 1 or self._memory is None:
            raise IndexError("a slice cannot have a step")
        start, stop = indices.start * self._item_size, indices.stop * self._item_size
        part = CffiView(self._backend, self._memory[start:stop], self._type, self._source)
        part._offset = self._offset + start
        return part

    def __add__(self, offset: int) -> Any:
        return self[offset:]

    __radd__ = __add__

    def __eq__(self, other: object) -> bool:
        return bool(self._items == (other._items if isinstance(other, View) else other))

    def __hash__(self) -> int:
        return hash(self._items)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        self._range(slice(None))
        name = self._type.item.cname.removesuffix("_t").replace("unsigned char", "uint8")
        items = numpy.frombuffer(self._memory or b"", "float32" if name == "float" else name)
        return items.astype(dtype or items.dtype, copy=bool(copy))
