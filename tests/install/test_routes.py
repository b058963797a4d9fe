"""Real installations into new virtual environments, used after their sources are deleted.

Two builds cover three routes: sdist -> wheel on the pinned llama.cpp, and a git URL on a user's.
"""

import shutil
import sys
import zipfile

import pytest

from llama_cpp_src import locate
from tests.bindgen.support import other_prefix_path
from tests.components import require_module
from tests.install.support import PIP, Installation, commit_working_tree, refusal, run

# The limit allows for compiling llama.cpp, which pip's cache has unless it was cleared.
pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

BOTH_PACKAGES = """
import logging, runpy, sys
for name in sys.argv[2:]:
    __import__(name)
import llama_cpp
from pyllama.raw import ffi, lib

ours, theirs = [], []
handler = logging.Handler()
handler.emit = ours.append
logging.getLogger("pyllama").addHandler(handler)
logging.getLogger("pyllama").setLevel(logging.DEBUG)
callback = llama_cpp.llama_log_callback(lambda level, text, data: theirs.append(text))
llama_cpp.llama_log_set(callback, None)

peer = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1)
print(peer("The capital of France is", max_tokens=16, temperature=0)["choices"][0]["text"])
lib.ggml_time_us()  # any call delivers the log, so a line of theirs would now be in `ours`
assert theirs and not ours
theirs.clear()
runpy.run_path("generate_raw.py")
assert ours and not theirs

their_abort_callback = llama_cpp.llama_cpp._lib.ggml_set_abort_callback(None)
assert not their_abort_callback and lib.ggml_set_abort_callback(ffi.NULL)
"""


@pytest.fixture(scope="module")
def expected(reference):
    return reference["continuations"][0]["greedy_text"].strip()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return commit_working_tree(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    require_module("build")
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(checkout, folder / "source")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, source, cwd=folder)
    shutil.rmtree(source)
    run(*PIP, "wheel", "--no-deps", *folder.glob("*.tar.gz"), cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    yield Installation(folder, wheel)
    shutil.rmtree(folder)


def test_the_wheel_has_the_whole_package_and_the_licence(wheel, checkout):
    names = set(zipfile.ZipFile(wheel).namelist())
    listed = run("git", "ls-files", "pyllama", cwd=checkout).split()
    assert {name for name in names if name.startswith("pyllama/")} == set(listed)
    assert {"_pyllama_native/LICENSE.llama.cpp", "_pyllama_native/binding.pyi"} <= names
    tops = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"pyllama", "_pyllama_native"}


def test_the_wheel_completes_a_prompt(from_wheel, f16_path, expected):
    assert not list(from_wheel.folder.glob("venv/lib/*/site-packages/llama_cpp*"))
    assert from_wheel.complete(f16_path) == expected


def test_the_checkout_may_shadow_the_installation(from_wheel, checkout):
    script = "import pyllama.raw as raw; print(raw.__file__)"
    assert run(from_wheel.python, "-c", script, cwd=checkout).startswith(str(checkout))


@pytest.fixture(scope="module")
def peer(from_wheel):
    """A folder with llama-cpp-python, outside the virtual environment."""
    from_wheel.install("--target", "peer", locate.PIN)
    return from_wheel.folder / "peer"


@pytest.mark.parametrize("order", [("llama_cpp", "pyllama.raw"), ("pyllama.raw", "llama_cpp")])
def test_shares_a_process_with_llama_cpp_python(from_wheel, peer, f16_path, expected, order):
    command = (from_wheel.python, "-c", BOTH_PACKAGES, f16_path, *order)
    printed = run(*command, cwd=from_wheel.folder, PYTHONPATH=peer)
    assert [line.strip() for line in printed.splitlines()] == [expected, expected]


def test_the_bundled_libraries_have_no_process_wide_symbols(from_wheel):
    elffile = require_module("elftools.elf.elffile")
    libraries = list(from_wheel.folder.glob("venv/lib/*/site-packages/_pyllama_native/lib/*.so.*"))
    assert libraries or sys.platform != "linux"
    for path in libraries:
        with path.open("rb") as file:
            symbols = elffile.ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            bindings = {each["st_info"]["bind"] for each in symbols}
        assert bindings <= {"STB_LOCAL", "STB_GLOBAL", "STB_WEAK"}


def test_a_git_url_works_until_the_users_prefix_is_gone(checkout, tmp_path, f16_path, expected):
    prefix = tmp_path / "prefix"
    prefix.symlink_to(other_prefix_path())
    source = shutil.copytree(checkout, tmp_path / "source")
    installed = Installation(tmp_path, f"git+{source.as_uri()}", LLAMA_CPP_PREFIX=prefix)
    shutil.rmtree(source)
    assert installed.complete(f16_path) == expected

    prefix.unlink()
    message = refusal(installed.python, "-c", "import pyllama.raw", cwd=tmp_path)
    assert message.startswith("ImportError")
    assert f"{prefix}/lib, which is now missing" in message
    shutil.rmtree(tmp_path / "venv")
