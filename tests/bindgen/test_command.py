"""`pyllama bindgen`, and what it says of a bad prefix."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from pyllama import bindgen as generator
from pyllama._support.system import shared_libraries
from pyllama.cli.program import program
from tests.bindgen.support import make_prefix

HEADER = "int present(void);\nint absent(void);\n"
SOURCE = "int present(void) { return 1; }"


def invoke(*arguments):
    return CliRunner().invoke(
        program, ["bindgen", *list(map(str, arguments))], catch_exceptions=False
    )


@pytest.mark.parametrize("backend", ["ctypes", "cffi", "pyi"])
def test_writes_the_file_and_reports_the_rest(tmp_path, backend):
    prefix = make_prefix(tmp_path, HEADER, SOURCE)
    result = invoke("--prefix", prefix, "--backend", backend, "-o", tmp_path / "out")
    assert (result.exit_code, result.stdout) == (0, "")
    assert result.stderr == "not bound: llama.h:2: absent: no library exports it\n"
    assert (tmp_path / "out").read_text() == generator.generate(prefix, backend).text


def test_the_default_prefix_is_pyllamas_own(ctypes_module, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_PREFIX", raising=False)
    assert invoke().stdout == ctypes_module.read_text("utf-8")


def test_the_environment_names_the_prefix_unless_the_option_does(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_PREFIX", str(make_prefix(tmp_path / "a", HEADER, SOURCE)))
    assert "def present(" in invoke().stdout
    other = invoke("--prefix", make_prefix(tmp_path / "b", "", "")).stdout
    assert "def ggml_version(" in other
    assert "def present(" not in other


def test_needs_neither_the_native_module_nor_a_compiler(tmp_path):
    script = (
        "import sys; sys.modules['_pyllama_native'] = None\n"
        "from pyllama.cli.bindgen import bindgen; bindgen()"
    )
    command = [sys.executable, "-c", script, "--prefix", make_prefix(tmp_path, HEADER, SOURCE)]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
    assert "def present(" in done.stdout, done.stderr


def _not_a_library(folder):
    make_prefix(folder, HEADER, SOURCE)
    (folder / "lib" / shared_libraries.library_patterns("llama")[0]).write_text("text")


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda folder: None, "include/llama.h. A prefix is"),
        (lambda folder: make_prefix(folder, HEADER), "libllama."),
        (_not_a_library, "Cannot load the libraries"),
        (
            lambda f: make_prefix(f, "int a(void), b(void), c(void);", ""),
            "do not match its headers",
        ),
        (
            lambda f: make_prefix(
                f,
                "",
                "#include <signal.h>\n__attribute__((constructor)) void f() { raise(SIGILL); }",
            ),
            "compiled for a CPU",
        ),
    ],
)
def test_a_bad_prefix_is_one_message_and_spares_the_old_file(tmp_path, prepare, words):
    prepare(tmp_path)
    (tmp_path / "out").write_text("the last good one")
    result = invoke("--prefix", tmp_path, "-o", tmp_path / "out")
    assert result.exit_code == 1
    assert words in result.stderr
    assert (tmp_path / "out").read_text() == "the last good one"


def test_an_unknown_backend_is_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="ctypes, cffi, pyi"):
        generator.generate(tmp_path, "swig")


def test_diff_takes_two_headers(tmp_path):
    (tmp_path / "old.h").write_text("int f(int a);")
    (tmp_path / "new.h").write_text("int f(long a);")
    result = invoke("diff", tmp_path / "old.h", tmp_path / "new.h", "--check")
    assert (result.exit_code, result.stdout.split(" (")[0]) == (1, "changed function f")


def test_diff_as_text_and_json(tmp_path):
    old = make_prefix(tmp_path / "old", "void gone(void);\n")
    new = make_prefix(tmp_path / "new", "extern int variable;\n")
    text = invoke("diff", old, new)
    assert text.exit_code == 0
    assert text.stdout.startswith("removed function gone (llama.h:1)  [breaks ABI]\n")
    assert "llama.h:1: variable" in text.stderr

    document = json.loads(invoke("diff", old, new, "--json").stdout)
    assert document["breaks_abi"]
    assert [(c["action"], c["name"]) for c in document["changes"]] == [("removed", "gone")]
    assert [each["name"] for each in document["not_compared"]] == ["variable"]

    assert invoke("diff", old, new, "--check").exit_code == 1
    assert invoke("diff", new, old, "--check").exit_code == 0
