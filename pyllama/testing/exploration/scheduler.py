"""One run: real threads, of which only one is ever allowed to go on.

There is no scheduler thread. Each thread sleeps on its own lock, `Task.turn`, and the thread that
is running decides who is next. A preemption of thread A in favour of thread B goes like this:

1. `sys.settrace` calls `_step` on A, before an instruction that can touch shared state.
2. `_step` finds that point in the schedule, and gives A the lowest priority.
3. `_hand_over` picks B as the runnable thread with the highest priority, and releases B's `turn`.
4. A sleeps on its own `turn`, still inside the trace function, until some thread picks it again.

A thread that would block calls `Run.wait`, which hands over in the same way. If no thread can run,
the simulated clock jumps to the nearest timeout. If there is none, that is a deadlock.
"""

import _thread
import dis
import inspect
import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pyllama.testing.exploration.schedule import Point, Schedule
from pyllama.testing.interleaving import PATIENCE

MAX_STEPS = 1_000_000
# A run with more sleeps and expired waits than this is polling for something that will not happen.
MAX_TIMEOUTS = 1_000
# A thread can be preempted only on its first few visits to an instruction, which bounds the search.
_PREEMPTIBLE_VISITS = 6
# A thread that keeps coming to one instruction may be waiting in a loop for another thread. So it
# lets the others run each time that it has made this many visits.
_VISITS_BEFORE_YIELDING = 200

# A switch matters only before an instruction that can read or write what another thread sees.
_SHARED = ("_ATTR", "_SUBSCR", "_SLICE", "_GLOBAL", "_DEREF", "_METHOD", "BINARY_OP", "CONTAINS_OP")
_STEPS = {
    code
    for name, code in dis.opmap.items()
    if name.endswith(_SHARED) or name.startswith(("CALL", "BEFORE_WITH", "FOR_ITER"))
}
_UNTRACED = {*sys.stdlib_module_names, "_pytest", "pluggy", "numpy", "jinja2", "cffi"}
_real_join, _real_monotonic = threading.Thread.join, time.monotonic


def is_library(module: object) -> bool:
    """Whether the code of the module with this name is not traced, and so runs as one step."""
    return str(module).partition(".")[0] in _UNTRACED or str(module).startswith(__package__)


class Abandoned(BaseException):
    """Unwinds the threads of a run that cannot end, so that they release their locks."""


class Step(NamedTuple):
    thread: "Task"
    code: CodeType
    line: int


class Task:
    """A thread under the scheduler."""

    def __init__(self, number: int, name: str, priority: float) -> None:
        self.number, self.name, self.priority = number, name, priority
        self.thread = threading.current_thread()
        self.turn = _thread.allocate_lock()
        self.turn.acquire()
        self.ready: Callable[[], object] | None = None  # While it waits, this says if it can go on.
        self.deadline = math.inf
        self.waits_for = ""
        self.done = False
        # Above 0, the thread is never switched away from. That is so during an import, for example,
        # when it holds locks that the scheduler does not see.
        self.atomic = 0
        self.visits: Counter[tuple[CodeType, int]] = Counter()


class _Current(threading.local):
    run: "Run | None" = None
    task: Task


current = _Current()


class Run:
    """One run under one schedule. `tasks[0]` is the thread that called `explore`.

    `on_new_globals` is called with the globals of each traced function, to patch the locks there.
    """

    def __init__(self, schedule: Schedule, on_new_globals: Callable[[object], None]) -> None:
        self.schedule, self._on_new_globals = schedule, on_new_globals
        self.steps: list[Step] = []
        self.points: list[Point] = []  # where it could have been preempted, since it last was
        self.preempted: list[int] = []  # the indices in `steps` at which it was preempted
        self.stuck = ""  # if the run cannot end, the reason
        self.errors: list[tuple[Task, BaseException]] = []
        self.waited = 0.0  # simulated seconds since the run began
        self.exploring = self.over = False
        self.tasks = [main := Task(0, "the test", -0.5)]
        self._pending = list(schedule.preemptions)
        self._lowest, self._timeouts = -1.0, 0
        self._ended: Task | None = None
        # Python 3.12 reports instructions only if some frame has asked before tracing starts.
        if frame := inspect.currentframe():
            frame.f_trace_opcodes = True
            frame.f_trace_opcodes = False
            del frame
        self._began = _real_monotonic()
        current.run, current.task = self, main

    @property
    def failed(self) -> bool:
        return bool(self.errors or self.stuck)

    def now(self) -> float:
        # Two readings always differ, since code that times itself may divide by the difference.
        self.waited += 1e-6
        return self._began + self.waited

    def add(self, thread: threading.Thread) -> None:
        """Put a thread that is about to start under the scheduler."""
        task, body = Task(len(self.tasks), thread.name, self.schedule.background), thread.run
        task.thread = thread

        def run() -> None:
            task.turn.acquire()
            try:
                del thread.run  # This closure and the thread refer to each other.
                if not self.over:
                    self._join_ended()
                    current.run, current.task = self, task
                    sys.settrace(self._trace_call)
                body()
            except Abandoned:
                pass
            except BaseException as error:
                if self.over and not self.stuck:
                    raise
                self.errors += [] if self.stuck else [(task, error)]
            finally:
                sys.settrace(None)
                current.run, task.done = None, True
                if not self.over:
                    self._ended = task
                    self._hand_over(task)

        thread.run = run  # type: ignore[method-assign]
        self.tasks.append(task)

    def wait(self, ready: Callable[[], object], timeout: float, what: str) -> None:
        """Let others run until `ready`. The timeout passes only when nothing else can happen."""
        task = current.task
        task.ready, task.deadline, task.waits_for = ready, self.waited + timeout, what
        try:
            self._switch(task)
        finally:
            task.ready, task.deadline = None, math.inf

    def sleep(self, seconds: float) -> None:
        self.waited += seconds
        self._count_timeout()
        self._give_way(current.task)

    def finish(self) -> None:
        """Let the threads that are left go on by themselves."""
        if not self.over:
            self.over = True
            for task in self.tasks:
                if task.turn.locked():
                    task.turn.release()

    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        task, module = current.task, frame.f_globals.get("__name__")
        if self.over or task.atomic:
            return None
        if frame.f_code.co_name == "_find_and_load":
            task.atomic += 1
            return self._trace_import
        if is_library(module):
            return None
        task.atomic += 1
        self._on_new_globals(frame.f_globals)
        task.atomic -= 1
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._trace_step, False, True
        return self._trace_step

    def _trace_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        current.task.atomic -= event == "return"
        return self._trace_import

    def _trace_step(self, frame: FrameType, event: str, arg: Any) -> Any:
        # Python 3.12 crashes in a frame that asks for instructions on a thread that is not traced:
        # a generator that goes on elsewhere, or any frame once this function has raised.
        if event == "return":
            frame.f_trace_opcodes = False
        elif event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _STEPS:
            try:
                if current.run is self and self.exploring and not self.over:
                    self._step(current.task, frame)
            except BaseException:
                for outer, _ in traceback.walk_stack(frame):
                    outer.f_trace_opcodes = False
                raise
        return self._trace_step

    def _step(self, task: Task, frame: FrameType) -> None:
        code, offset = frame.f_code, frame.f_lasti
        self.steps.append(Step(task, code, frame.f_lineno or code.co_firstlineno))
        task.visits[code, offset] = visit = task.visits[code, offset] + 1
        point = Point(task.number, f"{code.co_qualname}:{code.co_firstlineno}", offset, visit)
        if len(self.steps) > MAX_STEPS:
            self._abandon(f"no end after {MAX_STEPS:,} steps; a thread may be looping for ever")
        if point in self._pending:
            self._pending.remove(point)
            self.points.clear()
            self.preempted.append(len(self.steps) - 1)
            self._give_way(task)
        elif visit % _VISITS_BEFORE_YIELDING == 0:
            self._give_way(task)
        elif others := [each for each in self._runnable() if each is not task]:
            if visit <= _PREEMPTIBLE_VISITS:
                self.points.append(point)
            if any(each.priority > task.priority for each in others):
                self._switch(task)
        self._check_not_stuck()

    def _runnable(self) -> list[Task]:
        return [
            task
            for task in self.tasks
            if not task.done and (not task.ready or task.deadline <= self.waited or task.ready())
        ]

    def _give_way(self, task: Task) -> None:
        task.priority = self._lowest = self._lowest - 1
        self._switch(task)

    def _switch(self, task: Task) -> None:
        if not self.over and self._hand_over(task):
            self._wait_for_turn(task)
        self._check_not_stuck()

    def _hand_over(self, task: Task) -> bool:
        """Wake the thread that should run next. Returns False if `task` should go on itself."""
        if not (runnable := self._runnable()):
            soonest = min(each.deadline for each in self.tasks if not each.done)
            if soonest == math.inf:
                self._abandon("deadlock: every thread waits")
                return False
            self.waited = soonest
            self._count_timeout()
            runnable = self._runnable()
        following = max(runnable, key=lambda each: each.priority, default=task)
        if following is task or self.over:
            return False
        following.turn.release()
        return True

    def _wait_for_turn(self, task: Task) -> None:
        # The test's own thread wakes up now and then, to see if the others still take steps.
        progress = None
        while not task.turn.acquire(timeout=-1 if task.number else PATIENCE):
            if progress == (progress := len(self.steps)):
                self._abandon(
                    "a thread is stuck in a call that the scheduler cannot see into; "
                    "if that is a lock, make it in setup"
                )
        if not self.over:
            self._join_ended()

    def _join_ended(self) -> None:
        """Wait until the thread that finished last has really ended.

        A thread hands over as its function returns, but Python clears its thread-local storage
        later. Only then can its objects be reclaimed, and that moment must not be left to chance.
        """
        if ended := self._ended:
            self._ended = None
            _real_join(ended.thread)

    def _count_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts > MAX_TIMEOUTS:
            self._abandon(f"deadlock: the threads still wait after {MAX_TIMEOUTS:,} timeouts")

    def _abandon(self, why: str) -> None:
        waiting = [task for task in self.tasks[1:] if task.ready and not task.done]
        self.stuck = "".join([why, *(f"\n  {it.name} waits for {it.waits_for}" for it in waiting)])
        self.finish()

    def _check_not_stuck(self) -> None:
        if self.stuck:
            raise Abandoned
