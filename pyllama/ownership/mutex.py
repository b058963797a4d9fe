"""Sharing thread-bound objects by taking turns.

The lock is a queue of tickets, and the thread whose ticket is first holds it. For example:

    what happens                  the queue    who owns the objects
    mutex = Mutex(obj)            []           the mutex, so no thread can use them
    thread A enters lock()        [A]          A
    thread B enters lock()        [A, B]       A, while B sleeps on its ticket's `wakeup`
    A's block ends, and wakes B   [B]          the mutex, and then B

Each change to the queue is one list operation, which is atomic, so the queue has no lock of its
own. It must not have one: the garbage collector can finalize a generator that is suspended inside
`lock()` at any allocation, and would deadlock if its thread held that lock at the time.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar, overload

from pyllama._support.block import block
from pyllama._support.threads import Workers, deadline_after
from pyllama.errors import BusyError
from pyllama.ownership.bound import bound_of, ownership_of
from pyllama.ownership.owner import Owner, Unique, fork_error, this_thread

Guarded = TypeVar("Guarded")
Returned = TypeVar("Returned")

_POLL_INTERVAL = 0.2  # seconds until a waiter notices a deadlock, or a holder whose thread ended

# The ticket of each thread that waits for some mutex, for finding deadlocks. A thread that waits
# with a timeout is left out, since it will give up by itself.
_waiting: dict[Owner, "Ticket"] = {}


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
        except BaseException:
            # A signal handler raised, so the caller never gets the mutex and keeps the objects.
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
            except BaseException:  # A signal handler raised halfway, so finish unlocking.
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
        if self._unlocked_owner.pid != os.getpid():  # A forked child leaves that to its parent.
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

    def _unlock(self, ticket: "Ticket") -> None:
        """Leave the queue. If `ticket` held the lock, first give the objects back to the mutex."""
        if self._queue[:1] == [ticket] and ticket.owner.pid == os.getpid():
            for ownership in self._records:
                ownership.move(self._unlocked_owner)
        ticket.leave()


class Ticket:
    """One thread's place in a mutex's queue."""

    def __init__(self, queue: list["Ticket"]) -> None:
        self.owner = this_thread.owner
        self.queue = queue
        # The waiter sleeps by acquiring this a second time, and `leave` wakes it by a release.
        self.wakeup = threading.Lock()
        self.wakeup.acquire()

    def wait(self, deadline: float, name: str) -> None:
        """Return when this ticket is the first. `name` is what errors call the guarded object."""
        try:
            if deadline == math.inf:
                _waiting[self.owner] = self
            # The loop has a method of its own because on Python 3.13.0 a Ctrl-C in a `while` loop
            # skips the `finally` around it.
            self._wait(deadline, name)
        finally:
            _waiting.pop(self.owner, None)

    def _wait(self, deadline: float, name: str) -> None:
        cycle: list[Ticket] = []
        while (first := self.queue[0]) is not self:
            left = deadline - time.monotonic()
            seen_before, cycle = cycle, self._cycle()
            if not first.owner.alive:  # The holder's thread ended, and will never unlock.
                first.leave()
            elif left <= 0:
                raise TimeoutError(f"this {name}'s lock is still held by {first.owner.name}")
            # `_cycle` reads the queues one after another while their threads run on. It can see
            # that A waits for B, and then, after that wait has ended, that B waits for A. Only a
            # real deadlock shows the very same tickets twice in a row.
            elif cycle and cycle == seen_before:
                raise BusyError(
                    f"deadlock: {first.owner.name} holds this {name}'s lock, and waits for one "
                    f"that {self.owner.name} holds; take locks in one order, or put the "
                    "objects into one Mutex"
                )
            else:
                self.wakeup.acquire(timeout=min(left, _POLL_INTERVAL))

    def leave(self) -> None:
        """Leave the queue, and wake the thread whose ticket is then the first."""
        # The ticket may be gone already. Two waiters can both see that the holder's thread has
        # ended, and both remove its ticket. An interrupted unlock also comes here twice.
        with contextlib.suppress(ValueError):
            self.queue.remove(self)
        for first in self.queue[:1]:
            with contextlib.suppress(RuntimeError):  # Another thread has just woken it.
                first.wakeup.release()

    def _cycle(self) -> list["Ticket"]:
        """The tickets of a deadlock that this ticket is in, or an empty list if there is none.

        The list has this ticket, the ticket that holds the lock which it waits for, the ticket
        with which that holder waits for another lock, and so on around the circle.
        """
        chain: list[Ticket] = []
        waiter = _waiting.get(self.owner)
        while waiter and waiter not in chain:
            first = waiter.queue[:1]
            if first in ([], [waiter]):
                return []
            chain += waiter, first[0]
            waiter = _waiting.get(first[0].owner)
        return chain if waiter is self else []
