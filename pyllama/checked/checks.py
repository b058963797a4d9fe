"""Puts C functions under the ownership rules, given which of their arguments are handles.

Generated modules call this, so the arguments of `Checks` and `wrap` may grow but must not change.
"""

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pyllama.checked.loan import loan_at
from pyllama.checked.pointee import (
    CPointer,
    Owned,
    Pointee,
    Task,
    Whole,
    pointees,
    pointers_to,
    register,
    shared_view,
)
from pyllama.errors import MovedError, OwnershipError


class Pointers(Protocol):
    """What differs between CFFI and ctypes."""

    def address(self, pointer: Any) -> int | None:
        """0 for a null pointer, and None for what is no pointer."""

    def copy(self, pointer: CPointer) -> CPointer: ...

    def items(self, array: Any, count: int) -> Sequence[Any]: ...


class _Type(NamedTuple):
    shared: bool
    freed_by: str | None
    keeps: Sequence[str]
    freed_with_kept: bool
    internal: bool


class _Rule(NamedTuple):
    """Numbers are the positions of arguments."""

    name: str
    names: Sequence[str]
    handles: Sequence[tuple[int, str, bool]] = ()
    """Each with its type, and whether it may be null."""
    arrays: Sequence[tuple[int, str, int]] = ()
    """Each with its items' type, and the position of its length."""
    outputs: Sequence[tuple[int | None, str | None, str]] = ()
    """Where new handles are left: an argument or the result, its field, and the type."""
    callbacks: Sequence[int] = ()
    clears: Sequence[int] = ()
    result: str | None = None
    action: str | None = None


class Checks:
    def __init__(
        self,
        pointers: Pointers,
        handle_types: Mapping[str, Mapping[str, Any]],
        function_named: Callable[[str], Any],
    ) -> None:
        self._pointers, self._function_named = pointers, function_named
        self._types = {name: _Type(**facts) for name, facts in handle_types.items()}
        # A freed one stays until its address is given out again, to catch copies of its pointer.
        self._by_address: dict[tuple[str, int | None], Owned] = {}

    def wrap(self, name: str, /, **fields: Any) -> Callable[..., Any]:
        function, rule = self._function_named(name), _Rule(name, **fields)
        call = functools.partial(self._call, function, rule)
        positions, n_needed = [position for position, _, _ in rule.handles], len(rule.names)
        is_part = rule.result is not None and self._types[rule.result].freed_by is None
        special = (
            rule.arrays,
            rule.outputs,
            rule.callbacks,
            rule.clears,
            rule.action and not is_part,
        )
        is_quick = bool(positions) and not any(special)

        def checked(*args: Any, **kwargs: Any) -> Any:
            """The common case, with nothing to record but a part; `call` does any case."""
            try:
                if not is_quick or kwargs or len(args) < n_needed:
                    return call(args, kwargs)
                task, seen = (function, args), []
                for position in positions:
                    pointee = pointees.get(id(args[position]))
                    if not pointee or pointee.lifetime.ended:
                        return call(args, kwargs)
                    if pointee.resource not in seen:
                        seen.append(pointee.resource)
                        task = pointee.run, (pointee.handle, task)
                    for used in pointee.uses:
                        if used.lifetime.freed:
                            raise used.stale_error()
                        if used.resource not in seen and (handle := used.open_handle()):
                            seen.append(used.resource)
                            task = used.run, (handle, task)
                result = task[0](*task[1])
            except OwnershipError as error:
                raise type(error)(f"{name}: {error}") from None
            if is_part and result:
                register(result, pointees[id(args[positions[0]])].part(rule.result))
            return result

        checked.__name__ = checked.__qualname__ = name
        checked.__doc__, vars(checked)["__wrapped__"] = function.__doc__, function
        return checked

    def bare(self, handle: CPointer) -> CPointer:
        """A copy of the pointer that no function checks."""
        copy = self._pointers.copy(handle)
        register(copy, None)
        return copy

    def _call(self, function: Any, rule: _Rule, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) < len(rule.names):
            rest = rule.names[len(args) :]
            if kwargs.keys() != set(rest) or isinstance(function, types.BuiltinFunctionType):
                return function(*args, **kwargs)  # for its own TypeError
            args = (*args, *map(kwargs.get, rest))
        if rule.callbacks:  # a checked function may be passed for a C one
            unwrapped = {at: getattr(args[at], "__wrapped__", args[at]) for at in rule.callbacks}
            args = tuple(unwrapped.get(at, each) for at, each in enumerate(args))
        found = {
            at: self._find(rule, at, args[at], kind, nullable or rule.action == "frees")
            for at, kind, nullable in rule.handles
        }
        given = list(found.values())
        for at, kind, count in rule.arrays:
            items = self._pointers.items(args[at], args[count])
            given += (self._find(rule, at, each, kind, False) for each in items)
        if rule.action == "frees":
            if given[0] and len(args) == 1:
                return given[0].check_owned().free()
            return function(*args) if self._pointers.address(args[0]) != 0 else None
        task: Task = self._finish, (function, rule, args, found, given)
        if rule.action == "adopts" and given[1]:
            return _adopt(given[0], given[1].check_owned(), task)
        return _under_checks(given, task)

    def _find(
        self, rule: _Rule, position: int, pointer: Any, kind: str, nullable: bool
    ) -> Pointee | None:
        """None if it is null, or was not made here."""
        if id(pointer) in pointees:
            pointee: Pointee | None = pointees[id(pointer)]
        elif (address := self._pointers.address(pointer)) == 0 and not nullable:
            raise ValueError(
                f"{rule.name}: {rule.names[position]} is a null {kind}; "
                "check the result of the function that was to make it"
            )
        else:
            pointee = self._at(kind, address)
            if pointee and pointee.closed and self._types[kind].internal:
                return None
        if pointee and pointee.lifetime.ended:
            raise pointee.stale_error()
        if pointee and pointee.kind != kind:  # freeing never reaches the binding's own check
            raise TypeError(
                f"{rule.name}: {rule.names[position]} must be a {kind}, not a {pointee.kind}"
            )
        return pointee

    def _at(self, kind: str, address: int | None) -> Pointee | None:
        return loan_at(kind, address) or self._by_address.get((kind, address))

    def _finish(
        self,
        function: Any,
        rule: _Rule,
        args: tuple[Any, ...],
        found: dict[int, Pointee | None],
        given: list[Pointee | None],
    ) -> Any:
        """Call C and record what it did, while all of its handles are still borrowed."""
        address = self._pointers.address
        before = [address(self._output(args, None, at, field)) for at, field, _ in rule.outputs]
        result = function(*args)
        first, known = given[0] if given else None, list(filter(None, given))
        if rule.action == "releases" and rule.result and isinstance(first, Whole):
            self._release(rule.name, rule.result, first, result)
            return result
        for position in rule.clears:
            if isinstance(cleared := found[position], Whole):
                cleared.clear_parts(rule.name)
        for (at, field, kind), old in zip(rule.outputs, before, strict=True):
            output = self._output(args, result, at, field)
            if (new := address(output)) and not self._is_live(kind, old, new):
                self._make(kind, output, known)
        if rule.action in ("keeps", "replaces") and isinstance(first, Whole):
            first.dependencies.add(known[1:], rule.name, replace=rule.action == "replaces")
        elif rule.result and address(result):
            register(result, self._result(rule.action, rule.result, result, first, known))
        return result

    def _result(
        self,
        action: str | None,
        kind: str,
        pointer: Any,
        first: Pointee | None,
        known: list[Pointee],
    ) -> Pointee | None:
        existing = None if action == "makes" else self._at(kind, self._pointers.address(pointer))
        if existing and existing.closed:
            existing = None
        if action != "shows":
            return existing or self._make(kind, pointer, known)
        if not first or isinstance(existing, Owned):
            return existing
        if self._types[kind].shared:  # a context's model: unlike a part, it is for all threads
            origin = first.dependencies.shared_origin()
            return shared_view(kind, origin, first.lifetime) if origin else existing
        return existing or first.part(kind)

    def _release(self, function: str, kind: str, holder: Whole, pointer: Any) -> None:
        """Record that a chain gave up a stage, which is now the program's to free."""
        if not (address := self._pointers.address(pointer)):
            return
        stage = self._at(kind, address)
        if isinstance(stage, Owned) and stage in holder.dependencies.adopted:
            holder.give_up(stage)
        else:
            stage = self._make(kind, pointer, [holder])
        # Pointers to the chain's stages stay valid. Those to their own stages may now be the
        # released one's, and freed with it, so they have to be got again.
        shown = pointers_to(holder.part(kind))
        holder.clear_parts(function)
        for each in (pointer, *shown):
            register(each, stage if self._pointers.address(each) == address else holder.part(kind))

    def _is_live(self, kind: str, old: int | None, new: int) -> bool:
        """Whether a call that failed only left the handle that was there before."""
        return old == new and not ((it := self._at(kind, new)) and it.closed)

    def _output(
        self, args: Sequence[Any], result: Any, position: int | None, field: str | None
    ) -> Any:
        if position is None:
            return getattr(result, field or "", None)
        place = args[position]
        if field:
            place = place.get(field) if isinstance(place, dict) else getattr(place, field, None)
        return next(iter(self._pointers.items(place, 1)), None)

    def _make(self, kind: str, pointer: Any, arguments: list[Pointee]) -> Owned:
        facts, copy = self._types[kind], self._pointers.copy(pointer)
        free = functools.partial(self._function_named(facts.freed_by or ""), copy)
        made = Owned(kind, facts.shared, free)
        kept = [each for each in arguments if each.kind in facts.keeps]
        for each in arguments:
            if each.kind == kind:  # a copy needs what the original does
                kept += each.dependencies.all()
        made.dependencies.add(kept)
        for each in kept if facts.freed_with_kept else ():
            if isinstance(each, Owned):
                each.freed_along.append(made)
        self._by_address[kind, self._pointers.address(copy)] = made
        return made


def _under_checks(given: Iterable[Pointee | None], task: Task) -> Any:
    direct = list(filter(None, given))
    to_borrow = {}
    for used in [other for each in direct for other in each.uses]:
        if used.lifetime.freed:
            raise used.stale_error()
        if handle := used.open_handle():
            to_borrow[used.resource] = used.run, handle
    to_borrow |= {each.resource: (each.run, each.handle) for each in direct}
    for run, handle in to_borrow.values():
        task = run, (handle, task)
    return task[0](*task[1])


def _adopt(holder: Pointee | None, part: Owned, task: Task) -> Any:
    if not isinstance(holder, Whole):  # a part or a bare pointer
        raise MovedError(
            f"only a {part.kind} that the checked API made, or that `pointer()` lent, can take "
            "this one over; make that one here too, or both with the raw API"
        )
    holder.adopt(part)
    try:
        result = _under_checks([holder, part], task)
    except BaseException:
        holder.give_up(part)
        raise
    holder.dependencies.add(part.dependencies.all())
    return result
