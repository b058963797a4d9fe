"""A place in a mutex's queue. The first ticket holds the lock.

Single list operations are atomic, so the queue needs no lock of its own, and a generator that is
finalized inside `lock()` can leave it safely.
"""

import contextlib
import math
import threading
import time

from pyllama.errors import BusyError
from pyllama.ownership.owner import Owner, here

_LOOK_AGAIN = 0.2  # seconds until a waiter notices a deadlock, or a holder whose thread ended

_waiting: dict[Owner, "Ticket"] = {}  # with no timeout


class Ticket:
    def __init__(self, queue: list["Ticket"]) -> None:
        self.owner = here.owner
        self._queue = queue
        self._called = threading.Lock()
        self._called.acquire()

    def wait(self, deadline: float, name: str) -> None:
        """Return when this ticket is the first."""
        circle: list[Ticket] = []
        try:
            if deadline == math.inf:
                _waiting[self.owner] = self
            while (first := self._queue[0]) is not self:
                left = deadline - time.monotonic()
                seen_before, circle = circle, self._circle()
                if not first.owner.alive:
                    first.leave()
                elif left <= 0:
                    raise TimeoutError(f"this {name}'s lock is still held by {first.owner.name}")
                # Twice, as one look can join up waits that never existed at the same time.
                elif circle and circle == seen_before:
                    raise BusyError(
                        f"deadlock: {first.owner.name} holds this {name}'s lock, and waits for one "
                        f"that {self.owner.name} holds; take locks in one order, or put the "
                        "objects into one Mutex"
                    )
                else:
                    self._called.acquire(timeout=min(left, _LOOK_AGAIN))
        finally:
            _waiting.pop(self.owner, None)

    def leave(self) -> None:
        with contextlib.suppress(ValueError):  # another waiter saw first that its thread had ended
            self._queue.remove(self)
        for first in self._queue[:1]:
            with contextlib.suppress(RuntimeError):  # it was called already
                first._called.release()

    def _circle(self) -> list["Ticket"]:
        """Waiter, holder, waiter, holder and so on, if that leads back to this ticket."""
        chain: list[Ticket] = []
        waiter = _waiting.get(self.owner)
        while waiter and waiter not in chain:
            first = waiter._queue[:1]
            if first in ([], [waiter]):
                return []
            chain += waiter, first[0]
            waiter = _waiting.get(first[0].owner)
        return chain if waiter is self else []
