"""What passes from the thread that generates (the producer) to the threads and tasks that read.

The producer appends to a `Stream`'s lists, and readers index into them. With a stream that has
neither deltas nor log-probabilities:

    >>> stream = Stream(Producer(), is_chat=False, with_logprobs=False)
    >>> stream.add_token(72, None)
    >>> stream.add_output("H", ())
    >>> stream.tokens, stream.text, stream.unread.popleft(), stream.outcome
    ([72], ['H'], 'H', None)

The two sides share no lock. The garbage collector can run `Completion.__del__`, and so
`Stream.cancel`, on any thread between any two instructions, and a lock that this very thread held
at the time would deadlock it.

Without a lock, a wake-up could be lost like this. A reader finds no text. The producer then
appends some, and finds no waiter to wake. Only now does the reader list itself as a waiter, and it
sleeps although there is text. So a reader looks once more after it has listed itself, and the
producer takes the waiters only after it has appended. Whichever comes second sees the other.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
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
"""What a sleeping reader waits on: a thread on a lock that is taken, and a task on a future."""

_LONGEST_WAIT = 3600.0  # seconds, since a lock refuses an infinite timeout
_Lock = type(threading.Lock())


class Producer:
    """The generating thread of a session or an engine, as its streams know it.

    It collects the waiters of all its streams during a step, and wakes them together afterwards.
    An event loop is then woken once a step, however many streams it reads.
    """

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._waiters: list[Waiter] = []

    def will_wake(self, waiters: deque[Waiter]) -> None:
        """Take these waiters off their stream's list, for the next `wake`."""
        # A reader that times out removes its own waiter, perhaps between our test and our pop.
        with contextlib.suppress(IndexError):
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
            with contextlib.suppress(RuntimeError):  # the loop is closed, so its readers are gone
                loop.call_soon_threadsafe(_resolve, futures)

    def can_be_waited_for(self) -> bool:
        """False in a forked child and while the interpreter exits, where the thread cannot run."""
        return self._pid == os.getpid() and not sys.is_finalizing()

    def check_process(self, name: str) -> None:
        if self._pid != os.getpid():
            raise fork_error(name)

    def check_not_self(self, action: str) -> None:
        """Refuse an `action` that waits for the generating thread, if this is that thread."""
        if self.thread is threading.current_thread():
            raise BusyError(
                f"a callback runs on the thread that generates, so it cannot {action}: "
                "it would wait for itself"
            )


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    """One completion's output so far."""

    def __init__(self, producer: Producer, is_chat: bool, with_logprobs: bool) -> None:
        self.producer = producer
        self.prompt: Sequence[int] = ()
        self.tokens: list[int] = []
        self.logprobs: list[Token] | None = [] if with_logprobs else None
        self.text: list[str] = []
        """The text as the model wrote it, which for a chat includes the reasoning and calls."""
        self.deltas: list[Delta] | None = [] if is_chat else None
        """A chat's deltas. For any other completion, each piece of `text` counts as one delta."""
        self.logprob_bounds = [0]
        """Delta N goes with `logprobs[logprob_bounds[N] : logprob_bounds[N + 1]]`."""
        self.unread: deque[str] = deque()
        """The pieces of `Result.text` that iterating over the `Completion` has yet to take."""
        self.outcome: Result | BaseException | None = None
        """None until the completion has ended."""
        self.answer_format: AnswerFormat | None = None
        """Set before `outcome`, if a reader is to fill in `Result.parsed` with it."""
        self.open = True
        """True until the completion is read to its end, cancelled or dropped."""
        self.cancelled = False
        self.on_cancel: Callable[[], object] | None = None
        """Tells the producer to stop. A finalizer may call it, so it must take no lock."""
        self.output_waiters: deque[Waiter] = deque()
        """The readers to wake when there is more output, and at the end."""
        self.end_waiters: deque[Waiter] = deque()
        """The readers to wake only at the end."""
        self.max_ahead = sys.maxsize
        """How many tokens may be generated since a reader last had to wait for more."""
        self.on_demand: Callable[[], object] | None = None
        """Set while the producer has paused at that limit. A reader calls it before it waits."""
        self._caught_up_at = 0

    @property
    def room_ahead(self) -> int:
        """How many more tokens may be generated before a reader asks for them."""
        return self.max_ahead - (len(self.tokens) - self._caught_up_at)

    # The producer's side. A reader may take an item the moment that it is appended, and then looks
    # up what goes with it. So what goes with an item is always appended before the item itself.

    def add_token(self, token: int, details: Token | None) -> None:
        if self.logprobs is not None:
            assert details is not None
            self.logprobs.append(details)
        self.tokens.append(token)

    def add_output(self, text: str, deltas: Sequence[Delta]) -> None:
        if self.logprobs is not None:
            count = bool(text) if self.deltas is None else len(deltas)
            self.logprob_bounds += [len(self.logprobs)] * count
        if text:
            self.text.append(text)
        if self.deltas is not None:
            self.deltas += deltas
            self.unread += [delta.content for delta in deltas if delta.content]
        elif text:
            self.unread.append(text)

    def end(self, outcome: Result | BaseException) -> None:
        self.outcome = outcome
        self.on_cancel = self.on_demand = None
        self.producer.will_wake(self.output_waiters)
        self.producer.will_wake(self.end_waiters)

    # The readers' side.

    def cancel(self) -> None:
        self.cancelled = True
        self.open = False
        if notify := self.on_cancel:
            notify()
            self.on_cancel = None  # only now, so that a cancel cut short by Ctrl-C can be repeated

    def wait(self, waiters: deque[Waiter], ready: Callable[[], object], deadline: float) -> None:
        """Sleep on the list `waiters` until `ready()` is true or the completion has ended."""
        try:
            self._wait(waiters, ready, deadline)
        except KeyboardInterrupt:
            # A REPL keeps the traceback, whose frames keep the completion alive. The user may have
            # no name for it, so it would go on generating with no way to cancel it.
            self.cancel()
            raise

    def _wait(self, waiters: deque[Waiter], ready: Callable[[], object], deadline: float) -> None:
        while self.outcome is None and not ready():
            self._check_can_wait()
            left = deadline - time.monotonic()
            if left <= 0:
                self._ask_for_more(waiters)  # so that a paused completion goes on if it is polled
                raise TimeoutError("the completion is still running; wait again, or cancel() it")
            lock = threading.Lock()
            lock.acquire()
            waiters.append(lock)
            woken = False
            try:
                if self.outcome is None and not ready():  # the second look, as told at the top
                    self._ask_for_more(waiters)
                    woken = lock.acquire(timeout=min(left, _LONGEST_WAIT))
            finally:
                if not woken:
                    _remove_waiter(waiters, lock)

    async def wait_async(self, waiters: deque[Waiter], ready: Callable[[], object]) -> None:
        import asyncio

        while self.outcome is None and not ready():
            self._check_can_wait()
            future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            waiters.append(future)
            try:
                if self.outcome is None and not ready():
                    self._ask_for_more(waiters)
                    await future
            except asyncio.CancelledError:
                self.cancel()
                raise

    def _ask_for_more(self, waiters: deque[Waiter]) -> None:
        # The producer may be pausing just now. It sets `on_demand` and then looks at `room_ahead`
        # again, and we do the reverse. So one of us sees the other, and it goes on.
        if waiters is self.end_waiters:
            self.max_ahead = sys.maxsize
        else:
            self._caught_up_at = len(self.tokens)
        if resume := self.on_demand:
            resume()

    def _check_can_wait(self) -> None:
        self.producer.check_process("Completion")
        if sys.is_finalizing():
            raise ClosedError("the interpreter is exiting, and nothing more will be generated")
        self.producer.check_not_self("wait for a completion")


def _remove_waiter(waiters: deque[Waiter], waiter: Waiter) -> None:
    # The producer may have taken this waiter already (ValueError), or take one while `remove`
    # searches (IndexError). It takes them all, so ours is removed either way.
    with contextlib.suppress(ValueError, IndexError):
        waiters.remove(waiter)
