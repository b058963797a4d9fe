import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from pyllama._support.file_lock import locked_file
from pyllama.stores import DirectoryStore
from pyllama.stores import directory as _directory
from tests.stores.layout import STORED_NAMES


def names(folder):
    return {path.name for path in folder.iterdir()}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.pyllama"))


def writer(folder, max_bytes, code):
    """Another process, which runs `code` with a `store` on the folder."""
    script = f"""
import os, pathlib, resource, signal, sys
from pyllama.stores import DirectoryStore
store = DirectoryStore(sys.argv[1], {max_bytes})
{code}
"""
    return subprocess.Popen([sys.executable, "-c", script, folder])


@pytest.mark.parametrize(("key", "name"), STORED_NAMES.items(), ids=STORED_NAMES.values())
def test_the_stored_layout(tmp_path, key, name):
    entry = tmp_path / f"{name}.pyllama"
    entry.write_bytes(b"old")
    store = DirectoryStore(tmp_path)
    assert store.get(key) == b"old"
    store.put(key, b"newer")
    assert entry.read_bytes() == b"newer"
    assert names(tmp_path) == {entry.name, ".pyllama-lock"}
    assert (tmp_path / ".pyllama-lock").read_bytes() == b"00000000000000000005"


def test_other_files_are_neither_counted_nor_touched(tmp_path):
    foreign = {"notes.pyllama", "0" * 64, "0" * 64 + ".pyllama.bak", "x.tmp"}
    for name in foreign:
        (tmp_path / name).write_bytes(bytes(1000))
    (tmp_path / ("1" * 64 + ".pyllama")).mkdir()
    store = DirectoryStore(tmp_path, 200)
    for key in "abcd":
        store.put(key, bytes(100))
    assert [key for key in "abcd" if store.get(key)] == ["c", "d"]
    assert names(tmp_path) > foreign


def test_processes_share_one_bound_and_see_whole_values(tmp_path):
    code = """
for step in range(150):
    store.put(str(step % 20), bytes([step]) * 10_000)
    data = store.get(str(step * 7 % 20))
    assert data is None or data == data[:1] * 10_000 != b""
"""
    processes = [writer(tmp_path, 50_000, code) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert stored_bytes(tmp_path) == int((tmp_path / ".pyllama-lock").read_bytes()) == 50_000


def test_a_writer_killed_before_its_rename_leaves_the_old_value_and_no_litter(tmp_path):
    store = DirectoryStore(tmp_path)
    store.put("key", b"old")
    clean = names(tmp_path)
    code = """
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
store.put("key", b"new")
"""
    assert writer(tmp_path, 100, code).wait() == -signal.SIGKILL
    assert names(tmp_path) > clean
    assert store.get("key") == b"old"
    store.delete("another")
    assert names(tmp_path) == clean


def test_a_writer_killed_after_its_rename_is_still_counted(tmp_path):
    store = DirectoryStore(tmp_path, 200)
    store.put("a", bytes(100))
    code = """
pathlib.Path.replace = lambda *paths: (os.replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
store.put("b", bytes(100))
"""
    assert writer(tmp_path, 200, code).wait() == -signal.SIGKILL
    store.put("c", bytes(100))
    assert [key for key in "abc" if store.get(key)] == ["b", "c"]


def test_a_full_disk_raises_and_keeps_the_old_value(tmp_path):
    store = DirectoryStore(tmp_path)
    store.put("key", b"old")
    clean = names(tmp_path)
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    store.put("key", bytes(2000))
except OSError:
    os._exit(7)
"""
    assert writer(tmp_path, 10_000, code).wait() == 7
    assert (store.get("key"), names(tmp_path)) == (b"old", clean)


def test_a_stuck_writer_fails_other_writers_and_holds_up_no_reader(tmp_path, monkeypatch):
    store = DirectoryStore(tmp_path)
    store.put("key", b"old")
    monkeypatch.setattr(_directory, "_LOCK_TIMEOUT", 0.0)
    with locked_file(tmp_path / ".pyllama-lock", 0):
        with pytest.raises(TimeoutError, match="other writers"):
            store.put("key", b"new")
        assert store.get("key") == b"old"


def test_the_lock_is_the_flock_that_earlier_releases_take(tmp_path, monkeypatch):
    store = DirectoryStore(tmp_path)
    store.put("key", b"old")
    monkeypatch.setattr(_directory, "_LOCK_TIMEOUT", 0.0)
    with open(tmp_path / ".pyllama-lock", "rb+", buffering=0) as theirs:
        with store._locked(), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(TimeoutError):
            store.put("key", b"newer")
        assert os.pread(theirs.fileno(), 99, 0) == b"00000000000000000003"
        fcntl.flock(theirs, fcntl.LOCK_UN)
        store.put("key", b"newer")
        assert os.pread(theirs.fileno(), 99, 0) == b"00000000000000000005"  # in the same file


def test_a_full_store_is_rarely_scanned(tmp_path, monkeypatch):
    scans = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    store = DirectoryStore(tmp_path, 2000)
    for number in range(600):
        store.put(str(number), bytes(10))
    assert 1 < len(scans) <= 21
    assert 1800 <= stored_bytes(tmp_path) <= 2000


@pytest.mark.parametrize("usage", [b"", b"12", b"rubbish" * 9])
def test_a_damaged_count_is_made_again(tmp_path, usage):
    store = DirectoryStore(tmp_path, 100)
    store.put("a", bytes(80))
    (tmp_path / ".pyllama-lock").write_bytes(usage)
    store.put("b", bytes(80))
    assert stored_bytes(tmp_path) == 80


def test_the_folder_is_private_stays_put_and_may_be_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = DirectoryStore("deep/store")
    monkeypatch.chdir("deep")
    shutil.rmtree("store")
    assert store.get("key") is None
    store.put("key", b"data")
    assert stored_bytes(tmp_path / "deep/store") == 4
    assert (tmp_path / "deep/store").stat().st_mode & 0o077 == 0
