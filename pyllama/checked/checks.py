"""Wraps each C function of a binding, by its `Facts`. The wrapper

1. finds the `Pointee` of each handle, and raises if that pointer is null or stale;
2. borrows each pointee's handle, which raises if it is closed or belongs to another thread;
3. runs the function's generated body, which checks the other arguments and calls C;
4. gives the handles back, and raises what a callback raised meanwhile.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from pyllama.checked.api import Api, Library
from pyllama.checked.backend import Backend
from pyllama.checked.bodies import link
from pyllama.checked.callbacks import pending
from pyllama.checked.effects import Handles
from pyllama.checked.facts import Facts, Table, TypeFacts
from pyllama.checked.pointee import (
    CPointer,
    Owned,
    Pointee,
    Task,
    Whole,
    is_bare,
    mark_bare,
    pointees,
    register,
    under_checks,
)
from pyllama.checked.structs import StandIn
from pyllama.checked.views import plain
from pyllama.errors import MovedError, OwnershipError


class Checks:
    """The checks for one binding. `lookup` gives that binding's unchecked functions by name."""

    def __init__(self, backend: Backend, table: Table, lookup: Callable[[str], Any]) -> None:
        self._backend, self._table, self._lib = backend, table, Library(lookup)
        self._types = {name: TypeFacts(**facts) for name, facts in table.types.items()}
        # These are imported now, since a function's first call may come at exit, when none can be.
        self._imported = {
            name: getattr(importlib.import_module(module), name)
            for name, module in table.imports.items()
        }
        self._handles = Handles(backend, self._types, self._lib)

    def wrap(self, name: str) -> Callable[..., Any]:
        """The checked form of the C function `name`."""
        function, facts = getattr(self._lib, name), Facts(name, **self._table.functions[name])
        positions, n_needed = [position for position, _, _ in facts.handles], len(facts.names)
        # A result of a type that no function frees is a part of the first handle.
        part_type = (
            facts.result if facts.result and not self._types[facts.result].freed_by else None
        )
        is_plain = facts.action not in ("frees", "adopts") and not facts.reentrant
        n_handles = len(positions)

        body: Callable[..., Any] = function

        def link_and_run(*args: Any) -> Any:
            nonlocal body
            body = self._link(facts)
            return body(*args)

        if facts.code:  # It is compiled at the first call, which keeps an import quick.
            body = link_and_run

        def checked(*args: Any, **kwargs: Any) -> Any:
            result = None
            try:
                # `_call` handles everything. The other branches are quick forms of it.
                if kwargs or len(args) != n_needed or not is_plain:
                    args = _positional(function, facts, args, kwargs)
                    result = self._call(body, facts, args)
                elif n_handles == 0:
                    result = body(*args)
                elif not (one := pointees.get(id(args[positions[0]]))) or one.lifetime.ended:
                    result = self._call(body, facts, args)
                elif n_handles == 1 and not one.uses:
                    result = one.run(one.handle, (body, args))
                elif (
                    n_handles == 2
                    and (two := pointees.get(id(args[positions[1]])))
                    and not (one.uses or two.uses or two.lifetime.ended)
                    and one.resource is not two.resource
                ):
                    result = two.run(two.handle, (one.run, (one.handle, (body, args))))
                elif given := _registered(positions, args):
                    result = under_checks(given, (body, args))
                else:
                    result = self._call(body, facts, args)
            except OwnershipError as error:
                raise type(error)(f"{name}: {error}") from None
            finally:
                if pending and (raised := pending.pop(sys._getframe(), None)):  # noqa: SLF001
                    made = pointees.get(id(result)) if facts.action == "makes" else None
                    if isinstance(made, Owned):  # The program will never get it.
                        made.free()
                    raise raised
            if part_type and result and positions:
                first = args[positions[0]]
                if whole := pointees.get(id(first)) or self._handles.find_copy(first):
                    register(result, whole.part(part_type))
            return result

        checked.__name__ = checked.__qualname__ = name
        checked.__doc__ = function.__doc__
        vars(checked).update(__wrapped__=function, __c_function__=function, _as_parameter_=function)
        return checked

    def bare(self, value: CPointer) -> CPointer:
        """A copy of a pointer, array or struct that no function checks, or a function unchecked."""
        if function := getattr(value, "__c_function__", None):
            return function  # type: ignore[no-any-return]
        copy = self._backend.bare(plain(value))
        mark_bare(copy)
        return copy  # type: ignore[no-any-return]

    def _link(self, facts: Facts) -> Callable[..., Any]:
        handles = self._handles
        api = Api(facts.name, self._backend, self._lib, handles.find_copy)
        record = functools.partial(handles.record, facts)
        given = {"_record": record, "_own": handles.own, "_plain": plain, **self._imported}
        return link(facts, api, self._table.definitions, **given)

    def _call(self, body: Callable[..., Any], facts: Facts, args: tuple[Any, ...]) -> Any:
        """The general path, which handles any function and any arguments."""
        given = [
            self._handles.find(facts, at, args[at], kind, nullable or facts.action == "frees")
            for at, kind, nullable in facts.handles
        ]
        if facts.action == "frees":
            return self._free(facts, given[0], *args)
        if facts.action == "adopts" and given[1]:
            return _adopt(given[0], given[1].check_owned(), (body, args))
        busy = [it for it in given if it and it.is_in_a_call] if facts.reentrant else []
        return under_checks(given, (body, args), already=busy)

    def _free(self, facts: Facts, pointee: Pointee | None, handle: Any, *rest: Any) -> Any:
        """A known object is freed through its handle, an unknown one by C, and null not at all."""
        function, is_struct = getattr(self._lib, facts.name), self._backend.address(handle) is None
        if pointee:
            # A type may have several functions that free it, so the one that was called is used.
            free = None if is_struct else (function, (self._backend.copy(handle), *rest))
            results = pointee.check_owned().free(free)
            return results[0] if results else facts.deferred_result
        if self._handles.address(handle) == 0:
            return facts.deferred_result
        if is_struct and self._backend.pointer_fields(plain(handle)) and not is_bare(handle):
            raise MovedError(
                f"this {facts.handles[0][1]} does not own its arrays, since no checked function "
                "allocated them; it needs no freeing, or else pass it through bare()"
            )
        return function(handle, *rest)


def _positional(
    function: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments in their order. Only ctypes knows the names of parameters."""
    rest = facts.names[len(args) :]
    if kwargs and isinstance(function, types.BuiltinFunctionType):
        raise TypeError(f"{facts.name}() takes no keyword arguments")
    if kwargs.keys() != set(rest) or (len(args) > len(facts.names) and not facts.variadic):
        given = ", ".join([f"{len(args)} by position", *kwargs])
        raise TypeError(f"{facts.name} takes the arguments ({', '.join(facts.names)}), not {given}")
    return (*args, *map(kwargs.get, rest))


def _registered(positions: list[int], args: tuple[Any, ...]) -> list[Pointee | None] | None:
    """The handles' pointees, or None unless each is found by its identity and is still valid."""
    given = []
    for position in positions:
        pointee = pointees.get(id(args[position]))
        # A stand-in with no pointee owns nothing, like a batch from `llama_batch_get_one`.
        if pointee.lifetime.ended if pointee else not isinstance(args[position], StandIn):
            return None
        given.append(pointee)
    return given


def _adopt(holder: Pointee | None, part: Owned, task: Task) -> Any:
    """Do `task`, in which C gives `part` to `holder`. If it raises, the program keeps `part`."""
    if not isinstance(holder, Whole):  # It is a part, or a pointer that is not checked.
        raise MovedError(
            f"only a {part.kind} that the checked API made, or that `pointer()` lent, can take "
            "this one over; make that one here too, or both with the raw API"
        )
    holder.adopt(part)
    try:
        result = under_checks([holder, part], task)
    except BaseException:
        holder.disown(part)
        raise
    holder.dependencies.add(part.dependencies.all())
    return result
