"""The cache of compiled C++ gives an object back only for the very same input."""

import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_cpp_src import object_cache
from pyllama.bindgen.errors import BindgenError
from tests.components import require_program

# Stands between the cache and the real compiler, to count compilations, and to fake a version
# or the macros that a compiler defines for its CPU.
COMPILER = """#!/bin/sh
cd "$(dirname "$0")"
case " $* " in
  *" --version "*) exec cat version ;;
  *" -c "*) echo >>compilations; . ./before_compiling ;;
esac
exec {compiler} $(cat macros) "$@"
"""


class Project:
    """A source that includes a header, which includes another with the text to compile in."""

    def __init__(self, root):
        self.root, self.folder = root, root / "project"
        self.cache = root / "caches/pyllama/objects"
        (self.folder / "include").mkdir(parents=True)
        (self.folder / "main.cpp").write_text('#include "outer.h"\nconst char * text = TEXT;\n')
        (self.folder / "include/outer.h").write_text('#include "inner.h"\n')
        self.set_text("first text")
        (root / "c++").write_text(COMPILER.format(compiler=require_program("c++")))
        (root / "c++").chmod(0o755)
        for name in ("version", "macros", "compilations", "before_compiling"):
            (root / name).touch()

    def set_text(self, text):
        (self.folder / "include/inner.h").write_text(f'#define TEXT "{text}"\n')

    def compile(self, *flags):
        command, source = [str(self.root / "c++"), *flags], self.folder / "main.cpp"
        return object_cache.compile_cached(command, [self.folder / "include"], source)

    @property
    def compilations(self):
        return len((self.root / "compilations").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    return Project(tmp_path)


def test_the_same_files_in_another_folder_are_not_compiled_again(project):
    first = project.compile()
    project.folder = shutil.move(project.folder, project.root / "moved")
    assert project.compile() == first
    assert project.compilations == 1


def test_a_changed_header_is_compiled_again_and_both_objects_are_kept(project):
    for text in ("first text", "other text") * 2:
        project.set_text(text)
        assert text.encode() in project.compile()
    assert project.compilations == 2


def test_other_flags_another_compiler_and_another_python_share_nothing(project, monkeypatch):
    project.compile()
    project.compile("-O1")
    (project.root / "version").write_text("upgraded")
    project.compile()
    monkeypatch.setitem(sysconfig.get_config_vars(), "SOABI", "another-python")
    project.compile()
    assert project.compilations == 4


def test_machines_with_different_cpus_may_share_a_home_folder(project):
    """`-march=native` is the same flag on both, and only the compiler's own macros differ."""
    project.compile()
    (project.root / "macros").write_text("-D__NEWER_INSTRUCTIONS__")
    project.compile()
    assert project.compilations == 2


def test_a_new_comment_compiles_nothing(project):
    project.compile()
    (project.folder / "include/outer.h").write_text('// A comment.\n#include "inner.h"\n')
    project.compile()
    assert project.compilations == 1


@pytest.mark.parametrize(("flags", "compilations"), [(["-g0", "-g1"], 2), (["-g", "-g0"], 1)])
def test_moved_lines_are_compiled_again_only_for_debug_information(project, flags, compilations):
    project.compile(*flags)
    project.folder = shutil.move(project.folder, project.root / "moved")
    project.compile(*flags)
    assert project.compilations == 1
    source = project.folder / "main.cpp"
    source.write_text("// A comment.\n" + source.read_text())
    project.compile(*flags)
    assert project.compilations == compilations


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes(9) + data[108:]],
    ids=["empty", "cut short", "overwritten"],
)
def test_a_damaged_entry_is_replaced(project, damage):
    first = project.compile()
    (entry,) = project.cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert project.compile() == project.compile() == first
    assert project.compilations == 2


def test_builds_at_once_all_get_the_whole_object(project):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: project.compile(), range(12))) == {project.compile()}


def test_an_edit_during_the_compilation_is_not_stored_as_the_earlier_text(project):
    edit = """echo '#define TEXT "other text"' >project/include/inner.h"""
    (project.root / "before_compiling").write_text(edit)
    assert b"other text" in project.compile()
    (project.root / "before_compiling").write_text("")
    project.set_text("first text")
    assert b"first text" in project.compile()


def test_the_least_recently_used_entry_goes_first(project, monkeypatch):
    monkeypatch.setattr(object_cache, "MAX_ENTRIES", 2)
    for text in ("kept", "dropped", "kept", "third", "kept"):
        project.set_text(text)
        project.compile()
    assert project.compilations == 3
    assert len(list(project.cache.iterdir())) == 2


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(project):
    (project.root / "caches").write_text("a file, where the folder should be")
    assert b"first text" in project.compile()


def test_a_failed_compilation_stores_nothing(project):
    (project.folder / "main.cpp").write_text("not C++")
    with pytest.raises(BindgenError, match=r"The compiler failed: .*main\.cpp"):
        project.compile()
    assert not project.cache.exists()
