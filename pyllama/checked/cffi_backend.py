"""The `Backend` of CFFI."""

import ast
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import BuiltinFunctionType
from typing import Any

from pyllama.checked.backend import owned_arrays
from pyllama.checked.callbacks import defer
from pyllama.checked.cffi_memory import Memory
from pyllama.checked.cffi_stand_ins import CffiView, stand_in_class
from pyllama.checked.views import Source, View, plain


class CffiBackend:
    def __init__(self, ffi: Any, on_error: Mapping[str, str]) -> None:
        self._ffi, self.memory, self._on_error = ffi, Memory(ffi), on_error
        self.type_of, self.track = ffi.typeof, self.memory.track
        self._cdata, self._cast = ffi.CData, ffi.cast
        # CFFI has a class for each way in which an object holds its memory.
        self._owning, self._from_buffer = type(ffi.new("int *")), type(ffi.from_buffer(b""))
        self._collected = type(ffi.gc(ffi.NULL, id))
        self._array_of = functools.cache(lambda it: ffi.typeof(ffi.getctype(it.item, "[]")))
        self._pointer_to = functools.cache(lambda it: ffi.typeof(ffi.getctype(it, "*")))

    def new_callback(self, cdecl: Any, function: Any, error: Any, onerror: Any) -> Any:
        ffi, maker = self._ffi, threading.get_ident()

        def keep_for_caller(kind: object, exception: Any, traceback: Any) -> None:
            caller = sys._getframe().f_back  # noqa: SLF001
            if not isinstance(exception, BaseException):
                exception = kind(exception)  # type: ignore[operator]
            if not defer(exception.with_traceback(traceback), caller, maker):
                raise exception

        def make(on_error: Any) -> Any:
            return ffi.callback(cdecl, function, on_error, onerror or keep_for_caller)

        made = make(error)  # CFFI takes several spellings of a type, and this settles it.
        for name, expression in self._on_error.items():
            if error is None and ffi.typeof(made) is ffi.typeof(name):
                made = make(ast.literal_eval(expression))
        return self.memory.lingering(made)

    def address(self, pointer: Any) -> int | None:
        if isinstance(pointer, View):
            pointer = plain(pointer)
        if isinstance(pointer, self._cdata) and self.type_of(pointer).kind in _POINTERS:
            return self.memory.address(pointer)
        return None

    def copy(self, pointer: Any) -> Any:
        ctype = self.type_of(pointer)
        if ctype.kind == "struct":
            return self._ffi.new(self._pointer_to(ctype), pointer)[0]
        return self._cast(self._pointer_to(ctype.item) if ctype.kind == "array" else ctype, pointer)

    def bare(self, value: Any) -> Any:
        if not isinstance(value, self._cdata):
            raise TypeError(
                f"bare() takes a C pointer, array or struct, not {type(value).__name__}"
            )
        copy, kind = self.copy(value), self.type_of(value).kind
        if kind == "struct":
            return self.track(copy)
        return self.memory.holding(copy, value) if kind == "array" else copy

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

    def exact_length(self, pointer_type: Any) -> Callable[[Any], int]:
        owning, type_of = self._owning, self.type_of
        wanted = None if pointer_type.item.kind == "void" else self._array_of(pointer_type)
        return lambda it: len(it) if it.__class__ is owning and type_of(it) is wanted else -1

    def origin(self, value: Any) -> Any:
        return value

    def convert(self, value: Any, pointer_type: Any) -> Any:
        if not isinstance(value, self._cdata):
            return None
        ctype = self.type_of(value)
        if ctype.kind not in _POINTERS:
            raise TypeError(f"must be a pointer, not a {ctype.cname}; take its ffi.addressof")
        given, wanted = getattr(ctype, "item", None), pointer_type.item
        if given is None or given is wanted or "void" in (given.kind, wanted.kind):
            return value
        # Older versions of CFFI let `char *` pass for any pointer, with a warning.
        if not {given.cname, wanted.cname} <= _BYTES:
            raise TypeError(f"needs items of {wanted.cname}, not of {given.cname}")
        return value

    def from_list(self, items: Sequence[Any], pointer_type: Any) -> Any:
        return self.memory.new(self._array_of(pointer_type), items)

    def from_memory(self, memory: memoryview, pointer_type: Any) -> Any:
        # An array that was made straight from the memoryview would have it exported. Before Python
        # 3.12.7, the garbage collector crashes on an exported memoryview in a cycle.
        ffi = self._ffi
        start = self.memory.holding(self._cast("char *", ffi.from_buffer(memory)), memory)
        array_type = "char[]" if pointer_type.item.kind == "void" else self._array_of(pointer_type)
        return ffi.from_buffer(array_type, ffi.buffer(start, memory.nbytes))

    def size(self, pointer: Any) -> int | None:
        kind = type(pointer)
        # `ffi.gc` loses an array's length, so only the heap can vouch for such an object.
        if kind is self._owning or (
            kind is not self._collected and self.type_of(pointer).kind == "array"
        ):
            return len(self._ffi.buffer(pointer))
        return self._size_at(self.memory.address(pointer))

    def _size_at(self, address: int) -> int | None:
        return owned_arrays.get(address) or self.memory.heap.size_at(address)

    def is_read_only(self, pointer: Any) -> bool:
        if type(pointer) is not self._from_buffer:
            return False
        return any(memoryview(each).readonly for each in gc.get_referents(pointer))

    def struct(self, value: Any, struct_type: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return self.memory.new(self._pointer_to(struct_type), value)[0]
        if not isinstance(value, self._cdata) or self.type_of(value) is not struct_type:
            raise TypeError(f"expected a {struct_type.cname}, not {value!r}")
        return value

    def field_address(self, struct: Any, field: str) -> int:
        return self.memory.address(getattr(struct, field))

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        return self._size_at

    def pointer_fields(self, struct: Any) -> list[str]:
        if not isinstance(struct, self._cdata):
            return []
        fields = getattr(self.type_of(struct), "fields", None) or ()
        return [name for name, field in fields if field.type.kind == "pointer"]

    def referents(self, argument: Any) -> dict[Hashable, object]:
        if not isinstance(argument, self._cdata):
            return {id(argument): argument}
        # The program may change its struct afterwards, and a cast keeps nothing alive.
        if self.type_of(argument).kind == "struct":
            return {self._ffi.buffer(self._ffi.addressof(argument))[:]: self.memory.pin(argument)}
        return {(self.address(argument), type(argument)): (argument, self.memory.pin(argument))}

    def callback(self, value: Any, pointer_type: Any) -> Any:
        value = getattr(value, "__c_function__", value)
        if callable(value) and not isinstance(value, self._cdata | BuiltinFunctionType):
            return self.new_callback(pointer_type, value, None, None)
        return value

    def view(self, memory: memoryview | None, pointer_type: Any, source: Source) -> View:
        return CffiView(self, memory, pointer_type, source)

    def field_array(self, memory: memoryview | None, pointer_type: Any, source: Source) -> Any:
        # CFFI's own arrays check their bounds too, and unlike a view they can be stored in a field.
        if memory is None:
            return self.null(pointer_type)[0:0]
        if self.is_numeric(pointer_type):
            return self.from_memory(memory, pointer_type)
        return self.view(memory, pointer_type, source)

    def keep_for_copies(self, array: Any, struct: Any) -> None:
        if array.__class__ is not self._owning and array.__class__ is not self._from_buffer:
            if struct is not None:  # A pointer such as `tokens + 1` holds nothing itself.
                self.track(struct)
        elif self.memory.heap.size_at(self.memory.address(array)) is None:
            self.track(array)

    def stand_in(self, base: type, struct: Any, arrays: Source) -> Any:
        return stand_in_class(base, self.type_of(struct))(struct, arrays)

    def null(self, pointer_type: Any) -> Any:
        return self._cast(pointer_type, 0)


_POINTERS = "pointer", "array", "function"
_BYTES = {"char", "signed char", "unsigned char", "int8_t", "uint8_t"}
