"""sqlite3 and zlib, from the system's own headers."""

import re
import zlib

import cffi
import pytest

from pyllama import bindgen
from pyllama.bindgen.model import Function
from tests.bindgen import support
from tests.components import require_header

LIBRARIES = {
    "sqlite": ("sqlite3.h", "libsqlite3-dev", "sqlite3"),
    "z": ("zlib.h", "zlib1g-dev", "z"),
}
TEXT = b"The capital of France is Paris. " * 200


def library_of(name):
    header, package, linked = LIBRARIES[name]
    return bindgen.Library([require_header(header, package)], [linked])


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    """Gives the path of a library's ctypes module."""
    folder = tmp_path_factory.mktemp("modules")

    def generated(name):
        if not (path := folder / f"{name}.py").exists():
            path.write_text(bindgen.generate(library_of(name), "ctypes").text, "utf-8")
        return path

    return generated


@pytest.mark.parametrize("name", LIBRARIES)
def test_sizes_offsets_and_values_are_the_compilers(name, module, tmp_path):
    library = library_of(name)
    asked = support.questions(bindgen.read_headers(library))
    assert len(asked) > 90
    truth = support.compilers_answers(library, asked, tmp_path)
    assert support.ctypes_answers(module(name), asked) == truth
    ffi = cffi.FFI()
    ffi.cdef(bindgen.generate(library, "cffi").text)
    assert support.cffi_answers(ffi, ffi.dlopen(None), asked) == truth
    compile(bindgen.generate(library, "pyi").text, "stubs.pyi", "exec")


def test_the_c_librarys_headers_are_not_read_even_from_an_include_folder():
    header = library_of("z").headers[0]
    api = bindgen.read_headers(bindgen.Library([header], include_dirs=[header.parent]))
    assert api.headers == ("zlib.h", "zconf.h")
    assert {"gzseek", "gzvprintf"} <= {each.name for each in api.all(Function)}  # off_t, va_list


def test_the_module_speaks_of_its_own_library(module, tmp_path):
    assert not re.search(r"(?i)llama\.cpp|ggml", module("z").read_text("utf-8"))
    assert support.output_of(support.run_bare(module("z"), "print(z.__doc__)")).startswith("libz,")
    assert "only libsqlite3 can" in support.run_bare(module("sqlite"), "sqlite.sqlite3()").stderr
    error = support.run_bare(module("z"), "", LIBZ_LIB_DIR=str(tmp_path)).stderr.splitlines()[-1]
    assert re.match(r"ImportError: Cannot load libz\..*LIBZ_LIB_DIR", error)


def test_a_query_calls_back_and_text_is_bound_by_copy_or_in_place(module):
    script = """
        import ctypes
        from sqlite import *

        db, statement, rows = sqlite3_p(), sqlite3_stmt_p(), []
        assert sqlite3_open(b":memory:", db) == SQLITE_OK
        assert sqlite3_exec(db, b"create table t (a, b)", None, None, None) == SQLITE_OK
        assert sqlite3_prepare_v2(db, b"insert into t values (?, ?)", -1, statement, None) == 0
        text = ctypes.create_string_buffer(b"old")
        assert sqlite3_bind_text(statement, 1, text, 3, SQLITE_TRANSIENT) == SQLITE_OK
        assert sqlite3_bind_text(statement, 2, text, 3, SQLITE_STATIC) == SQLITE_OK
        text.value = b"new"
        assert sqlite3_step(statement) == SQLITE_DONE
        sqlite3_finalize(statement)

        @sqlite3_exec_callback
        def collect(user_data, count, values, names):
            rows.append([ctypes.string_at(value) for value in values[:count]])
            return 0

        assert sqlite3_exec(db, b"select a, b from t", collect, None, None) == SQLITE_OK
        assert sqlite3_exec(db, b"select c from t", collect, None, None) == SQLITE_ERROR
        print(rows, sqlite3_errmsg(db), sqlite3_close(db))
    """
    printed = support.output_of(support.run_bare(module("sqlite"), script))
    assert printed == "[[b'old', b'new']] b'no such column: c' 0\n"


def test_zlib_compresses_and_uncompresses(module):
    script = f"""
        text = {TEXT!r}
        packed, size = (z.Bytef * z.compressBound(len(text)))(), z.uLongf(len(text))
        source = (z.Bytef * len(text)).from_buffer_copy(text)
        assert z.compress(packed, size, source, len(text)) == z.Z_OK
        again, room = (z.Bytef * len(text))(), z.uLongf(len(text))
        assert z.uncompress(again, room, packed, size.value) == z.Z_OK
        assert bytes(again) == text
        assert z.uncompress(again, z.uLongf(5), packed, size.value) == z.Z_BUF_ERROR
        print(bytes(packed[: size.value]).hex())
    """
    printed = support.output_of(support.run_bare(module("z"), script))
    assert zlib.decompress(bytes.fromhex(printed)) == TEXT


def test_a_z_stream_inflates_in_pieces(module):
    script = """
        import ctypes
        packed = (z.Bytef * (len(sys.argv[1]) // 2))(*bytes.fromhex(sys.argv[1]))
        stream = z.z_stream(next_in=packed, avail_in=len(packed))
        piece, status = (z.Bytef * 99)(), z.Z_OK
        # zlib refuses a stream whose size is not the one that it was compiled with.
        assert z.inflateInit_(stream, z.ZLIB_VERSION, ctypes.sizeof(stream)) == z.Z_OK
        while status == z.Z_OK:
            stream.next_out, stream.avail_out = piece, len(piece)
            status = z.inflate(stream, z.Z_NO_FLUSH)
            sys.stdout.buffer.write(bytes(piece[: len(piece) - stream.avail_out]))
        assert (status, z.inflateEnd(stream)) == (z.Z_STREAM_END, z.Z_OK)
    """
    done = support.run_bare(module("z"), script, zlib.compress(TEXT).hex())
    assert support.output_of(done) == TEXT.decode()


def test_the_cdef_calls_zlib_with_no_compiler():
    ffi = cffi.FFI()
    ffi.cdef(bindgen.generate(library_of("z"), "cffi").text)
    assert ffi.dlopen("z").crc32(0, TEXT, len(TEXT)) == zlib.crc32(TEXT)
