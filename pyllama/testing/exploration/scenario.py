"""One run of the user's functions: `setup`, then the workers together, and then `check`.

With only plain functions, `setup` and `check` run on the thread that called `explore`. If any is
async, they run on the thread of the event loop, as they would in a program, so that its tasks own
what `setup` makes. The calling thread then only watches for a run that is blocked.
"""

import asyncio
import contextlib
import functools
import inspect
import math
import re
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from pyllama.testing.exploration.event_loop import THE_LOOP, ScheduledLoop, awaiting
from pyllama.testing.exploration.patches import Patches
from pyllama.testing.exploration.report import describe
from pyllama.testing.exploration.schedule import CANCEL, Schedule
from pyllama.testing.exploration.scheduler import Abandoned, Run, current
from pyllama.testing.exploration.stalls import OutsideThreads, innermost_site

Function = Callable[..., Any]

_IDLE_SECONDS = 15  # anyio keeps a thread for 10


def check_is_function(function: object) -> None:
    """Refuse a generator function too. Its body would not run, and so everything would pass."""
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r:.80}; give each by itself")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"calling {function!r:.80} would not run it; loop over it in a function")


def check_outcome(outcome: object) -> None:
    __tracebackhide__ = True
    if isinstance(outcome, bool | np.bool_) and not outcome:
        raise AssertionError("check returned False")


class _FoundAsync(BaseException):
    """A plain function has turned out to need an event loop, as `lambda it: it.generate()` does.

    Only calling it can tell. The run is given up, and begins again with the function on the loop.
    """


class Scenario:
    def __init__(
        self, setup: Function, workers: Sequence[Function], check: Function | None
    ) -> None:
        self._setup, self._workers, self._check = setup, workers, check
        self.functions = [setup, *workers, *filter(None, [check])]
        for function in self.functions:
            check_is_function(function)
        self._async = list(filter(inspect.iscoroutinefunction, self.functions))
        self._outside = OutsideThreads()
        self._misuse: BaseException | None = None  # from another thread, for `explore` to raise

    def run(self, patches: Patches, schedule: Schedule) -> Run:
        __tracebackhide__ = True
        known_async = len(self._async)
        run = Run(schedule, patches.patch_reachable, self._outside)
        try:
            if self._async:
                thread = threading.Thread(None, self._run_with_loop, THE_LOOP, [run], daemon=True)
                thread.start()
                thread.join()
            else:
                self._run_with_threads(run)
        except (Abandoned, _FoundAsync):
            pass
        except KeyboardInterrupt:
            run.abandon("interrupted")
            raise
        finally:
            run.finish()
            run.identity.release_all()
            current.run = None
        if run.stuck and not run.is_uncontrolled:
            for each in {strand.thread.real for strand in run.strands[1:]}:
                each.join(1)  # so that they have released their locks before the next run
        if self._misuse:
            raise self._misuse
        if len(self._async) > known_async:
            return self.run(patches, schedule)
        _excuse(run)
        names, self._outside.passed_over = self._outside.passed_over, ""
        if names and (run.errors or run.stuck) and not run.is_uncontrolled:
            self._outside.is_patient = True
            run = self.run(patches, schedule)
            self._outside.is_patient = False
            if not (run.errors or run.stuck):  # The thread has done its part in the meantime.
                run.stuck, run.is_uncontrolled = self._outside.blame(names), True
        return run

    def _run_with_threads(self, run: Run) -> None:
        __tracebackhide__ = True
        state = self._call_plain(self._setup)
        has_ended = self._start(run, state, None)
        run.recording = True
        run.wait(has_ended, math.inf, "")
        run.settle(lambda: run.sleep(0))
        self._run_check(run, state, self._call_plain)
        del state
        _wind_down(run)

    def _run_with_loop(self, run: Run) -> None:
        with (
            contextlib.suppress(_FoundAsync),
            asyncio.Runner(loop_factory=asyncio.SelectorEventLoop, debug=False) as runner,
        ):
            asyncio.set_event_loop(real := runner.get_loop())
            loop = ScheduledLoop(run, real)

            def call(function: Function, *arguments: object) -> object:
                if function not in self._async:
                    return self._call_plain(function, *arguments)
                name = "setup" if function is self._setup else "the check"
                return real.run_until_complete(
                    loop.start(self._call_on_loop(function, *arguments), name)
                )

            try:
                state = call(self._setup)
            except Exception as error:
                self._misuse = error
                return
            has_ended = self._start(run, state, loop)
            run.recording = True
            loop.run_until(has_ended)
            run.settle(lambda: loop.run_until(lambda: True))
            loop.report_unseen_errors()
            self._run_check(run, state, call)
            del state
        _wind_down(run)

    def _start(self, run: Run, state: object, loop: ScheduledLoop | None) -> Callable[[], bool]:
        """Start the workers. The result says whether they have all ended."""
        tasks, threads = [], []
        for function in self._workers:
            name = f"{next(run.numbers)} ({getattr(function, '__name__', 'function')})"
            if loop and function in self._async:
                tasks.append(loop.start(self._work(run, loop, function, state), f"task {name}"))
            else:
                work = functools.partial(self._work_on_thread, run, function, state)
                threading.Thread(target=work, name=f"thread {name}", daemon=True).start()
                threads.append(run.strands[-1].thread)
        return lambda: all(it.done for it in threads) and all(it.done() for it in tasks)

    def _work_on_thread(self, run: Run, function: Function, state: object) -> None:
        try:
            result = self._call_plain(function, state)
        except _FoundAsync:
            return run.abandon("a function is async")
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            self._misuse = TypeError(f"{function!r:.80} returned a generator; loop over it there")

    async def _work(self, run: Run, loop: ScheduledLoop, function: Function, state: object) -> None:
        task = asyncio.current_task()
        assert task
        try:
            await self._call_on_loop(function, state)
        except BaseException as error:
            # One worker may cancel another. But a cancellation that was meant for some other task
            # must not end this one.
            if not (isinstance(error, asyncio.CancelledError) and task.cancelling()):
                run.fail(loop.names[task], error)

    def _call_plain(self, function: Function, *arguments: object) -> object:
        __tracebackhide__ = True
        try:
            result = function(*arguments)
        except RuntimeError as error:
            # A constructor may start a task, and a lambda may call `asyncio.gather`.
            may_need_loop = (
                function is self._setup or getattr(function, "__name__", "") == "<lambda>"
            )
            if not (may_need_loop and re.search("no (running|current) event loop", str(error))):
                raise
        else:
            if not self._is_to_await(function, result):
                return result
            if inspect.iscoroutine(result):
                result.close()
        self._async.append(function)
        raise _FoundAsync

    async def _call_on_loop(self, function: Function, *arguments: object) -> object:
        result = function(*arguments)
        return await result if self._is_to_await(function, result) else result

    def _is_to_await(self, function: Function, result: object) -> TypeGuard[Awaitable[object]]:
        # The state may have an `__await__` of its own, and a completion runs with none.
        if function is self._setup or type(result).__module__.startswith("pyllama."):
            return inspect.iscoroutine(result)
        return inspect.isawaitable(result)

    def _run_check(self, run: Run, state: object, call: Function) -> None:
        __tracebackhide__ = True
        try:
            if self._check and not run.errors:
                check_outcome(call(self._check, state))
        except (Abandoned, _FoundAsync, KeyboardInterrupt):
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`
            run.fail("the check", error)
            run.state = describe(state)


class Cancelling(Scenario):
    """Its one worker is cancelled after any callback of the loop, and the check follows at once."""

    def __init__(self, setup: Function, call: Function, check: Function | None) -> None:
        super().__init__(setup, [call], check=None)
        check_is_function(check or call)
        self.functions.append(check or call)
        self._async.append(call)
        self._afterwards = check

    async def _work(self, run: Run, loop: ScheduledLoop, function: Function, state: object) -> None:
        async def call() -> None:
            if inspect.isawaitable(result := function(state)):
                await result
            else:
                self._misuse = TypeError(f"{function!r:.80} is not async, and so has no await")

        def offer_to_cancel() -> None:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_SUSPENDED and run.chooses(
                CANCEL, awaiting(task), "the call"
            ):
                loop.after_callback = None
                task.cancel()

        task, this_task = asyncio.create_task(coroutine := call()), asyncio.current_task()
        assert this_task
        loop.names[task], loop.names[this_task] = "the call", "the check"
        loop.after_callback = offer_to_cancel
        await asyncio.wait([task])
        loop.after_callback = None
        try:
            # The task keeps its exception until the check is over, as a program might. What only
            # the frames of that exception refer to is therefore not dropped.
            if not (task.cancelled() and task.cancelling()):
                task.result()
        except BaseException as error:
            return run.fail("the call", error)
        try:
            outcome = (self._afterwards or function)(state)
            outcome = await outcome if inspect.isawaitable(outcome) else outcome
            check_outcome(self._afterwards and outcome)
        except BaseException as error:
            run.fail("the check", error)
            run.state = describe(state)


def _wind_down(run: Run) -> None:
    """Let the threads end that the check has stopped, and those that end when they are idle.

    A library's idle thread would otherwise serve the next run, which could not schedule it.
    """
    run.identity.release_all()
    run.errors += run.unread.values()
    run.sleep(0)
    known = len(run.errors)
    run.sleep(_IDLE_SECONDS)
    del run.errors[known:]  # Those come from timers, which a real test would not have waited for.


def _excuse(run: Run) -> None:
    """Take back a failure that is the explorer's doing."""
    if any("is bound to a different event loop" in str(error) for _, error in run.errors):
        why = "each run has a new event loop; have setup make asyncio's locks and queues"
        run.stuck, run.is_uncontrolled = why, True
    # If the code did not expect a timeout that came early, then that was only a guard against a
    # hang. Others may now wait for the worker that it has ended.
    if run.early_errors and not run.is_uncontrolled:
        faults = [it for it in run.errors if not (it in run.early_errors and _is_timeout(it[1]))]
        if len(faults) < len(run.errors):
            run.errors, run.stuck = faults, ""


def _is_timeout(error: BaseException) -> bool:
    """Whether it is a timeout, or is raised in place of one."""
    causes = [*getattr(error, "exceptions", ()), *filter(None, [error.__cause__])]
    if (handled := error.__context__) and handled.__traceback__:
        frames = list(traceback.walk_tb(error.__traceback__))
        handler = handled.__traceback__.tb_frame.f_code.co_qualname
        if innermost_site(reversed(frames)).name == handler:
            causes.append(handled)
    return isinstance(error, TimeoutError) or any(map(_is_timeout, causes))
