"""What every raw call gets: exceptions in place of crashes, a released GIL, and a quiet log."""

import logging
import os

import pytest

from pyllama import ContextFullError, NativeError
from pyllama.raw import ffi, lib
from tests.core.support import batch_of, context, noise, on_thread, run_python


def test_a_cpp_exception_is_a_native_error(plain):
    with plain.pointer() as model:
        vocab = lib.llama_model_get_vocab(model)
        with pytest.raises(NativeError, match="range"):
            lib.llama_vocab_get_text(vocab, 10**6)
        assert ffi.string(lib.llama_vocab_get_text(vocab, 97)) == b"a"


def test_a_failed_assertion_is_a_native_error_on_any_thread(capfd):
    empty = ffi.gc(lib.gguf_init_empty(), lib.gguf_free)

    def misuse():
        lib.gguf_get_key(empty, 5)

    for call in (misuse, lambda: on_thread(misuse)):
        with pytest.raises(NativeError, match="GGML_ASSERT"):
            call()
    assert capfd.readouterr() == ("", "")


def test_a_call_releases_the_gil(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    script = """
        import sys, threading
        from pyllama.raw import lib

        sys.setswitchinterval(1000)  # so the writer runs only once this thread lets go
        go = threading.Event()
        threading.Thread(target=lambda: go.wait() and open(sys.argv[1], "w").close()).start()
        go.set()
        print(bool(lib.gguf_init_from_file(sys.argv[1].encode(), {})))  # waits for the writer
    """
    assert run_python(script, pipe) == (0, "False\n", "")


def test_the_log_has_levels(tiny_of, caplog):
    caplog.set_level(logging.INFO, "pyllama")
    tiny_of()
    lib.llama_model_load_from_file(b"no such file", lib.llama_model_default_params())
    levels = {record.levelno for record in caplog.records if "no such file" in record.message}
    assert logging.ERROR in levels
    assert ("pyllama.llama", logging.INFO) in [(r.name, r.levelno) for r in caplog.records]


def test_raw_alone_prints_nothing(tiny_paths):
    script = """
        import sys
        from pyllama.raw import lib

        params = lib.llama_model_default_params()
        for path in (sys.argv[1], "no such file"):
            print(bool(lib.llama_model_load_from_file(path.encode(), params)))
    """
    assert run_python(script, tiny_paths["plain"]) == (0, "True\nFalse\n", "")


def test_an_error_from_cpp_has_its_fields(plain):
    with pytest.raises(ContextFullError) as caught:
        context(plain, 256).decode(batch_of(noise(257)))
    error = caught.value
    assert error.problem == "sequence 0 would have 257 tokens, and the context has room for 256"
    assert (error.remedies, error.arguments) == (("remove some",), ("n_ctx",))
    assert str(error) == f"{error.problem}; remove some, or raise n_ctx"
