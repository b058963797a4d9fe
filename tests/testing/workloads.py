"""Workloads for the child process: sound ones and faulty ones."""

import contextlib
import ctypes
import os
import threading

from pyllama import Mutex
from pyllama.testing import operation
from tests.ownership.toys import Tally


class Counting:
    def __init__(self):
        self.mutex, self.done = Mutex(Tally()), []

    @operation(weight=3)
    def add(self, random):
        with self.mutex.lock() as tally:
            self.done.append(tally.add())

    @operation
    def look(self, random):
        with contextlib.suppress(TimeoutError), self.mutex.lock(0) as tally:
            assert tally.view.value == len(self.done)

    def finish(self):
        assert self.done == list(range(1, len(self.done) + 1))


class Rare(Counting):
    @operation(weight=1e-9)
    def rare(self, random):
        pass


class Wrong(Counting):
    @operation(weight=0.1)
    def fault(self, random):
        assert random.random() > 1, "a wrong answer"


class Choosing:
    @operation
    def run(self, random):
        assert random.choice(["read"] * 20 + ["break"]) == "read"


class WrongAtTheEnd(Counting):
    def finish(self):
        raise ValueError("the totals differ")


class Crashing(Counting):
    first = threading.Lock()  # a second crash would cut the first one's report short

    @operation(weight=0.1)
    def fault(self, random):
        if self.first.acquire(blocking=False):
            ctypes.string_at(0)


class Leaving(Counting):
    @operation(weight=0.1)
    def fault(self, random):
        os._exit(0)


class Quitting(Counting):
    @operation(weight=0.1)
    def fault(self, random):
        raise SystemExit


class FailingFinalizer(Counting):
    def __del__(self):
        raise ValueError("from a finalizer")


class Hanging(Counting):
    """One thread hangs, and the others carry on."""

    first = threading.Lock()

    @operation(weight=0.1)
    def fault(self, random):
        if self.first.acquire(blocking=False):
            self.first.acquire()


class HangingWithTheGil(Counting):
    @operation(weight=0.1)
    def fault(self, random):
        while True:
            ctypes.PyDLL(None).sleep(60)


class Leaking(Counting):
    def finish(self):
        Leaking.kept = self.mutex
