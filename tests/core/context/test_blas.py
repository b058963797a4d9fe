"""ggml's BLAS back end on OpenBLAS. It is compiled here as a module, which each child loads."""

import subprocess
import textwrap
from pathlib import Path

import pytest

import pyllama
from pyllama.raw import build
from tests.components import missing
from tests.core.support import run_python

GGML = Path(__file__).parents[3] / ".cache/llama.cpp/ggml"

START = """
import ctypes, os, sys, threading, time
import numpy as np, pytest, pyllama
from pyllama.raw import ffi, lib
from tests.core.support import *

assert lib.ggml_backend_load(sys.argv[1].encode())
os.environ["PYLLAMA_BLAS"] = sys.argv[2]
model, TEXT = pyllama.Model(sys.argv[3], use_extra_bufts=False), noise(130)

def logits(n_threads, tokens=TEXT):
    return feed(context(model, n_threads=n_threads), tokens)
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    if "BLAS" in pyllama.system_info().features or build.prefix.name != "_pyllama_native":
        pytest.skip("this llama.cpp has a BLAS already, or is not the pinned one")
    if not GGML.exists():
        missing("llama.cpp's source is not there; `make llama-source` fetches it")
    status, flags = subprocess.getstatusoutput("pkg-config --cflags --libs openblas")
    if status:
        missing("pkg-config does not find OpenBLAS; Debian's libopenblas-dev has it")
    path = tmp_path_factory.mktemp("blas") / "libggml-blas.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-o", path]
    command += [
        "-DGGML_BACKEND_DL",
        "-DGGML_BLAS_USE_OPENBLAS",
        f"-I{GGML}/include",
        f"-I{GGML}/src",
    ]
    command += [GGML / "src/ggml-blas/ggml-blas.cpp", *build.libraries, *flags.split()]
    subprocess.run(command, check=True)
    return path


@pytest.fixture
def run(module, q8_path):
    def run(script, switch="1", model=q8_path):
        status, output, errors = run_python(START + textwrap.dedent(script), module, switch, model)
        assert status == 0, errors
        return output

    return run


def test_the_logits_are_those_of_the_cpu(run, f16_path, tmp_path):
    script = "np.save({!r}, [logits(threads) for threads in (1, 3)])"
    run(script.format(str(tmp_path / "cpu.npy")), "0", f16_path)
    run(
        f"""
        for threads, expected in zip((1, 3), np.load({str(tmp_path / "cpu.npy")!r})):
            assert 0 < gap(logits(threads), expected) < 0.1
        """,
        model=f16_path,
    )


def test_several_sequences_of_a_recurrent_model(run, tiny_paths):
    script = """
        ctx, batch = context(model, n_seq_max=2, n_threads=2), pyllama.Batch(80)
        for seq in range(2):
            batch.add(noise(40, seq), seq=seq)
        ctx.decode(batch)
        for seq in range(2):
            alone = holding(model, noise(40, seq)[:20])  # too few tokens for BLAS
            feed(alone, noise(40, seq)[20:])
            assert_close(feed(ctx, [7], seq=seq), feed(alone, [7]))
    """
    run(script, model=tiny_paths["hybrid"])


@pytest.mark.parametrize("switch", ["", "0", "1"])
def test_which_products_it_takes(run, switch):
    script = """
        device = lib.ggml_backend_dev_by_name(b"BLAS")
        tensors = lib.ggml_init({"mem_size": 1 << 20, "mem_buffer": ffi.NULL, "no_alloc": True})
        for name, tokens in (("Q8_0", 1), ("Q8_0", 127), ("Q8_0", 128), ("F16", 512)):
            weights = lib.ggml_new_tensor_2d(tensors, getattr(lib, f"GGML_TYPE_{name}"), 256, 256)
            batch = lib.ggml_new_tensor_2d(tensors, lib.GGML_TYPE_F32, 256, tokens)
            product = lib.ggml_mul_mat(tensors, weights, batch)
            print(int(lib.ggml_backend_dev_supports_op(device, product)), end="")
        kernels = ctypes.CDLL(sys.argv[1]).openblas_get_corename
        kernels.restype = ctypes.c_char_p
        print("", kernels().decode())
    """
    taken, kernels = run(script, switch).split()
    by_rule = "0010" if kernels in ("SkylakeX", "Cooperlake", "SapphireRapids") else "0000"
    assert taken == {"": by_rule, "0": "0000", "1": "0111"}[switch]


def test_one_thread_means_one(run):
    run("""
        logits(2)
        pyllama.release_threads()
        process, thread = time.process_time(), time.thread_time()
        logits(1, noise(250))
        assert time.process_time() - process < 1.3 * (time.thread_time() - thread)
    """)


def test_contexts_with_different_thread_counts_at_once(run):
    run("""
        counts = (1, 2, 3)
        expected = [logits(threads) for threads in counts]
        with ThreadPoolExecutor(3) as pool:
            assert np.array_equal(list(pool.map(logits, counts * 2)), expected * 2)
    """)


def test_a_fork_during_a_product(run):
    run("""
        expected, done = logits(2, TEXT[:32]), threading.Event()

        def keep_decoding():
            while not done.is_set():
                assert np.array_equal(logits(2, TEXT[:32]), expected)

        with ThreadPoolExecutor(1) as pool:
            decoding = pool.submit(keep_decoding)
            statuses = []
            for _ in range(6):
                if not (child := os.fork()):
                    signal.alarm(30)
                    os._exit(not np.array_equal(logits(2, TEXT[:32]), expected))
                statuses.append(os.waitpid(child, 0)[1])
            done.set()
        decoding.result()
        assert not any(statuses)
    """)


def test_ctrl_c_in_a_decode(run):
    run("""
        ctx = context(model, n_ctx=8192, n_threads=2)
        with pytest.raises(KeyboardInterrupt), signal_during_work():
            feed(ctx, noise(8000))
        assert gap(feed(ctx, TEXT), logits(2)) < 0.2
    """)


def test_a_bad_switch(tiny_of, monkeypatch):
    monkeypatch.setenv("PYLLAMA_BLAS", "yes")
    with pytest.raises(ValueError, match="PYLLAMA_BLAS must be 1, 0 or unset, not 'yes'"):
        tiny_of()
    monkeypatch.delenv("PYLLAMA_BLAS")
    tiny_of()
