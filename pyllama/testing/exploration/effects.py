"""What an operation on given values reads and writes.

Traced code speaks for itself, one instruction at a time. Native and library code is not traced, so
its effects are inferred: `jobs.append(job)` writes all of `jobs`, and `len(jobs)` reads it.

Where that may not be the whole truth, the operation also has the access `UNSURE`. That is so for a
value that the tracer could not find, for a view such as a NumPy row, and for most of the standard
library. The search then tries preemptions there with no race to go by.
"""

import asyncio
import collections
import contextvars
import functools
import gc
import itertools
import threading
import types
import weakref
from collections.abc import MappingView, Sequence
from typing import Any

from pyllama.testing.exploration import values
from pyllama.testing.exploration.identities import Identities
from pyllama.testing.exploration.steps import ANY_OBJECT, UNSURE, WHOLE, Access, Kind
from pyllama.testing.exploration.values import (
    NEW,
    PLAIN,
    UNBOUND,
    UNKNOWN,
    Operand,
    attribute_value,
    class_attribute,
    is_known,
    is_traced,
    item_name,
    item_value,
    key_of,
)

READ, WRITE = Kind.READ, Kind.WRITE

_CONTAINERS = list, dict, set, collections.deque, bytearray
_IMMUTABLE = (
    *(str, int, bytes, float, complex, tuple, frozenset, range, slice, types.NoneType, type),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CoroutineType),
    *(types.ModuleType, BaseException, functools.partial, threading.local),
)
# Their objects have no state that a race could be about, or report their own accesses.
_STATELESS_MODULES = {
    *("abc", "typing", "enum", "re", "logging", "pathlib", "datetime", "decimal", "_struct"),
    *("_contextvars", "_thread", "asyncio", "_asyncio", "contextlib", "pyllama"),
}
# What their functions touch is their object and the containers that they are given, and no more.
_UNDERSTOOD_MODULES = {
    *("builtins", "collections", "types", "math", "_heapq", "_bisect", "time", "functools"),
    *("_thread", "threading", "queue", "concurrent", "asyncio", "_asyncio", "pyllama"),
}
_VIEWS = memoryview, types.MappingProxyType, MappingView
_FILE_MODULES = {
    *("posix", "nt", "os", "io", "_io", "genericpath", "pathlib", "shutil", "tempfile", "glob"),
    *("fcntl", "mmap", "_sqlite3", "sqlite3", "socket", "_socket", "subprocess"),
}
_FILES = Access("files", WHOLE, WRITE, "the file system")
_READING_METHODS = {
    *("get", "keys", "values", "items", "copy", "index", "count", "isdisjoint", "issubset"),
    *("difference", "union", "intersection", "__getitem__", "__contains__", "__len__", "__iter__"),
    *("is_set", "is_alive", "empty", "full", "qsize", "done", "cancelled", "running", "tolist"),
    *("result", "exception", "cancelling", "add_done_callback", "remove_done_callback"),
}
# They take an argument without looking inside it.
_PASSING = {
    *("append", "appendleft", "add", "insert", "remove", "discard", "put", "put_nowait"),
    *("setdefault", "set_result", "isinstance", "type", "id", "callable", "partial", "cast"),
}
# What they return reads their first argument as it is iterated over.
_LAZY = {"keys", "values", "items", "iter", "enumerate", "reversed"}
# What they return is `NEW`.
_MAKING = {
    *("len", "range", "str", "int", "float", "bool", "list", "dict", "set", "tuple", "sorted"),
    *("sum", "any", "all", "abs", "isinstance", "copy", "index", "count", "done", "cancelled"),
}
_ATTRIBUTE_FUNCTIONS = {"getattr": READ, "hasattr": READ, "setattr": WRITE, "delattr": WRITE}
_MAX_WITNESSES = 16  # so that testing a large dict stays quick


def has_hidden_state(value: object) -> bool:
    """Whether it can change in ways that tracing does not show."""
    kind: Any = type(value)
    return _instances_hide_state(kind)


@functools.lru_cache(maxsize=1024)
def _instances_hide_state(kind: type) -> bool:
    if issubclass(kind, _IMMUTABLE) or kind.__name__ in ("FFI", "Lib", "PyCapsule"):
        return False
    if issubclass(kind, (asyncio.Future, asyncio.Handle)):
        return True
    is_native = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets
    return any(
        (values.is_library(base.__module__) or base.__flags__ & is_native)
        and str(base.__module__).partition(".")[0] not in _STATELESS_MODULES
        and base.__module__ != "collections.abc"
        for base in kind.__mro__[:-1]
    )


def _has_mutable_parts(value: Any) -> bool:
    if type(value) in (list, tuple, collections.deque, dict):
        first = next(iter(value.values() if type(value) is dict else value), None)
        return has_hidden_state(first) or bool(type(first).__dictoffset__)
    return bool(type(value).__dictoffset__) and not issubclass(type(value), _IMMUTABLE)


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _name_of(function: object) -> str:
    is_named = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, type, *UNBOUND)
    return getattr(function, "__name__", "") if issubclass(type(function), is_named) else ""


class Effects:
    def __init__(self, identity: Identities) -> None:
        self._identity = identity

    def attribute(self, value: Any, name: str, kind: Kind) -> list[Access]:
        cls = type(value)
        if value is UNKNOWN.value:
            return [Access(ANY_OBJECT, name, kind, f".{name}")]
        if cls is types.ModuleType:
            return [self.variable(value.__name__, name, kind)]
        if issubclass(cls, (threading.local, super)) or cls in PLAIN or value is NEW.value:
            return []
        holder, found = class_attribute(value, name)
        is_method = type(found) in (*UNBOUND, types.FunctionType)
        if kind is READ and is_method and has_hidden_state(value):
            return []  # The call will say what it touches.
        label = f"{(value if issubclass(cls, type) else cls).__name__}.{name}"
        if name == "__dict__":
            return [Access(self._identity(value), WHOLE, WRITE, label), UNSURE]
        # It stores its value when it is first read, in code that is not traced.
        if type(found).__name__ == "cached_property" and attribute_value(value, name) is UNKNOWN:
            kind = WRITE
        accesses = [Access(self._identity(value), name, kind, label)]
        if kind is WRITE:  # This may be the end of the old value, as weak references will see.
            old = attribute_value(value, name).value
            accesses += (Access(id(ref), WHOLE, WRITE, label) for ref in weakref.getweakrefs(old))
        elif kind is READ and holder and holder is not value:
            accesses.append(Access(self._identity(holder), name, READ, label))
        return accesses

    @staticmethod
    def variable(module: object, name: str, kind: Kind) -> Access:
        return Access(("module", module), name, kind, name)

    def item(self, container: Operand, key: Operand, kind: Kind) -> list[Access]:
        value, cls, slot = container.value, type(container.value), key_of(key.value)
        name = container.name if cls is set else item_name(container, key)
        is_index = cls is list and type(key.value) is int and key.value >= 0
        if is_index or (cls in (dict, set) and slot is not WHOLE):
            accesses = [Access(self._identity(value), slot, kind, name)]
            if cls is dict and kind is WRITE and key.value not in value:
                # Adding a key decides the dict's order, so any two additions conflict.
                accesses.append(Access(self._identity(value), "order", WRITE))
            return accesses
        if cls is collections.defaultdict and (slot is WHOLE or key.value not in value):
            kind = WRITE
        return self.whole(Operand(value, name), kind)

    def whole(self, operand: Operand, kind: Kind, depth: int = 2) -> list[Access]:
        """An access to all of an object. For an iterator, its container is read too."""
        value, cls = operand.value, type(operand.value)
        if value is UNKNOWN.value:
            return [UNSURE]
        if issubclass(cls, weakref.ref):
            return [Access(id(value), WHOLE, READ, operand.name)]
        if not has_hidden_state(value):
            return []
        is_iterator = hasattr(cls, "__next__")
        kind = WRITE if is_iterator else kind
        accesses = [Access(self._identity(value), WHOLE, kind, operand.name)]
        if issubclass(cls, _VIEWS) or _package_of(cls) not in _UNDERSTOOD_MODULES:
            accesses.append(UNSURE)
        if depth and is_iterator and cls is not types.GeneratorType:
            for inner in gc.get_referents(value):
                if issubclass(type(inner), _CONTAINERS) or hasattr(type(inner), "__next__"):
                    accesses += self.whole(Operand(inner, operand.name), READ, depth - 1)
        return accesses

    def truth(self, operand: Operand) -> list[Access]:
        """A test of whether an object is true, which for a container means not empty."""
        accesses = self.whole(operand, READ)
        if type(operand.value) in (set, dict):
            keys = frozenset(map(key_of, itertools.islice(operand.value, _MAX_WITNESSES)))
            return [each._replace(witnesses=keys - {WHOLE}) for each in accesses]
        return accesses

    def call(self, callee: Operand, arguments: Sequence[Operand]) -> tuple[list[Access], Operand]:
        """The accesses of a call, apart from those of traced code, and its result if we know it."""
        function, receiver, arguments = _resolve(callee, arguments)
        cls, name = type(function), _name_of(function)
        is_traced_class = issubclass(cls, type) and not values.is_library(function.__module__)
        if is_traced(function) or is_traced_class or function is NEW.value:
            return [], NEW if is_traced_class else UNKNOWN
        if exact := self._call_exactly(name, receiver or UNKNOWN, *arguments[:2]):
            return exact

        package = _package_of(type(receiver.value) if receiver else function)
        accesses = [] if package in _UNDERSTOOD_MODULES and is_known(function) else [UNSURE]
        if package in _FILE_MODULES and name != "getpid":
            accesses.append(_FILES)
        if receiver:
            accesses += self.whole(receiver, READ if name in _READING_METHODS else WRITE)
        if name not in _PASSING and package not in _STATELESS_MODULES:
            for each in arguments:
                is_container = issubclass(type(each.value), (*_CONTAINERS, asyncio.Future))
                reads = is_container and (receiver or package == "builtins")
                accesses += self.whole(each, READ if reads else WRITE)
                if package == "builtins" and name != "len" and _has_mutable_parts(each.value):
                    accesses.append(UNSURE)  # `vars`, `repr` and `min` look at those too.
        first = receiver or (arguments[0] if arguments else UNKNOWN)
        if name in _LAZY and has_hidden_state(first.value):
            return accesses, first
        is_new = name in _MAKING or (receiver and type(receiver.value) in PLAIN)
        return accesses, NEW if is_new else UNKNOWN

    def _call_exactly(
        self, name: str, receiver: Operand, first: Operand = UNKNOWN, second: Operand = NEW
    ) -> tuple[list[Access], Operand] | None:
        """The same for the common calls that touch only one attribute or item, or nothing."""
        cls = type(receiver.value)
        if receiver is UNKNOWN and name in _ATTRIBUTE_FUNCTIONS and type(second.value) is str:
            result = attribute_value(first.value, second.value) if name == "getattr" else NEW
            return self.attribute(first.value, second.value, _ATTRIBUTE_FUNCTIONS[name]), result
        if receiver is UNKNOWN and name == "id" and is_known(first.value):
            return [], Operand(id(first.value), f"id({first.name})")
        if cls is dict and name in ("get", "pop", "setdefault"):
            kind = READ if name == "get" else WRITE
            is_missing = key_of(first.value) is not WHOLE and first.value not in receiver.value
            result = second if is_missing else item_value(receiver, first)
            return self.item(receiver, first, kind), result
        if cls is set and name in ("add", "discard", "remove"):
            return self.item(receiver, first, WRITE), UNKNOWN
        if issubclass(cls, threading.Thread) and name == "join":
            return [], UNKNOWN  # It waits for the thread's end, and so never races with that.
        if issubclass(cls, asyncio.Future):
            futures = [] if name.startswith("get_") else [receiver.value]
            # Cancelling a task cancels what it waits for, in native code.
            while name == "cancel" and (awaited := getattr(futures[-1], "_fut_waiter", None)):
                futures.append(awaited)
            kind = READ if name in _READING_METHODS else WRITE
            accesses = [Access(self._identity(each), WHOLE, kind) for each in futures]
            return accesses, NEW if name in _MAKING else UNKNOWN
        return None


def _resolve(
    callee: Operand, arguments: Sequence[Operand]
) -> tuple[Any, Operand | None, Sequence[Operand]]:
    """The function that a call comes down to, the object that it is a method of, and the rest."""
    function, cls = callee.value, type(callee.value)
    if cls is functools.partial:
        given = [Operand(each, callee.name) for each in function.args]
        return _resolve(Operand(function.func, callee.name), [*given, *arguments])
    if cls in UNBOUND and arguments:
        return function, arguments[0], arguments[1:]
    if issubclass(cls, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        owner = type(function.__self__)
        if owner is contextvars.Context and function.__name__ == "run" and arguments:
            return _resolve(arguments[0], arguments[1:])  # as `asyncio.to_thread` has it
        if owner not in (types.ModuleType, types.NoneType):
            return function, Operand(function.__self__, callee.name), arguments
    elif is_known(function) and not _name_of(function):  # an object that can be called
        method = class_attribute(function, "__call__")[1]
        return method if is_traced(method) else function, callee, arguments
    return function, None, arguments
