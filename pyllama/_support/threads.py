"""Background threads that exist only while they have work, and never hold up exit."""

import contextlib
import math
import numbers
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pyllama._support.block import holding

Returned = TypeVar("Returned")


def deadline_after(timeout: float | None) -> float:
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
    """Runs jobs in order on up to `count` daemon threads.

    `ThreadPoolExecutor` would not do: exit waits for its threads, whatever they are stuck in.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self._name = name
        self._spare = count
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()

    def start(self, job: Callable[[], object]) -> None:
        """Queue a job, which must not raise."""
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        handled = sys.exception()
        with holding(self._lock):  # a thread retires under it too, so no job is left with no thread
            self._jobs.append(job)
            if self._spare:
                try:
                    thread.start()
                except RuntimeError as error:
                    self._jobs.pop()
                    # A Ctrl-C inside Thread.start() can come out as "release unlocked lock".
                    if error.__context__ is not None and error.__context__ is not handled:
                        raise error.__context__ from None
                    raise

    async def run(self, function: Callable[[], Returned]) -> Returned:
        import asyncio  # takes longer to import than the rest of pyllama

        # No concurrent Future: a Ctrl-C can leave its lock held, and the worker waiting for it.
        # An error's traceback holds both frames, so they let go of all that holds the error.
        def job(future: asyncio.Future[Returned]) -> None:
            if future.cancelled():
                return
            set_outcome: Callable[[], None]
            try:
                set_outcome = partial(future.set_result, function())
            except StopIteration as error:  # a future refuses it, and never ends
                set_outcome = partial(
                    future.set_exception, RuntimeError(f"the function raised {error!r}")
                )
            except BaseException as error:
                set_outcome = partial(future.set_exception, error)
            with contextlib.suppress(RuntimeError):  # the loop is closed, and the task with it
                future.get_loop().call_soon_threadsafe(_unless, future.cancelled, set_outcome)
            del future, set_outcome

        future: asyncio.Future[Returned] = asyncio.get_running_loop().create_future()
        try:
            self.start(partial(job, future))
            return await future
        finally:
            del future

    def _work(self) -> None:
        with self._lock:  # counted here, where no Ctrl-C can come between starting and counting
            if not self._spare:
                return
            self._spare -= 1
        while True:
            with self._lock:
                if not self._jobs:
                    self._spare += 1
                    return
                job = self._jobs.popleft()
            job()
            del job
