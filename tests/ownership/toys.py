"""Handles on a list in place of native memory: freeing one marks it, and can be counted."""

import asyncio
import os
import signal
import sys
import time
import traceback
import warnings

from pyllama.ownership import Handle, Part, SharedHandle, ThreadBound, borrows, reads


class Memory:
    def __init__(self, name, log):
        self.name, self.log, self.value = name, log, 0

    def free(self):
        self.log.append(self.name)
        self.value = None


class Weights(SharedHandle):
    def __init__(self, log=None):
        super().__init__(Memory("weights", [] if log is None else log), Memory.free)

    @reads
    def read(self, memory, meanwhile=lambda: None):
        meanwhile()
        return memory.value


class Tally(Handle):
    def __init__(self, log=None, *parents, name="tally"):
        super().__init__(Memory(name, [] if log is None else log), Memory.free, parents)

    @borrows
    def add(self, memory, amount=1, meanwhile=lambda: None):
        before = memory.value
        meanwhile()
        memory.value = before + amount
        return memory.value

    @property
    def view(self):
        return View(self)


class View(Part):
    @property
    @borrows
    def value(self, memory):
        return memory.value


class Pair(ThreadBound):
    def __init__(self, log=None):
        super().__init__()
        self.left = self.adopt(Tally(log, name="left"))
        self.right = self.adopt(Tally(log, name="right"))

    def add(self):
        return self.left.add() + self.right.add()


def until(condition):
    """Wait for a state that has no event, such as a thread having joined a queue."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


async def until_async(condition):
    await asyncio.to_thread(until, condition)


def in_forked_child(check):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
