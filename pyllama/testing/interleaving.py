"""Forcing one order of events on several threads, with no sleeps."""

import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, ParamSpec, Self, TypeVar

from pyllama._support.block import block
from pyllama._support.system.fork import at_fork
from pyllama.errors import BusyError, ClosedError

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

PATIENCE = 30.0  # seconds after which a thread that makes no progress counts as stuck


class Actor:
    """A thread that does what the test tells it, in order. It owns what it makes or receives."""

    def __init__(self, name: str = "actor", timeout: float = PATIENCE) -> None:
        self._timeout = timeout
        self._closed = False
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def start(
        self,
        function: Callable[Arguments, Returned],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Returned]:
        """Have the thread call `function`, and do not wait for it."""
        if self._closed:
            raise ClosedError(f"thread {self._thread.name!r} has ended; make a new Actor")
        future: Future[Returned] = Future()
        self._jobs.put((future, lambda: function(*args, **kwargs)))
        return future

    def do(
        self,
        function: Callable[Arguments, Returned],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Returned:
        """Have the thread call `function`, and return or raise what that does."""
        future = self.start(function, *args, **kwargs)
        if not wait([future], self._timeout).done:
            raise self._stuck()
        try:
            return future.result()
        finally:
            # An exception's traceback holds this frame, and the future holds the exception. That
            # cycle would keep the arguments alive until the next garbage collection.
            del future

    def close(self) -> None:
        """Let the thread finish its calls, and wait until it has ended."""
        self._closed = True
        self._jobs.put(None)
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            raise self._stuck()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stuck(self) -> AssertionError:
        return AssertionError(f"thread {self._thread.name!r} is stuck after {self._timeout:g} s")

    def _work(self) -> None:
        while job := self._jobs.get():
            if job[0].set_running_or_notify_cancel():
                try:
                    job[0].set_result(job[1]())
                except BaseException as error:
                    job[0].set_exception(error)
            del job  # an idle actor keeps nothing alive


class Pause:
    """A callback that stops the first other thread to call it, until the `with` block ends.

    It takes any arguments and returns None, so it fits `progress=` and `custom=`.
    """

    def __init__(self) -> None:
        self._creator = threading.current_thread()
        self._first_call = threading.Lock()
        self._reached = threading.Event()
        self._resumed = threading.Event()

    def __call__(self, *args: object, **kwargs: object) -> None:
        # The thread that made the pause is never stopped, since it is the one that has to resume.
        if threading.current_thread() is not self._creator and self._first_call.acquire(False):
            self._reached.set()
            self._resumed.wait()

    def wait(self, timeout: float = PATIENCE) -> None:
        """Return once a thread has stopped here."""
        if not self._reached.wait(timeout):
            raise AssertionError(f"no other thread reached the pause in {timeout:g} s")

    def resume(self) -> None:
        self._resumed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resume()


# Holds the active pause, if there is one. It is a dict because `setdefault` tests and sets in one
# atomic step. A forked child forgets the pause, as it does not have the thread that would resume.
_at_breakpoint: dict[str, Pause] = {}
at_fork(after_in_child=_at_breakpoint.clear)


def _breakpoint() -> None:
    if pause := _at_breakpoint.get("pause"):
        pause()


@block
def pause_in_decode() -> Generator[Pause, None, None]:
    """Stop the next other thread that decodes, on any context, inside llama.cpp's graph."""
    from pyllama.raw import lib

    pause = Pause()
    try:
        if _at_breakpoint.setdefault("pause", pause) is not pause:
            raise BusyError("pause_in_decode() watches the whole process; use one at a time")
        lib.pyllama_set_breakpoint(id(_breakpoint))
        with pause:
            yield pause
    finally:
        if "pause" in _at_breakpoint and _at_breakpoint["pause"] is pause:
            try:
                lib.pyllama_set_breakpoint(0)
            finally:
                del _at_breakpoint["pause"]
