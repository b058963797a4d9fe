"""The installation that compiles nothing, on a Python that has neither `fcntl` nor `fork`."""

import pytest

from pyllama.raw import build
from tests.install.support import CHECKOUT, Installation, commit_working_tree, refusal, run

pytestmark = pytest.mark.install

NOT_POSIX = """
import os, sys
sys.modules["fcntl"] = None
del os.register_at_fork, os.fork
"""
USE = """
import pyllama.bindgen, pyllama.ownership
from pyllama.testing import Actor, explore, write_tiny_model
import llama

path = bytes(write_tiny_model("tiny.gguf"))
model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
ctx = llama.llama_init_from_model(model, llama.llama_context_default_params())
with Actor() as other:
    print(type(other.start(llama.llama_n_ctx, ctx).exception()).__name__)
explore(list, lambda it: it.append(1), lambda it: it.append(2), check=lambda it: len(it) == 2)
"""


@pytest.fixture(scope="module")
def pure(tmp_path_factory):
    source = commit_working_tree(tmp_path_factory.mktemp("source"))
    no_compiler = dict.fromkeys(("CC", "CXX"), "absent-compiler")
    return Installation(tmp_path_factory.mktemp("pure"), source, PYLLAMA_PURE=1, **no_compiler)


def test_it_generates_and_checks_a_binding_for_the_users_llama_cpp(pure):
    options = ("--prefix", build.prefix, "--backend", "ctypes", "--checked", "-o", "llama.py")
    run(pure.python, "-m", "pyllama", "bindgen", *options, cwd=pure.folder)
    assert run(pure.python, "-c", NOT_POSIX + USE, cwd=pure.folder) == "WrongThreadError\n"


@pytest.mark.parametrize("name", ["ctypes_handle.py", "generate_ctypes.py"])
def test_the_ctypes_examples_run(pure, name, f16_path, reference):
    command = pure.python, CHECKOUT / "examples" / name, f16_path
    printed = run(*command, cwd=pure.folder, LLAMA_CPP_PREFIX=build.prefix)
    assert printed == reference["continuations"][0]["greedy_text"] + "\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", "import pyllama; pyllama.Model"),
        ("-c", "from pyllama.checked import lib"),
        ("-m", "pyllama", "info"),
        ("-m", "pyllama", "stress"),
        ("-m", "pyllama", "bindgen", "--backend", "ctypes"),
    ],
)
def test_the_rest_says_what_to_install(pure, arguments):
    assert "with PYLLAMA_PURE unset" in refusal(pure.python, *arguments, cwd=pure.folder)
