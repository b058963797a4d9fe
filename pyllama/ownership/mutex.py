"""Sharing thread-bound objects by taking turns."""

import os
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar, overload

from pyllama._support.block import block
from pyllama._support.threads import Workers, deadline_after
from pyllama.errors import BusyError
from pyllama.ownership.bound import bound_of, ownership_of
from pyllama.ownership.owner import Owner, Unique, fork_error, this_thread
from pyllama.ownership.ticket import Ticket

Guarded = TypeVar("Guarded")
Returned = TypeVar("Returned")


class Mutex(Unique, Generic[Guarded]):
    """Takes over one or more thread-bound objects, which one thread at a time may then borrow.

    Threads are served in the order they ask.
    """

    @overload
    def __init__(self: "Mutex[Guarded]", only: Guarded, /) -> None: ...
    @overload
    def __init__(
        self: "Mutex[tuple[Any, ...]]",
        first: object,
        second: object,
        /,
        *more: object,
    ) -> None: ...
    def __init__(self, first: object, /, *more: object) -> None:
        self._objects = (first, *more)
        self._records = [ownership_of(each) for each in self._objects]
        for ownership in self._records:
            ownership.check_free_to_move()
        self._unlocked_owner = Owner(self, "a Mutex, and is no use outside `with mutex.lock()`")
        self._queue: list[Ticket] = []
        self._worker = Workers("pyllama-mutex")
        try:
            for ownership in self._records:
                ownership.holder = weakref.ref(self)
                ownership.move(self._unlocked_owner)
        except BaseException:  # a signal handler raised, and no one will have this mutex
            for ownership in self._records:
                ownership.holder = None
                ownership.move(this_thread.owner)
            raise

    @block
    def lock(self, timeout: float | None = None) -> Generator[Guarded, None, None]:
        """Own the object, or the tuple of them, for the block. Waits at most `timeout` seconds."""
        deadline = deadline_after(timeout)
        self._check_can_wait()
        ticket = Ticket(self._queue)
        try:
            self._queue.append(ticket)
            if self._queue[0] is not ticket:
                ticket.wait(deadline, self._records[0].name)
            for ownership in self._records:
                ownership.move(ticket.owner)
            yield self._objects if len(self._objects) > 1 else self._objects[0]  # type: ignore[misc]
        finally:
            try:
                self._unlock(ticket)
            except BaseException:  # a signal handler raised halfway, and would leave it locked
                self._unlock(ticket)
                raise

    async def run(self, function: Callable[..., Returned], /, *args: object) -> Returned:
        """Await `function(*objects, *args)`, which runs under the lock on another thread.

        Cancelled before it has the lock, it never runs; once running, it finishes.
        """
        self._check_can_wait()
        abandoned = threading.Event()

        def call() -> Any:
            with self.lock():
                return None if abandoned.is_set() else function(*self._objects, *args)

        try:
            return await self._worker.run(call)  # type: ignore[no-any-return]
        finally:
            abandoned.set()

    def close(self) -> None:
        """Wait for the lock, and close the objects."""
        if self._unlocked_owner.pid != os.getpid():  # they are the parent process's to close
            return
        with self.lock():
            for each in reversed(self._objects):
                bound_of(each).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_can_wait(self) -> None:
        caller = this_thread.owner
        if caller.pid != self._unlocked_owner.pid:
            raise fork_error(f"Mutex of a {self._records[0].name}")
        if any(ticket.owner is caller for ticket in self._queue.copy()):
            raise BusyError(
                f"{caller.name} already holds this {self._records[0].name}'s lock, and would wait "
                "for itself; use the object that it has borrowed, or finish that call first"
            )

    def _unlock(self, ticket: Ticket) -> None:
        if self._queue[:1] == [ticket] and ticket.owner.pid == os.getpid():
            for ownership in self._records:
                ownership.move(self._unlocked_owner)
        ticket.leave()
