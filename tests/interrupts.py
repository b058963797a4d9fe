"""A Ctrl-C at each point in turn where Python runs signal handlers."""

import itertools

from pyllama.testing.interrupts import interrupted_at


def each_interrupt(action):
    """Interrupt `action` ever later, and yield each exception, kept alive as a REPL keeps it."""
    for point in itertools.count():
        reached, kept = interrupted_at(point, action)
        if not reached:
            assert point > 1, "it was never interrupted"
            return
        yield kept
