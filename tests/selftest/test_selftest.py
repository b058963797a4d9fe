"""`pyllama stress` finds nothing in pyllama, and does find a defence that is taken out."""

import logging
import re
import sys
import threading

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import Engine
from pyllama.cli.stress import stress as command
from pyllama.selftest import oracle
from pyllama.selftest.base import _FailOnWarning
from pyllama.stores import MemoryStore
from pyllama.testing import stress
from tests.selftest import sabotage
from tests.testing.test_stress import FREE_THREADED, report_of


def test_pyllama_passes():
    report = stress(operations=8000, seed=1)
    assert (report.operations, report.threads, report.gil) == (8000, 8, not FREE_THREADED)
    assert all(report.counts.values())


@pytest.mark.parametrize("workload", [sabotage.NoAffinity, sabotage.NoLock, sabotage.NoKeepAlive])
def test_a_missing_defence_is_reported(workload):
    report = report_of(workload, threads=8, patience=10)
    # The symptom is up to the race, but it must come of the operations, and not of the set-up.
    assert re.match(r"\w+ on stress-\d|crash|hang", report)
    assert re.search(r"stress-\d, up to its number", report)


def test_a_late_store_is_no_fault_but_a_failing_one_is(tiny_of, monkeypatch, caplog):
    class LateThenFailing(MemoryStore):
        def get(self, key):
            answered.wait()
            return super().get(key)

        def put(self, key, data):
            answered.wait()
            raise OSError("full")

    answered, faults = threading.Event(), []
    monkeypatch.setattr(sys, "excepthook", lambda _, fault, __: faults.append(str(fault)))
    monkeypatch.setattr(logging.getLogger("pyllama.engine"), "handlers", [_FailOnWarning()])
    with Engine(tiny_of(), 256, store=LateThenFailing(2**20), store_timeout=1) as engine:
        engine.submit([1, 2] * 40, 1, conversation="a").result()
        answered.set()
    assert "the store is slow" in caplog.text
    assert faults
    assert all("cannot be written to" in each for each in faults)


def test_the_oracle_tells_a_wrong_context_from_the_right_one():
    right = list(b"abcdabcdabcdabcdabc")
    logits = oracle.all_logits(tuple(right))[-1]
    oracle.check_logits(logits, right)
    for at in range(len(right)):
        for wrong in (right[:at] + right[at + 1 :], [*right[:at], 101, *right[at + 1 :]]):
            with pytest.raises(AssertionError, match="off by"):
                oracle.check_logits(logits, wrong)
    with pytest.raises(AssertionError, match="not the greedy"):
        oracle.check_greedy(right, [np.argmin(logits)])


def test_a_lock_that_an_interrupt_leaves_held_is_reported():
    assert "lock" in report_of(sabotage.PythonExit, threads=1).partition("\n")[0]


def test_a_fault_in_a_forked_child_is_reported():
    assert "an inherited mutex did not raise ForkError" in report_of(
        sabotage.NoForkCheck, threads=1
    )


def test_the_command_prints_what_it_did():
    result = CliRunner().invoke(command, "--seconds 0.2 --seed 7 --threads 2")
    assert result.exit_code == 0, result.output
    assert re.search(r"decode +\d.*no fault in .* on 2 threads.*seed 7", result.output, re.S)
