"""Interrupting the main thread with a real signal, as Ctrl-C does."""

import signal
import sys
from collections.abc import Callable


class Interrupt(KeyboardInterrupt):
    """A Ctrl-C that the workload caused."""


def allow_dropped_interrupts() -> None:
    """Python drops an interrupt that lands in a finalizer. Keep `stress` from reporting that."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda raised: isinstance(raised.exc_value, Interrupt) or report(raised)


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
