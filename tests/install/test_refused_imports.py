"""An installation that has gone stale says so at import. Each test spoils a copy of this one."""

import shutil
import sys
from importlib.resources import files

import pytest

from pyllama.raw import build
from tests.bindgen.support import compile_c
from tests.install.support import CHECKOUT, refusal, run

IMPORT = (sys.executable, "-c", "import pyllama.raw")


@pytest.fixture
def site(tmp_path):
    """A folder whose `_pyllama_native` shadows the installed one, for a Python started in it."""
    shutil.copytree(files("_pyllama_native"), tmp_path / "_pyllama_native")
    run(*IMPORT, cwd=tmp_path)
    return tmp_path


def pretend(site, statement):
    """Change what the copy says about its build."""
    with (site / "_pyllama_native/__init__.py").open("a") as file:
        file.write(statement + "\n")


def test_a_build_for_a_better_cpu_is_refused_before_it_is_loaded(site):
    pretend(site, "CPU_FEATURES.append('avx1024')")
    next(site.glob("_pyllama_native/binding.*.so")).unlink()
    message = refusal(*IMPORT, cwd=site)
    assert message.startswith("ImportError: This llama.cpp was compiled for a CPU with avx1024,")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_cpu_is_read_as_the_kernel_reads_it():
    from _pyllama_native import CPU_FEATURES, cpu

    from pyllama.raw import lib

    with open("/proc/cpuinfo") as file:
        kernel = set(file.read().split())
    ours = {word[1:]: word[0] == "+" for word in cpu.FEATURES.split()}
    same_names = {"ssse3", "avx", "avx2", "avx_vnni", "fma", "f16c", "bmi2", "avx512_vnni", "sve"}
    for name in same_names & ours.keys():
        assert ours[name] == (name in kernel), name
        assert name in CPU_FEATURES or not getattr(lib, f"ggml_cpu_has_{name}")()


def test_changed_headers_are_refused(site):
    shutil.copytree(build.include_dir, site / "upgraded/include", ignore=_all_but_llama_h)
    pretend(site, f"PREFIX = {str(site / 'upgraded')!r}")
    run(*IMPORT, cwd=site)
    (site / "upgraded/include/llama.h").write_text("// another version")
    assert "llama.h has changed since pyllama was built" in refusal(*IMPORT, cwd=site)


def _all_but_llama_h(folder, names):
    return set(names) - {"llama.h"}


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_PRELOAD")
def test_a_library_of_another_version_is_refused(tmp_path):
    impostor = tmp_path / "impostor.so"
    code = 'const char * ggml_commit(void) { return "0ther"; }'
    compile_c(build.prefix, code, impostor, "-shared", "-fPIC")
    message = refusal(*IMPORT, cwd=tmp_path, LD_PRELOAD=impostor)
    assert message.startswith("ImportError")
    assert build.version in message
    assert "0ther" in message


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (lambda path: path.write_text("// newer"), "has changed"),
        (lambda path: path.rename(path.parents[1] / path.name), "has been moved or deleted"),
        (lambda path: path.unlink(), "has been moved or deleted"),
    ],
    ids=["changed", "moved", "deleted"],
)
def test_a_checkout_whose_cpp_is_not_what_was_built_is_refused(tmp_path, edit, verdict):
    for folder in ("pyllama", "llama_cpp_src"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    run(*IMPORT, cwd=tmp_path)
    edit(tmp_path / "llama_cpp_src/native/context/step.cpp")
    message = refusal(*IMPORT, cwd=tmp_path)
    assert f"context/step.cpp {verdict} since pyllama was built" in message


def test_a_checkout_that_was_never_installed_says_how_to():
    message = refusal(sys.executable, "-S", *IMPORT[1:], cwd=CHECKOUT)
    assert "pip install ." in message
