"""Work for the child's main thread, which alone runs signal handlers."""

import queue
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

_jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]] | int] = queue.SimpleQueue()


class Interrupt(KeyboardInterrupt):
    """A Ctrl-C that the harness caused. Python drops one in a finalizer, which is not a fault."""


def on_main_thread(job: Callable[[], object]) -> None:
    """Have the main thread do `job`, and wait until it has."""
    done: Future[None] = Future()
    _jobs.put((job, done))
    done.result()


def serve(workers: int) -> Iterator[int]:
    """Do jobs until all `workers` have called `leave`, and yield each one's number as it does."""
    for _ in range(workers):
        while not isinstance(message := _jobs.get(), int):
            job, done = message
            done.set_result(job())
        yield message


def leave(worker: int) -> None:
    _jobs.put(worker)


def until_interrupted(action: Callable[[], object], seconds: float) -> Interrupt:
    """Repeat `action` on the main thread until a real signal has raised in it."""
    raised: list[Interrupt] = []

    def handler(*_: object) -> None:
        raised.append(Interrupt())
        raise raised[0]

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        _repeat(action, raised)
    except Interrupt:
        pass
    signal.signal(signal.SIGALRM, previous)
    return raised[0]


def _repeat(action: Callable[[], object], raised: list[Interrupt]) -> None:
    while not raised:
        action()
