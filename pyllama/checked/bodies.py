"""Compiles the code that was generated for a function, and supplies the names that it uses.

`bindgen/checks/function_code.py` has an example. A name that starts with an underscore is a method
of `_Helpers` or of the back end, or the `Buffer` of a parameter. Any other is a definition from the
rules file, `api`, or an unchecked function or constant of the binding.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from pyllama.checked import structs
from pyllama.checked.api import Api
from pyllama.checked.buffers import IF_NULL_IS_RIGHT, Buffer
from pyllama.checked.copies import end_copies, find_copy, new_copy
from pyllama.checked.facts import Facts
from pyllama.checked.pointee import is_bare, pointees
from pyllama.checked.views import Source

_NO_SOURCE = Source()
# A call that gives a pointer, and a function that gives the number of items behind that.
_Array = tuple[Callable[[], Any], Callable[[Any], int | None]]


def link(
    facts: Facts, api: Api, definitions: Mapping[str, str], **given: Any
) -> Callable[..., Any]:
    """The function that `facts.code` defines. `given` has the names that `Checks` supplies."""
    function = getattr(api.lib, facts.name)
    helpers = _Helpers(api, function)
    namespace: dict[str, Any] = {"__name__": __name__, "api": api, "_c": function, **given}
    for name, (position, *fields) in facts.buffers.items():
        pointer_type = api.backend.parameter_type(function, position)
        namespace[f"_{name}"] = Buffer(api.backend, pointer_type, f"{facts.name}: {name}", *fields)
    namespace |= {"_int": int, "_bytes": bytes, "_get": getattr, "_is_bare": is_bare}
    namespace |= {"_items": api.items, "_field": api.field, "_until": api.until}
    namespace["_borrow"] = functools.partial(structs.borrow, api.backend)
    namespace["_string_field"] = api.string_field

    def define(source: str) -> None:
        code, names = _compile(source)
        for name in names:
            if name in namespace or name in vars(builtins):
                continue
            if name in definitions and definitions[name] is not source:
                define(definitions[name])
            elif name.startswith("_"):
                helper = getattr(helpers, name[1:], None) or getattr(api.backend, name[1:], None)
                namespace[name] = helper
            elif hasattr(api.lib, name):  # Otherwise it is the name of an attribute.
                namespace[name] = getattr(api.lib, name)
        exec(code, namespace)

    define(facts.code or "")
    return namespace["_body"]  # type: ignore[no-any-return]


@functools.cache
def _compile(source: str) -> tuple[CodeType, list[str]]:
    def names_in(code: CodeType) -> list[str]:
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        return [*code.co_names, *(name for each in inner for name in names_in(each))]

    code = compile(source, "<generated checks>", "exec")
    return code, names_in(code)


class _Helpers:
    def __init__(self, api: Api, function: Any) -> None:
        self._api, self._backend, self._name = api, api.backend, api.function
        self._parameter_type = functools.cache(lambda at: api.backend.parameter_type(function, at))

    def refuse(self, message: str, *mentioned: object) -> None:
        if not any(map(is_bare, mentioned)):
            raise ValueError(f"{self._name}: {message}")

    def describe(self, condition: str, /, **values: object) -> str:
        numbers = [f"{name} is {it}" for name, it in values.items() if isinstance(it, int | float)]
        return f"this must hold: {condition}" + (f"; {', '.join(numbers)}" if numbers else "")

    def null(self, pointer: object, name: str) -> None:
        self.refuse(f"{name} is null, and C would use it; {IF_NULL_IS_RIGHT}", pointer)

    def integer(self, value: Any, low: int, high: int, name: str) -> int:
        """An int from any integer, such as NumPy's or a `c_int`, which ctypes would wrap around."""
        if low <= (number := self._number(value, name)) <= high:
            return number
        raise OverflowError(f"{self._name}: {name} is {number}, and C takes {low} to {high}")

    def enum(self, value: Any, values: set[int], enum: str, name: str) -> int:
        if (number := self._number(value, name)) in values:
            return number
        raise ValueError(f"{self._name}: {name} is {number}, which is no value of enum {enum}")

    def _number(self, value: Any, name: str) -> int:
        try:
            return operator.index(self._backend.scalar(value))
        except TypeError:
            kind = type(value).__name__
            raise TypeError(f"{self._name}: {name} must be an integer, not {kind}") from None

    def struct(self, value: Any, position: int) -> Any:
        """The struct for an argument. The checks need a stand-in itself, for its arrays' sizes."""
        if isinstance(value, structs.StandIn):
            return value
        try:
            return self._backend.struct(value, self._parameter_type(position))
        except TypeError as error:
            raise TypeError(f"{self._name}: argument {position + 1}: {error}") from None

    def callback(self, value: Any, position: int) -> Any:
        return self._backend.callback(value, self._parameter_type(position))

    def overwrite(self, handle: Any) -> None:
        if pointee := self._api.pointee(handle):
            end_copies(pointee, self._name)

    def copy(self, pointer: Any, handle: Any, own: _Array, whole: _Array | None = None) -> Any:
        """A view of a copy of a result, or else the pointer, if its owner or length is unknown.

        `whole` gives all rows, of which this result is one. If those are copied, then all views
        share one copy, as C's pointers share one array.
        """
        backend, owner = self._backend, self._api.pointee(handle)
        pointer_type, address = backend.type_of(pointer), backend.address(pointer)
        if not address:
            return backend.view(None, pointer_type, _NO_SOURCE)
        if not owner or (length := own[1](pointer)) is None:
            return pointer
        item_size = backend.item_size(pointer_type)
        size = max(length, 0) * item_size
        if not (copy := find_copy(owner, address, size)):
            ask, start, total = own[0], address, size
            if whole and (first := backend.address(block := whole[0]())):
                block_size = (whole[1](block) or 0) * item_size
                if first <= address and address + size <= first + block_size:
                    ask, start, total = whole[0], first, block_size
            copy = new_copy(owner, start, total, lambda: backend.address(ask()))
        offset = address - copy.start
        view = backend.view(memoryview(copy.data)[offset : offset + size], pointer_type, copy)
        vars(view)["_offset"] = offset
        return view

    def string(self, pointer: Any, handle: Any) -> Any:
        """A copy of a C string. It lives while the handle's object does, as the original would."""
        if not pointer or not (owner := pointees.get(id(handle)) or self._api.pointee(handle)):
            return pointer
        text = self._backend.text(pointer)
        if (copy := owner.notes.get(text)) is None:
            pointer_type = self._backend.type_of(pointer)
            copy = self._backend.from_memory(memoryview(bytearray(text + b"\0")), pointer_type)
            copy = owner.notes.setdefault(text, copy)
        return copy
