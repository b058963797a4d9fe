"""`stress` really runs async operations, together on one loop, and reports how they fail."""

import re

import pytest

from pyllama.testing import stress
from tests.testing import async_workloads as workloads
from tests.testing.test_stress import report_of


def test_a_wrapper_with_a_lock_a_queue_and_a_task_passes_and_fails_without_the_lock():
    assert all(stress(workloads.Batching, operations=500).counts.values())
    assert "another task came between" in report_of(workloads.Unlocked).splitlines()[0]


def test_the_operations_of_all_threads_overlap():
    assert stress(workloads.Meeting, operations=30, threads=3, patience=20).operations == 30


def test_a_plain_workload_may_run_loops_of_its_own():
    assert stress(workloads.OwnLoops, operations=10).operations == 10


@pytest.mark.parametrize(
    "workload",
    [
        workloads.Coroutine,
        workloads.ReturnsCoroutine,
        workloads.CoroutineReturnsCoroutine,
        workloads.Generator,
        workloads.AsyncGenerator,
        workloads.AsyncFinish,
        workloads.DroppedTask,
        workloads.KeptTask,
    ],
)
def test_an_exception_is_reported_wherever_it_is_put_off(workload):
    report = report_of(workload, operations=6)
    assert re.match(r"ValueError on \S+: the body ran", report)
    assert "deferred.py" not in report and "base_events.py" not in report


def test_a_coroutine_that_an_operation_drops_is_reported():
    assert "'fault' was never awaited" in report_of(workloads.DropsCoroutine).splitlines()[0]


def test_a_cancellation_that_escapes_is_reported_with_its_await():
    report = report_of(workloads.Cancelled)
    assert re.match(r"CancelledError on stress-\d.*in run\n +await asyncio.sleep", report, re.S)


def test_a_hang_shows_where_each_task_waits_and_the_task_that_died():
    report = report_of(workloads.DeadServer, patience=1)
    assert re.match(r"hang: ask on stress-\d", report)
    stack = r"Task stress-1 .*\n.* in ask\n.*\n.* in answers_as_they_come\n.*\n.* in request\n"
    assert re.search(stack + " +return await answer", report)
    assert re.search(r"nobody awaited has failed.*in serve.*the body ran", report, re.S)


def test_a_task_that_outlives_its_cancellation_is_a_hang():
    report = report_of(workloads.Stubborn, operations=6, patience=1)
    assert report.startswith("hang: finish on main") and "await self.queue.get()" in report
