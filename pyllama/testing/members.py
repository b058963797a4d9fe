"""Finding out what can be tried on an object, and what it holds."""

import asyncio
import contextlib
import inspect
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from pyllama.ownership import Mutex
from pyllama.ownership.bound import OwnerChecked, is_public
from pyllama.testing.deferred import await_stack, loop_error, run_deferred
from pyllama.testing.interleaving import PATIENCE

Calls: TypeAlias = Mapping[str, Callable[[Any], object]]

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_MAX_DEPTH = 6


class Member(NamedTuple):
    """A method or property, with a function that tries it on an object."""

    name: str
    call: Callable[[Any], object]
    is_from_calls: bool = False  # The user wrote `call`.
    is_guess: bool = False  # `call` passes None for each required argument.
    is_static: bool = False  # a static or class method, which does not get the object

    def attempt(self, target: object) -> BaseException | None:
        """Call it, far enough to run its body, and return what it raised."""
        try:
            run_deferred(self.call(target), _run_on_this_thread, exhaust=False)
        except (Exception, asyncio.CancelledError) as error:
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
        if name in calls:
            continue
        if isinstance(attribute, staticmethod | classmethod):
            found.append(_method(name, getattr(kind, name))._replace(is_static=True))
        elif isinstance(attribute, property):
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


def _run_on_this_thread(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run it on a new event loop. Raise if it hangs, or if a task that it leaves behind fails."""
    if _loop_is_running():
        coroutine.close()
        raise RuntimeError("it is async, so make the assertion where no event loop is running")
    errors: list[BaseException] = []
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop, deadline = runner.get_loop(), time.monotonic() + PATIENCE
        loop.set_exception_handler(lambda _, context: errors.append(loop_error(context)))
        task = loop.create_task(coroutine)
        # We poll, because an `asyncio.Lock` that another thread releases does not wake this loop.
        while not loop.run_until_complete(asyncio.wait([task], timeout=0.01))[0]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"stuck after {PATIENCE:g} s at\n{await_stack(task)}")
        task.result()
    if errors:
        raise errors[0]


def _loop_is_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def is_pyllamas(kind: type, name: str | None = None) -> bool:
    """Whether pyllama defines the class, or with `name` the member that the class has by it."""
    definer = next((base for base in kind.__mro__ if name in vars(base)), kind)
    return definer.__module__.startswith("pyllama.")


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
