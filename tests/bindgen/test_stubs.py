"""What mypy makes of the stubs that the build ships."""

import re
import subprocess
import sys
from importlib.resources import files

from pyllama.raw import lib
from tests.components import require_module

PROGRAM = """\
from pyllama.raw import ffi, lib

params = lib.llama_model_default_params()
params.n_gpu_layers = 0
model = lib.llama_model_load_from_file(b"model.gguf", params)
ctx = lib.llama_init_from_model(model, lib.llama_context_default_params())
vocab = lib.llama_model_get_vocab(model)
count: int = lib.llama_tokenize(vocab, b"a", 1, ffi.new("llama_token[]", 4), 4, True, False)
logit: float = lib.llama_get_logits_ith(ctx, -1)[0] + lib.LLAMA_TOKEN_NULL
lib.llama_log_set(ffi.callback("ggml_log_callback", print), ffi.NULL)
lib.llama_free(ffi.NULL)
lib.llama_n_ctx(model)  # arg-type
lib.llama_n_ctx("ctx")  # arg-type
lib.llama_n_ctx()  # call-arg
lib.llama_model_load_from_file("model.gguf", params)  # arg-type
lib.llama_init_from_model(model, params)  # arg-type
lib.llama_no_such_function()  # attr-defined
params.n_gpu_layer = 0  # attr-defined
name: str = lib.llama_n_ctx(ctx)  # assignment
lib.mtmd_image_tokens_get_nx(ffi.NULL)  # deprecated
"""


def test_mypy_rejects_the_wrong_calls_and_no_others(tmp_path):
    require_module("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--enable-error-code=deprecated", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^program\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.M)
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], report


def test_the_stubs_have_all_of_lib_with_the_headers_words():
    stubs = files("_pyllama_native").joinpath("binding.pyi").read_text("utf-8")
    members = stubs.partition("class Lib:")[2]
    found = re.findall(r"^    (?:def (\w+)\(|(\w+): Final)", members, re.M)
    assert {function or constant for function, constant in found} == set(dir(lib))
    assert re.search(r"def llama_tokenize\(self, vocab: .*\n.*Convert the provided text", members)
