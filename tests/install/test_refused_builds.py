"""A build that cannot work says why in one line, before it compiles anything."""

import shutil
import sys

import pytest

from llama_cpp_src import locate
from tests.bindgen.support import make_prefix
from tests.components import require_module
from tests.install.support import CHECKOUT, refusal


@pytest.fixture
def refused(tmp_path):
    """Builds a wheel as pip would, with these settings, and gives the message."""
    require_module("setuptools")
    source = tmp_path / "source"
    for folder in ("pyllama", "llama_cpp_src"):
        shutil.copytree(CHECKOUT / folder, source / folder)
    for file in ("setup.py", "build_ffi.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / file, source)
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return lambda **settings: refusal(sys.executable, "-c", script, cwd=source, **settings)


def test_no_compiler(refused):
    message = refused(CXX="absent-c++")
    assert "`absent-c++` is not on PATH" in message
    assert "build-essential" in message


def test_a_prefix_without_headers(refused, tmp_path):
    message = refused(LLAMA_CPP_PREFIX=tmp_path)
    assert f"LLAMA_CPP_PREFIX is set. Found no {tmp_path}/include/llama.h" in message


def test_a_prefix_without_libraries(refused, tmp_path):
    message = refused(LLAMA_CPP_PREFIX=make_prefix(tmp_path / "prefix", ""))
    assert "libllama." in message
    assert f"{tmp_path}/prefix/lib" in message


@pytest.mark.parametrize(
    ("arguments", "unmet"),
    [
        ("-DGGML_CUDA=on -DGGML_OPENMP=1", "GGML_CUDA=ON"),
        ("-DLLAMA_CUBLAS=on", "GGML_CUDA=ON"),
        ("-D GGML_OPENMP:BOOL=OFF -DGGML_CUDA=0 -DCMAKE_BUILD_TYPE=Release", "GGML_OPENMP=OFF"),
    ],
)
def test_a_cached_llama_cpp_that_is_not_what_was_asked_for(refused, tmp_path, arguments, unmet):
    cached = make_prefix(tmp_path / "cached", "", "")
    name, version = locate.PIN.split("==")
    info = cached / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (cached / "lib/cmake/ggml").mkdir(parents=True)
    config = 'set(GGML_CUDA "OFF")\nset(GGML_OPENMP "ON")\n'
    (cached / "lib/cmake/ggml/ggml-config.cmake").write_text(config)

    message = refused(PYTHONPATH=cached, CMAKE_ARGS=arguments)
    assert f"CMAKE_ARGS asks for {unmet}, but" in message
    assert "PIP_NO_CACHE_DIR=1" in message
    assert "UV_NO_CACHE=1" in message
