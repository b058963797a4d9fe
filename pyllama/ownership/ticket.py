"""A place in a mutex's queue. The first ticket holds the lock.

Single list operations are atomic, so the queue needs no lock of its own, and a generator that is
finalized inside `lock()` can leave it safely.
"""

import contextlib
import math
import threading
import time

from pyllama.errors import BusyError
from pyllama.ownership.owner import Owner, this_thread

_POLL_INTERVAL = 0.2  # seconds until a waiter notices a deadlock, or a holder whose thread ended

_waiting: dict[Owner, "Ticket"] = {}  # with no timeout


class Ticket:
    def __init__(self, queue: list["Ticket"]) -> None:
        self.owner = this_thread.owner
        self.queue = queue
        self.wakeup = threading.Lock()
        self.wakeup.acquire()

    def wait(self, deadline: float, name: str) -> None:
        """Return when this ticket is the first."""
        try:
            if deadline == math.inf:
                _waiting[self.owner] = self
            self._wait(deadline, name)  # on Python 3.13.0, a Ctrl-C in a `while` skips `finally`
        finally:
            _waiting.pop(self.owner, None)

    def _wait(self, deadline: float, name: str) -> None:
        cycle: list[Ticket] = []
        while (first := self.queue[0]) is not self:
            left = deadline - time.monotonic()
            seen_before, cycle = cycle, self._cycle()
            if not first.owner.alive:
                first.leave()
            elif left <= 0:
                raise TimeoutError(f"this {name}'s lock is still held by {first.owner.name}")
            # Twice, as one look can join up waits that never existed at the same time.
            elif cycle and cycle == seen_before:
                raise BusyError(
                    f"deadlock: {first.owner.name} holds this {name}'s lock, and waits for one "
                    f"that {self.owner.name} holds; take locks in one order, or put the "
                    "objects into one Mutex"
                )
            else:
                self.wakeup.acquire(timeout=min(left, _POLL_INTERVAL))

    def leave(self) -> None:
        with contextlib.suppress(ValueError):  # another waiter saw first that its thread had ended
            self.queue.remove(self)
        for first in self.queue[:1]:
            with contextlib.suppress(RuntimeError):  # it was woken already
                first.wakeup.release()

    def _cycle(self) -> list["Ticket"]:
        """Waiter, holder, waiter, holder and so on, if that leads back to this ticket."""
        chain: list[Ticket] = []
        waiter = _waiting.get(self.owner)
        while waiter and waiter not in chain:
            first = waiter.queue[:1]
            if first in ([], [waiter]):
                return []
            chain += waiter, first[0]
            waiter = _waiting.get(first[0].owner)
        return chain if waiter is self else []
