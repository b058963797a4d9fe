"""One run: real threads, of which only one is ever allowed to go on.

There is no scheduler thread. Each thread sleeps on its own lock, its `turn`, and the thread that is
running decides who is next. A preemption of thread A in favour of thread B goes like this:

1. The tracer calls `step` on A, before an instruction that can touch shared state.
2. `step` finds that point in the schedule, so A gives way, and `_hand_over` releases B's `turn`.
3. A sleeps on its own `turn`, still inside the trace function, until no other strand can run.

A thread that would block calls `wait`, which hands over in the same way. If no strand can run, the
simulated clock jumps to the nearest timeout. If there is none, that is a deadlock.
"""

import asyncio
import itertools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from pyllama._support.system.fork import at_fork
from pyllama.testing.exploration import stalls
from pyllama.testing.exploration.effects import Effects
from pyllama.testing.exploration.identities import Identities
from pyllama.testing.exploration.schedule import Decision, Point, Schedule
from pyllama.testing.exploration.steps import WHOLE, Access, Kind, Site, Step
from pyllama.testing.exploration.strands import Strand, ThreadStrand
from pyllama.testing.exploration.tracer import Tracer

MAX_STEPS = 1_000_000
# A run with more sleeps and expired waits than this is polling for something that will not happen.
MAX_TIMEOUTS = 3_000
# A strand that keeps coming to one site may be waiting in a loop for another. So it lets the others
# run each time that it has made this many visits.
_VISITS_BEFORE_YIELDING = 200
# A strand that polls could always poll once more before another's step, and the search would never
# end. So after this many sleeps in a row, it no longer counts as able to take that step's place.
_SLEEPS_IN_A_ROW = 3

_real_join, _real_monotonic = threading.Thread.join, time.monotonic


class Abandoned(BaseException):
    """Unwinds the threads of a run that cannot end, so that they release their locks."""


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], Abandoned))


for _name in "concurrent.futures", "asyncio", "pyllama.engine":  # They log whatever ends a thread.
    logging.getLogger(_name).addFilter(_is_news)


class Taken(NamedTuple):
    """A decision that took effect, just before the step `index`."""

    index: int  # type: ignore[assignment]
    decision: Decision
    who: str
    site: Site


class Loop(Protocol):
    def run_once(self) -> None: ...
    def name_of(self, task: "asyncio.Task[object]") -> str: ...
    def collect(self) -> None: ...
    def hand_back(self) -> None: ...
    def report_unseen_errors(self) -> None: ...
    def waiting_tasks(self) -> list[tuple[str, Site]]: ...


class _Current(threading.local):
    run: "Run | None" = None
    thread: ThreadStrand


current = _Current()
at_fork(after_in_child=lambda: setattr(current, "run", None))  # A child has no other threads.


def active_run() -> "Run | None":
    """The run that schedules this thread, or None if the thread should really block."""
    run = current.run
    return run if run and not run.over and not current.thread.tracer.paused else None


class Run:
    """One run under one schedule. Its first strand is the thread that called `explore`.

    `on_globals` is called with the globals of each traced function, to patch the locks there.
    """

    def __init__(
        self,
        schedule: Schedule,
        on_globals: Callable[[object], None],
        outside: stalls.OutsideThreads,
    ) -> None:
        self.schedule, self._on_globals, self._outside = schedule, on_globals, outside
        self.steps: list[Step] = []
        self.taken: list[Taken] = []
        self.options: list[Decision] = []  # those that `chooses` declined after the last `taken`
        self.errors: list[tuple[str, BaseException]] = []
        self.stuck = ""  # if the run cannot end, the reason
        self.is_uncontrolled = False  # whether that is no fault of the code under test
        self.waiting: list[tuple[str, str, Site]] = []  # who then waited for what, and where
        self.unread: dict[int, tuple[str, BaseException]] = {}  # the errors in futures, by id
        self.expired_at = -math.inf  # when a timer last came early
        self.early_errors: list[tuple[str, BaseException]] = []  # those within a minute of that
        self.state = ""  # as a failed check saw it
        self.clock = 0.0  # simulated seconds since the run began
        self.began = _real_monotonic()
        self.recording = self.over = False
        self.identity = Identities()
        self.effects = Effects(self.identity)
        self.strands: list[Strand] = []
        self.loops: dict[object, Loop] = {}
        self.tickets = itertools.count(1)
        self.numbers = itertools.count(1)  # for the names of the user's functions, and of tasks
        self._pending = list(schedule)
        self._runnable: frozenset[int] | None = None  # None if it may have changed
        self._next: Strand | None = None
        self._settling: Strand | None = None  # It goes after any strand that is preempted.
        self._ended: ThreadStrand | None = None
        self._timeouts = self._progress = 0
        # Python 3.12 reports instructions only if some frame has asked before tracing starts.
        # This one never runs, since 3.12 can crash in an untraced frame that asks.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
        self._running: Strand = self._add_thread(threading.current_thread(), "the test")
        current.run, current.thread = self, self._running.thread

    @property
    def decisions(self) -> Schedule:
        """Those that took effect, which may be fewer than the schedule has."""
        return tuple(each.decision for each in self.taken)

    def is_recording(self) -> bool:
        return self.recording and current.run is self and not self.over

    def now(self) -> float:
        # Two readings always differ, since code that times itself may divide by the difference.
        current.thread.clock = self.clock = self.clock + 1e-6
        return self.began + self.clock

    def add(self, strand: Strand) -> None:
        strand.number, strand.ticket = len(self.strands), next(self.tickets)
        self.strands.append(strand)

    def start(self, real: threading.Thread) -> None:
        """Put a thread that is about to start under the scheduler."""
        thread, body = self._add_thread(real, real.name), real.run
        started = Access(("started", thread.number), WHOLE, Kind.RELEASE)
        self.synchronize(started)

        def run() -> None:
            del real.run  # This closure and the thread refer to each other.
            current.run, current.thread = self, thread
            try:
                self._wait_for_turn(thread)
                if not self.over:
                    self._take_step()
                    self.synchronize(started._replace(kind=Kind.ACQUIRE))
                    sys.settrace(thread.tracer)
                body()
            except Abandoned:
                pass
            except BaseException as error:
                if self.over and not self.stuck:
                    raise
                self.fail(thread.name, error)
            finally:
                sys.settrace(None)
                if not self.over:
                    ended = Access(("ended", thread.number), WHOLE, Kind.RELEASE)
                    self.synchronize(ended, Access(self.identity(real), WHOLE, Kind.WRITE))
                    self.identity.release_unused()
                current.run, thread.done = None, True
                if not self.over:
                    self._ended = thread
                    self._hand_over()

        real.run = run  # type: ignore[method-assign]

    def fail(self, who: str, error: BaseException) -> None:
        if not self.stuck:
            self.errors.append((who, error))
            if self.clock < self.expired_at + 60:
                self.early_errors.append((who, error))

    def step(self, site: Site) -> None:
        """Called before each step. Returns when the strand may take it."""
        strand = current.thread.active
        self.identity.release_unused()
        strand.site = site
        if strand.visits[site.name] % _VISITS_BEFORE_YIELDING == _VISITS_BEFORE_YIELDING - 1:
            self.give_way(strand, _SLEEPS_IN_A_ROW)
            self._switch()
        self._take_step()

    def touch(self, *accesses: Access) -> None:
        """Add to what the current step does."""
        if self.recording and self.steps:
            self.steps[-1].accesses += accesses

    def synchronize(self, *accesses: Access) -> None:
        """The same, for accesses that may let a strand go on or stop it."""
        self.touch(*accesses)
        self._runnable = None

    def wait(self, ready: Callable[[], object], timeout: float, what: str) -> Strand:
        """Let others run until `ready`. The timeout passes only when nothing else can happen.

        Returns the strand that was chosen, which in an idle event loop may be one of its callbacks.
        """
        strand = current.thread.active
        self.identity.release_unused()
        strand.ready, strand.deadline, strand.waits_for = ready, self.clock + timeout, what
        try:
            self._switch()
            self._take_step()
        finally:
            strand.ready, strand.deadline = None, math.inf
        current.thread.clock, self._runnable = self.clock, None
        return self._running

    def sleep(self, seconds: float) -> None:
        thread = current.thread
        thread.clock += seconds
        self.clock = max(self.clock, thread.clock)
        self._count_timeout()
        self.give_way(thread.active, 1)
        self._switch()
        self._take_step()

    def settle(self, let_others_go: Callable[[], object]) -> None:
        """The workers have ended. What they left behind may still race, so record that too."""
        self._settling = current.thread
        self.give_way(current.thread)
        let_others_go()
        self._settling, self.recording = None, False

    def give_way(self, strand: Strand, sleeps: int = 0) -> None:
        """From the next switch on, let every other strand go first."""
        strand.gave_way = next(self.tickets)
        strand.sleeps += sleeps

    def chooses(self, action: int, site: Site, who: str) -> bool:
        """Whether the schedule has `action` here. If not, the search may try it in a later run."""
        thread, name = current.thread, str(action)
        thread.visits[name] += 1
        decision = Decision(Point(thread.number, "", thread.visits[name]), action)
        if is_chosen := decision in self._pending:
            self._take(decision, who, site)
        else:
            self.options.append(decision)
        return is_chosen

    def abandon(self, why: str, is_uncontrolled: bool = False) -> None:
        if not self.over:
            for loop in self.loops.values():
                loop.report_unseen_errors()  # A task that has died is often why others wait.
                self.waiting += ((who, "waits at", site) for who, site in loop.waiting_tasks())
            for each in self.strands[1:]:
                if each.ready and each.waits_for:
                    site = stalls.where_is(each.thread.real)
                    self.waiting.append((each.name, f"waits for {each.waits_for}", site))
            self.stuck, self.is_uncontrolled = why, is_uncontrolled
            self.finish()

    def finish(self) -> None:
        """Let the threads that are left go on by themselves."""
        if not self.over:
            for loop in self.loops.values():
                loop.hand_back()
            self.over = True
            for strand in self.strands:
                if isinstance(strand, ThreadStrand) and strand.turn.locked():
                    strand.turn.release()

    def runnable(self) -> list[Strand]:
        for loop in self.loops.values():
            loop.collect()
        return [strand for strand in self.strands if strand.can_run(self.clock)]

    def _add_thread(self, real: threading.Thread, name: str) -> ThreadStrand:
        self.add(thread := ThreadStrand(real, name, Tracer(self, self._on_globals)))
        thread.clock = self.clock
        return thread

    def _take_step(self) -> None:
        """Carry out any preemption of the running strand's next step, and then record that step."""
        self._progress += 1
        if not self.recording or self.over:
            return
        while self._pending and self._is_preempted(self._running):
            self._switch()
        for loop in self.loops.values():
            loop.collect()
        strand, steps = self._running, self.steps
        if self._runnable is None:
            willing = (each for each in self.runnable() if each.sleeps < _SLEEPS_IN_A_ROW)
            self._runnable = frozenset(it.number for it in willing if it is not self._settling)
        site, runnable = strand.site, self._runnable
        if steps and steps[-1].strand != strand.number:
            self.strands[steps[-1].strand].sleeps, self._runnable = 0, None
        strand.visits[site.name] = visit = strand.visits[site.name] + 1
        numbers = strand.number, strand.thread.number
        steps.append(Step(*numbers, strand.name, site, visit, runnable, strand.callback, []))
        if len(steps) > MAX_STEPS:
            # If the default order does not end either, the code may simply be too long.
            why = f"no end after {MAX_STEPS:,} steps; a thread may be looping for ever"
            self.abandon(why, is_uncontrolled=not self.taken)
            raise Abandoned

    def _is_preempted(self, strand: Strand) -> bool:
        point = strand.number, strand.site.name, strand.visits[strand.site.name] + 1
        for decision in self._pending:
            if decision.point == point:
                self._take(decision, strand.name, strand.site)
                self.give_way(strand)
                if self._settling:
                    self.give_way(self._settling)
                self._next = {each.number: each for each in self.runnable()}.get(decision.action)
                return True
        return False

    def _take(self, decision: Decision, who: str, site: Site) -> None:
        self._pending.remove(decision)
        self.taken.append(Taken(len(self.steps), decision, who, site))
        self.options.clear()

    def _switch(self) -> None:
        if not self.over and self._hand_over():
            self._wait_for_turn(current.thread)
        if self.stuck:
            raise Abandoned

    def _hand_over(self) -> bool:
        """Choose the next strand, and wake its thread. Returns False if that is this thread."""
        runnable = self.runnable() or self._pass_time()
        if self.over:
            return False
        chosen = self._next or min(runnable, key=lambda each: (each.gave_way, each.ticket))
        self._running, self._next, self._runnable, chosen.gave_way = chosen, None, None, 0
        if chosen.thread is current.thread:
            return False
        chosen.thread.turn.release()
        return True

    def _pass_time(self) -> list[Strand]:
        """No strand can run, so move the clock to the nearest timeout."""
        soonest = min(each.deadline for each in self.strands)
        self._look_for_outside_threads(is_deadlock=soonest == math.inf)
        if soonest == math.inf:
            self.abandon("deadlock: nothing can go on")
            return []
        self.clock = max(self.clock, soonest)
        self._count_timeout()
        return self.runnable()

    def _count_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts > MAX_TIMEOUTS:
            if any(self.clock + 1 < each.deadline < math.inf for each in self.strands):
                why = f"a thread has polled {MAX_TIMEOUTS:,} times during one timeout; poll less"
                self.abandon(why, is_uncontrolled=True)
            self.abandon(f"deadlock: the threads still wait after {MAX_TIMEOUTS:,} timeouts")

    def _look_for_outside_threads(self, is_deadlock: bool) -> None:
        ours = [each.thread.real for each in self.strands]
        if names := self._outside.wakes(ours, self.runnable, is_deadlock):
            self.abandon(self._outside.blame(names), is_uncontrolled=True)

    def _wait_for_turn(self, thread: ThreadStrand) -> None:
        # The test's own thread wakes up now and then, to see if the others still take steps.
        if thread.number:
            thread.turn.acquire()
        elif not stalls.comes_true(
            lambda at_most: thread.turn.acquire(True, at_most), lambda: self._progress
        ):
            self.abandon(
                f"{self._running.name} is blocked where the explorer cannot see  "
                f"{stalls.where_is(self._running.thread.real)}\n"
                "Have setup make any lock, queue or pool, and put a fake in place of a socket",
                is_uncontrolled=True,
            )
        # A thread hands over as its function returns, but Python clears its thread-local storage
        # later. Only then can its objects be reclaimed, and that moment must not be left to chance.
        if not self.over and (ended := self._ended):
            self._ended = None
            _real_join(ended.real)
