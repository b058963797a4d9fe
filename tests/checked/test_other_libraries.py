"""sqlite3 and zlib behind the checks, by the rules in `examples/rules/`."""

import ctypes
import gzip
import importlib.util
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import ClosedError, WrongThreadError
from pyllama.cli.bindgen import bindgen
from pyllama.ownership import live_resources
from tests.checked.support import elsewhere
from tests.components import require_header

RULES = Path(__file__).parents[2] / "examples/rules"
TEXT = b"The capital of France is Paris. " * 200


def generate(folder, name, package, library):
    path, header = folder / f"checked_{name}.py", require_header(f"{name}.h", package)
    line = [
        "--header",
        header,
        "--library",
        library,
        "--rules",
        RULES / f"{name}.rules",
        "--checked",
    ]
    result = CliRunner().invoke(bindgen, [*map(str, line), "--backend", "ctypes", "-o", str(path)])
    assert result.exit_code == 0, result.output
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def sql(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("sql"), "sqlite3", "libsqlite3-dev", "sqlite3")


@pytest.fixture(scope="module")
def z(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("z"), "zlib", "zlib1g-dev", "z")


def connect(sql):
    db = sql.sqlite3_p()
    assert sql.sqlite3_open(b":memory:", ctypes.byref(db)) == sql.SQLITE_OK
    return db


def prepare(sql, db, text):
    statement = sql.sqlite3_stmt_p()
    assert sql.sqlite3_prepare_v2(db, text, -1, ctypes.byref(statement), None) == sql.SQLITE_OK
    return statement


@pytest.fixture
def db(sql):
    yield (opened := connect(sql))
    assert sql.sqlite3_close(opened) == sql.SQLITE_OK


def test_a_statement_keeps_its_connection_and_needs_it(sql):
    statement, before = (
        prepare(sql, db := connect(sql), b"select 6 * 7"),
        live_resources()["sqlite3"],
    )
    parcel = sql.send(statement)
    with pytest.raises(WrongThreadError, match="sqlite3_step: this sqlite3 "):
        elsewhere(lambda: sql.sqlite3_step(parcel.receive()))
    sql.reclaim(statement)
    assert sql.sqlite3_close(db) == sql.SQLITE_OK
    assert (sql.sqlite3_step(statement), sql.sqlite3_column_int(statement, 0)) == (
        sql.SQLITE_ROW,
        42,
    )
    assert sql.sqlite3_finalize(statement) == sql.SQLITE_OK
    assert live_resources()["sqlite3"] == before - 1
    for function, handle in (sql.sqlite3_step, statement), (sql.sqlite3_close, db):
        with pytest.raises(ClosedError):
            function(handle)


def test_a_failed_prepare_makes_nothing_and_a_free_gives_its_code(sql, db):
    sql.sqlite3_finalize(statement := prepare(sql, db, b"select 1"))
    assert sql.sqlite3_prepare_v2(db, b"nonsense", -1, statement, None) == sql.SQLITE_ERROR
    with pytest.raises(ValueError, match="null sqlite3_stmt"):
        sql.sqlite3_step(statement)
    overflowing = prepare(sql, db, b"select abs(-9223372036854775807 - 1)")
    assert sql.sqlite3_step(overflowing) == sql.sqlite3_finalize(overflowing) == sql.SQLITE_ERROR


def test_a_bound_text_is_kept_until_it_is_replaced_and_a_column_goes_stale(sql, db):
    statement, texts = (
        prepare(sql, db, b"select ? || ?"),
        [np.frombuffer(b"ab", "u1").copy() for _ in range(3)],
    )
    alive = [weakref.ref(each) for each in texts]
    for index in (1, 2, 1):
        assert sql.sqlite3_bind_text(statement, index, texts.pop(0), 2, sql.SQLITE_STATIC) == 0
    assert [each() is not None for each in alive] == [False, True, True]
    sql.sqlite3_step(statement)
    column = sql.sqlite3_column_text(statement, 0)
    assert ctypes.string_at(column) == b"abab"
    with pytest.raises(ValueError, match="no column 1"):
        sql.sqlite3_column_text(statement, 1)
    sql.sqlite3_reset(statement)
    with pytest.raises(ClosedError, match="later call of sqlite3_reset"):
        column[0]
    sql.sqlite3_finalize(statement)


def test_a_callback_gets_rows_and_its_exception_reaches_the_caller(sql, db):
    rows = []

    def collect(_data, _count, values, _names):
        rows.append(100 // int(ctypes.string_at(values[0])))
        return 0

    for callback in (sql.sqlite3_exec_callback(collect), collect):
        with pytest.raises(ZeroDivisionError):
            sql.sqlite3_exec(db, b"select 5 union all select 0", callback, None, None)
    assert rows == [20, 20]


def test_zlib_takes_pythons_buffers_and_knows_their_lengths(z):
    packed, size = bytearray(200), ctypes.c_ulong(200)
    assert z.compress(packed, size, TEXT, len(TEXT)) == z.Z_OK
    assert zlib.decompress(packed[: size.value]) == TEXT
    assert z.crc32(z.crc32(0, None, 0), TEXT, len(TEXT)) == zlib.crc32(TEXT)
    with pytest.raises(ValueError, match="dest has room for 200 items"):
        z.compress(packed, ctypes.byref(ctypes.c_ulong(201)), TEXT, len(TEXT))
    with pytest.raises(ValueError, match="buf has room for 6400 items"):
        z.crc32(0, TEXT, len(TEXT) + 1)
    with pytest.raises(OverflowError):
        z.crc32(0, TEXT, -1)


def test_a_stream_is_bounded_as_c_moves_through_it(z):
    stream, packed = z.z_stream(), zlib.compress(TEXT)
    with pytest.raises(ValueError, match="not initialized"):
        z.inflate(stream, z.Z_NO_FLUSH)
    assert z.inflateInit_(stream, z.ZLIB_VERSION, ctypes.sizeof(stream)) == z.Z_OK
    stream.next_in, stream.avail_in = (ctypes.c_ubyte * len(packed))(*packed), len(packed)
    stream.next_out, stream.avail_out = (output := (ctypes.c_ubyte * len(TEXT))()), 400
    assert z.inflate(ctypes.byref(stream), z.Z_NO_FLUSH) == z.Z_OK
    stream.avail_out = len(TEXT)
    with pytest.raises(ValueError, match="next_out has room for 6000 items"):
        z.inflate(stream, z.Z_NO_FLUSH)
    stream.avail_out = len(TEXT) - 400
    assert (z.inflate(stream, z.Z_FINISH), z.inflateEnd(stream)) == (z.Z_STREAM_END, z.Z_OK)
    assert bytes(output) == TEXT


def test_a_gzip_file_is_a_handle(z, tmp_path):
    file = z.gzopen(bytes(path := tmp_path / "text.gz"), b"wb")
    assert (z.gzwrite(file, TEXT, len(TEXT)), z.gzprintf(file, b"%d", 42)) == (len(TEXT), 2)
    assert z.gzclose_w(file) == z.Z_OK
    with pytest.raises(ClosedError):
        z.gzclose(file)
    assert gzip.decompress(path.read_bytes()) == TEXT + b"42"
