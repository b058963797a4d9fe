"""Records what a C function did to ownership, and finds the `Pointee` of a pointer.

For example, `llama_init_from_model` makes its result. So `record` registers that as a new `Owned`,
while the model is still borrowed. The `keeps` of the type `llama_context` names `llama_model`, so
the new context keeps the model alive. It also keeps the callbacks that were in its parameters.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from pyllama.checked import structs
from pyllama.checked.api import Library
from pyllama.checked.backend import Backend
from pyllama.checked.copies import end_copies
from pyllama.checked.facts import Facts, TypeFacts
from pyllama.checked.loan import loan_at
from pyllama.checked.pointee import (
    Owned,
    Pointee,
    Whole,
    pointees,
    pointers_to,
    register,
    shared_view,
    under_checks,
    unregister,
)

# A handle inside an array or a struct: the position of that argument, its type, and the pointer.
Held = tuple[int, str, Any]

# What was given to a function that has no handle, such as a log's callback. C may use it for ever:
# another thread can be inside the old callback while a new one is set.
_kept_for_ever: dict[Hashable, object] = {}


class Handles:
    """The objects of one binding."""

    def __init__(self, backend: Backend, types: Mapping[str, TypeFacts], lib: Library) -> None:
        self._backend, self._types, self._lib = backend, types, lib
        # A copy of a pointer, such as one read from an array, is not in `pointees` and is found
        # here. A freed object keeps its entry until a new one gets the address, so that a copy of
        # a freed pointer is refused too.
        self._by_address: dict[tuple[str, int | None], Owned] = {}
        self._tombstones: dict[str, Owned] = {}

    def address(self, handle: Any) -> int | None:
        address = self._backend.address(handle)
        return structs.identity(self._backend, handle) if address is None else address

    def find(
        self, facts: Facts, position: int, pointer: Any, kind: str, nullable: bool
    ) -> Pointee | None:
        """The pointee of one handle argument. Raises if the pointer is stale or of another type.

        Returns None if there is nothing to check: the pointer is null, is from `bare`, or is to an
        object that the checked API did not make.
        """
        if id(pointer) in pointees:
            pointee: Pointee | None = pointees[id(pointer)]
        elif self._backend.address(pointer) == 0 and not nullable:
            raise ValueError(
                f"{facts.name}: {facts.names[position]} is a null {kind}; "
                "check the result of the function that was to make it"
            )
        else:
            pointee = self._at_address(kind, self.address(pointer))
            # C makes objects of an internal type for itself too. This may be one of those, at the
            # address of one that the program has freed, so it must not be refused.
            if pointee and pointee.closed and self._types[kind].internal:
                return None
        if pointee and pointee.lifetime.ended:
            raise pointee.stale_error()
        # The binding checks types too, but a call that frees a known object never reaches it.
        if pointee and pointee.kind != kind:
            raise TypeError(
                f"{facts.name}: {facts.names[position]} must be a {kind}, not a {pointee.kind}"
            )
        return pointee

    def find_copy(self, pointer: Any, closed: bool = False) -> Pointee | None:
        """The open or the closed object at the address of a pointer that is not in `pointees`."""
        if id(pointer) in pointees or not (address := self._backend.address(pointer)):
            return None
        found = self._at_address(self._backend.struct_name(pointer), address)
        return found if found and found.closed == closed else None

    def _at_address(self, kind: str, address: int | None) -> Pointee | None:
        return (
            (loan_at(kind, address) or self._by_address.get((kind, address))) if address else None
        )

    def own(self, struct: Any, kind: str, lengths: Mapping[str, int]) -> Any:
        """Take charge of a new struct that C returned by value."""
        facts = self._types[kind]
        free = getattr(self._lib, facts.freed_by or "")
        arguments = struct, kind, facts.shared, lengths, free, self._by_address
        return structs.own(self._backend, *arguments)

    def record(self, facts: Facts, held: list[Held], *args: Any) -> Any:
        """Call C and record what it did. The caller has borrowed the handles among `args`."""
        direct = [(at, self.find(facts, at, args[at], kind, True)) for at, kind, _ in facts.handles]
        inner = [(at, self.find(facts, at, pointer, kind, True)) for at, kind, pointer in held]
        task = self._call, (facts, args, direct + inner)
        return under_checks([it for _, it in inner], task, already=[it for _, it in direct])

    def _call(
        self, facts: Facts, args: tuple[Any, ...], found: list[tuple[int, Pointee | None]]
    ) -> Any:
        address = self._backend.address
        before = [address(self._output(args, None, at, field)) for at, field, _ in facts.outputs]
        result = getattr(self._lib, facts.name)(*args)
        first = found[0][1] if facts.handles else None
        known, made = [it for _, it in found if it], list[Pointee]()
        if facts.action == "releases" and facts.result and isinstance(first, Whole):
            self._release(facts.name, facts.result, first, result)
            return result
        for position, cleared in found:
            if position in facts.clears and isinstance(cleared, Whole):
                cleared.clear_parts(facts.name)
                end_copies(cleared, facts.name)
        for (at, field, kind), old in zip(facts.outputs, before, strict=True):
            output = self._output(args, result, at, field)
            if not (new := address(output)):
                unregister(output)  # In ctypes it may be the very object that held an older handle.
            elif not self._is_left_unchanged(kind, old, new):
                made.append(self._make(kind, output, known))
                register(output, made[-1])
        if facts.result and address(result):
            pointee = self._pointee_of_result(facts.action, facts.result, result, first, known)
            register(result, pointee)
            if facts.action == "makes" and pointee:
                made.append(pointee)
        if facts.keeps and (made or not (facts.action == "makes" or facts.outputs)):
            self._keep(facts, made[-1] if made else first, args, found)
        return result

    def _keep(
        self,
        facts: Facts,
        holder: Pointee | None,
        args: Sequence[Any],
        found: Iterable[tuple[int, Pointee | None]],
    ) -> None:
        """Make `holder` keep alive the arguments that C goes on using."""
        objects: dict[Hashable, object] = {}
        for position in set(facts.keeps) - {at for at, _, _ in facts.handles}:
            objects |= self._backend.referents(args[position])
        if not holder:
            _kept_for_ever.update(objects)
            return
        kept = holder.notes.setdefault("kept", {})
        values = (args[position] for position in facts.per)
        named = (it if hasattr(it, "__index__") else self._backend.text(it) for it in values)
        key = " ".join([facts.name, *map(str, named)])
        if facts.replaces:
            kept[key] = objects
        else:
            kept.setdefault(key, {}).update(objects)
        if isinstance(holder, Whole):
            others = [it for at, it in found if it and at in facts.keeps and it is not holder]
            holder.dependencies.add(others, key, replace=facts.replaces)

    def _pointee_of_result(
        self,
        action: str | None,
        kind: str,
        pointer: Any,
        first: Pointee | None,
        known: list[Pointee],
    ) -> Pointee | None:
        """What the pointer that a function returned stands for, or None if that is not known."""
        existing = None if action == "makes" else self._at_address(kind, self.address(pointer))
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
        if not (address := self._backend.address(pointer)):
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
            register(each, stage if self._backend.address(each) == address else holder.part(kind))

    def _is_left_unchanged(self, kind: str, old: int | None, new: int) -> bool:
        """Whether an output still holds what it held before the call, as after a failure.

        If the object at that address was freed, then C has made a new one at the same address.
        """
        return old == new and not ((it := self._at_address(kind, new)) and it.closed)

    def _output(
        self, args: Sequence[Any], result: Any, position: int | None, field: str | None
    ) -> Any:
        """The pointer that is now in one of the places that `Facts.outputs` lists."""
        if position is None:
            return getattr(result, field or "", None)
        place = getattr(args[position], field) if field else args[position]
        return next(iter(self._backend.items(place, 1)), None)

    def _make(self, kind: str, pointer: Any, arguments: list[Pointee]) -> Owned:
        """Take charge of a new C object. It keeps alive those `arguments` that its type names."""
        facts, copy = self._types[kind], self._backend.copy(pointer)
        free = functools.partial(getattr(self._lib, facts.freed_by or ""), copy)
        made = Owned(kind, facts.shared, free)
        kept = [each for each in arguments if each.kind in facts.keeps]
        for each in arguments:
            if each.kind == kind:  # A clone points to whatever its original points to.
                kept += each.dependencies.all()
                made.notes.setdefault("kept", {})[id(each)] = each.kept_objects()
        made.dependencies.add(kept)
        for each in kept if facts.freed_with_kept else ():
            if isinstance(each, Owned):
                each.freed_along.append(made)
        key = kind, self._backend.address(copy)
        self._by_address[key], made.before_free = made, functools.partial(self._bury, key)
        return made

    def _bury(self, key: tuple[str, int | None], owned: Owned) -> None:
        """Put one closed object of its type in the place of each that is freed, to save memory."""
        if self._by_address.get(key) is owned:
            self._by_address[key] = self._tombstones.setdefault(key[0], owned)
