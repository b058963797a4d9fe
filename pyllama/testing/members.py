"""Finding out what can be tried on an object, and what it holds."""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from pyllama._support.block import InterruptSafeContextManager
from pyllama.ownership import Mutex
from pyllama.ownership.bound import OwnerChecked, is_public

_ContextManager: Any = type(contextlib.contextmanager(iter)(()))  # the class has no public name

Calls: TypeAlias = Mapping[str, Callable[[Any], object]]

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_MAX_DEPTH = 6


class Member(NamedTuple):
    """A method or property, with a function that tries it on an object."""

    name: str
    call: Callable[[Any], object]
    is_from_calls: bool = False  # The user wrote `call`.
    is_guess: bool = False  # `call` passes None for each required argument.

    def attempt(self, target: object) -> Exception | None:
        """Call it, far enough to run its body, and return what it raised."""
        try:
            _start_if_lazy(self.call(target))
        except Exception as error:
            return error
        return None


def members(target: object, calls: Calls | None, ignore: Collection[str]) -> list[Member]:
    """A way to try each public method and property, and each of `calls`."""
    kind, calls = type(target), calls or {}
    if not isinstance(calls, Mapping) or not all(map(callable, calls.values())):
        raise TypeError("calls must be a dict from a method's name to a function of the object")
    if isinstance(ignore, str):
        raise TypeError(f"ignore takes a list of names: [{ignore!r}]")
    for name in {*calls, *ignore} - {*dir(target)}:
        raise ValueError(f"a {kind.__name__} has no {name!r}; name one of its methods")

    found = [Member(name, call, is_from_calls=True) for name, call in calls.items()]
    for name in filter(is_public, dir(kind)):
        attribute = inspect.getattr_static(kind, name)
        if name in calls or isinstance(attribute, staticmethod | classmethod):
            continue
        if isinstance(attribute, property):
            found.append(Member(name, attribute.__get__))
        elif inspect.isroutine(attribute) and callable(getattr(kind, name)):
            found.append(_method(name, getattr(target, name)))
    return [member for member in found if member.name not in ignore]


def _method(name: str, bound: Callable[..., object]) -> Member:
    try:
        parameters = inspect.signature(bound).parameters.values()
    except ValueError:  # written in C, with no signature
        return Member(name, lambda target: getattr(target, name)(), is_guess=True)
    needed = [p for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]
    args = [None for p in needed if p.kind is not p.KEYWORD_ONLY]
    kwargs = {p.name: None for p in needed if p.kind is p.KEYWORD_ONLY}
    return Member(
        name, lambda target: getattr(target, name)(*args, **kwargs), is_guess=bool(needed)
    )


def _start_if_lazy(result: Any) -> None:
    """Calling a generator, coroutine or context manager runs none of its body, so start it."""
    if inspect.isgenerator(result):
        with contextlib.closing(result):
            next(result, None)
    elif inspect.iscoroutine(result):
        import asyncio

        asyncio.run(result)
    elif isinstance(result, (_ContextManager, InterruptSafeContextManager)):
        with result:
            pass


def bound_objects(target: object) -> Iterator[tuple[str, OwnerChecked]]:
    """The thread-bound objects in the target's attributes and containers, outside any Mutex."""
    pending, seen = deque([(type(target).__name__, target, 0)]), {id(target)}
    while pending:
        path, value, depth = pending.popleft()
        if isinstance(value, OwnerChecked):
            yield path, value
        if depth < _MAX_DEPTH and not isinstance(value, Mutex | type | ModuleType | FunctionType):
            for step, inner in _contents(value):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append((path + step, inner, depth + 1))


def _contents(value: object) -> list[tuple[str, object]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.copy().items()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(f"[{index}]", item) for index, item in enumerate(list(value))]
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in inspect.getmembers_static(type(value), inspect.ismemberdescriptor):
        if not name.startswith("__"):
            with contextlib.suppress(AttributeError):
                attributes[name] = slot.__get__(value)
    return [(f".{name}", item) for name, item in attributes.items() if name != "__ownership__"]
