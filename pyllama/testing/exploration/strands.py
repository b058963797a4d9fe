"""What the scheduler chooses among. A *strand* is a series of steps that keep their order.

Each thread is a strand. So are the callbacks that one task or thread gives an event loop, which
`event_loop.py` explains. Those run on the loop's thread, which then has several strands.
"""

import _thread
import math
import threading
from collections import Counter
from collections.abc import Callable

from pyllama.testing.exploration.steps import Site
from pyllama.testing.exploration.tracer import Tracer

_real_lock = _thread.allocate_lock


class Strand:
    thread: "ThreadStrand"
    number: int

    def __init__(self, name: str, site: Site) -> None:
        self.name = name
        self.site = site  # of its latest step
        self.callback: int | None = None  # as in `Step`
        self.visits: Counter[str] = Counter()
        # By default, the strands go in order of their tickets. But one that has been preempted or
        # has slept goes after all others, and those go in the order in which they gave way.
        self.ticket = self.gave_way = 0
        self.sleeps = 0  # how many times it has slept since another strand took a step
        self.ready: Callable[[], object] | None = None  # While it waits, this says if it can go on.
        self.deadline = math.inf
        self.waits_for = ""

    def can_run(self, now: float) -> bool:
        is_active = self.thread.active is self and not self.thread.done
        return is_active and bool(not self.ready or self.deadline <= now or self.ready())


class ThreadStrand(Strand):
    def __init__(self, real: threading.Thread, name: str, tracer: Tracer) -> None:
        super().__init__(name, Site("start"))
        self.thread, self.real, self.tracer = self, real, tracer
        self.active: Strand = self  # the strand whose code the thread is in
        self.turn = _real_lock()  # The thread sleeps on this until one of its strands is chosen.
        self.turn.acquire()
        self.done = False
        self.clock = 0.0  # the simulated time that it last saw, from which its sleeps count
