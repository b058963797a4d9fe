"""What mypy makes of the generated ctypes module, and of programs that use it."""

import re
import subprocess
import sys

import pytest

from pyllama import bindgen
from tests.bindgen import test_c_constructs, test_other_libraries
from tests.bindgen.support import make_prefix, output_of, run_bare
from tests.components import require_module

CORRECT = """\
import ctypes
import sys

import llama

def log(level: int, text: bytes, user_data: int | None) -> None: ...

def size_of(vocab: llama.llama_vocab_p) -> int:
    return llama.llama_vocab_n_tokens(vocab=vocab)

callback = llama.ggml_log_callback(log)
llama.llama_log_set(callback, None)
params = llama.llama_model_default_params()
params.n_gpu_layers = 0
params.devices = None
params.tensor_split = (ctypes.c_float * llama.llama_max_devices())()
params.progress_callback = llama.llama_progress_callback(lambda progress, _: progress >= 0)
model = llama.llama_model_load_from_file(sys.argv[1].encode(), params)
options = llama.llama_context_default_params()
options.n_threads = options.n_threads_batch = 1
ctx = llama.llama_init_from_model(model, params=options)
memory: llama.llama_memory_t = llama.llama_get_memory(ctx)
vocab = llama.llama_model_get_vocab(model)
tokens = (llama.llama_token * 8)()
count = llama.llama_tokenize(vocab, b"a", 1, tokens, 8, add_special=True, parse_special=False)
assert llama.llama_tokenize(vocab, b"a", 1, None, 0, True, False) == -count
assert llama.llama_tokenize(vocab, b"a", 1, (ctypes.c_int * 8)(), 8, True, False) == count
piece = ctypes.create_string_buffer(64)
llama.llama_token_to_piece(vocab, llama.llama_token(tokens[0]), piece, 64, 0, False)
batch = llama.llama_batch(n_tokens=count, token=tokens)
batch.token[0] = batch.token[:count][-1]
logits = (ctypes.c_float * size_of(vocab))()
data = (llama.llama_token_data * 2)(llama.llama_token_data(id=0, logit=logits[0]))
candidates = llama.llama_token_data_array(data, 2, selected=-1)
sampler = llama.llama_sampler_init_greedy()
llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
llama.llama_sampler_apply(sampler, ctypes.pointer(candidates))
llama.llama_sampler_apply(sampler, candidates)
assert llama.llama_sampler_name(sampler).decode()
assert llama.llama_model_chat_template(model, b"absent") is None
assert llama.llama_batch.token.offset > 0
assert not (llama.ggml_backend_dev_t * 2)()[0]
assert ctypes.cast(ctypes.cast(ctx, ctypes.c_void_p), llama.llama_context_p)
llama.llama_free(llama.llama_context_p())
llama.llama_free(None)
llama.llama_log_set(None, None)
"""
MISTAKES = """\
llama.llama_n_ctx(model)  # arg-type
llama.llama_n_ctx(1234)  # arg-type
size_of(ctx)  # arg-type
llama.llama_n_ctx()  # call-arg
llama.llama_n_ctx(ctx, 1)  # call-arg
llama.llama_free(context=ctx)  # call-arg
llama.llama_model_load_from_file("model.gguf", params)  # arg-type
llama.llama_init_from_model(model, params)  # arg-type
llama.llama_detokenize(vocab, [1, 2], 2, piece, 64, False, False)  # arg-type
llama.llama_detokenize(vocab, logits, 2, piece, 64, False, False)  # arg-type
llama.llama_get_logits_ith(ctx, 2.0)  # arg-type
llama.llama_log_set(log, None)  # arg-type
llama.llama_log_set(params.progress_callback, None)  # arg-type
llama.ggml_log_callback(size_of)  # arg-type
llama.llama_no_such_function()  # attr-defined
params.n_gpu_layer = 0  # attr-defined
print(params.n_gpu_layer)  # attr-defined
print(sampler.contents.face)  # attr-defined
llama.llama_token_data(logits=1.0)  # call-arg
params.n_gpu_layers = "all"  # assignment
batch.token = ctypes.byref(tokens)  # assignment
name: str = llama.llama_n_ctx(ctx)  # assignment
text: str = llama.llama_sampler_name(sampler)  # assignment
token: int = llama.llama_get_logits(ctx)[0]  # assignment
llama.mtmd_image_tokens_get_nx(None)  # deprecated
"""


@pytest.fixture(scope="module")
def errors_in(tmp_path_factory):
    """Gives the file, line and code of each error in a folder's modules."""
    require_module("mypy")
    options = ["--strict", "--enable-error-code=deprecated"]
    options += [f"--cache-dir={tmp_path_factory.mktemp('mypy')}"]

    def check(folder):
        command = [sys.executable, "-m", "mypy", *options, "."]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode in (0, 1), done.stderr
        return re.findall(r"^(\w+)\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)

    return check


def test_mypy_rejects_the_mistakes_and_nothing_else(errors_in, ctypes_module, tmp_path):
    (tmp_path / "llama.py").write_bytes(ctypes_module.read_bytes())
    (tmp_path / "program.py").write_text(CORRECT + MISTAKES)
    lines = enumerate((CORRECT + MISTAKES).splitlines(), start=1)
    expected = [("program", str(n), line.split("# ")[1]) for n, line in lines if "# " in line]
    assert errors_in(tmp_path) == expected


def test_what_mypy_accepts_runs(ctypes_module, f16_path):
    output_of(run_bare(ctypes_module, CORRECT, f16_path))


def test_unusual_c_gets_valid_types(errors_in, tmp_path):
    prefix = make_prefix(tmp_path, test_c_constructs.HEADER, test_c_constructs.SOURCE)
    (prefix / "llama.py").write_text(bindgen.generate(prefix, "ctypes").text)
    assert errors_in(prefix) == []


def test_sqlite3_and_zlib_get_valid_types(errors_in, tmp_path):
    for name in test_other_libraries.LIBRARIES:
        library = test_other_libraries.library_of(name)
        (tmp_path / f"{name}.py").write_text(bindgen.generate(library, "ctypes").text, "utf-8")
    program = """if True:
        import sqlite
        db, statement = sqlite.sqlite3_p(), sqlite.sqlite3_stmt_p()
        sqlite.sqlite3_bind_text(statement, 1, b"a", 1, sqlite.SQLITE_TRANSIENT)
        sqlite.sqlite3_exec(db, b"", sqlite.sqlite3_exec_callback(lambda *_: 0), None, None)
        sqlite.sqlite3_step(db)
    """
    (tmp_path / "program.py").write_text(program)
    assert errors_in(tmp_path) == [("program", "6", "arg-type")]


def test_the_types_import_nothing(ctypes_module):
    script = "print({'typing', 'typing_extensions'} & set(sys.modules))"
    assert output_of(run_bare(ctypes_module, script)) == "set()\n"
