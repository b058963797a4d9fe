"""Wraps C functions in the ownership checks, by the rules of `bindgen/emit_checks.py`.

For example, the rule for `llama_init_from_model` is:

    {"names": ["model", "params"], "handles": [[0, "llama_model", false]],
     "result": "llama_context", "action": "makes"}

So its wrapper

1. finds the `Pointee` of argument 0, and raises if that pointer is null or stale;
2. borrows the pointee's handle, which raises if it is closed or belongs to another thread;
3. calls the C function;
4. registers the result as a new `Owned`, before it gives the handle back. The `keeps` of the type
   `llama_context` names `llama_model`, so the new context keeps argument 0 alive.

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
        """The pointer's address: 0 for a null pointer, and None for what is not a pointer."""

    def copy(self, pointer: CPointer) -> CPointer:
        """A new pointer object with the same type and address."""

    def items(self, array: Any, count: int) -> Sequence[Any]:
        """The first `count` items of an array argument, or none if it is null."""


class _Type(NamedTuple):
    """The facts about one handle type. `HandleType` in `bindgen/handles.py` explains each."""

    shared: bool
    freed_by: str | None
    keeps: Sequence[str]
    freed_with_kept: bool
    internal: bool


class _Rule(NamedTuple):
    """What one C function does with handles. A *position* is the index of an argument."""

    name: str
    names: Sequence[str]
    """The names of the parameters."""
    handles: Sequence[tuple[int, str, bool]] = ()
    """For each argument that is a handle: its position, its type, and whether it may be null."""
    arrays: Sequence[tuple[int, str, int]] = ()
    """For each array of handles: its position, its items' type, and the position of its length."""
    outputs: Sequence[tuple[int | None, str | None, str]] = ()
    """For each new handle that C writes through a pointer or returns inside a struct: the position
    (None for the result), the struct's field if there is one, and the handle's type."""
    callbacks: Sequence[int] = ()
    """The positions of function pointers."""
    clears: Sequence[int] = ()
    """The positions of the handles whose parts the call frees."""
    result: str | None = None
    """The type of the result, if that is a handle."""
    action: str | None = None
    """What the call does to ownership:

    - `makes`: the result is a new object, which the program has to free.
    - `shows`: the result is an object that exists already, usually a part of the first handle.
    - `frees`: the first handle is freed.
    - `adopts`: the first handle takes the second over, and will free it.
    - `releases`: the first handle gives up an object that it had adopted, as the result.
    - `keeps`: the first handle points to the other handles from now on.
    - `replaces`: as `keeps`, but it lets go of those from this function's previous call.
    """


class Checks:
    """The checks for one binding. `function_named` gives that binding's unchecked functions."""

    def __init__(
        self,
        pointers: Pointers,
        handle_types: Mapping[str, Mapping[str, Any]],
        function_named: Callable[[str], Any],
    ) -> None:
        self._pointers, self._function_named = pointers, function_named
        self._types = {name: _Type(**facts) for name, facts in handle_types.items()}
        # A copy of a pointer, such as one read from an array, is not in `pointees` and is found
        # here. A freed object keeps its entry until a new one gets the address, so that a copy of
        # a freed pointer is refused too.
        self._by_address: dict[tuple[str, int | None], Owned] = {}

    def wrap(self, name: str, /, **fields: Any) -> Callable[..., Any]:
        """The checked form of the C function `name`. `fields` are those of its `_Rule`."""
        function, rule = self._function_named(name), _Rule(name, **fields)
        call = functools.partial(self._call, function, rule)
        positions, n_needed = [position for position, _, _ in rule.handles], len(rule.names)
        # A result of a type that no function frees is a part of the first handle.
        part_type = rule.result if rule.result and not self._types[rule.result].freed_by else None
        special = (
            rule.arrays,
            rule.outputs,
            rule.callbacks,
            rule.clears,
            rule.action and not part_type,
        )
        has_fast_path = bool(positions) and not any(special)

        def checked(*args: Any, **kwargs: Any) -> Any:
            # Most functions change no ownership, and at most return a part. This fast path does
            # for them what `_call` and `_under_checks` do, and leaves all that is unusual to those.
            try:
                if not has_fast_path or kwargs or len(args) < n_needed:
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
            if part_type and result and (whole := pointees.get(id(args[positions[0]]))):
                register(result, whole.part(part_type))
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
        """The general path, which handles any rule and any arguments."""
        if kwargs or len(args) < len(rule.names):
            rest = rule.names[len(args) :]
            if kwargs.keys() != set(rest) or isinstance(function, types.BuiltinFunctionType):
                return function(*args, **kwargs)  # The binding raises its usual TypeError.
            args = (*args, *map(kwargs.get, rest))
        # A checked function may be passed as a function pointer. C needs the function inside it.
        if rule.callbacks:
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
            # A known object is freed through its handle, an unknown one by C, and null not at all.
            if given[0] and len(args) == 1:
                return given[0].check_owned().free()
            return function(*args) if self._pointers.address(args[0]) != 0 else None
        task: Task = self._call_and_record, (function, rule, args, found, given)
        if rule.action == "adopts" and given[1]:
            return _adopt(given[0], given[1].check_owned(), task)
        return _under_checks(given, task)

    def _find(
        self, rule: _Rule, position: int, pointer: Any, kind: str, nullable: bool
    ) -> Pointee | None:
        """The pointee of one handle argument. Raises if the pointer is stale or of another type.

        Returns None if there is nothing to check: the pointer is null, is from `bare`, or is to an
        object that the checked API did not make.
        """
        if id(pointer) in pointees:
            pointee: Pointee | None = pointees[id(pointer)]
        elif (address := self._pointers.address(pointer)) == 0 and not nullable:
            raise ValueError(
                f"{rule.name}: {rule.names[position]} is a null {kind}; "
                "check the result of the function that was to make it"
            )
        else:
            pointee = self._at_address(kind, address)
            # llama.cpp makes objects of an internal type for itself too. This may be one of those,
            # at the address of one that the program has freed, so it must not be refused.
            if pointee and pointee.closed and self._types[kind].internal:
                return None
        if pointee and pointee.lifetime.ended:
            raise pointee.stale_error()
        # The binding checks types too, but a call that frees a known object never reaches it.
        if pointee and pointee.kind != kind:
            raise TypeError(
                f"{rule.name}: {rule.names[position]} must be a {kind}, not a {pointee.kind}"
            )
        return pointee

    def _at_address(self, kind: str, address: int | None) -> Pointee | None:
        return loan_at(kind, address) or self._by_address.get((kind, address))

    def _call_and_record(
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
            if (new := address(output)) and not self._is_left_unchanged(kind, old, new):
                self._make(kind, output, known)
        if rule.action in ("keeps", "replaces") and isinstance(first, Whole):
            first.dependencies.add(known[1:], rule.name, replace=rule.action == "replaces")
        elif rule.result and address(result):
            register(
                result, self._pointee_of_result(rule.action, rule.result, result, first, known)
            )
        return result

    def _pointee_of_result(
        self,
        action: str | None,
        kind: str,
        pointer: Any,
        first: Pointee | None,
        known: list[Pointee],
    ) -> Pointee | None:
        """What the pointer that a function returned stands for, or None if that is not known."""
        existing = (
            None if action == "makes" else self._at_address(kind, self._pointers.address(pointer))
        )
        if existing and existing.closed:
            existing = None
        if action != "shows":
            return existing or self._make(kind, pointer, known)
        if not first or isinstance(existing, Owned):
            return existing
        # A context's model is not a part of the context, since all threads may use a model.
        if self._types[kind].shared:
            origin = first.dependencies.shared_origin()
            return shared_view(kind, origin, first.lifetime) if origin else existing
        return existing or first.part(kind)

    def _release(self, function: str, kind: str, holder: Whole, pointer: Any) -> None:
        """Record that a chain gave up a stage, which is now the program's to free."""
        if not (address := self._pointers.address(pointer)):
            return
        stage = self._at_address(kind, address)
        if isinstance(stage, Owned) and stage in holder.dependencies.adopted:
            holder.disown(stage)
        else:
            stage = self._make(kind, pointer, [holder])
        # The program may hold pointers to parts of the chain. A pointer to one of its stages is
        # still valid. But a stage can be a chain itself, and a pointer to a stage of that may lead
        # into the released stage, which the program can now free. We cannot tell which do, so we
        # make all parts stale, and then register the pointers to the chain's own stages again.
        shown = pointers_to(holder.part(kind))
        holder.clear_parts(function)
        for each in (pointer, *shown):
            register(each, stage if self._pointers.address(each) == address else holder.part(kind))

    def _is_left_unchanged(self, kind: str, old: int | None, new: int) -> bool:
        """Whether an output still holds what it held before the call, as after a failure.

        If the object at that address was freed, then C has made a new one at the same address.
        """
        return old == new and not ((it := self._at_address(kind, new)) and it.closed)

    def _output(
        self, args: Sequence[Any], result: Any, position: int | None, field: str | None
    ) -> Any:
        """The pointer that is now in one of the places that `_Rule.outputs` lists."""
        if position is None:
            return getattr(result, field or "", None)
        place = args[position]
        if field:
            place = place.get(field) if isinstance(place, dict) else getattr(place, field, None)
        return next(iter(self._pointers.items(place, 1)), None)

    def _make(self, kind: str, pointer: Any, arguments: list[Pointee]) -> Owned:
        """Take charge of a new C object. It keeps alive those `arguments` that its type names."""
        facts, copy = self._types[kind], self._pointers.copy(pointer)
        free = functools.partial(self._function_named(facts.freed_by or ""), copy)
        made = Owned(kind, facts.shared, free)
        kept = [each for each in arguments if each.kind in facts.keeps]
        for each in arguments:
            if each.kind == kind:  # A clone points to whatever its original points to.
                kept += each.dependencies.all()
        made.dependencies.add(kept)
        for each in kept if facts.freed_with_kept else ():
            if isinstance(each, Owned):
                each.freed_along.append(made)
        self._by_address[kind, self._pointers.address(copy)] = made
        return made


def _under_checks(given: Iterable[Pointee | None], task: Task) -> Any:
    """Do `task` with each of `given` borrowed, and each thread-bound object that they use.

    Several pointees can have one resource, as a context and its memory do. That is borrowed only
    once, since a second borrow would raise `BusyError`.
    """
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
    """Do `task`, in which C gives `part` to `holder`. If it raises, the program keeps `part`."""
    if not isinstance(holder, Whole):  # It is a part, or a pointer that is not checked.
        raise MovedError(
            f"only a {part.kind} that the checked API made, or that `pointer()` lent, can take "
            "this one over; make that one here too, or both with the raw API"
        )
    holder.adopt(part)
    try:
        result = _under_checks([holder, part], task)
    except BaseException:
        holder.disown(part)
        raise
    holder.dependencies.add(part.dependencies.all())
    return result
