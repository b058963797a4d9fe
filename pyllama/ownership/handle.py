"""A pointer that belongs to one thread at a time.

The pointer is not an attribute of its handle. A method gets it as an argument from `@borrows`, so
there is no way to reach it that skips the check:

    class Buffer(Handle):
        def __init__(self):
            super().__init__(bytearray(8), free=bytearray.clear)

        @borrows
        def size(self, pointer):
            return len(pointer)

`Buffer().size()` is 8. The same call raises `WrongThreadError` on another thread, `ClosedError`
after `close()`, and `BusyError` from inside another `@borrows` method of that buffer.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Concatenate, Generic, TypeVar

from pyllama._support.block import block
from pyllama.ownership.bound import OwnerChecked, ThreadBound
from pyllama.ownership.family import Relative, borrow_with_parents, inside, relative_of
from pyllama.ownership.owner import this_thread
from pyllama.ownership.resource import Pointer, Reference
from pyllama.ownership.shared import (
    Arguments,
    Returned,
    SharedHandle,
    new_resource,
    record_of_handle,
    shared_parent,
)
from pyllama.ownership.wrappers import check_wrapper

Borrower = TypeVar("Borrower", bound=OwnerChecked)


def borrows(
    method: Callable[Concatenate[Borrower, Any, Arguments], Returned],
) -> Callable[Concatenate[Borrower, Arguments], Returned]:
    """Give a `Handle`'s method the pointer, after `self`, if this thread owns it and it is idle."""
    run: Callable[..., Returned] = method

    def call(self: Borrower, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        ownership = self.__ownership__
        if ownership.owner is not this_thread.owner:
            raise ownership.access_error()
        cell = ownership.cell
        try:
            # A Ctrl-C just after `cell.pop()` would lose the pointer. None can land in these lines.
            pointer = cell["pointer"]
            del cell["pointer"]
        except KeyError:
            pass
        else:
            try:
                if kwargs or len(args) > 1:
                    return run(self, pointer, *args, **kwargs)
                # Most calls have one argument or none, and a call without * and ** is faster.
                return run(self, pointer, args[0]) if args else run(self, pointer)
            finally:
                cell["pointer"] = pointer
        return call_with_parents(self, args, kwargs)  # It is busy, or has thread-bound parents.

    # This stands apart because a lambda in `call` would slow down all uses of its variables.
    def call_with_parents(self: Borrower, args: Any, kwargs: Any) -> Returned:
        records = [self.__ownership__]
        return borrow_with_parents(records, lambda taken: run(self, *taken, *args, **kwargs))

    return check_wrapper(method, call, hide_pointer=True)


def borrow_all(
    handles: Sequence["Handle[Any]"], function: Callable[[list[Any]], Returned]
) -> Returned:
    """Call `function` with the pointers of all `handles`, each checked as by `@borrows`."""
    caller = this_thread.owner
    taken: list[Any] = [None] * len(handles)
    count = 0
    try:
        for handle in handles:
            ownership = handle.__ownership__
            if ownership.owner is not caller:
                raise ownership.access_error()
            try:
                taken[count] = ownership.cell["pointer"]
                del ownership.cell["pointer"]
            except KeyError:
                break
            count += 1
        else:
            return function(taken)
    finally:
        try:
            _put_back(handles, taken, count)
        except BaseException:  # A signal handler raised halfway, so put back the rest.
            _put_back(handles, taken, count)
            raise
    # One of them is busy, or has thread-bound parents.
    return borrow_with_parents([handle.__ownership__ for handle in handles], function)


def _put_back(handles: Sequence["Handle[Any]"], pointers: list[Any], count: int) -> None:
    for index in range(count):
        handles[index].__ownership__.cell["pointer"] = pointers[index]


class _Borrowable(OwnerChecked):
    @block
    def pointer(self) -> Generator[Any, None, None]:
        """Borrow the raw pointer. Until the block ends the object cannot be closed or moved."""
        ownership, borrow = self.__ownership__, object()
        try:
            ownership.borrows.add(borrow)
            pointer = self._pointer()
            if ownership.relative:
                with inside(ownership.relative.ancestors, ownership.name):
                    yield pointer
            else:
                yield pointer
        finally:
            ownership.borrows.discard(borrow)

    @borrows
    def _pointer(self, pointer: Any) -> object:
        return pointer


class Handle(ThreadBound, _Borrowable, Generic[Pointer]):
    """Owns `pointer`, and calls `free(pointer)` once: on `close()`, or when dropped.

    The handles in `depends_on` keep their memory until then, even if they are closed. `free` may
    run on any thread, so it must not wait for one.

    A thread-bound parent must belong to the caller, both now and for each call while it is open.
    `free` is put off while another thread owns such a parent, or a call is inside it.
    """

    def __init__(
        self,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        depends_on: Iterable["SharedHandle[Any] | Handle[Any] | Part"] = (),
    ) -> None:
        ownership = self.__ownership__
        bound: list[Relative] = []

        def refer_to(parent: object) -> Reference[Any]:
            if not (record := record_of_handle(parent)):
                return shared_parent(parent)
            record.check()
            bound.append(relative_of(record))
            return Reference(bound[-1].resource)

        resource = new_resource(self, pointer, free, depends_on, refer_to)
        if bound:
            ownership.relative = Relative(ownership, resource, bound)
        ownership.resource = resource
        # None stands for the handle's own reference, which `Ownership.end` releases. Without it,
        # the first dependent to let go would empty the set, and free the pointer of an open handle.
        resource.references.add(None)
        ownership.cell = {"dependent's pointer" if bound else "pointer": pointer}


class Part(_Borrowable):
    """A view of a `Handle`, with its owner and its pointer. It keeps the handle alive."""

    def __init__(self, holder: Handle[Any]) -> None:
        self._holder = holder
        self.__ownership__ = holder.__ownership__
