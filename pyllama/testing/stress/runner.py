"""The parent's half of a stress run: starting the child, and watching it."""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyllama._support.checks import integer, number
from pyllama.testing.stress.operation_log import IDLE, OperationLog, worker_name
from pyllama.testing.stress.operations import workload_location
from pyllama.testing.stress.report import StressReport, failure

DEFAULT_SECONDS = 5
MAX_THREADS = 64  # faulthandler shows 100 stacks
_SELF_TEST = ["pyllama.selftest", "", "Everything"]  # by name: only the child imports it
_MAX_OUTPUT = 200_000
_NO_SPINNING = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy's idle workers would take the CPUs
_IN_CHILD = "PYLLAMA_STRESS_CHILD"
# The child first takes over our `sys.path`, so that it imports the same pyllama and workload.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from pyllama.testing.stress.child import main; main(sys.argv[1])"
)


def stress(
    workload: type | None = None,
    *,
    seconds: float | None = None,
    operations: int | None = None,
    seed: int | None = None,
    threads: int = 8,
    patience: float = 60,
) -> StressReport:
    """Run random operations on `threads` threads in a child process, or raise `StressFailure`.

    It ends after `seconds` or `operations`, whichever comes first; with neither, after 5 seconds.
    `workload` is a class with `@operation` methods, by default that of `pyllama stress`. Async
    operations run as tasks on one event loop. An operation that takes more than `patience` seconds
    counts as hung.
    """
    __tracebackhide__ = True
    if _IN_CHILD in os.environ:
        raise RuntimeError('stress() was called by its child; use `if __name__ == "__main__":`')
    if workload is None:
        # A missing native module should be an ImportError here, and not a failure in the child.
        import pyllama.raw  # noqa: F401
    if seconds is None:
        seconds = DEFAULT_SECONDS if operations is None else math.inf
    seed = random.SystemRandom().getrandbits(32) if seed is None else seed
    seed, threads = integer("seed", seed, 0, 2**64), integer("threads", threads, 1, MAX_THREADS)
    patience = number("patience", patience, 0.1, math.inf)
    plan = {
        "workload": _SELF_TEST if workload is None else workload_location(workload),
        "seconds": number("seconds", seconds, 0.001, math.inf),
        "operations": 2**62 if operations is None else integer("operations", operations, 1, 2**62),
        "seed": seed,
        "threads": threads,
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pyllama-stress-")))
        (folder / "plan").write_text(json.dumps(plan), "utf-8")
        log = stack.enter_context(contextlib.closing(OperationLog(folder / "log", threads + 1)))
        fault = _run_child(folder, log, patience)
        if not fault and (folder / "result").exists():
            return StressReport(seed, threads, **json.loads((folder / "result").read_bytes()))
        if (folder / "fault").exists():
            fault = (folder / "fault").read_text("utf-8")
        output = (folder / "output").read_bytes()[-_MAX_OUTPUT:].decode(errors="replace")
        trace = "".join(file.read_text("utf-8") for file in folder.glob("traceback"))
        raise failure(fault or "crash: the process left early", trace, seed, log, output)


def _run_child(folder: Path, log: OperationLog, patience: float) -> str | None:
    with (
        (folder / "output").open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-u", "-c", _START, folder, *map(str, sys.path)],
            stdin=subprocess.PIPE,  # which closes if this process dies, and so ends the child
            stdout=output,
            stderr=output,
            env=_NO_SPINNING | os.environ | {_IN_CHILD: "1", "TMPDIR": str(folder)},
            start_new_session=True,  # A Ctrl-C at the terminal must not fail the child.
        ) as child,
    ):
        try:
            return _watch(child, log, patience)
        finally:
            child.kill()


def _watch(child: "subprocess.Popen[bytes]", log: OperationLog, patience: float) -> str | None:
    """Wait for the child to end or hang. Returns what went wrong, or None if it ended well."""
    # We count polls and do not read a clock, so that a suspended machine is not taken for a hang.
    interval = min(patience / 4, 0.05)
    latest, polls = [0] * log.workers, [0] * log.workers
    while child.poll() is None:
        time.sleep(interval)
        for worker in range(log.workers):
            for entry in log.entries(worker)[-1:]:
                stalled = entry.number == latest[worker] and entry.name != IDLE
                latest[worker], polls[worker] = entry.number, polls[worker] + 1 if stalled else 0
                if polls[worker] * interval > patience:
                    _end_with_stacks(child)
                    return f"hang: {entry.name} on {worker_name(worker)} took over {patience:g} s"
    if child.returncode < 0:
        return f"crash: {signal.strsignal(-child.returncode)}"
    return f"crash: exit status {child.returncode}" if child.returncode else None


def _end_with_stacks(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.communicate(timeout=2)  # This closes its input, so it prints its stacks and exits.
        return
    # The child's watchdog could not run, so the hung thread must hold the GIL. The signal handler
    # of `faulthandler` needs no GIL. It is the second choice, as it is unsafe while threads run.
    child.send_signal(signal.SIGUSR1)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)
