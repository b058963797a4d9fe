"""The installed llama.cpp, as the C compiler and the libraries' symbol tables see it."""

import re

import cffi
import pytest

from pyllama import bindgen
from pyllama.bindgen.model import Constant, Enum, Record
from pyllama.errors import NativeError
from pyllama.raw import build, ffi, lib
from tests.bindgen import support
from tests.components import require_module


@pytest.fixture(scope="module")
def asked(api):
    return support.questions(api)


@pytest.fixture(scope="module")
def truth(prefix, asked, tmp_path_factory):
    assert len(asked) > 900
    return support.compilers_answers(prefix, asked, tmp_path_factory.mktemp("c"))


def test_cffi_has_the_compilers_sizes_offsets_and_values(asked, truth):
    assert support.cffi_answers(ffi, lib, asked) == truth


def test_ctypes_has_the_compilers_sizes_offsets_and_values(ctypes_module, asked, truth):
    assert support.ctypes_answers(ctypes_module, asked) == truth


def test_the_model_has_the_compilers_layout(api, truth):
    for record in api.all(Record):
        name = support.c_name(record)
        assert record.fields is None or record.size == truth["sizeof", name, None]
        for field in record.members:
            assert field.offset == truth["offsetof", name, field.name]


def test_the_cdef_serves_without_a_compiler(prefix, asked, truth):
    standalone = cffi.FFI()
    standalone.cdef(bindgen.generate(prefix, "cffi").text)
    library = standalone.dlopen(str(build.libraries[0]))
    assert support.cffi_answers(standalone, library, asked) == truth
    assert library.ggml_type_size(library.GGML_TYPE_F16) == 2


def test_every_declared_and_exported_function_is_bound(prefix, ctypes_module):
    elffile = require_module("elftools.elf.elffile")
    exported = set()
    for path in build.libraries:
        with path.open("rb") as file:
            symbols = elffile.ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            exported |= {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}
    expected = exported & set(re.findall(r"(\w+)\s*\(", support.as_the_compiler_reads(prefix)))
    assert len(expected) > 900

    in_cffi = {name for name in dir(lib) if name.islower() and not name.startswith("pyllama_")}
    assert in_cffi == expected
    script = "print(*(name for name, f in vars(llama).items() if hasattr(type(f), 'argtypes')))"
    assert set(support.output_of(support.run_bare(ctypes_module, script)).split()) == expected


def test_every_struct_enum_and_macro_is_bound_or_reported(prefix, api):
    text = support.as_the_compiler_reads(prefix, "-dD")
    assert set(re.findall(r"\bstruct (\w+)", text)) == {r.name for r in api.all(Record) if r.tagged}
    assert set(re.findall(r"\benum (\w+)", text)) == {e.name for e in api.all(Enum) if e.tagged}
    bodies = " ".join(re.findall(r"\benum\s+\w*\s*\{(.*?)\}", text, re.S))
    assert set(re.findall(r"\b[A-Z]\w+", bodies)) <= set(dir(lib))

    macros = set(re.findall(r"^#define (\w+)(?:\(| +(?!extern|restrict|_Noreturn)\S)", text, re.M))
    constants = {each.name for each in api.all(Constant)}
    assert macros <= constants | {each.name for each in api.omissions}
    assert set(re.findall(r"^#define (\w+) \(?-?\d", text, re.M)) <= constants <= set(dir(lib))
    assert ffi.string(lib.GGUF_MAGIC) == b"GGUF"


def test_a_function_that_no_library_exports_is_left_out():
    assert not hasattr(lib, "ggml_threadpool_get_n_threads")


def test_ggml_abort_is_guarded_although_it_is_variadic():
    with pytest.raises(NativeError, match="on purpose"):
        lib.ggml_abort(b"here.c", 1, b"on purpose")
