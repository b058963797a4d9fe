"""The leak check, and the fixtures."""

import os
import subprocess
import sys

import pytest

from pyllama.testing import assert_no_leaks
from tests.ownership.toys import Pair, Tally, Weights


def test_what_is_closed_dropped_or_garbage_is_no_leak():
    with assert_no_leaks(timeout=0):
        closed, garbage = Pair(), Tally()
        closed.close()
        garbage.cycle = garbage
        del garbage


def test_a_leak_is_counted_by_class_even_if_an_older_object_is_freed():
    older = Tally()
    with pytest.raises(AssertionError, match="1 Tally, 1 Weights"), assert_no_leaks(timeout=0):
        with Weights() as weights:
            kept = Tally(None, weights)
        older.close()
    kept.close()


def test_a_project_enables_the_fixtures_as_a_plugin(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["pyllama.testing.fixtures"]')
    (tmp_path / "test_theirs.py").write_text(
        """
import pyllama
kept = []

def test_tidy(no_leaks, tiny_model, other_thread):
    assert not other_thread.do(pyllama.Sampler, tiny_model).closed

def test_leaky(no_leaks, tiny_model):
    kept.append(pyllama.Sampler(tiny_model))
"""
    )
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--color=no"]
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True)
    for words in (b"2 passed, 1 error", b"teardown of test_leaky", b"1 Model, 1 Sampler"):
        assert words in ran.stdout
