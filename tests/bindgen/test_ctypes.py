"""The generated ctypes module, each time in a Python that has the standard library alone."""

import json
import os
import subprocess
import sys

import pytest

from pyllama import bindgen
from pyllama.raw import build, ffi, lib
from tests.bindgen.support import make_prefix, output_of, run_bare

GREEDY = """
    import json
    lines = []
    callback = llama.ggml_log_callback(lambda level, text, user_data: lines.append(text))
    llama.llama_log_set(callback, None)
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    model = llama.llama_model_load_from_file(sys.argv[1].encode(), params)
    params = llama.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    ctx = llama.llama_init_from_model(model, params)
    sampler = llama.llama_sampler_init_greedy()
    pending, sampled = json.loads(sys.argv[2]), []
    for _ in range(16):
        tokens = (llama.llama_token * len(pending))(*pending)
        assert llama.llama_decode(ctx, llama.llama_batch_get_one(tokens, len(tokens))) == 0
        pending = [llama.llama_sampler_sample(sampler, ctx, -1)]
        sampled += pending
    llama.llama_log_set(None, None)
    foreign = [name for name in sys.modules if name.startswith(("pyllama", "_pyllama", "cffi"))]
    print(json.dumps([sampled, any(b"llama" in line for line in lines), foreign]))
"""


def test_gives_the_references_tokens_and_calls_back(ctypes_module, f16_path, reference):
    case = reference["continuations"][0]
    printed = output_of(run_bare(ctypes_module, GREEDY, f16_path, json.dumps(case["tokens"])))
    assert json.loads(printed) == [case["greedy"], True, []]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ("llama.llama_n_ctx(llama.llama_model_p())", "ArgumentError"),
        ("llama.llama_n_ctx(1234)", "ArgumentError"),
        ("llama.llama_log_set(print, None)", "ArgumentError"),
        ("llama.ggml_type_size(0, 1)", "TypeError"),
        ("llama.llama_model()", "opaque"),
        ("llama.llama_context_default_params().n_cxt = 1", "AttributeError"),
    ],
)
def test_a_mistake_raises(ctypes_module, mistake, error):
    done = run_bare(ctypes_module, mistake)
    assert done.returncode == 1
    assert error in done.stderr.splitlines()[-1]


def test_has_the_headers_comments_and_deprecations(ctypes_module):
    script = "print(llama.llama_tokenize.__doc__, llama.mtmd_image_tokens_get_nx.__doc__)"
    printed = output_of(run_bare(ctypes_module, script))
    assert "Convert the provided text into tokens" in printed
    assert "Deprecated: use mtmd_image_tokens_get_decoder_pos" in printed


def test_a_type_gives_way_to_a_function_of_its_name(ctypes_module):
    script = "print(llama.llama_pooling_type.restype is llama.enum_llama_pooling_type)"
    assert output_of(run_bare(ctypes_module, script)) == "True\n"


def test_is_the_same_every_time(prefix, ctypes_module):
    script = (
        "import sys, pyllama.bindgen as b; sys.stdout.write(b.generate(sys.argv[1], 'ctypes').text)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONUTF8": "1"}
    again = subprocess.check_output([sys.executable, "-c", script, prefix], env=environment)
    assert again == ctypes_module.read_bytes()


def test_loads_from_the_folder_in_the_environment(tmp_path):
    prefix = make_prefix(tmp_path / "old", "int answer(void);", "int answer(void) { return 42; }")
    module = tmp_path / "llama.py"
    module.write_text(bindgen.generate(prefix, "ctypes").text)
    moved = prefix.rename(tmp_path / "new")

    assert "LLAMA_CPP_LIB_DIR" in run_bare(module, "").stderr.splitlines()[-1]
    done = run_bare(module, "print(llama.answer())", LLAMA_CPP_LIB_DIR=str(moved / "lib"))
    assert output_of(done) == "42\n"


def test_refuses_another_version_and_names_both(tmp_path):
    module = tmp_path / "llama.py"
    module.write_text(bindgen.generate(make_prefix(tmp_path, "", "", "7.7.7"), "ctypes").text)
    message = run_bare(module, "", LLAMA_CPP_LIB_DIR=str(build.library_dir)).stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    assert "7.7.7" in message
    assert ffi.string(lib.ggml_commit()).decode() in message
