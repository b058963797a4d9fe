"""The `Backend` of ctypes, for a module that was generated with `--checked`."""

import ctypes
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from pyllama.checked.ctypes_callbacks import Guarded, python_function
from pyllama.checked.ctypes_objects import (
    POINTERS,
    RECORDS,
    Data,
    Extents,
    Function,
    Pointer,
    Reference,
    Simple,
    cast_to_address,
    check_fits,
    objects_of,
    walk,
)
from pyllama.checked.views import Source, View

_word_in = ctypes.c_size_t.from_buffer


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
        if isinstance(pointer, POINTERS):
            return _word_in(pointer).value
        if pointer is None:
            return 0
        try:  # It may be `byref(x)`, bytes or an int, or have an `_as_parameter_`.
            return None if isinstance(pointer, RECORDS) else cast_to_address(pointer)
        except ctypes.ArgumentError:
            return None

    def copy(self, pointer: Any) -> Any:
        return type(pointer).from_buffer_copy(pointer)

    def bare(self, value: Any) -> Any:
        if value is None:
            return _Null()
        if isinstance(value, ctypes.Array):
            return ctypes.cast(value, ctypes.POINTER(value._type_))
        if not isinstance(value, (*RECORDS, *POINTERS)):
            raise TypeError(
                f"bare() takes a C pointer, array or struct, not {type(value).__name__}"
            )
        # A generated struct has no room for the weak reference by which a bare one is known.
        copy = (_subclass(type(value)) if isinstance(value, RECORDS) else type(value))()
        ctypes.memmove(ctypes.addressof(copy), ctypes.addressof(value), ctypes.sizeof(value))
        vars(copy)["original"] = value
        return copy

    def items(self, array: Any, count: int) -> Sequence[Any]:
        if isinstance(array, RECORDS):  # ctypes takes a struct where a pointer to it belongs.
            return [array]
        if isinstance(array, Reference):
            target = array._obj
            is_whole = count == 1 and ctypes.addressof(target) == self.address(array)
            if is_whole and not isinstance(target, ctypes.Array):
                return [target.value if isinstance(target, Simple) else target]
            item = target._type_ if isinstance(target, ctypes.Array) else type(target)
            array = ctypes.cast(array, ctypes.POINTER(item))
        return array[:count] if self.address(array) else ()

    def text(self, pointer: Any) -> bytes:
        return pointer if isinstance(pointer, bytes) else ctypes.string_at(pointer)

    def scalar(self, value: Any) -> Any:
        return value.value if isinstance(value, Simple) else value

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
        return not issubclass(_item_of(pointer_type), (*POINTERS, *RECORDS, ctypes.Array))

    def exact_length(self, pointer_type: Any) -> Callable[[Any], int]:
        item = _item_of(pointer_type)
        return lambda it: len(it) if type(it).__base__ is ctypes.Array and it._type_ is item else -1

    def origin(self, value: Any) -> Any:
        # `array.ctypes.data_as(...)` leaves the array there. A cast to bytes or to a struct is
        # meant to see the items as something else, and a slice with gaps has no one length.
        array = vars(value).get("_arr") if isinstance(value, Pointer) else None
        if array is None or not array.flags.c_contiguous or not array.size:
            return value
        if self.is_numeric(type(value)) and self.item_size(type(value)) > 1 and array.itemsize > 1:
            return array
        return (
            (value._type_ * (array.nbytes // ctypes.sizeof(value._type_))).from_buffer(array)
            if array.flags.writeable
            else value
        )

    def convert(self, value: Any, pointer_type: Any) -> Any:
        wanted, value = _item_of(pointer_type), getattr(value, "_as_parameter_", value)
        if isinstance(value, int) and pointer_type is ctypes.c_void_p:
            return ctypes.c_void_p(value)
        if not isinstance(value, (Data, Reference)):
            return None
        if isinstance(value, wanted) and not issubclass(pointer_type, Simple):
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
            check_fits(_item_of(pointer_type), each, "an item")
        return (_item_of(pointer_type) * len(items))(*items)

    def from_memory(self, memory: memoryview, pointer_type: Any) -> Any:
        array_type = _item_of(pointer_type) * (memory.nbytes // self.item_size(pointer_type))
        if not memory.readonly:
            return array_type.from_buffer(memory)
        # ctypes maps no read-only buffer. Bytes at least need no copy, however large they are.
        whole = memory.obj if isinstance(memory.obj, bytes) else b""
        data = whole if len(whole) == memory.nbytes else memory.tobytes()
        return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(array_type)).contents

    def size(self, pointer: Any) -> int | None:
        if isinstance(pointer, ctypes.Array):
            # `(T * 0).from_address(...)` is a way to write a pointer.
            is_pointer = not (len(pointer) or pointer._b_needsfree_ or isinstance(pointer, View))
            return None if is_pointer and not pointer._objects else ctypes.sizeof(pointer)
        holder = pointer._obj if isinstance(pointer, Reference) else objects_of(pointer)
        return Extents(holder)(self.address(pointer) or 0)

    def is_read_only(self, pointer: Any) -> bool:
        address = self.address(pointer)
        kept = walk(None if isinstance(pointer, ctypes.Array) else objects_of(pointer))
        return any(isinstance(each, bytes) and cast_to_address(each) == address for each in kept)

    def struct(self, value: Any, struct_type: Any) -> Any:
        value = getattr(value, "_as_parameter_", value)
        if not isinstance(value, struct_type):
            raise TypeError(f"expected a {struct_type.__name__}, not {value!r}")
        return value

    def field_address(self, struct: Any, field: str) -> int:
        return _word_in(struct, getattr(type(struct), field).offset).value

    def sizes_in(self, struct: Any) -> Callable[[int], int | None]:
        return Extents(objects_of(struct))

    def pointer_fields(self, struct: Any) -> list[str]:
        fields = getattr(struct, "_fields_", ())
        return [name for name, ctype, *_ in fields if issubclass(ctype, Pointer)]

    def referents(self, argument: Any) -> dict[Hashable, object]:
        # The program may change a struct that it passed by value, and C has made a copy.
        start = objects_of(argument) if isinstance(argument, RECORDS) else argument
        kept = walk(start._obj if isinstance(start, Reference) else start)
        return {id(each): each for each in kept}

    def callback(self, value: Any, pointer_type: Any) -> Any:
        if function := getattr(value, "__c_function__", None):
            return ctypes.cast(function, pointer_type)
        if not isinstance(value, Function):
            return self._guarded(value, pointer_type) if callable(value) else value
        if "guarded" not in vars(value) and (function := python_function(value._objects)):
            vars(value)["guarded"] = self._guarded(function, pointer_type)
        return vars(value).get("guarded", value)

    def _guarded(self, function: Any, pointer_type: Any) -> Any:
        rule = self._on_error.get(pointer_type.__name__)
        return pointer_type(Guarded(function, pointer_type._restype_, rule))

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

    field_array = view

    def keep_for_copies(self, array: Any, struct: Any) -> None:
        pass  # A copy has the stand-in's `_objects`.

    def stand_in(self, base: type, struct: Any, arrays: Source) -> Any:
        made = _stand_in_class(base, self.type_of(struct)).from_buffer(struct)
        vars(made).update(_struct=struct, _arrays=arrays)
        made._objects["arrays"] = arrays  # A struct that it is copied into keeps its `_objects`.
        return made


def _item_of(pointer_type: Any) -> Any:
    """What a pointer type points to. For `c_void_p` and `c_char_p` that is taken to be bytes."""
    return ctypes.c_char if issubclass(pointer_type, Simple) else pointer_type._type_


@functools.cache
def _subclass(ctype: Any) -> Any:
    return type(ctype)(ctype.__name__, (ctype,), {})


class _NoArrays(Source):
    """In the place of `structs.Arrays`, for a struct that knows nothing of its arrays."""

    is_as_made, allocation = False, None

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}

    def size_at(self, address: int) -> None:
        return None


@functools.cache
def _stand_in_class(base: type, record: Any) -> Any:
    def __getattr__(self: Any, name: str) -> Any:
        """ctypes makes objects of this class itself, as for `pointer(batch)[0]`. They are plain."""
        if name not in ("_struct", "_arrays"):
            raise AttributeError(f"{record.__name__} has no field {name!r}")
        return record.from_buffer(self) if name == "_struct" else _NoArrays()

    names = [name for name, *_ in record._fields_]
    fields = {name: property(operator.methodcaller("__field__", name)) for name in names}
    return type(record)(record.__name__, (base, record), {**fields, "__getattr__": __getattr__})


class _CtypesView(View):
    """An array, which NumPy and ctypes accept, with the few traits by which a pointer differs."""

    _type_: Any

    # `numpy.ctypeslib.as_array` heeds its `shape` only for what `isinstance` takes for a pointer.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return Pointer

    @property
    def contents(self) -> Any:
        self[0]
        return self._type_.from_buffer(self)

    def _slice(self, indices: range) -> Any:
        items = self._items[indices.start : indices.stop : indices.step]
        return list(map(self._source.follow, items)) if self._follows else items

    def _address_of(self, index: int) -> int:
        return ctypes.addressof(self._items) + index * self._item_size

    def _store(self, index: int, value: Any) -> None:
        check_fits(self._type_, value, "an item")
        super()._store(index, value)


@functools.lru_cache(256)
def _view_class(item: Any, count: int) -> Any:
    return type(item * count)(f"{item.__name__}_View", (_CtypesView, item * count), {})
