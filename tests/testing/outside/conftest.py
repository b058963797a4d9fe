"""Runs each search once, in a child process, and prints the table after the tests."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.components import missing
from tests.testing.outside.bugs import PACKAGES
from tests.testing.outside.table import markdown

_SEEDS = 1, 2, 3
_outcomes = {}


def _search(bug, release, tool, seed):
    arguments = [bug, release, f"--tool={tool}", f"--seed={seed}", "--json"]
    child = subprocess.run(
        [sys.executable, "-m", __package__, *arguments],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return SimpleNamespace(**json.loads(child.stdout))


@pytest.fixture
def outcomes():
    """Gives the outcome for each seed of a tool's search on a release."""

    def of(bug, release, tool):
        if not (PACKAGES / release / ".installed").exists():
            missing("the libraries are not there; `make test-outside-races` installs them")
        if (key := (bug, release, tool)) not in _outcomes:
            # After a fix a tool may use all its runs or time, so it gets only one seed there.
            seeds = _SEEDS if release == "before" else _SEEDS[:1]
            _outcomes[key] = [_search(*key, seed) for seed in seeds]
        return _outcomes[key]

    return of


def pytest_terminal_summary(terminalreporter):
    if _outcomes:
        terminalreporter.write_line(f"\n{markdown(_outcomes)}\n")
