"""Background threads that exist only while they have work, and never hold up exit."""

import math
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

Returned = TypeVar("Returned")


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0 seconds, or None, not {timeout!r}")
    return time.monotonic() + timeout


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
        with self._lock:  # a thread retires under it too, so no job is left with no thread
            self._jobs.append(job)
            if self._spare:
                try:
                    thread.start()
                except RuntimeError:
                    self._jobs.pop()
                    raise

    async def run(self, function: Callable[[], Returned]) -> Returned:
        import asyncio  # takes longer to import than the rest of pyllama
        from concurrent.futures import Future

        # An error's traceback holds both frames, so they let go of the future, which holds it.
        def job(future: Future[Returned]) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except StopIteration as error:  # an asyncio future refuses it, and never ends
                    future.set_exception(RuntimeError(f"the function raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)
            del future

        future: Future[Returned] = Future()
        self.start(partial(job, future))
        try:
            return await asyncio.wrap_future(future)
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
