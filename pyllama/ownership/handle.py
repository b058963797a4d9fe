"""A thread-bound pointer. It is no attribute of its handle: the check is the only way to it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, Generic, TypeVar

from pyllama.ownership.bond import POINTER
from pyllama.ownership.bound import Checked, ThreadBound
from pyllama.ownership.guarded import guarded_like
from pyllama.ownership.owner import here
from pyllama.ownership.resource import Pointer
from pyllama.ownership.shared import Arguments, Returned, SharedHandle, new_resource

Borrower = TypeVar("Borrower", bound=Checked)


def borrows(
    method: Callable[Concatenate[Borrower, Any, Arguments], Returned],
) -> Callable[Concatenate[Borrower, Arguments], Returned]:
    """Give a `Handle`'s method the pointer, after `self`, if this thread owns it and it is idle."""
    run: Callable[..., Returned] = method

    def call(self: Borrower, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        bond = self._bond
        if bond.owner is not here.owner:
            raise bond.refusal()
        shelf = bond.shelf
        try:
            # Not pop(): a KeyboardInterrupt can land after a call, and would lose the pointer.
            pointer = shelf[POINTER]
            del shelf[POINTER]
        except KeyError:
            raise bond.busy() from None
        try:
            if kwargs or len(args) > 1:
                return run(self, pointer, *args, **kwargs)
            return run(self, pointer, args[0]) if args else run(self, pointer)  # * and ** are slow
        finally:
            shelf[POINTER] = pointer

    return guarded_like(method, call, hide_pointer=True)


def borrow_all(
    handles: Sequence["Handle[Any]"], function: Callable[[list[Any]], Returned]
) -> Returned:
    """Call `function` with the pointers of all `handles`, each checked as by `@borrows`."""
    caller = here.owner
    taken: list[Any] = [None] * len(handles)
    count = 0
    try:
        for handle in handles:
            bond = handle._bond
            if bond.owner is not caller:
                raise bond.refusal()
            try:
                taken[count] = bond.shelf[POINTER]
                del bond.shelf[POINTER]
            except KeyError:
                raise bond.busy() from None
            count += 1
        return function(taken)
    finally:
        try:
            _put_back(handles, taken, count)
        except BaseException:  # a signal handler raised halfway
            _put_back(handles, taken, count)
            raise


def _put_back(handles: Sequence["Handle[Any]"], pointers: list[Any], count: int) -> None:
    for index in range(count):
        handles[index]._bond.shelf[POINTER] = pointers[index]


class _Lender(Checked):
    @contextlib.contextmanager
    def pointer(self) -> Iterator[Any]:
        """Lend the raw pointer. Until the block ends the object cannot be closed or moved."""
        bond, loan = self._bond, object()
        try:
            bond.loans.add(loan)
            yield self._begin_loan()
        finally:
            bond.loans.discard(loan)
            if bond.owner is here.owner and bond.shelf:
                self._end_loan()

    @borrows
    def _begin_loan(self, pointer: Any) -> object:
        """What `pointer()` gives, for a subclass whose own pointer wraps the raw one."""
        return pointer

    def _end_loan(self) -> None:
        """For a subclass that must catch up with what raw calls did."""


class Handle(ThreadBound, _Lender, Generic[Pointer]):
    """Owns `pointer`, and calls `free(pointer)` once: on `close()`, or when dropped.

    The handles in `depends_on` keep their memory until then, even if they are closed. `free` may
    run on any thread, so it must not wait for one.
    """

    def __init__(
        self,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        depends_on: Iterable[SharedHandle[Any]] = (),
    ) -> None:
        self._bond.resource = new_resource(self, pointer, free, depends_on)
        self._bond.shelf[POINTER] = pointer


class Part(_Lender):
    """A view of a `Handle`, with its owner and its pointer. It keeps the handle alive."""

    def __init__(self, holder: Handle[Any]) -> None:
        self._holder = holder
        self._bond = holder._bond
