"""Decides which of a thread's calls are traced. Imports and library code are not."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from pyllama.testing.exploration import values
from pyllama.testing.exploration.frames import Scheduler, TracedFrame
from pyllama.testing.exploration.steps import Site

# asyncio's locks and queues take no lock of a thread, which would tell us that they were used. So
# we note what their code touches, though no thread is preempted in it.
_WATCHED = {
    f"asyncio.{name}" for name in ("locks", "queues", "timeouts", "taskgroups", "tasks", "futures")
}
# Their `run` methods call what a thread or a pool was given, which may be a native function.
_CALLING = "threading", "concurrent.futures.thread"
_JOB = Site("job")


class Tracer:
    """The trace function of one thread. `on_globals` is given the globals of each traced call."""

    def __init__(self, scheduler: Scheduler, on_globals: Callable[[object], None]) -> None:
        self._scheduler, self._on_globals = scheduler, on_globals
        self.paused = 0
        """Above 0, the thread takes no steps and really blocks. That is so during an import, for
        example, when it holds locks that the scheduler does not see."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.paused:
            return None
        if frame.f_code.co_name == "_find_and_load":
            self.paused += 1
            return self._trace_import
        module = frame.f_globals.get("__name__")
        is_job = module in _CALLING and frame.f_code.co_name == "run"
        if is_job and self._scheduler.is_recording():
            self._scheduler.step(_JOB)
        if is_job or module in _WATCHED:
            return self._follow(frame, takes_steps=False)
        if values.is_library(module):
            caller = frame.f_back and frame.f_back.f_trace
            if type(caller) is TracedFrame and caller.is_calling(frame):
                frame.f_trace_lines = False
                return caller.take_result
            return None
        self.paused += 1
        self._on_globals(frame.f_globals)
        self.paused -= 1
        return self._follow(frame, takes_steps=True)

    def _follow(self, frame: FrameType, takes_steps: bool) -> TracedFrame:
        traced = frame.f_trace  # A generator that goes on has its stack from before.
        if type(traced) is not TracedFrame or traced.scheduler is not self._scheduler:
            traced = TracedFrame(self._scheduler, frame.f_code, takes_steps)
        traced.enter(frame)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = traced, False, True
        return traced

    def _trace_import(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.paused -= event == "return"
        return self._trace_import
