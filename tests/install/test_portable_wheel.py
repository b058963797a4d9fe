"""The wheel of `make wheel`, whose back ends ggml chooses among at run time."""

import os
import re
import sys

import pytest

from tests.components import require_program
from tests.install.support import CHECKOUT, Installation, run

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(900)]

CHOSEN = """
import re, pyllama.raw
print(*set(re.findall(r"libggml-cpu-(\\w+)", open("/proc/self/maps").read())))
"""
FORK = """
import os, sys, pyllama
model = pyllama.Model(sys.argv[1])
def logits():
    ctx, batch = pyllama.Context(model, n_threads=2), pyllama.Batch(64)
    batch.add(list(range(64)))
    ctx.decode(batch)
    return ctx, ctx.logits().tolist()
kept, expected = logits()
if not (child := os.fork()):
    __import__("signal").alarm(60)
    os._exit(logits()[1] != expected)
print(os.waitpid(child, 0)[1])
"""
CPU_FUNCTIONS = """
from pyllama.raw import ffi, lib
import llama
for api, text in ((lib, ffi.string), (llama, bytes)):
    backend = api.ggml_backend_cpu_init()
    print(text(api.ggml_backend_name(backend)).decode(), api.ggml_backend_dev_count())
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    (wheel,) = CHECKOUT.glob("dist/pyllama_ffi-*.whl")
    assert re.search(r"-cp311-abi3-manylinux", wheel.name)
    python = os.environ.get("PYLLAMA_TEST_WHEEL_PYTHON", sys.executable)
    no_compiler = dict.fromkeys(("CC", "CXX"), "absent-compiler")
    return Installation(tmp_path_factory.mktemp("portable"), wheel, python, **no_compiler)


def test_it_completes_a_prompt(installed, f16_path, reference):
    assert installed.complete(f16_path) == reference["continuations"][0]["greedy_text"].strip()


@pytest.mark.parametrize(("cpu", "variant"), [("Nehalem", "sse42"), ("Haswell", "haswell")])
def test_an_older_cpu_gets_its_own_back_end(
    installed, f16_path, reference, monkeypatch, cpu, variant
):
    # Where it is set, NumPy uses that CPU's instructions, which the emulated one may lack.
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    emulator = require_program("qemu-x86_64"), "-cpu", cpu
    chosen = run(*emulator, installed.python, "-c", CHOSEN, cwd=installed.folder)
    assert chosen.split() == [variant]
    text = installed.complete(f16_path, *emulator, tokens=3)
    assert text and reference["continuations"][0]["greedy_text"].strip().startswith(text)


def test_a_forked_child_does_not_wait_for_its_parents_workers(installed, tiny_paths):
    assert run(installed.python, "-c", FORK, tiny_paths["plain"], cwd=installed.folder) == "0\n"


def test_both_bindings_reach_the_one_cpu_back_end(installed):
    options = ("--backend", "ctypes", "-o", "llama.py")
    run(installed.python, "-m", "pyllama", "bindgen", *options, cwd=installed.folder)
    assert run(installed.python, "-c", CPU_FUNCTIONS, cwd=installed.folder) == "CPU 1\n" * 2


def test_the_stress_test_passes(installed):
    run(installed.python, "-m", "pyllama", "stress", cwd=installed.folder)
