"""Each tool's search for a failure of one scenario."""

import os
import re
import time
from typing import NamedTuple

RUNS = 1000  # `explore`'s default, which frontrun gets too
FRONTRUN_SECONDS = float(os.environ.get("PYLLAMA_TEST_FRONTRUN_SECONDS", 30))


class Verdict(NamedTuple):
    result: str
    """Either "failed", "passed" or "inconclusive"."""
    report: str
    runs: int
    complete: bool = False


def load_explore():
    from pyllama.testing import ExplorationFailure, explore

    def search(scenario, seed):
        try:
            passed = explore(scenario.setup, *scenario.threads, check=scenario.check, seed=seed)
        except ExplorationFailure as failure:
            run = re.search(r"Found in run ([\d,]+)", str(failure))[1]
            return Verdict("failed", str(failure), int(run.replace(",", "")))
        return Verdict("passed", str(passed), passed.runs, passed.complete)

    return search


def load_frontrun_dpor():
    search = _load_frontrun()
    # Its manual advises this order of search for finding a bug within a limited number of runs.
    return lambda scenario, seed: search(
        scenario, search=f"bit-reversal:{seed}", max_executions=RUNS
    )


def load_frontrun_random():
    search = _load_frontrun()

    def search_with_enough_steps(scenario, seed):
        # A large `max_ops` slows every run, so raise it from the default only when frontrun asks.
        for max_ops in None, 100_000:
            verdict = search(
                scenario, strategy="random", seed=seed, max_attempts=RUNS, max_ops=max_ops
            )
            if "increase max_ops" not in verdict.report:
                break
        return verdict

    return search_with_enough_steps


def _load_frontrun():
    """It needs no `trace_packages`, because the libraries are not in a site-packages folder."""
    import frontrun
    from frontrun._cooperative import patch_locks

    # Its pytest plugin does this too, so that it controls the locks that a library makes on import.
    patch_locks()

    def search(scenario, **options):
        runs, start = 0, time.monotonic()

        def setup():
            nonlocal runs
            runs += 1
            return scenario.setup()

        def invariant(state):
            scenario.check(state)
            return True

        try:
            outcome = frontrun.explore(
                setup,
                scenario.threads,
                invariant,
                total_timeout=FRONTRUN_SECONDS,
                reproduce_on_failure=0,  # Ten replays of each failure would count against its time.
                **options,
            )
        except Exception as error:
            if not runs:
                raise
            return Verdict("failed", repr(error), runs)  # DPOR passes on what a thread raises.
        if outcome.property_holds is None:
            return Verdict("inconclusive", outcome.inconclusive_reason, runs)
        if not outcome.property_holds:
            return Verdict("failed", outcome.explanation, runs)
        # It does not say whether it tried every order, but it has if it stopped before any limit.
        in_time = time.monotonic() - start < FRONTRUN_SECONDS
        return Verdict("passed", repr(outcome), runs, in_time and runs < RUNS)

    return search


# A tool is loaded before the scenario's library is imported, and before the clock starts.
TOOLS = {
    "explore": load_explore,
    "frontrun-dpor": load_frontrun_dpor,
    "frontrun-random": load_frontrun_random,
}
