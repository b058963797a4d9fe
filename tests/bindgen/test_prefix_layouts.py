"""llama.cpp as a CMake build folder, and as a release that has only libraries."""

import subprocess
from pathlib import Path

import pytest

from pyllama import bindgen
from pyllama.bindgen.prefix import find_headers, find_libraries
from tests.bindgen.support import other_prefix_path, output_of, run_bare
from tests.bindgen.test_command import invoke
from tests.components import missing, require_program

SOURCE = Path(__file__).parents[2] / ".cache/llama.cpp"


@pytest.fixture(scope="module")
def installed(prefix):
    """A prefix that was built from `SOURCE`."""
    if not SOURCE.is_dir():
        missing(f"{SOURCE} is not there; `make llama-source` fetches it")
    header = "include/llama.h"
    is_ours = (prefix / header).read_bytes() == (SOURCE / header).read_bytes()
    return prefix if is_ours else other_prefix_path()


def link_libraries(installed, folder):
    folder.mkdir(exist_ok=True)
    for path in find_libraries(installed)["llama"].parent.glob("lib*"):
        (folder / path.name).symlink_to(path)
    return folder


def configure(folder, shared):
    command = [
        require_program("cmake"),
        "-S",
        SOURCE,
        "-B",
        folder,
        f"-DBUILD_SHARED_LIBS={shared}",
    ]
    unwanted = ("COMMON", "TESTS", "EXAMPLES", "TOOLS", "APP")
    command += [f"-DLLAMA_BUILD_{name}=OFF" for name in unwanted]
    subprocess.run(command, check=True, capture_output=True)


def generated(tmp_path, *arguments):
    """The functions of the module that these arguments give, once it has been called."""
    result = invoke(*arguments, "-o", tmp_path / "llama.py")
    assert result.exit_code == 0, result.stderr
    script = """
        assert llama.llama_context_default_params().n_batch == 2048
        print(*(name for name, f in vars(llama).items() if hasattr(type(f), 'argtypes')))
    """
    return set(output_of(run_bare(tmp_path / "llama.py", script)).split())


def test_a_cmake_build_folder(installed, tmp_path):
    build = tmp_path / "build"
    configure(build, "ON")
    assert f"cmake --build {build}" in invoke("--prefix", build).stderr

    link_libraries(installed, build / "bin")
    assert generated(tmp_path, "--prefix", build) == generated(tmp_path, "--prefix", installed)
    assert invoke("diff", build, installed).stdout.startswith("Changes: 0.")

    # The shared libraries of the earlier build are still there, and are stale.
    configure(build, "OFF")
    assert "is a static build" in invoke("--prefix", build).stderr


def test_a_build_folder_whose_source_has_gone(tmp_path):
    (tmp_path / "CMakeCache.txt").write_text("llama.cpp_SOURCE_DIR:STATIC=/moved\n")
    with pytest.raises(bindgen.BindgenError, match=r"/moved/include/llama\.h.* -I"):
        bindgen.read_headers(tmp_path)


def test_a_release_with_the_headers_of_its_source(installed, tmp_path):
    release = link_libraries(installed, tmp_path / "release")
    assert "name its source with -I" in invoke("--prefix", release).stderr

    whole = generated(tmp_path, "--prefix", release, "-I", SOURCE)
    assert {"llama_decode", "gguf_free", "mtmd_free"} <= whole
    folders = "-I", SOURCE / "include", "-I", SOURCE / "ggml/include"
    without_mtmd = {name for name in whole if not name.startswith("mtmd_")}
    assert generated(tmp_path, "--prefix", release, *folders) == without_mtmd

    named = "--header", SOURCE / "include/llama.h", "--library", find_libraries(release)["llama"]
    assert generated(tmp_path, *named, *folders) == without_mtmd


@pytest.mark.usefixtures("installed")
def test_pyllamas_own_build_refuses_headers_that_are_not_installed():
    with pytest.raises(bindgen.BindgenError, match=r"gguf\.h is not installed"):
        find_headers(SOURCE)
