"""Runs an asyncio event loop under the scheduler, one callback at a time.

A task's step from one `await` to the next is a callback of its loop. asyncio runs the callbacks in
the order in which they came, but that order changes with every small delay. So the scheduler may
choose, within one rule that programs do count on: what one task or thread has scheduled stays in
order. After `create_task(work())` and `await sleep(0)`, `work` has begun.

Each task and thread therefore has a `CallbackStrand` for what it schedules. `ScheduledLoop.collect`
moves new callbacks there from the loop's own lists, and `run_once` replaces the loop's iteration.
"""

# ruff: noqa: SLF001 (asyncio has no public way to choose among its callbacks)

import asyncio
import bisect
import heapq
import math
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from pyllama.testing.deferred import awaiting_frames
from pyllama.testing.exploration.schedule import EXPIRE
from pyllama.testing.exploration.scheduler import Abandoned, Run, active_run, current
from pyllama.testing.exploration.stalls import innermost_site
from pyllama.testing.exploration.steps import WHOLE, Access, Kind, Site
from pyllama.testing.exploration.strands import Strand

# A thread's work may outlast any timer up to this many seconds. Longer ones are taken for guards
# against a hang, and pass only when nothing else can happen.
LONGEST_WORK = 600.0
_MAX_EARLY_TIMERS = 3  # in one run, or a task that polls would make the search endless
_SAME_TIME = 2e-4  # timers that are due within so many seconds may go in any order
_CALLBACKS_BEFORE_YIELDING = 20  # since `while not done: await sleep(0)` never blocks
_CALLBACK = Site("callback")
THE_LOOP = "the event loop"

_real_run_once = asyncio.BaseEventLoop._run_once  # type: ignore[attr-defined]
_real_call_soon = asyncio.BaseEventLoop.call_soon
_real_exception_handler = asyncio.BaseEventLoop.default_exception_handler


def _never() -> bool:
    return False


class CallbackStrand(Strand):
    def __init__(self, loop: "ScheduledLoop", is_of_thread: bool) -> None:
        super().__init__(THE_LOOP, _CALLBACK)
        self.loop, self.thread, self.is_of_thread = loop, current.thread, is_of_thread
        self.handles: deque[tuple[int, Any]] = deque()  # each with its ticket

    def can_run(self, now: float) -> bool:
        if self.loop.idle_thread and self.handles:
            self.thread, self.ticket = self.loop.idle_thread, self.handles[0][0]
            return True
        return super().can_run(now)


class _Timer(NamedTuple):
    due: float  # on the run's clock
    ticket: int
    handle: Any
    strand: CallbackStrand


class ScheduledLoop:
    def __init__(self, run: Run, real: Any) -> None:
        self._run, self._real = run, real
        self.idle_thread: Any = None  # the loop's thread, while it waits for a callback
        self._stop_when: Callable[[], object] = _never
        self.after_callback: Callable[[], object] | None = None
        self.names = weakref.WeakKeyDictionary[asyncio.Task[Any], str]()
        self._strands = weakref.WeakKeyDictionary[Any, CallbackStrand]()  # by task or thread
        self._all_strands: list[CallbackStrand] = []
        self._timers: list[_Timer] = []
        self._offered: set[int] = set()  # the tickets of timers that the search was told of
        self._task: asyncio.Task[Any] | None = None  # whose callback is running
        run.loops[real] = self

    def start(self, coroutine: Coroutine[Any, Any, object], name: str) -> "asyncio.Task[object]":
        """Make a task that may begin before or after those that are there."""
        self.collect()
        task: asyncio.Task[object] = self._real.create_task(coroutine)
        self.names[task] = name
        self.collect(origin=task)
        return task

    def run_until(self, condition: Callable[[], object]) -> None:
        self._stop_when = condition
        self._real.run_forever()
        while not condition():  # The code under test has stopped the loop.
            self._real.run_forever()
        self._stop_when = _never

    def report_unseen_errors(self) -> None:
        """asyncio reports them only when a task is dropped, and the code may keep it."""
        for task, name in list(self.names.items()):
            if task._log_traceback and (error := task.exception()):
                self._run.fail(f"{name}, which nobody awaited,", error)

    def collect(self, origin: object = None) -> None:
        """Take the loop's new callbacks and timers, which come from the step that has just run."""
        run, real = self._run, self._real
        while real._ready or real._scheduled:
            strand = self._strand_of(origin)
            if real._ready:
                strand.handles.append((next(run.tickets), handle := real._ready.popleft()))
            else:
                handle = heapq.heappop(real._scheduled)
                handle._scheduled = False
                timer = _Timer(handle.when() - run.began, next(run.tickets), handle, strand)
                bisect.insort(self._timers, timer)
            run.synchronize(Access(run.identity(handle), WHOLE, Kind.RELEASE))
        now = run.clock
        while self._timers and self._timers[0].due <= now + _SAME_TIME:
            due, _, handle, strand = self._timers.pop(0)
            run.clock = max(run.clock, due)
            strand.handles.append((next(run.tickets), handle))
            run.synchronize()

    def hand_back(self) -> None:
        """The run is over, so give the loop what it has yet to run."""
        waiting = sorted(each for strand in self._all_strands for each in strand.handles)
        if not self._real.is_closed():
            self._real._ready.extendleft(handle for _, handle in reversed(waiting))
            for timer in self._timers:
                heapq.heappush(self._real._scheduled, timer.handle)
        self._timers.clear()
        for strand in self._all_strands:
            strand.handles.clear()

    def name_of(self, task: "asyncio.Task[Any]") -> str:
        if task not in self.names:
            function = getattr(task.get_coro(), "__qualname__", "coroutine").rpartition(".")[2]
            self.names[task] = f"task {next(self._run.numbers)} ({function})"
        return self.names[task]

    def run_once(self) -> None:
        run, thread = self._run, current.thread
        self.collect()
        if len(self._real._selector.get_map()) > 1:  # It always has a socket to wake itself.
            why = "an event loop waits for a socket or a subprocess; put a fake in its place"
            run.abandon(why, is_uncontrolled=True)
            raise Abandoned
        self._timers = [timer for timer in self._timers if not timer.handle.cancelled()]
        self._offer_early_timer()
        timeout = self._timers[0].due - run.clock if self._timers else math.inf
        self.idle_thread = thread
        try:
            chosen = run.wait(lambda: self._real._stopping or self._stop_when(), timeout, "")
        finally:
            self.idle_thread = None
        if isinstance(chosen, CallbackStrand) and not run.over:
            self._run_callback(chosen)
        elif self._stop_when():
            self._real.stop()

    def waiting_tasks(self) -> list[tuple[str, Site]]:
        return [(name, awaiting(task)) for task, name in self.names.items() if not task.done()]

    def _strand_of(self, origin: object) -> CallbackStrand:
        active = current.thread.active
        if origin is None and isinstance(active, CallbackStrand) and active.loop is self:
            # What a plain callback schedules comes after the others of its strand. But a thread's
            # next callback can come at any later time, so that holds nothing up.
            if self._task is None and not active.is_of_thread:
                return active
            origin = self._task
        origin = origin or active
        if origin not in self._strands:
            self._run.add(strand := CallbackStrand(self, origin is current.thread))
            self._strands[origin] = strand
            self._all_strands.append(strand)
        return self._strands[origin]

    def _offer_early_timer(self) -> None:
        """Let the search try a run in which the threads are slow, and the timer comes first."""
        run = self._run
        if not (run.recording and self._timers) or self._real._executor_shutdown_called:
            return
        timer = self._timers[0]
        delay = timer.due - run.clock
        early = sum(each.decision.action == EXPIRE for each in run.taken)
        if timer.ticket in self._offered or delay >= LONGEST_WORK or early >= _MAX_EARLY_TIMERS:
            return
        if any(each.thread is not current.thread for each in run.runnable()):
            self._offered.add(timer.ticket)
            if run.chooses(EXPIRE, Site(f"{delay:.3g} s"), THE_LOOP):
                run.clock = run.expired_at = timer.due
                for strand in run.strands:  # The timeouts of threads stay as far away as they were.
                    strand.deadline += delay
                self.collect()

    def _run_callback(self, strand: CallbackStrand) -> None:
        run, thread = self._run, current.thread
        _, handle = strand.handles.popleft()
        task = getattr(handle._callback, "__self__", None)
        self._task = task = task if isinstance(task, asyncio.Task) else None
        strand.name, thread.active = self.name_of(task) if task else THE_LOOP, strand
        if run.recording:
            first = run.steps[-1]
            first.who = strand.name
            first.callback = strand.callback = len(run.steps) - 1
        run.synchronize(Access(run.identity(handle), WHOLE, Kind.ACQUIRE))
        try:
            if task:
                self._touch(task, Kind.READ)  # whether it has been cancelled
            if not handle.cancelled():
                handle._run()
            if self.after_callback and not run.over:
                self.after_callback()
        finally:
            if not run.over:
                if task and task.done():
                    self._touch(task, Kind.WRITE)
                elif task:
                    self._touch(task._fut_waiter, Kind.READ)  # type: ignore[attr-defined]
                self.collect()
            thread.active, self._task = thread, None
            strand.name, strand.site, strand.callback = THE_LOOP, _CALLBACK, None
        if strand.visits[_CALLBACK.name] % _CALLBACKS_BEFORE_YIELDING == 0:
            run.give_way(strand, _CALLBACKS_BEFORE_YIELDING)

    def _touch(self, value: object, kind: Kind) -> None:
        if value is not None and self._run.is_recording():
            self._run.touch(Access(self._run.identity(value), WHOLE, kind))


def awaiting(task: "asyncio.Task[Any]") -> Site:
    """The innermost `await` in traced code at which the task is suspended."""
    frames = [(frame, frame.f_lineno) for frame in awaiting_frames(task.get_coro())]
    return innermost_site(reversed(frames))


def run_once(loop: asyncio.BaseEventLoop) -> None:
    if run := active_run():
        (run.loops.get(loop) or ScheduledLoop(run, loop)).run_once()
        if run.stuck:  # The callback's task has swallowed this exception.
            raise Abandoned
    else:
        _real_run_once(loop)


def call_soon(loop: Any, callback: Any, *args: object, context: Any = None) -> asyncio.Handle:
    """Refuse other threads, as asyncio's debug mode does. A real loop would not wake up."""
    if active_run():
        loop._check_thread()
    return _real_call_soon(loop, callback, *args, context=context)


def exception_handler(loop: asyncio.BaseEventLoop, context: dict[str, Any]) -> None:
    """An exception in a callback, or in a task that nobody awaits, fails the run."""
    run, error, task = current.run, context.get("exception"), context.get("future")
    if run and run.stuck:
        return
    if run and not run.over and error and loop in run.loops:
        if isinstance(task, asyncio.Task):
            return run.fail(f"{run.loops[loop].name_of(task)}, which nobody awaited,", error)
        if "handle" in context:
            return run.fail("a callback of the event loop", error)
    _real_exception_handler(loop, context)
