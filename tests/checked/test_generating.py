"""`pyllama bindgen --checked`, and what `bindgen diff` says of new handle types."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from pyllama.checked.ctypes_module import install
from pyllama.cli.bindgen import bindgen
from tests.bindgen.support import make_prefix

ALONE = """
import sys, llama
tops = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
parts = {name.split(".")[1] for name in sys.modules if name.startswith("pyllama.")}
print(*sorted(tops & {"numpy", "cffi", "_cffi_backend", "_pyllama_native"}), *sorted(parts))
"""


def test_the_module_needs_neither_the_native_module_nor_numpy(tmp_path):
    result = CliRunner().invoke(bindgen, ["--checked", "-o", tmp_path / "llama.py"])
    assert "not checked: ggml" in result.stderr
    done = subprocess.run(
        [sys.executable, "-c", ALONE], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["_support", "checked", "errors", "ownership"], done.stderr


@pytest.mark.parametrize("name", ["ffi", "lib", "bare"])
def test_only_the_cffi_names_need_the_native_module(name):
    code = (
        "import sys; sys.modules['_pyllama_native'] = None\n"
        "from pyllama.checked import reclaim, send; print('imported')\n"
        f"from pyllama.checked import {name}"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "ImportError: This part of pyllama needs its native module" in done.stderr


def test_only_ctypes_is_generated_checked():
    result = CliRunner().invoke(bindgen, ["--checked", "--backend", "cffi"])
    assert (result.exit_code, "pyllama.checked" in result.stderr) == (2, True)


def test_the_diff_names_a_new_type_that_has_no_rules(tmp_path):
    old = "struct llama_old; void llama_use(struct llama_old * it);"
    new = old + "struct llama_novel; void llama_try(struct llama_novel * it);"
    for name, header in ("old", old), ("new", new):
        (tmp_path / name).mkdir()
        make_prefix(tmp_path / name, header, "")
    arguments = ["diff", "--json", str(tmp_path / "old"), str(tmp_path / "new")]
    result = CliRunner().invoke(bindgen, arguments)
    assert [each["name"] for each in json.loads(result.stdout)["not_checked"]] == ["llama_novel"]
    assert "llama_novel: no ownership rules" in result.stderr


def test_a_forked_child_decodes_on_several_threads(ctypes_module, tiny_paths):
    code = f"""
import os, signal, checked_llama as lib
path = {bytes(tiny_paths["plain"])!r}
def decode():
    model = lib.llama_model_load_from_file(path, lib.llama_model_default_params())
    params = lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 2
    ctx = lib.llama_init_from_model(model, params)
    return lib.llama_decode(ctx, lib.llama_batch_get_one([1], 1))
decode()
if not os.fork():
    signal.alarm(60)
    os._exit(decode())
print(os.wait()[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ctypes_module.parent, capture_output=True
    )
    assert done.stdout == b"0\n", done.stderr[-500:]


def test_a_module_of_another_version_asks_to_be_generated_again():
    with pytest.raises(ImportError, match="Generate this module again"):
        install({}, "[0, {}]")
