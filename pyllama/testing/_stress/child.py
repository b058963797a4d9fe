"""The child's half of a stress run: the threads that do the operations."""

import faulthandler
import gc
import itertools
import json
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from pyllama.testing._leaks import assert_no_leaks
from pyllama.testing._stress import workload as workloads
from pyllama.testing._stress.journal import IDLE, Journal, lane_name

_SWITCH_INTERVAL = 2e-5  # Python's 5 ms would let most operations through in one piece
_LEAK_PATIENCE = 2


class Run:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plan = json.loads((folder / "plan").read_bytes())
        self._journal = Journal(folder / "journal", self._plan["threads"] + 1)
        self._failing = threading.RLock()

    def go(self) -> None:
        self._journal.note(0, "set-up")
        kind = workloads.load(*self._plan["workload"])
        gc.freeze()  # so that a collection does not walk through all that was imported
        with assert_no_leaks(_LEAK_PATIENCE):
            result = self._exercise(kind())
        (self._folder / "result").write_text(json.dumps(result), "utf-8")
        self._journal.note(0, "exit")

    def fail(self, error: BaseException | None) -> NoReturn:
        with self._failing:  # held for good: the first fault is the one to report
            try:
                faulthandler.dump_traceback()  # first, as the other threads are running on
                summary = f"{type(error).__name__} on {threading.current_thread().name}: {error}"
                (self._folder / "fault").write_text(summary, "utf-8", "replace")
                print("", "".join(traceback.format_exception(error)), sep="\n", file=sys.stderr)
            finally:
                os._exit(1)

    def _exercise(self, workload: Any) -> dict[str, Any]:
        weights = workloads.weights(type(workload))
        lanes = range(1, self._journal.lanes)
        tallies = [Counter(dict.fromkeys(weights, 0)) for _ in lanes]
        together = threading.Barrier(len(lanes))
        began = time.monotonic()
        threads = [
            threading.Thread(None, self._work, lane_name(lane), (workload, lane, tally, together))
            for lane, tally in zip(lanes, tallies, strict=True)
        ]
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._journal.note(0, IDLE)
        for thread in threads:
            thread.start()
        for lane, thread in zip(lanes, threads, strict=True):
            thread.join()
            self._journal.note(lane, IDLE)  # only now: a finalizer can hang a thread as it ends
        seconds = time.monotonic() - began
        self._journal.note(0, "finish")
        if hasattr(workload, "finish"):
            workload.finish()
        counts = {name: sum(tally[name] for tally in tallies) for name in weights}
        gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        return {"seconds": seconds, "counts": counts, "gil": gil}

    def _work(
        self, workload: Any, lane: int, tally: Counter[str], together: threading.Barrier
    ) -> None:
        seed, threads = self._plan["seed"], self._plan["threads"]
        # Two streams, so that what an operation draws cannot change which operations follow.
        order, details = random.Random(f"{seed} {lane}"), random.Random(f"{seed} {lane} details")
        weights = workloads.weights(type(workload))
        names, sums = list(weights), list(itertools.accumulate(weights.values()))
        together.wait()
        deadline = time.monotonic() + self._plan["seconds"]
        for _ in range(lane - 1, self._plan["operations"], threads):
            [name] = order.choices(names, cum_weights=sums)
            self._journal.note(lane, name)
            getattr(workload, name)(details)
            tally[name] += 1
            if time.monotonic() >= deadline:
                break


def _end_with_input() -> None:
    os.read(0, 1)
    faulthandler.dump_traceback()
    os._exit(1)


def main(folder: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)
    threading.Thread(target=_end_with_input, name="watchdog", daemon=True).start()
    run = Run(Path(folder))
    # An exception counts wherever it is raised: also in a finalizer, or on a library's thread.
    threading.excepthook = lambda raised: run.fail(raised.exc_value)
    sys.unraisablehook = lambda raised: run.fail(raised.exc_value)
    sys.excepthook = lambda _, error, __: run.fail(error)
    run.go()
