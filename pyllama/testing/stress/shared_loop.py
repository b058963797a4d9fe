"""The child's one event loop, on which all async operations run.

There is only one because an `asyncio.Lock` or `Queue` belongs to one loop. It runs on the main
thread, which also makes the workload, so its tasks own the thread-bound objects made there.
"""

import asyncio
import gc
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from pyllama.testing.deferred import await_stack, loop_error

Returned = TypeVar("Returned")


class SharedLoop:
    def __init__(self, fail: Callable[[BaseException], object]) -> None:
        self._fail = fail
        self._leaving: list[threading.Thread] = []
        # With a factory, the runner does not make this the thread's default loop. A plain workload
        # may take that one with `get_event_loop()`, and run it on a thread of its own.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._loop.set_exception_handler(lambda _, context: fail(loop_error(context)))

    def run(self, coroutine: Coroutine[Any, Any, Returned]) -> Returned:
        """Run the loop on the main thread until `coroutine` ends."""
        return self._loop.run_until_complete(self._loop.create_task(coroutine, name="main"))

    def call(self, function: Callable[[], Returned]) -> Returned:
        """Call a plain function on the main thread, while the loop is running."""

        async def in_loop() -> Returned:
            return function()

        return self.run(in_loop())

    def run_threads(self, threads: list[threading.Thread], joined: Callable[[int], None]) -> None:
        """Run the loop until each thread has called `leave`. `joined` gets each one's index."""
        for thread in threads:
            thread.start()
        for _ in threads:
            while not self._leaving:
                self._loop.run_forever()
            thread = self._leaving.pop()
            thread.join()
            joined(threads.index(thread))

    def leave(self) -> None:
        """Say that the calling thread is about to end."""

        def stop(thread: threading.Thread) -> None:
            self._leaving.append(thread)
            self._loop.stop()

        self._loop.call_soon_threadsafe(stop, threading.current_thread())

    def run_from_thread(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` as a task with the calling thread's name, and raise what it raises."""
        # `run_coroutine_threadsafe` would lose the traceback of a CancelledError.
        name, ended = threading.current_thread().name, threading.Event()
        tasks: list[asyncio.Task[None]] = []

        def start() -> None:
            tasks.append(self._loop.create_task(coroutine, name=name))
            tasks[0].add_done_callback(lambda _: ended.set())

        self._loop.call_soon_threadsafe(start)
        ended.wait()
        tasks[0].result()

    def close(self) -> None:
        """Cancel the tasks that are left, as `asyncio.run` does, and report any that failed."""
        self._runner.close()
        for error in self._unretrieved_errors():
            self._fail(loop_error({"exception": error, "message": "Nobody awaited this task"}))

    def describe_tasks(self) -> str:
        """Where each task waits, and how any failed that nobody awaited. For any thread."""
        tasks = sorted(asyncio.all_tasks(self._loop), key=asyncio.Task.get_name)
        waiting = [
            f"Task {task.get_name()} (most recent call last):\n{await_stack(task)}"
            for task in tasks
        ]
        failed = [
            f"A task that nobody awaited has failed:\n{''.join(traceback.format_exception(error))}"
            for error in self._unretrieved_errors()
        ]
        return "".join(f"\n{each}" for each in failed + waiting)

    def _unretrieved_errors(self) -> list[BaseException | None]:
        # asyncio reports these only when the task is freed, and a wrapper usually keeps its tasks.
        # `_log_traceback` is its flag for an exception that has not been retrieved.
        return [
            each.exception()
            for each in gc.get_objects()
            if issubclass(type(each), asyncio.Future)
            and getattr(each, "_log_traceback", False)
            and each.get_loop() is self._loop
        ]
