"""The child's half of a stress run: the threads that do the operations."""

import faulthandler
import functools
import gc
import itertools
import json
import operator
import os
import random
import signal
import sys
import threading
import time
import traceback
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from pyllama._support.system.machine import disable_core_dumps
from pyllama.testing.deferred import NEVER_AWAITED, run_deferred
from pyllama.testing.leaks import assert_no_leaks
from pyllama.testing.stress.operation_log import IDLE, OperationLog, worker_name
from pyllama.testing.stress.operations import is_async, load_workload, operation_weights
from pyllama.testing.stress.shared_loop import SharedLoop

_SWITCH_INTERVAL = 2e-5  # Python's 5 ms would let most operations through in one piece
_LEAK_PATIENCE = 2
_NAMED = types.FunctionType, types.MethodType, types.BuiltinFunctionType, type


class _LoggingRandom(random.Random):
    """Adds what an operation draws with `choice` to its entry in the log.

    A report then says `run('break')` and not only `run`.
    """

    def begin(self, name: str, rename_entry: Callable[[str], None]) -> None:
        self._name, self._rename_entry = name, rename_entry
        self._chosen: list[str] = []

    def choice(self, seq: Any) -> Any:
        chosen = super().choice(seq)
        if isinstance(chosen, str | int | float):
            label = repr(chosen)
        else:
            label = chosen.__name__ if type(chosen) in _NAMED else ""
        if label and label != "<lambda>" and len(self._chosen) < 3:
            self._chosen.append(label[:20])
            self._rename_entry(f"{self._name}({' '.join(self._chosen)})")
        return chosen


class Run:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plan = json.loads((folder / "plan").read_bytes())
        self._log = OperationLog(folder / "log", self._plan["threads"] + 1)
        self._failing = threading.RLock()
        self._loop = SharedLoop(self.fail)

    def go(self) -> None:
        self._log.note(0, "set-up")
        kind = load_workload(*self._plan["workload"])
        gc.freeze()  # so that a collection does not walk through all that was imported
        with assert_no_leaks(_LEAK_PATIENCE):
            result = self._exercise(kind)
            self._loop.close()
        (self._folder / "result").write_text(json.dumps(result), "utf-8")
        self._log.note(0, "exit")

    def fail(self, error: BaseException | None) -> NoReturn:
        # Only the first fault is reported. A second thread that fails waits here until the exit.
        with self._failing:
            try:
                faulthandler.dump_traceback()  # This comes first, as the other threads run on.
                summary = f"{type(error).__name__} on {threading.current_thread().name}: {error}"
                (self._folder / "fault").write_text(summary, "utf-8", "replace")
                trace = "".join(traceback.format_exception(error))
                (self._folder / "traceback").write_text(trace, "utf-8", "replace")
                print(self._loop.describe_tasks(), file=sys.__stderr__)
            finally:
                os._exit(1)

    def exit_when_stdin_closes(self) -> None:
        """The parent closes this pipe to ask for a hang's stacks. It also closes if that dies."""
        os.read(0, 1)
        try:
            faulthandler.dump_traceback()
            print(self._loop.describe_tasks(), file=sys.__stderr__)
        finally:
            os._exit(1)

    def _exercise(self, kind: type) -> dict[str, Any]:
        # An async workload's constructor may start tasks, which needs a running loop. A plain
        # one's may call `asyncio.run`, which refuses one. The same goes for `finish`.
        call: Callable[[Any], Any] = self._loop.call if is_async(kind) else operator.call
        workload = call(kind)
        weights = operation_weights(kind)
        workers = range(1, self._log.workers)
        tallies = [Counter(dict.fromkeys(weights, 0)) for _ in workers]
        together = threading.Barrier(len(workers))
        began = time.monotonic()
        threads = [
            threading.Thread(
                None, self._work, worker_name(worker), (workload, worker, tally, together)
            )
            for worker, tally in zip(workers, tallies, strict=True)
        ]
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._log.note(0, IDLE)
        # A finalizer can hang a thread as it ends, so it is idle only once it has been joined.
        self._loop.run_threads(threads, joined=lambda index: self._log.note(workers[index], IDLE))
        seconds = time.monotonic() - began
        self._log.note(0, "finish")
        if hasattr(workload, "finish"):
            run_deferred(call(workload.finish), self._loop.run, exhaust=True)
        counts = {name: sum(tally[name] for tally in tallies) for name in weights}
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        return {"seconds": seconds, "counts": counts, "gil": gil}

    def _work(
        self, workload: Any, worker: int, tally: Counter[str], together: threading.Barrier
    ) -> None:
        seed, threads = self._plan["seed"], self._plan["threads"]
        # Two streams, so that what an operation draws cannot change which operations follow.
        names = _operation_names(operation_weights(type(workload)), seed, worker, threads)
        details = _LoggingRandom(f"{seed} {worker} details")
        together.wait()
        deadline = time.monotonic() + self._plan["seconds"]
        for _ in range(worker - 1, self._plan["operations"], threads):
            name = next(names)
            self._log.note(worker, name)
            details.begin(name, functools.partial(self._log.rename, worker))
            run_deferred(getattr(workload, name)(details), self._loop.run_from_thread, exhaust=True)
            tally[name] += 1
            if time.monotonic() >= deadline:
                break
        self._loop.leave()


def _operation_names(
    weights: dict[str, float], seed: int, worker: int, threads: int
) -> Iterator[str]:
    """One thread's operations. The threads first share out one of each, so that none is missed."""
    names, sums = list(weights), list(itertools.accumulate(weights.values()))
    yield from random.Random(seed).sample(names, len(names))[worker - 1 :: threads]
    order = random.Random(f"{seed} {worker}")
    while True:
        yield from order.choices(names, cum_weights=sums)


def main(folder: str) -> None:
    disable_core_dumps()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    run = Run(Path(folder))
    threading.Thread(target=run.exit_when_stdin_closes, name="watchdog", daemon=True).start()
    # An exception counts wherever it is raised: also in a finalizer, or on a library's thread.
    threading.excepthook = lambda raised: run.fail(raised.exc_value)
    sys.unraisablehook = lambda raised: run.fail(raised.exc_value)
    sys.excepthook = lambda _, error, __: run.fail(error)
    warnings.filterwarnings("error", NEVER_AWAITED, RuntimeWarning)
    try:
        run.go()
    except SystemExit as error:  # from a task, say; Python does not pass it to the hook
        run.fail(error)
