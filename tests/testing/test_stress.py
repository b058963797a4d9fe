"""The stress runner passes a sound workload, and reports each kind of fault."""

import inspect
import re
import subprocess
import sys
import sysconfig
import threading
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from pyllama import testing
from pyllama.cli.stress import stress as command
from pyllama.testing import Actor, StressFailure, operation, stress
from pyllama.testing.stress.operation_log import OperationLog
from pyllama.testing.stress.report import failure
from tests.testing import workloads

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def report_of(workload, **settings):
    with pytest.raises(StressFailure) as raised:
        stress(workload, **{"seconds": 60, "seed": 5, "threads": 3} | settings)
    return str(raised.value)


def test_a_seed_gives_the_same_operations_in_their_proportions():
    first, again, other = (
        stress(workloads.Counting, operations=1001, seed=seed, threads=3) for seed in (1, 1, 2)
    )
    assert first.counts == again.counts != other.counts
    assert first.operations == 1001 and 650 < first.counts["add"] < 850


def test_every_operation_runs_however_rare():
    assert stress(workloads.Rare, operations=3, threads=2).counts == {
        "add": 1,
        "look": 1,
        "rare": 1,
    }


@pytest.mark.parametrize(
    ("workload", "headline", "patience"),
    [
        (workloads.Wrong, r"AssertionError on stress-\d: a wrong answer", 60),
        (workloads.Crashing, "crash: Segmentation fault", 60),
        (workloads.Hanging, r"hang: fault on stress-\d took over 1 s", 1),
        (workloads.HangingWithTheGil, r"hang: \w+ on stress-\d took over 1 s", 1),
    ],
)
def test_a_fault_comes_with_the_seed_the_operations_and_the_stacks(workload, headline, patience):
    report = report_of(workload, patience=patience)
    assert re.match(rf"{headline} \(seed 5, 3 threads\)", report)
    assert re.search(r"stress-\d, up to its number \d+: .*fault$", report, re.MULTILINE)
    assert re.search(r"workloads.py\", line \d+,? in fault", report)
    if not (FREE_THREADED and workload is workloads.Crashing):  # there Python shows only that one
        assert "hread stress-" in report or workload is workloads.Wrong
    assert str(Path(inspect.getfile(stress)).parent) not in report and "threading.py" not in report


@pytest.mark.parametrize(
    "name",
    [
        "test_threading.py",
        "stress/child.py",
        "pyllama_testing_stress_cache.py",
        "pyllama/selftest/core.py",
    ],
)
def test_a_workloads_file_is_not_taken_for_the_harness(name, tmp_path):
    frame = f'  File "{tmp_path / name}", line 1, in fault\n'
    with closing(OperationLog(tmp_path / "log", 2)) as log:
        assert frame in str(failure("a fault", frame, 1, log, ""))


def test_an_operation_stays_with_its_thread_when_another_makes_a_choice(tmp_path):
    with closing(OperationLog(tmp_path / "log", 2)) as log, Actor() as other:
        log.note(1, "run")
        other.do(lambda: log.rename(1, "run('read')"))
        [entry] = log.entries(1)
    assert (entry.ident, entry.name) == (threading.get_ident(), "run('read')")


def test_a_report_starts_with_the_failure_and_says_what_was_chosen():
    report = report_of(workloads.Choosing, threads=1)
    assert report.index("in run\n") < report.index("Last operations")
    assert re.search(r"run\('read'\)( \(\d times\))?, run\('break'\)", report)


@pytest.mark.parametrize(
    ("workload", "headline"),
    [
        (workloads.WrongAtTheEnd, "totals differ"),
        (workloads.Leaving, "left early"),
        (workloads.Quitting, "SystemExit"),
        (workloads.FailingFinalizer, "from a finalizer"),
        (workloads.Leaking, "neither closed nor dropped: 1 Tally"),
    ],
)
def test_quieter_faults_are_reported(workload, headline):
    assert headline in report_of(workload, operations=500).splitlines()[0]


@pytest.mark.parametrize("guard", ["__name__ == '__main__'", "True"])
def test_a_workload_in_a_script(guard, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""
import sys; sys.path += {sys.path}
from pyllama.testing import operation, stress
class Mine:
    @operation
    def rest(self, random): pass
if {guard}:
    print(stress(Mine, operations=10))
"""
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    if guard == "True":
        assert ran.returncode and "called by its child" in ran.stderr
    else:
        assert "no fault in 10 operations" in ran.stdout


@pytest.mark.parametrize("first", ["", ".stress", ".stress.child"])
def test_the_name_stress_is_the_function_whatever_was_imported_first(first):
    code = (
        f"import pyllama.testing{first}\n"
        "import pyllama.testing.stress.child\n"
        "from pyllama.testing import stress\n"
        "from pyllama.testing.stress.runner import stress as function\n"
        "assert stress is pyllama.testing.stress is function"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_arguments():
    class Local(workloads.Counting):
        pass

    with pytest.raises(ValueError, match="top level"):
        stress(Local)
    for workload in (dict, workloads.Counting(), 5):
        with pytest.raises(TypeError, match="@operation"):
            stress(workload)
    for name in ("seconds", "operations", "seed", "threads", "patience"):
        with pytest.raises(ValueError, match=name):
            stress(**{name: -1})
    with pytest.raises(TypeError, match="weight=3"):
        operation(3)
    with pytest.raises(ValueError, match="above 0"):
        operation(weight=0)


def test_the_command_fails_on_a_fault_or_a_bad_option(monkeypatch):
    assert CliRunner().invoke(command, "--threads 0").exit_code == 2
    monkeypatch.setattr(testing, "stress", lambda **given: stress(workloads.Wrong, **given))
    result = CliRunner().invoke(command, "--seconds 60")
    assert result.exit_code == 1 and "a wrong answer" in result.output
