import os
import subprocess
import sys
from pathlib import Path

import pytest

import pyllama
from pyllama._support.system.machine import usable_cpus
from pyllama.core.model.model import native_model
from pyllama.raw import lib
from tests.core.support import context, feed, run_python

SOURCES = Path(__file__).parents[3] / "llama_cpp_src/native"


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    """The policy's thread count for each token, on a made-up machine."""
    program = tmp_path_factory.mktemp("policy") / "policy"
    source = Path(__file__).with_name("thread_policy.cpp")
    subprocess.run(["c++", "-std=c++17", f"-I{SOURCES}", source, "-o", program], check=True)

    def run(most, lines):
        output = subprocess.check_output([program, str(most)], input="".join(lines), text=True)
        return list(map(int, output.split()))

    return run


def tokens(count, free, seen=None, noise=0.0, turns=0):
    return [f"{free} {seen or free} {noise} {turns}\n"] * count


@pytest.mark.parametrize("most", [2, 8])
def test_a_busy_core_is_left_and_taken_back(counts, most):
    used = counts(most, tokens(50, most - 1) + tokens(10, most))
    assert set(used[2:50]) == {most - 1}
    assert set(used[53:]) == {most}


def test_many_busy_cores_are_left_in_a_few_tokens(counts):
    assert set(counts(16, tokens(50, 8))[5:]) == {8}
    assert set(counts(4, tokens(50, 0))[5:]) == {1}


def test_noise_changes_nothing(counts):
    bursts = (tokens(1, 2, noise=0.02) + tokens(5, 2, noise=0.004)) * 20
    wake_ups = tokens(100, 2, noise=0.02, turns=5000)
    assert set(counts(2, bursts + wake_ups)) == {2}


def test_cores_that_only_look_free_are_seldom_tried(counts):
    used = counts(2, tokens(1000, 1, seen=64) + tokens(90, 2))
    assert used[:1000].count(2) < 40
    assert used[-1] == 2


def count_of(ctx):
    with ctx.pointer() as raw:
        return lib.llama_n_threads(raw)


@pytest.fixture
def occupy_cores(f16):
    if usable_cpus() < 2 or native_model(f16).on_gpu or not Path("/proc/self/schedstat").exists():
        pytest.skip("the thread count is fixed here")
    spin = "import os, sys\nprint(flush=True)\nwhile os.getppid() == int(sys.argv[1]): pass"
    command, others = [sys.executable, "-c", spin, str(os.getpid())], []

    def occupy():
        others.extend(
            subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(os.cpu_count())
        )
        for other in others:
            other.stdout.readline()

    yield occupy
    for other in others:
        other.kill()
        other.communicate()


def test_cores_that_become_busy_are_left(f16, occupy_cores):
    ctx = context(f16, n_threads=None)
    feed(ctx, [1])
    occupy_cores()
    for _ in range(200):
        feed(ctx, [1])
        if count_of(ctx) < ctx.n_threads:
            break
    assert count_of(ctx) < ctx.n_threads


def test_only_the_default_gives_way(f16, occupy_cores):
    occupy_cores()
    default, given = context(f16, n_threads=None), context(f16, n_threads=2)
    feed(given, [1])
    assert count_of(given) == 2
    feed(default, [1])
    assert count_of(default) < default.n_threads

    with default.pointer() as raw:
        lib.llama_set_n_threads(raw, 2, 3)
    for _ in range(3):
        feed(default, [1])
    assert count_of(default) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the limit does not count threads")
def test_a_system_that_refuses_threads(vision_paths):
    if "OPENMP" not in pyllama.system_info().features["CPU"]:
        pytest.skip("this llama.cpp has no OpenMP")
    script = """
        import os, resource, sys, pytest, pyllama
        from tests.core.support import assert_close, batch_of, context, feed, fresh
        from tests.pictures import picture
        pyllama.core.context.settings.usable_cpus = pyllama.core.model.projector.usable_cpus = (
            lambda: 4
        )
        model = pyllama.Model(sys.argv[1], mmproj=sys.argv[2], n_gpu_layers=0)
        default, given = context(model, n_threads=None), context(model, n_threads=4)
        expected = fresh(model, [1, 2])
        with_picture = batch_of(model.prompt_tokens([pyllama.Image(picture(0))]))
        pyllama.release_threads()
        if os.getuid() == 0:  # the limit does not bind root
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        assert_close(feed(default, [1, 2]), expected)
        with pytest.raises(pyllama.NativeError, match="4 threads.*room for only 1"):
            feed(given, [1, 2])
        with pytest.raises(pyllama.NativeError, match="pids limit"):
            default.decode(with_picture)
    """
    status, _, errors = run_python(script, *next(iter(vision_paths.values())))
    assert status == 0, errors
