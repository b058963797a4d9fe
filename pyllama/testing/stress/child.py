"""The child's half of a stress run: the threads that do the operations."""

import faulthandler
import functools
import gc
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
import types
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pyllama._support.system.machine import disable_core_dumps
from pyllama.testing.leaks import assert_no_leaks
from pyllama.testing.stress import main_thread
from pyllama.testing.stress.operation_log import IDLE, OperationLog, worker_name
from pyllama.testing.stress.operations import load_workload, operation_weights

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

    def go(self) -> None:
        self._log.note(0, "set-up")
        kind = load_workload(*self._plan["workload"])
        gc.freeze()  # so that a collection does not walk through all that was imported
        with assert_no_leaks(_LEAK_PATIENCE):
            result = self._exercise(kind())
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
            finally:
                os._exit(1)

    def _exercise(self, workload: Any) -> dict[str, Any]:
        weights = operation_weights(type(workload))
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
        for thread in threads:
            thread.start()
        for worker in main_thread.serve(len(threads)):
            threads[worker - 1].join()
            # A finalizer can hang a thread as it ends, so it is idle only once it has been joined.
            self._log.note(worker, IDLE)
        seconds = time.monotonic() - began
        self._log.note(0, "finish")
        if hasattr(workload, "finish"):
            workload.finish()
        counts = {name: sum(tally[name] for tally in tallies) for name in weights}
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        return {"seconds": seconds, "counts": counts, "gil": gil}

    def _work(
        self, workload: Any, worker: int, tally: Counter[str], together: threading.Barrier
    ) -> None:
        seed, threads = self._plan["seed"], self._plan["threads"]
        # Two streams, so that what an operation draws cannot change which operations follow.
        order = random.Random(f"{seed} {worker}")
        details = _LoggingRandom(f"{seed} {worker} details")
        weights = operation_weights(type(workload))
        names, sums = list(weights), list(itertools.accumulate(weights.values()))
        together.wait()
        deadline = time.monotonic() + self._plan["seconds"]
        for _ in range(worker - 1, self._plan["operations"], threads):
            [name] = order.choices(names, cum_weights=sums)
            self._log.note(worker, name)
            details.begin(name, functools.partial(self._log.rename, worker))
            getattr(workload, name)(details)
            tally[name] += 1
            if time.monotonic() >= deadline:
                break
        main_thread.leave(worker)


def _exit_when_stdin_closes() -> None:
    """The parent closes this pipe to ask for the stacks of a hang. It also closes if that dies."""
    os.read(0, 1)
    faulthandler.dump_traceback()
    os._exit(1)


def main(folder: str) -> None:
    disable_core_dumps()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    threading.Thread(target=_exit_when_stdin_closes, name="watchdog", daemon=True).start()
    run = Run(Path(folder))
    # An exception counts wherever it is raised: also in a finalizer, or on a library's thread.
    threading.excepthook = lambda raised: run.fail(raised.exc_value)
    sys.unraisablehook = lambda raised: (
        isinstance(raised.exc_value, main_thread.Interrupt) or run.fail(raised.exc_value)
    )
    sys.excepthook = lambda _, error, __: run.fail(error)
    run.go()
