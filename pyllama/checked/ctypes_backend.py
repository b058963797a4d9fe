"""The `Backend` of ctypes, for a module that was generated with `--checked`.

A ctypes object keeps alive what is stored in it, in its `_objects`. That is also where the arrays
behind a struct's pointers are found, and so their lengths.
"""

import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from pyllama.checked.backend import owned_arrays
from pyllama.checked.callbacks import defer
from pyllama.checked.checks import Checks
from pyllama.checked.facts import read_table
from pyllama.checked.views import Source, View, plain

_Any: Any = ctypes
_Pointer, _Function, _Simple = _Any._Pointer, _Any._CFuncPtr, _Any._SimpleCData
_Data, _Reference = ctypes.Array.__base__, type(ctypes.byref(ctypes.c_int()))
_RECORDS = ctypes.Structure, ctypes.Union
_POINTERS = _Pointer, _Function, ctypes.c_void_p, ctypes.c_char_p
_word_in = ctypes.c_size_t.from_buffer


def install(module: dict[str, Any], text: str) -> Callable[[Any], Any]:
    """Replace the functions of a generated module by checked ones, and return its `bare`."""
    table = read_table(text, "Generate this module again.")
    unchecked = SimpleNamespace(**module)
    backend = CtypesBackend(module, table.on_error)
    checks = Checks(backend, table, functools.partial(getattr, unchecked))
    module.update({name: checks.wrap(name) for name in table.functions if name in module})
    for each in list(module.values()):
        if isinstance(each, type) and issubclass(each, _RECORDS) and "_fields_" in vars(each):
            _check_assignments(each)
    return checks.bare


def _check_assignments(record: Any) -> None:
    types, assign = {name: ctype for name, ctype, *_ in record._fields_}, record.__setattr__

    def __setattr__(self: Any, name: str, value: Any) -> None:
        _check_fits(types.get(name), value, name)
        assign(self, name, getattr(value, "__c_function__", None) or plain(value))

    record.__setattr__ = __setattr__


def _check_fits(ctype: Any, value: Any, what: str) -> None:
    """Refuse an integer that ctypes would wrap around."""
    letter = getattr(ctype, "_type_", None)
    if isinstance(letter, str) and letter in "bBhHiIlLqQ" and hasattr(value, "__index__"):
        if ctype(value).value != value:
            raise OverflowError(f"{what} is a {ctype.__name__}, which cannot hold {value}")


class _Null:
    """What `bare` gives for None, which has no identity of its own."""

    _as_parameter_ = None

    def __bool__(self) -> bool:
        return False


class CtypesBackend:
    def __init__(self, module: Mapping[str, Any], on_error: Mapping[str, str]) -> None:
        self._module, self._on_error = module, on_error

    def address(self, pointer: Any) -> int | None:
        if isinstance(pointer, ctypes.Array):
            return ctypes.addressof(pointer)
        if isinstance(pointer, _POINTERS):
            return _word_in(pointer).value
        if pointer is None:
            return 0
        try:  # It may be `byref(x)`, bytes or an int, or have an `_as_parameter_`.
            return None if isinstance(pointer, _RECORDS) else _cast_to_address(pointer)
        except ctypes.ArgumentError:
            return None

    def copy(self, pointer: Any) -> Any:
        return type(pointer).from_buffer_copy(pointer)

    def bare(self, value: Any) -> Any:
        if value is None:
            return _Null()
        if isinstance(value, ctypes.Array):
            return ctypes.cast(value, ctypes.POINTER(value._type_))
        if not isinstance(value, (*_RECORDS, *_POINTERS)):
            raise TypeError(
                f"bare() takes a C pointer, array or struct, not {type(value).__name__}"
            )
        # A generated struct has no room for the weak reference by which a bare one is known.
        copy = (_subclass(type(value)) if isinstance(value, _RECORDS) else type(value))()
        ctypes.memmove(ctypes.addressof(copy), ctypes.addressof(value), ctypes.sizeof(value))
        vars(copy)["original"] = value
        return copy

    def items(self, array: Any, count: int) -> Sequence[Any]:
        if isinstance(array, _RECORDS):  # ctypes takes a struct where a pointer to it belongs.
            return [array]
        if isinstance(array, _Reference):
            target = array._obj
            if count == 1 and ctypes.addressof(target) == self.address(array):
                if not isinstance(target, ctypes.Array):
                    return [target.value if isinstance(target, _Simple) else target]
            item = target._type_ if isinstance(target, ctypes.Array) else type(target)
            array = ctypes.cast(array, ctypes.POINTER(item))
        return array[:count] if self.address(array) else ()

    def text(self, pointer: Any) -> bytes:
        return pointer if isinstance(pointer, bytes) else ctypes.string_at(pointer)

    def scalar(self, value: Any) -> Any:
        return value.value if isinstance(value, _Simple) else value

    def struct_name(self, pointer: Any) -> str:
        return str(getattr(getattr(pointer, "_type_", None), "__name__", ""))

    def parameter_type(self, function: Any, position: int) -> Any:
        return function.argtypes[position]

    def type_named(self, name: str) -> Any:
        return ctypes.POINTER(
            self._module.get(name) or self._module[f"c_{name.removesuffix('_t')}"]
        )

    def type_of(self, pointer: Any) -> Any:
        return type(pointer)

    def item_size(self, pointer_type: Any) -> int:
        return ctypes.sizeof(_item_of(pointer_type))

    def is_numeric(self, pointer_type: Any) -> bool:
        return not issubclass(_item_of(pointer_type), (*_POINTERS, *_RECORDS, ctypes.Array))

    def convert(self, value: Any, pointer_type: Any) -> Any:
        wanted, value = _item_of(pointer_type), getattr(value, "_as_parameter_", value)
        if isinstance(value, int) and pointer_type is ctypes.c_void_p:
            return ctypes.c_void_p(value)
        if not isinstance(value, (_Data, _Reference)):
            return None
        if isinstance(value, wanted) and not issubclass(pointer_type, _Simple):
            return ctypes.byref(value)  # as ctypes does with an item where a pointer belongs
        try:
            pointer_type.from_param(value)
        except TypeError:
            if isinstance(value, ctypes.Array):  # It may fit as a buffer: `char` for `uint8_t`.
                return None
            raise TypeError(f"needs items of {wanted.__name__}, not {value!r}") from None
        return value

    def from_list(self, items: Sequence[Any], pointer_type: Any) -> Any:
        for each in items:
            _check_fits(_item_of(pointer_type), each, "an item")
        return (_item_of(pointer_type) * len(items))(*items)

    def from_memory(self, memory: memoryview, pointer_type: Any) -> Any:
        array_type = _item_of(pointer_type) * (memory.nbytes // self.item_size(pointer_type))
        if not memory.readonly:
            return array_type.from_buffer(memory)
        # ctypes maps no read-only buffer. Bytes at least need no copy, however large they are.
        is_whole = isinstance(memory.obj, bytes) and len(memory.obj) == memory.nbytes
        data = memory.obj if is_whole else memory.tobytes()
        return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(array_type)).contents

    def size(self, pointer: Any) -> int | None:
        if isinstance(pointer, ctypes.Array):
            return ctypes.sizeof(pointer)
        holder = pointer._obj if isinstance(pointer, _Reference) else _objects_of(pointer)
        return _Extents(holder)(self.address(pointer) or 0)

    def is_read_only(self, pointer: Any) -> bool:
        address = self.address(pointer)
        kept = _walk(None if isinstance(pointer, ctypes.Array) else _objects_of(pointer))
        return any(isinstance(each, bytes) and _cast_to_address(each) == address for each in kept)

    def struct(self, value: Any, struct_type: Any) -> Any:
        value = getattr(value, "_as_parameter_", value)
        if not isinstance(value, struct_type):
            raise TypeError(f"expected a {struct_type.__name__}, not {value!r}")
        return value

    def field_address(self, struct: Any, field: str) -> int:
        return _word_in(struct, getattr(type(struct), field).offset).value

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        return _Extents(_objects_of(struct))

    def pointer_fields(self, struct: Any) -> list[str]:
        fields = getattr(struct, "_fields_", ())
        return [name for name, ctype, *_ in fields if issubclass(ctype, _Pointer)]

    def attach(self, struct: Any, array: Any) -> None:
        for name in self.pointer_fields(struct):
            if self.field_address(struct, name) == self.address(array) != 0:
                # Storing a pointer keeps only its `_objects`, so the array has to be among them.
                holder = ctypes.pointer(getattr(struct, name).contents)
                holder._objects.clear()
                holder._objects["array"] = array._obj if isinstance(array, _Reference) else array
                setattr(struct, name, holder)

    def referents(self, argument: Any) -> dict[Hashable, object]:
        # The program may change a struct that it passed by value, and C has made a copy.
        start = _objects_of(argument) if isinstance(argument, _RECORDS) else argument
        kept = _walk(start._obj if isinstance(start, _Reference) else start)
        return {id(each): each for each in kept}

    def callback(self, value: Any, pointer_type: Any) -> Any:
        if not isinstance(value, _Function):
            return self._guarded(value, pointer_type) if callable(value) else value
        if "guarded" not in vars(value) and (function := _python_function(value._objects)):
            vars(value)["guarded"] = self._guarded(function, pointer_type)
        return vars(value).get("guarded", value)

    def guard_fields(self, struct: Any) -> None:
        """Do what `callback` does for each function pointer in a struct."""
        kept = struct._objects or {}
        for index, (name, ctype, *_) in enumerate(struct._fields_):
            if issubclass(ctype, _Function) and (
                function := _python_function(kept.get(f"{index:x}"))
            ):
                # C may still have the old pointer, from an unchecked call with this struct.
                setattr(struct, name, self._guarded(function, ctype, kept[f"{index:x}"]))

    def _guarded(self, function: Any, pointer_type: Any, old: object = None) -> Any:
        rule = self._on_error.get(pointer_type.__name__)
        return pointer_type(_Guarded(function, pointer_type._restype_, rule, old))

    def view(self, memory: memoryview | None, pointer_type: Any, source: Source) -> View:
        item, size = _item_of(pointer_type), self.item_size(pointer_type)
        count = 0 if memory is None else memory.nbytes // size
        view, items = (
            each.from_address(0) if memory is None else each.from_buffer(memory)
            for each in (_view_class(item, count), item * count)
        )
        vars(view).update(_items=items, _count=count, _item_size=size, _offset=0)
        vars(view).update(_is_null=memory is None, _source=source)
        return view  # type: ignore[no-any-return]

    def instance(self, mixin: type, struct: Any) -> Any:
        return _with_fields(mixin, type(struct)).from_buffer(struct)


def _cast_to_address(value: Any) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0


def _item_of(pointer_type: Any) -> Any:
    """What a pointer type points to. For `c_void_p` and `c_char_p` that is taken to be bytes."""
    return ctypes.c_char if issubclass(pointer_type, _Simple) else pointer_type._type_


def _objects_of(value: Any) -> Any:
    """What a ctypes object keeps alive. For an item or a field, its container has that."""
    while getattr(value, "_b_base_", None) is not None:
        value = value._b_base_
    return getattr(value, "_objects", None)


def _walk(start: Any) -> Iterator[Any]:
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
            if isinstance(each, _Data):
                stack += each._objects, each._b_base_


class _Extents:
    """Says how many bytes follow an address, if it lies in an object that `start` reaches."""

    def __init__(self, start: Any) -> None:
        self._sizes: dict[int, int] = {}
        for each in _walk(start):
            if isinstance(each, bytes):
                address, size = _cast_to_address(each), len(each)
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


def _python_function(objects: Any) -> Any:
    """The Python function behind a function pointer with these `_objects`, unless it is guarded."""
    thunk = objects.get("0") if isinstance(objects, dict) else None
    if type(thunk).__name__ != "CThunkObject":
        return None
    parts = (each for each in gc.get_referents(thunk) if not isinstance(each, type | _Guarded))
    return next(filter(callable, parts), None)


class _Guarded:
    def __init__(self, function: Any, result_type: Any, on_error: str | None, old: object) -> None:
        self._function, self._old, self._maker = function, old, threading.get_ident()
        is_pointer = result_type is None or issubclass(result_type, _POINTERS)
        self._on_error = eval(on_error) if on_error else None if is_pointer else 0
        # ctypes takes None for false. Where the rules say what an error gives, false does harm.
        self._needs_result = bool(on_error) or not (is_pointer or result_type is ctypes.c_bool)

    def __call__(self, *args: Any) -> Any:
        try:
            if (result := self._function(*args)) is None and self._needs_result:
                raise TypeError(f"the callback {self._function!r} returned None; C needs a result")
        except BaseException as error:
            if not defer(error, sys._getframe().f_back, self._maker):
                raise
            return self._on_error
        return result


@functools.cache
def _subclass(ctype: Any) -> Any:
    return type(ctype)(ctype.__name__, (ctype,), {})


@functools.cache
def _with_fields(mixin: type, record: Any) -> Any:
    names = [name for name, *_ in record._fields_]
    fields = {name: property(lambda it, name=name: it.__field__(name)) for name in names}  # type: ignore[misc]
    return type(record)(record.__name__, (mixin, record), fields)


class _CtypesView(View):
    """An array, which NumPy and ctypes accept, with the few traits by which a pointer differs."""

    _type_: Any

    # `numpy.ctypeslib.as_array` heeds its `shape` only for what `isinstance` takes for a pointer.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _Pointer

    @property
    def contents(self) -> Any:
        self[0]
        return self._type_.from_buffer(self)

    def _slice(self, indices: range) -> Any:
        items = self._items[indices.start : indices.stop : indices.step]
        return list(map(self._source.follow, items)) if self._follows else items

    def _store(self, index: int, value: Any) -> None:
        _check_fits(self._type_, value, "an item")
        super()._store(index, value)


@functools.lru_cache(256)
def _view_class(item: Any, count: int) -> Any:
    return type(ctypes.Array)(f"{item.__name__}_View", (_CtypesView, item * count), {})
