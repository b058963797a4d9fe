"""Handles that depend on thread-bound handles, as a statement does on its connection.

A call on the statement also touches the connection, and so does its free. So the statement enters
the connection first, and only one thread at a time can be inside:

    the connection is     a call on the statement         the statement's free
    the caller's          borrows both                    runs at once
    in a call             raises BusyError                is put off
    another owner's       raises as the connection would  is put off
    closed or dropped     takes turns with its siblings   runs, unless a sibling is in a call

A free never waits, since it may come from a finalizer. One that was put off is tried again whenever
the connection or one of its statements is closed or dropped, and before each call on a statement.
The last of them to go finds nobody inside, so nothing is left over.

None of this is on the path of a handle that has no such parent. A dependent keeps its pointer under
another key of its cell, so `@borrows` misses it, and comes here only where it would have raised.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeVar

from pyllama._support.block import block
from pyllama.errors import BusyError, OwnershipError
from pyllama.ownership.mutex import Ticket
from pyllama.ownership.owner import Ownership, this_thread
from pyllama.ownership.resource import Resource

Returned = TypeVar("Returned")

_serial_numbers = itertools.count()


class _Taken(Exception):
    """Another thread is inside, and the caller will not wait."""


class Relative:
    """A handle that has thread-bound parents, or is one. It lasts as long as its dependents do."""

    def __init__(
        self, record: Ownership, resource: Resource[Any], parents: "list[Relative]"
    ) -> None:
        self.name, self.resource = record.name, resource
        self.serial_number = next(_serial_numbers)
        self._record = weakref.ref(record)  # weak, so that dropping the handle closes it
        lineage = [it for each in parents for it in (each, *each.ancestors)]
        self.ancestors: list[Relative] = _oldest_first(lineage)
        # The threads that are inside or wait to be, as in a `Mutex`. While the handle is open only
        # its owner gets this far, but another thread may drop the handle at any moment.
        self.queue: list[Ticket] = []
        # It is empty during a dependent's call, like the handle's own cell, which it outlasts.
        self.cell: dict[str, Any] = {"idle": True}
        self.unreleased: set[Relative] = set()  # closed descendants whose free was put off

    def open_record(self) -> Ownership | None:
        """The handle's record, or None once it is closed. Raises if it is not the caller's."""
        record = self._record()
        # The owner is read once, since it may close the handle between two reads.
        if record is None or (owner := record.owner) is None:
            return None
        if owner is not this_thread.owner:
            error = record.access_error()
            if record.owner is not None:
                raise error
            return None
        return record

    def is_held(self) -> bool:
        """Whether the calling thread is the one inside."""
        return any(first.owner is this_thread.owner for first in self.queue[:1])

    def is_vacant(self) -> bool:
        """Whether the calling thread could borrow the handle now."""
        try:
            record = self.open_record()
        except OwnershipError:
            return False
        idle = self.cell and (record is None or record.cell)
        return bool(idle and (not self.queue or self.is_held()))

    def end(self) -> None:
        """Let go of the pointer of a handle that was closed, now or later. Safe to call again."""
        if this_thread is None:  # Python is exiting, and has cleared this module's globals.
            return
        for each in (self, *self.ancestors):
            each.unreleased.add(self)
        _release_closed([self, *self.ancestors])

    def try_release(self) -> bool:
        """Release the pointer if all ancestors are vacant. Returns whether they seemed to be.

        Two threads that try at once can each see the other's ticket. So a thread that loses the
        race returns True as well, and looks again after it has taken its own ticket away.
        """
        if not all(each.is_vacant() for each in self.ancestors):
            return False
        with suppress(_Taken), inside(self.ancestors, self.name, wait=False) as cells:
            _emptying(cells, self._release)
        return True

    def _release(self) -> None:
        try:
            self.resource.release(None)
        except BaseException:  # A signal handler raised halfway, so finish the release.
            self.resource.release(None)
            raise
        for each in (self, *self.ancestors):
            each.unreleased.discard(self)


def _oldest_first(relatives: Iterable[Relative]) -> list[Relative]:
    """All threads enter in this order, so that two cannot each hold what the other waits for."""
    return sorted(set(relatives), key=attrgetter("serial_number"))


def _release_closed(relatives: Sequence[Relative]) -> None:
    again = True
    while again:  # A free may drop further dependents, which find their parent in use.
        again = False
        for each in relatives:
            for closed in each.unreleased.copy():
                again |= closed.try_release()


def relative_of(record: Ownership) -> Relative:
    """The `Relative` of an open handle that the caller owns, made when it is first needed."""
    assert record.resource
    relative = record.relative = record.relative or Relative(record, record.resource, [])
    return relative


@block
def inside(
    parents: Sequence[Relative], dependent: str, wait: bool = True
) -> Generator[list[dict[str, Any]], None, None]:
    """Keep other threads out of `parents`, and keep the open ones from being closed or moved.

    Gives the cells to empty during a call. `dependent` is what errors call the handle in use.
    """
    visit = _Visit()
    try:
        # The loops are in methods of their own because, from Python 3.13 on, a Ctrl-C at the end of
        # a loop's body can skip the `finally` around it.
        visit.pin(parents, dependent)
        visit.enter(parents, wait)
        yield [each.cell for each in parents] + [each.cell for each in visit.records]
    finally:
        try:
            visit.leave()
        except BaseException:  # A signal handler raised halfway, so finish leaving.
            visit.leave()
            raise


class _Visit:
    """What one `inside` block holds. Each is noted before it is taken, in case of a Ctrl-C."""

    def __init__(self) -> None:
        self.records: list[Ownership] = []
        self._tickets: list[Ticket] = []
        self._borrow = object()

    def pin(self, parents: Sequence[Relative], dependent: str) -> None:
        for parent in parents:
            try:
                record = parent.open_record()
            except OwnershipError as error:
                raise type(error)(f"a {dependent} needs its {parent.name}: {error}") from None
            if record:
                self.records.append(record)
                record.borrows.add(self._borrow)

    def enter(self, parents: Sequence[Relative], wait: bool) -> None:
        for parent in parents:
            self._tickets.append(ticket := Ticket(parent.queue))
            if parent.is_held():  # by a `with pointer()` block, which may end before this does
                parent.queue.insert(0, ticket)
                continue
            parent.queue.append(ticket)
            if parent.queue[0] is not ticket:
                if not wait:
                    raise _Taken
                ticket.wait(math.inf, parent.name)

    def leave(self) -> None:
        for record in self.records:
            record.borrows.discard(self._borrow)
        for ticket in self._tickets:
            ticket.leave()


def _emptying(cells: list[dict[str, Any]], function: Callable[[], Returned]) -> Returned:
    """Call `function` while `cells` are empty, so that a callback cannot use their handles."""
    contents = [cell.copy() for cell in cells]
    try:
        list(map(dict.clear, cells))
        return function()
    finally:
        try:
            list(map(dict.update, cells, contents))
        except BaseException:  # A signal handler raised before the loop, which runs in C.
            list(map(dict.update, cells, contents))
            raise


def borrow_with_parents(
    records: Sequence[Ownership], function: Callable[[list[Any]], Returned]
) -> Returned:
    """Call `function` with the pointers of `records`, having borrowed their ancestors too."""
    for index, record in enumerate(records):
        record.check()
        if not record.cell or record in records[:index]:
            raise record.busy_error()
    dependents = [it.relative for it in records if it.relative and it.relative.ancestors]
    parents = _oldest_first(it for each in dependents for it in each.ancestors)
    _release_closed(parents)
    name = (dependents or records)[0].name
    with inside(parents, name) as cells:
        for parent in parents:
            if not parent.is_vacant():
                raise BusyError(
                    f"a {name} needs its {parent.name}, which is in the middle of a call; "
                    "use it after that call has ended"
                )
        pointers = [pointer for record in records for pointer in record.cell.values()]
        return _emptying([*cells, *(it.cell for it in records)], lambda: function(pointers))
