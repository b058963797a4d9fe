"""Background threads that exist only while they have work, and never hold up exit."""

import bisect
import contextlib
import math
import numbers
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TypeVar

from pyllama._support.block import holding

Returned = TypeVar("Returned")


def deadline_after(timeout: float | None) -> float:
    """Check a caller's `timeout`, and return the `time.monotonic()` at which it runs out."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0 seconds, or None, not {timeout!r}")
    return time.monotonic() + timeout


def _unless(condition: Callable[[], bool], action: Callable[[], object]) -> None:
    if not condition():
        action()


class Workers:
    """Runs jobs on up to `count` daemon threads: the lowest `priority` first, and else in order.

    A thread starts when a job is queued, and ends when the queue has been empty for `idle_seconds`,
    so there is nothing to shut down. `ThreadPoolExecutor` would not do, because the interpreter
    waits for its threads at exit, even if they are stuck.
    """

    def __init__(self, name: str, count: int = 1, idle_seconds: float = 0) -> None:
        self._name, self._idle_seconds = name, idle_seconds
        self._free_slots = count  # how many more threads may run
        self._starting: set[threading.Thread] = set()  # those that have yet to take a slot
        self._idle = 0  # how many have a slot, and wait for a job
        self._jobs: deque[tuple[int, Callable[[], object]]] = deque()
        self._lock = threading.Lock()
        self._job_queued = threading.Condition(self._lock)

    @property
    def has_backlog(self) -> bool:
        """Whether a job is waiting because all the threads are busy."""
        return len(self._jobs) > self._idle and not self._free_slots

    def start(self, job: Callable[[], object], priority: int = 0) -> None:
        """Queue a job, which must not raise."""
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        callers_error = sys.exception()  # not None if we were called from an `except` block
        # A thread decides to end under this lock too. So either it sees the new job, or we see
        # the slot that it has freed, and no job is left without a thread.
        with holding(self._lock):
            bisect.insort(self._jobs, (priority, job), key=itemgetter(0))
            if len(self._jobs) <= self._idle:
                self._job_queued.notify()
            # Starting a thread waits for the GIL, so a burst of jobs must not start one for each.
            elif self._free_slots > len(self._starting):
                try:
                    thread.start()
                except RuntimeError as error:
                    self._jobs.remove((priority, job))
                    # A Ctrl-C inside Thread.start() can turn into RuntimeError("release unlocked
                    # lock"), with the KeyboardInterrupt as its context. Raise the interrupt then.
                    if error.__context__ is not None and error.__context__ is not callers_error:
                        raise error.__context__ from None
                    raise
                self._starting.add(thread)

    async def run(
        self, function: Callable[[], Returned], priority: int = 0, *, must_run: bool = False
    ) -> Returned:
        """Call `function` as a job, and await its result.

        If the task is cancelled before the job begins, the job is dropped, unless it `must_run`.
        """
        import asyncio  # takes longer to import than the rest of pyllama

        # This avoids `concurrent.futures.Future`, because a Ctrl-C can leave that future's lock
        # held, and the worker would then wait for the lock for ever.
        #
        # If `function` raises, the error's traceback refers to the frames of `job` and `run`, and
        # their `future` refers to the error. The two `del` statements break that cycle.
        def job(future: asyncio.Future[Returned]) -> None:
            if future.cancelled() and not must_run:
                return
            set_outcome: Callable[[], None]
            try:
                set_outcome = partial(future.set_result, function())
            except StopIteration as error:  # a future refuses this error, and would never be done
                set_outcome = partial(
                    future.set_exception, RuntimeError(f"the function raised {error!r}")
                )
            except BaseException as error:
                set_outcome = partial(future.set_exception, error)
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                future.get_loop().call_soon_threadsafe(_unless, future.cancelled, set_outcome)
            del future, set_outcome

        future: asyncio.Future[Returned] = asyncio.get_running_loop().create_future()
        try:
            self.start(partial(job, future), priority)
            return await future
        finally:
            del future

    def _work(self) -> None:
        # The thread takes its slot itself. If `start` took it, a Ctrl-C could land between starting
        # the thread and counting it. After such a Ctrl-C, there may be more threads than slots, and
        # the extra ones end here.
        with self._lock:
            self._starting.discard(threading.current_thread())
            if not self._free_slots:
                return
            self._free_slots -= 1
        while True:
            with self._lock:
                if self._idle_seconds:
                    self._idle += 1
                    self._job_queued.wait_for(lambda: self._jobs, self._idle_seconds)
                    self._idle -= 1
                if not self._jobs:
                    self._free_slots += 1
                    return
                _, job = self._jobs.popleft()
            job()
            del job  # free what it refers to now, and not later while the lock is held
