"""What the checked API knows about the C object behind each pointer, which is its *pointee*.

A program holds plain CFFI or ctypes pointers. The table `pointees` leads from each to a `Pointee`,
which has an ordinary `Handle` or `SharedHandle`. So the ownership layer does the checking:

    model = lib.llama_model_load_from_file(...)       # an `Owned`, with a `SharedHandle`
    ctx = lib.llama_init_from_model(model, params)    # an `Owned`, with a `Handle`
    memory = lib.llama_get_memory(ctx)                # a part: a `Pointee` with ctx's handle
    lib.llama_model_free(model)    # closes its handle, but ctx's `Dependencies` keep the memory
    lib.llama_free(ctx)            # frees the context and then the model; `memory` is now refused

A pointer that a safe object lends has a third kind of pointee, which is in `loan.py`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from pyllama.errors import BusyError, ClosedError, MovedError
from pyllama.ownership.bound import (
    Parcel,
    ThreadBound,
    bound_of,
    not_thread_bound_error,
    resolvers,
)
from pyllama.ownership.handle import Handle, borrows
from pyllama.ownership.owner import this_thread
from pyllama.ownership.resource import Reference, Resource
from pyllama.ownership.shared import SharedHandle

CPointer = TypeVar("CPointer")
# A function and its arguments. To put a check around a task, nest it in another:
# `(pointee.run, (pointee.handle, task))`. That is cheaper than making a closure for each call.
Task: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


def _run(_handle: Any, _pointer: object, task: Task) -> Any:
    return task[0](*task[1])


_borrowing_slowly = borrows(_run)


# These two do what `borrows(_run)` and `reads(_run)` do, in half the time, which is most of what a
# checked call costs. `pyllama.ownership` explains the order of their steps.
def _borrowing(handle: Any, task: Task) -> Any:
    ownership = handle.__ownership__
    if ownership.owner is not this_thread.owner or "pointer" not in (cell := ownership.cell):
        return _borrowing_slowly(handle, task)
    pointer = cell["pointer"]
    del cell["pointer"]
    try:
        return task[0](*task[1])
    finally:
        cell["pointer"] = pointer


def _reading(handle: Any, task: Task) -> Any:
    reference, borrow = handle.__reference__, object()
    resource = reference.resource
    try:
        resource.references.add(borrow)
        if id(reference) not in resource.references:
            handle._check_open()  # noqa: SLF001
        return task[0](*task[1])
    finally:
        try:
            resource.release(borrow)
        except BaseException:
            resource.release(borrow)
            raise


class Lifetime:
    """Says whether some pointers have gone stale although their handle is still open.

    A loan's pointer goes stale when its block ends, and a part's when its holder is cleared.
    """

    __slots__ = ("ended", "freed")

    def __init__(self) -> None:
        self.ended = ""  # empty while the pointers are valid, and then the reason, for the error
        # Whether the memory is gone too. It is after a holder was cleared. It is not after a loan,
        # so an object that was made from the lent pointer can still be used.
        self.freed = False


class Dependencies:
    """The other C objects that one C object points to. They are not freed before it is."""

    def __init__(self) -> None:
        # The key is the C function that gave them to the object, so that a later call of it can
        # replace them. Those that the object was made from are under None.
        self._groups: dict[str | None, list[tuple[Pointee, Reference[Any]]]] = {}
        self.thread_bound: list[Pointee] = []  # a call on the object must borrow these too
        self.adopted: list[Owned] = []  # C frees these together with the object

    def all(self) -> list["Pointee"]:
        return [each for group in self._groups.values() for each, _ in group]

    def add(
        self, others: Iterable["Pointee"], function: str | None = None, replace: bool = False
    ) -> None:
        """Keep `others` alive. With `replace`, let go of those that `function` gave before.

        They must not be freed while this runs. So the caller is inside a call that has borrowed
        them, or has borrowed an object that keeps them alive.
        """
        old = self._groups.get(function, [])
        known = set() if replace else {reference.resource for _, reference in old}
        new = [(it, Reference(it.resource)) for it in others if it.resource not in known]
        self._groups[function] = new if replace else old + new
        self.thread_bound[:] = [each for each in self.all() if not each.is_shared]
        for _, reference in old if replace else ():
            reference.release()

    def shared_origin(self) -> Reference[Any] | None:
        """A reference to the shared object that this object was made from: a context's model."""
        return next((kept for each, kept in self._groups.get(None, ()) if each.is_shared), None)

    def release(self) -> None:
        """Let go of them all, once the object is freed. It may run on any thread, and twice."""
        for part in self.adopted:
            for ownership in list(part.handle.__ownership__.with_parts()):
                ownership.end()
        for group in self._groups.values():
            for _, reference in group:
                reference.release()
        self._groups, self.thread_bound[:], self.adopted = {}, [], []


class Pointee:
    """The C object that `handle` owns, or a part of that object. `kind` is its struct's name.

    `run(handle, task)` does a task under the handle's checks, as a `@borrows` or a `@reads` method.
    """

    def __init__(
        self, kind: str, handle: Any, lifetime: Lifetime, dependencies: Dependencies
    ) -> None:
        self.kind, self.handle, self.lifetime = kind, handle, lifetime
        self.dependencies = dependencies
        self.is_shared = isinstance(handle, SharedHandle)
        self.run: Callable[[Any, Task], Any] = _reading if self.is_shared else _borrowing
        record = handle.__reference__ if self.is_shared else handle.__ownership__
        self.resource: Resource[Any] = record.resource
        self.notes = self.resource.notes
        self.parts_lifetime = lifetime  # for the parts that are got from this pointee
        self._last_part: Pointee | None = None
        # The thread-bound objects that a call on this one also touches, as a batch its context.
        self.uses: list[Pointee] = []

    @property
    def closed(self) -> bool:
        if self.lifetime.ended:
            return True
        handle = self.handle
        return bool(handle.closed if self.is_shared else handle.__ownership__.owner is None)

    @property
    def is_in_a_call(self) -> bool:
        """Whether this thread has it borrowed, which means that we are inside a callback."""
        if self.is_shared:
            return False
        ownership = self.handle.__ownership__
        return ownership.owner is this_thread.owner and not ownership.cell

    def as_dependency(self, task: Task) -> Task:
        """`task` with this thread-bound object borrowed, for a call on one that depends on it.

        A dependent may outlast a loan, so whether the loan has ended does not matter here.
        """
        if self.lifetime.freed:
            raise self.stale_error()
        try:
            ownership = self.handle.__ownership__
        except ReferenceError:  # This is a loan, and its lender was dropped.
            ownership = None
        if ownership is None or ownership.owner is None:
            return self._run_alone, (task,)
        # `borrows` needs only the record. Unlike a weak proxy, this cannot die during the call.
        return self.run, (SimpleNamespace(__ownership__=ownership), task)

    def _run_alone(self, task: Task) -> Any:
        """A closed object has no owner, but two of its dependents may be on different threads."""
        callers, caller = self.notes.setdefault("callers", set()), object()
        try:
            callers.add(caller)
            if len(callers) > 1:
                raise BusyError(f"another dependent of this closed {self.kind} is in a call")
            return task[0](*task[1])
        finally:
            callers.discard(caller)

    def part(self, kind: str) -> "Pointee":
        """The pointee for a part of this object, such as a context's memory.

        The last one is used again, since programs ask for the same part over and over.
        """
        part = self._last_part
        if not part or part.kind != kind or part.lifetime is not self.parts_lifetime:
            part = Pointee(kind, self.handle, self.parts_lifetime, self.dependencies)
            self._last_part = part
        return part

    def kept_objects(self) -> list[object]:
        """The callbacks and buffers that C keeps for this object, or for one that it adopted."""
        own = list(self.notes.get("kept", {}).values())
        return own + [each for part in self.dependencies.adopted for each in part.kept_objects()]

    def stale_error(self) -> ClosedError:
        return ClosedError(f"this {self.kind} {self.lifetime.ended}")

    def check_owned(self) -> "Owned":
        if not isinstance(self, Owned):
            raise MovedError(
                f"this {self.kind} is borrowed from a {self.handle.__class__.__name__}, "
                "which will free it; free or move only what you made"
            )
        return self


class Whole(Pointee):
    """A C object that has a handle to itself, unlike a part: an `Owned` or a loan.

    Only such an object can adopt others, be given dependencies, or have its parts cleared.
    """

    def __init__(self, kind: str, handle: Any, dependencies: Dependencies) -> None:
        super().__init__(kind, handle, Lifetime(), dependencies)
        self.parts_lifetime = Lifetime()
        self.uses = dependencies.thread_bound

    def clear_parts(self, function: str) -> None:
        """Make all pointers to its parts stale, because the C function `function` freed them."""
        self.parts_lifetime.ended = f"went with a later call of {function}; get it again"
        self.parts_lifetime.freed = True
        self.parts_lifetime = Lifetime()

    def adopt(self, part: "Owned") -> None:
        """Record that C will free `part` with this object, as a sampler chain does its stages."""
        self.handle.adopt(part.handle)
        self.dependencies.adopted.append(part)
        part.is_adopted = True

    def disown(self, part: "Owned") -> None:
        """Undo `adopt`, so that the program has to free `part` again."""
        self.handle.__ownership__.parts.remove(part.handle)
        self.dependencies.adopted.remove(part)
        part.handle.__ownership__.holder, part.is_adopted = None, False


class _FreesOnlyOnClose:
    """A mixin that lets `Owned` tell a handle that was closed from one that was merely dropped.

    Only the first is freed. A C program may drop its last pointer to an object that C still uses.
    """

    close_requested = False

    def close(self) -> None:
        self.close_requested = True
        try:
            super().close()  # type: ignore[misc]
        finally:  # A close that was refused, as with BusyError, does not count.
            self.close_requested = self.closed  # type: ignore[attr-defined]


@functools.cache
def _handle_class(kind: str, shared: bool) -> Any:
    """A handle class with the C type's name, since errors and `live_resources` show that name."""
    return type(kind, (_FreesOnlyOnClose, SharedHandle if shared else Handle), {})


def shared_view(kind: str, reference: Reference[Any], lifetime: Lifetime) -> Pointee:
    """A pointee for a shared object that something else keeps alive through `reference`.

    Any thread may use it until that reference is released or `lifetime` ends. None may free it.
    """
    handle = object.__new__(_handle_class(kind, True))
    handle.__reference__ = reference
    return Pointee(kind, handle, lifetime, Dependencies())


class Owned(Whole):
    """A C object that the program made through the checked API, and has to free."""

    def __init__(self, kind: str, shared: bool, free: Callable[[], object]) -> None:
        super().__init__(kind, _handle_class(kind, shared)(free, self._free), Dependencies())
        self._unfreed = [True]
        self.before_free: Callable[[Owned], object] = id
        self._chosen_free: Task | None = None
        self._free_results: list[object] = []
        self.is_adopted = False
        self.freed_along: list[Owned] = []  # closed with this object, as a model's adapters are

    def free(self, how: Task | None = None) -> list[object]:
        """Close the handle. The memory is freed once no call and no dependent needs it.

        `how` replaces the usual call that frees. Returns its result in a list, if it has run.
        """
        if self.is_shared:
            try:
                # Two threads may free a model at once, and both find its handle open. A second
                # `close()` is silent, but a double free has to raise. `pop` is atomic, so the
                # second thread finds the list empty.
                self.run(self.handle, (self._unfreed.pop, ()))
            except IndexError:
                raise ClosedError(f"this {self.kind} is closed; make a new one") from None
        else:
            self.handle.__ownership__.check()
            if self.is_adopted:
                self.handle.__ownership__.check_not_a_part()
        self._chosen_free = how
        for each in (*self.freed_along, self):
            each.handle.close()
        return self._free_results if how else []

    def _free(self, free: Callable[[], object]) -> None:
        """The handle's `free` function, which runs when the last reference is released."""
        if self.handle.close_requested or self.is_adopted:
            try:
                self.before_free(self)
                if not self.is_adopted:  # C frees an adopted object together with its holder.
                    function, args = self._chosen_free or (free, ())
                    self._free_results.append(function(*args))
            finally:
                self.dependencies.release()
                self.freed_along = []


# The pointee of each pointer object, by the object's `id`. The C address would not do as the key,
# since C gives a freed address out again. A pointer to an unknown object has None.
pointees: dict[int, Pointee | None] = {}
_bare: dict[int, None] = {}  # the ids of the objects that `bare` made, which are never checked
_pointer_refs: dict[int, weakref.ref[Any]] = {}


def register(pointer: object, pointee: Pointee | None) -> None:
    """Make `pointer` stand for `pointee`, for as long as that Python object lives."""
    # `forget` has its own references to the tables, as it can run at exit when globals are gone.
    key, tables = id(pointer), (pointees, _bare, _pointer_refs)

    def forget(_: object) -> None:  # Python calls this before it gives the id to another object.
        for table in tables:
            table.pop(key, None)

    _pointer_refs[key] = weakref.ref(pointer, forget)
    pointees[key] = pointee


def unregister(pointer: object) -> None:
    pointees.pop(id(pointer), None)


def mark_bare(value: object) -> None:
    register(value, None)
    _bare[id(value)] = None


def is_bare(value: object) -> bool:
    return id(value) in _bare


def under_checks(
    given: Iterable[Pointee | None], task: Task, already: Iterable[Pointee | None] = ()
) -> Any:
    """Do `task` with each of `given` borrowed, and each thread-bound object that they use.

    Several pointees can have one resource, as a context and its memory do. That is borrowed only
    once, since a second borrow would raise `BusyError`. The caller has done this for `already`.
    """
    done: list[object] = []
    uses: list[Pointee] = []
    for each in already:
        done += [it.resource for it in (each, *each.uses)] if each else ()
    for each in given:
        if each:
            uses += each.uses
            if each.resource not in done:
                done.append(each.resource)
                task = each.run, (each.handle, task)
    for used in uses:
        if used.resource not in done or used.lifetime.freed:
            done.append(used.resource)
            task = used.as_dependency(task)
    return task[0](*task[1])


def pointers_to(pointee: Pointee) -> list[Any]:
    """The pointer objects that stand for `pointee`."""
    refs = [ref for key, ref in _pointer_refs.copy().items() if pointees.get(key) is pointee]
    return [pointer for ref in refs if (pointer := ref()) is not None]


def _handle_to_move(pointer: object) -> ThreadBound | None:
    """Find the handle that a parcel, a mutex or `adopt` moves when it is given a C pointer."""
    if not (pointee := pointees.get(id(pointer))):
        return None
    if not isinstance(pointee, Owned) or pointee.is_shared:
        raise not_thread_bound_error(pointee.kind)
    return pointee.handle  # type: ignore[no-any-return]


resolvers.append(_handle_to_move)


def send(handle: CPointer) -> Parcel[CPointer]:
    """Give a thread-bound handle up. The thread that calls `receive()` on the parcel gets it."""
    return Parcel(handle)


def reclaim(handle: CPointer) -> CPointer:
    """Take a handle over from an owner that is gone: an ended thread, a dropped parcel or mutex."""
    bound_of(handle).reclaim()
    return handle
