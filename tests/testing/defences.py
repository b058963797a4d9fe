"""Threads that race on the ownership layer, and the line of it that keeps each race harmless."""

import contextlib
import inspect
import sys
import textwrap
import threading
from types import SimpleNamespace

from pyllama import BusyError, ClosedError, Mutex, OwnershipError, Parcel, ThreadBound
from pyllama.ownership import SharedHandle
from pyllama.ownership.mutex import Ticket
from pyllama.ownership.resource import Reference, Resource
from tests.ownership.toys import Tally, Weights


def take_out(monkeypatch, kind, name, line, instead):
    """Compile the method again with another text in place of `line`."""
    source = textwrap.dedent(inspect.getsource(vars(kind)[name]))
    assert line in source
    namespace = {}
    exec(source.replace(line, instead), vars(sys.modules[kind.__module__]), namespace)
    monkeypatch.setattr(kind, name, namespace[name])


def winner_of(take):
    def compete(it):
        with contextlib.suppress(OwnershipError):
            it.winners.append(take(it))
        it.tried.wait()  # alive, or the object would be an orphan again

    return compete


def contest(**fields):
    return SimpleNamespace(winners=[], tried=threading.Barrier(2), **fields)


def has_one_winner(it):
    return len(it.winners) == 1


def receive_against_receive():
    receive = winner_of(lambda it: it.parcel.receive())
    return lambda: contest(parcel=Tally().send()), [receive, receive], has_one_winner


def reclaim_against_reclaim():
    def orphan():
        (tally := Tally()).send()
        return contest(tally=tally)

    reclaim = winner_of(lambda it: it.tally.reclaim())
    return orphan, [reclaim, reclaim], has_one_winner


def shared():
    log = []
    return SimpleNamespace(weights=Weights(log), log=log)


def close(it):
    it.weights.close()


def is_freed_once(it):
    return it.log == ["weights"]


def share_against_close():
    def share(it):
        with contextlib.suppress(ClosedError), it.weights.share() as mine:
            assert mine.read() == 0

    return shared, [share, close], is_freed_once


def borrow_against_close():
    def borrow(it):
        with contextlib.suppress(ClosedError), it.weights.pointer() as memory:
            assert memory.value == 0

    return shared, [borrow, close], is_freed_once


def close_against_close():
    return shared, [close, close], is_freed_once


def lock_against_lock():
    def add(mutex):
        with mutex.lock() as tally:
            return tally.add()

    return lambda: Mutex(Tally()), [add, add], lambda mutex: add(mutex) == 3


def locks_in_two_orders():
    def lock_both(first, second):
        with contextlib.suppress(BusyError), first.lock(), second.lock():
            pass

    threads = [lambda both: lock_both(*both), lambda both: lock_both(*reversed(both))]
    return lambda: (Mutex(Tally()), Mutex(Tally())), threads, None


def send_against_close():
    def setup():
        log = []
        return SimpleNamespace(parcel=(tally := Tally(log)).send(), tally=tally, log=log)

    def send(it):
        it.parcel.receive().send().receive().close()

    def close_unowned(it):
        with contextlib.suppress(OwnershipError):
            it.tally.close()

    return setup, [send, close_unowned], lambda it: it.log == ["tally"]


DEFENCES = {
    receive_against_receive: (Parcel, "receive", "del self._content[0]", "self._content.clear()"),
    reclaim_against_reclaim: (ThreadBound, "reclaim", "with holding(reclaim_lock.get())", "if 1"),
    share_against_close: (
        Reference,
        "clone",
        "reference = Reference(self.resource)",
        "return Reference(self.resource) if self.held else None",
    ),
    borrow_against_close: (SharedHandle, "pointer", "resource.references.add(borrow)", "pass"),
    close_against_close: (Resource, "release", "del self._free[0]", "self._free.clear()"),
    lock_against_lock: (Mutex, "lock", "self._queue[0] is not ticket", "False"),
    locks_in_two_orders: (Ticket, "_wait", "cycle and cycle == seen_before", "False"),
}
