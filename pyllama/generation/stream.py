"""What passes between the thread that generates and those that read.

There is no lock, so that a finalizer may cancel at any moment. The producer publishes and then
wakes whoever is listed; a reader lists itself and then looks again. So no wake-up is lost.
"""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from pyllama.core.sampling.logprobs import Token
from pyllama.errors import BusyError, ClosedError
from pyllama.generation.result import Result
from pyllama.ownership.owner import fork_error

if TYPE_CHECKING:
    import asyncio

    from pyllama.chat.answer import AnswerFormat
    from pyllama.chat.parse.parser import Delta

Waiter: TypeAlias = "threading.Lock | asyncio.Future[None]"

_LONGEST_WAIT = 3600.0  # a lock refuses an infinite timeout
_Lock = type(threading.Lock())


class Producer:
    """The generating side of some streams. It wakes each event loop once for all of them."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._waiters: list[Waiter] = []

    def will_wake(self, waiters: deque[Waiter]) -> None:
        with contextlib.suppress(IndexError):  # a waiter that times out takes itself off the list
            while waiters:
                self._waiters.append(waiters.popleft())

    def wake(self) -> None:
        if not self._waiters:
            return
        waiters, self._waiters = self._waiters, []
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for waiter in waiters:
            if isinstance(waiter, _Lock):
                waiter.release()
            else:
                by_loop.setdefault(waiter.get_loop(), []).append(waiter)
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed, and its readers with it
                loop.call_soon_threadsafe(_resolve, futures)

    def can_be_waited_for(self) -> bool:
        """Its thread is not there in a forked child, nor once the interpreter is exiting."""
        return self._pid == os.getpid() and not sys.is_finalizing()

    def check_process(self, name: str) -> None:
        if self._pid != os.getpid():
            raise fork_error(name)

    def check_not_self(self, action: str) -> None:
        if self.thread is threading.current_thread():
            raise BusyError(
                f"a callback runs on the thread that generates, so it cannot {action}: "
                "it would wait for itself"
            )


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    def __init__(self, producer: Producer) -> None:
        self.producer = producer
        self.pieces: deque[str] = deque()  # not yet read
        self.text: list[str] = []  # all of it, with a chat's reasoning and calls
        self.deltas: list[Delta] | None = None  # of a chat
        self.unparsed: AnswerFormat | None = None  # what the reader has yet to parse the text as
        self.tokens: list[int] = []
        self.logprobs: list[Token] | None = None
        self.logprob_counts = [0]  # how many of them there were at the start, and at each delta
        self.outcome: Result | BaseException | None = None
        self.open = True  # until it is read to its end, cancelled or dropped
        self.cancelled = False
        self.on_cancel: Callable[[], object] | None = None  # must be safe in a finalizer
        self.readers: deque[Waiter] = deque()
        self.awaiting_end: deque[Waiter] = deque()

    def end(self, outcome: Result | BaseException) -> None:
        self.outcome = outcome
        self.on_cancel = None
        self.producer.will_wake(self.readers)
        self.producer.will_wake(self.awaiting_end)

    def cancel(self) -> None:
        self.cancelled = True
        self.open = False
        if notify := self.on_cancel:
            notify()
            self.on_cancel = None

    def wait(self, waiters: deque[Waiter], ready: Callable[[], object], deadline: float) -> None:
        try:
            self._wait(waiters, ready, deadline)
        except KeyboardInterrupt:
            self.cancel()  # its traceback, which a REPL keeps, may be all that holds the completion
            raise

    def _wait(self, waiters: deque[Waiter], ready: Callable[[], object], deadline: float) -> None:
        while self.outcome is None and not ready():
            self._check_can_wait()
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("the completion is still running; wait again, or cancel() it")
            lock = threading.Lock()
            lock.acquire()
            waiters.append(lock)
            woken = False
            try:
                if self.outcome is None and not ready():
                    woken = lock.acquire(timeout=min(left, _LONGEST_WAIT))
            finally:
                if not woken:
                    _forget(waiters, lock)

    async def wait_async(self, waiters: deque[Waiter], ready: Callable[[], object]) -> None:
        import asyncio

        while self.outcome is None and not ready():
            self._check_can_wait()
            future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            waiters.append(future)
            try:
                if self.outcome is None and not ready():
                    await future
            except asyncio.CancelledError:
                self.cancel()
                raise

    def _check_can_wait(self) -> None:
        self.producer.check_process("Completion")
        if sys.is_finalizing():
            raise ClosedError("the interpreter is exiting, and nothing more will be generated")
        self.producer.check_not_self("wait for a completion")


def _forget(waiters: deque[Waiter], waiter: Waiter) -> None:
    # The producer may be taking it off at the same moment.
    with contextlib.suppress(ValueError, IndexError):
        waiters.remove(waiter)
