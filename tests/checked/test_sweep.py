"""Nothing crashes: each function with boundary values, and random sequences of calls.

Both find their functions in the headers, so they cover those that a later llama.cpp adds.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pyllama.bindgen import model as c
from pyllama.bindgen import read_headers
from pyllama.raw import build
from tests.checked.bindings import BACKENDS
from tests.checked.sweep import write_files

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("sweep"))


def run(program, *arguments):
    command = [sys.executable, "-m", f"tests.checked.{program}", *map(str, arguments)]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def listed_in_the_manual():
    section = (ROOT / "docs/limits.md").read_text().partition("### What can still crash")[2]
    rows = [line for line in section.partition("\n### ")[0].splitlines() if line.startswith("|")]
    return {name for row in rows for name in re.findall(r"`(\w+)`", row)}


def builds_a_graph(function):
    """Whether it adds a node to a graph, or handles a node's options. Shapes are not checked."""
    taken = [c.spell(each.type) for each in function.signature.parameters]
    is_operation = "struct ggml_tensor *" in [*taken[:2], c.spell(function.signature.result)]
    is_operation |= "prec" in function.name
    reads_or_makes = r"ggml_(new_|get_(?!rows|rel_pos)|set_(i32|f32|name|zero)|graph_|build_)"
    is_checked = re.match(reads_or_makes, function.name)
    return function.location.file == "ggml.h" and is_operation and not is_checked


@pytest.mark.slow
def test_no_boundary_value_crashes(backend, folder):
    functions = read_headers(build.prefix).all(c.Function)
    left_out = {each.name for each in functions if builds_a_graph(each)} | listed_in_the_manual()
    report = run("sweep", backend, folder, *(f"!{name}" for name in left_out))
    assert not report["failures"], [each[0][-300:] for each in report["failures"].values()]
    of_llama = {each.name for each in functions if each.location.file == "llama.h"}
    assert len(of_llama & {*report["not_called"], *left_out}) < 12
    assert report["functions"] > 550


@pytest.mark.slow
def test_no_long_walk_crashes(backend, folder):
    report = run("walk", backend, folder, 100, 24, 600)
    assert (report["failures"], report["calls"] > 5000) == ({}, True)


def test_no_short_walk_crashes(backend, folder):
    report = run("walk", backend, folder, 0, 6, 150)
    assert (report["failures"], report["calls"] > 300) == ({}, True)


def test_the_sweep_sees_a_crash(backend, folder):
    assert "ggml_reshape_1d" in run("sweep", backend, folder, "ggml_reshape_1d")["failures"]
