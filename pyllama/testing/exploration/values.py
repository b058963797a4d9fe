"""The values that traced code works on, as far as we can find them without running any code."""

import collections
import functools
import sys
import threading
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

from pyllama.testing.exploration.steps import WHOLE


class Operand(NamedTuple):
    value: Any
    name: str  # the variable or attribute that it came from


UNKNOWN = Operand(object(), "?")
"""It could be any object, as when native code has returned it."""
NEW = Operand(object(), "?")
"""It has just been made, as by `a + b` or `[a, b]`, so no other thread can have it."""

PLAIN = {str, int, bytes, float, bool, types.NoneType}
UNBOUND = types.MethodDescriptorType, types.WrapperDescriptorType
_UNTRACED = {*sys.stdlib_module_names, "_pytest", "pluggy", "numpy", "jinja2", "cffi"}
_LOOKUPS = super, type, threading.local, object  # the classes that find attributes in their own way
_HARMLESS_DESCRIPTORS = {
    *(types.FunctionType, classmethod, staticmethod, types.ClassMethodDescriptorType, *UNBOUND),
    *(types.MemberDescriptorType, type(Operand.value)),
}


def is_known(value: object) -> bool:
    return value is not UNKNOWN.value and value is not NEW.value


@functools.cache
def is_library(module: object) -> bool:
    """Whether the code of the module with this name is not traced, and so runs as one step."""
    name = str(module)
    return name.partition(".")[0] in _UNTRACED or name.startswith((__package__, "namedtuple_"))


def code_of(function: object) -> types.CodeType | None:
    if type(function) is types.MethodType:
        function = function.__func__
    return function.__code__ if type(function) is types.FunctionType else None


def is_traced(function: Any) -> bool:
    return bool(code_of(function)) and not is_library(function.__globals__.get("__name__"))


def class_attribute(value: Any, name: str) -> tuple[type | None, Any]:
    """The class in which `value.name` would be looked up, and what is stored there."""
    if type(value) is super:
        classes = value.__self_class__.__mro__  # type: ignore[attr-defined]
        classes = classes[classes.index(value.__thisclass__) + 1 :]  # type: ignore[attr-defined]
    else:
        classes = (value if issubclass(type(value), type) else type(value)).__mro__
    for each in classes:
        if name in each.__dict__:
            return each, each.__dict__[name]
    return None, None


def attribute_value(value: Any, name: str) -> Operand:
    """`value.name`, if no code has to run for it."""
    kind, found = type(value), class_attribute(value, name)[1]
    if not is_known(value):
        return UNKNOWN
    try:
        if (
            name == "__dict__"
            or type(found) in _HARMLESS_DESCRIPTORS
            or not hasattr(type(found), "__get__")
        ):
            base: Any = next(each for each in _LOOKUPS if issubclass(kind, each))
            return Operand(base.__getattribute__(value, name), name)
        return Operand(object.__getattribute__(value, "__dict__")[name], name)
    except (AttributeError, KeyError, TypeError):
        return UNKNOWN


def item_value(container: Operand, key: Operand) -> Operand:
    """`container[key]`, if no code has to run for it."""
    if key_of(key.value) is not WHOLE:
        for kind in dict, list, tuple, collections.deque:
            if issubclass(type(container.value), kind):
                try:
                    get: Any = dict.get if kind is dict else kind.__getitem__  # no `__missing__`
                    found = get(container.value, key.value)
                except (IndexError, TypeError):
                    break
                return UNKNOWN if found is None else Operand(found, item_name(container, key))
    return UNKNOWN


def key_of(value: object) -> Hashable:
    if type(value) in PLAIN:
        return (value,)  # in a tuple, to tell it from an attribute's name
    if type(value) is tuple and WHOLE not in (keys := tuple(map(key_of, value))):
        return (keys,)
    return (id(value),) if is_known(value) and type(value).__eq__ is object.__eq__ else WHOLE


def item_name(container: Operand, key: Operand) -> str:
    if not is_known(key.value):
        return container.name
    is_plain = type(key.value) in PLAIN and sys.getsizeof(key.value) < 100
    return f"{container.name}[{repr(key.value) if is_plain else key.name}]"
