"""Python objects in the place of CFFI's pointers and structs, which cannot be subclassed."""

import functools
import operator
from typing import Any

from pyllama.checked.views import Source, View, plain


class CffiView(View):
    """The checked `ffi` and `lib` unwrap one that they are given."""

    def __init__(
        self, backend: Any, memory: memoryview | None, pointer_type: Any, source: Source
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
        # What points to pointers is only ever moved in order to be stored in a field.
        return self[offset:] if self._backend.is_numeric(self._type) else plain(self) + offset

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return (plain(self) + 0) - (plain(other) + 0)  # Adding turns an array into a pointer.

    def _address_of(self, index: int) -> int:
        return int(self._backend.address(self._items)) + index * self._item_size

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


@functools.cache
def stand_in_class(base: Any, ctype: Any) -> Any:
    """A subclass of `base` with the struct's fields.

    It is also a dict of them, since CFFI takes a dict for a struct. So it can be passed to the raw
    API, and be assigned to an item of a C array.
    """
    names = [name for name, _ in ctype.fields]

    def __init__(self: Any, struct: Any, arrays: Source) -> None:
        vars(self).update(_struct=struct, _arrays=arrays)
        dict.__init__(self, zip(names, map(struct.__getattribute__, names), strict=True))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        self[name] = getattr(plain(self), name)

    members: dict[str, Any] = {
        name: property(operator.methodcaller("__field__", name)) for name in names
    }
    members |= {"__init__": __init__, "__setattr__": __setattr__}
    members |= {name: getattr(object, name) for name in ("__eq__", "__hash__", "__repr__")}
    return type(ctype.cname.removeprefix("struct "), (base, dict), members)
