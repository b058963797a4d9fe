"""What holds for all stores."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama.stores import DirectoryStore, MemoryStore, RedisStore, Store

AWKWARD_KEYS = [
    *["", " ", ".", "..", "../x", "/x", "a/b", "a\\b", "*", "{a}", "partial:", ".pyllama-lock"],
    *["a", "A", "a\0", "a\0b", "a\n", "\u00e9", "e\u0301", "?", "\ufffd"],
    *["\ud800", "\udcc3\udca9", "\ud83d\ude00", "\U0001f600", "k" * 100_000, "k" * 100_001],
]


@pytest.fixture(params=["memory", "directory", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return RedisStore(request.getfixturevalue("redis_server").url)
    return MemoryStore(2**30) if request.param == "memory" else DirectoryStore(tmp_path / "store")


@pytest.fixture(params=["memory", "directory"])
def bounded(request, tmp_path):
    """Makes a store of a given size."""
    if request.param == "memory":
        return MemoryStore
    return lambda max_bytes: DirectoryStore(tmp_path, max_bytes)


def held(store, keys):
    return "".join(key for key in keys if store.get(key) is not None)


def test_put_get_replace_delete(store):
    assert isinstance(store, Store)
    assert store.get("key") is None
    for data in (bytes(range(256)), b"shorter", b""):
        store.put("key", data)
        assert store.get("key") == data
    store.delete("key")
    store.delete("key")
    assert store.get("key") is None


def test_touch_tells_whether_an_entry_is_there(store):
    store.put("key", b"")
    assert (store.touch("key"), store.touch("other")) == (True, False)
    assert (store.get("key"), store.get("other")) == (b"", None)


def test_touch_counts_as_a_use(bounded):
    store = bounded(20)
    for key in "ab":
        store.put(key, bytes(10))
    store.touch("a")
    store.put("c", bytes(10))
    assert held(store, "abc") == "ac"


def test_any_text_is_a_key_of_its_own(store, tmp_path):
    for number, key in enumerate(AWKWARD_KEYS):
        store.put(key, b"%d" % number)
    assert [int(store.get(key)) for key in AWKWARD_KEYS] == list(range(len(AWKWARD_KEYS)))
    assert {path.name for path in tmp_path.iterdir()} <= {"store"}


def test_wrong_types_are_refused(store):
    for call in (store.get, store.delete, lambda key: store.put(key, b"")):
        with pytest.raises(TypeError, match="key must be a str, not bytes"):
            call(b"key")
    with pytest.raises(TypeError, match="data must be bytes, not bytearray"):
        store.put("key", bytearray(3))


def test_threads_see_only_whole_values(store):
    values = [bytes([number]) * (600_000 + number) for number in range(4)]
    store.put("key", values[0])
    start = threading.Barrier(len(values))

    def work(value):
        start.wait()
        for _ in range(15):
            store.put("key", value)
            assert store.get("key") in values

    with ThreadPoolExecutor(len(values)) as pool:
        list(pool.map(work, values))


def test_least_recently_used_goes_first(bounded):
    store = bounded(300)
    for key in "abc":
        store.put(key, bytes(100))
    store.get("a")
    store.put("d", bytes(100))
    assert held(store, "abcd") == "acd"
    store.put("e", bytes(200))
    assert held(store, "abcde") == "de"


def test_replacing_and_deleting_give_room_back(bounded):
    store = bounded(300)
    for key in "abcccc":
        store.put(key, bytes(100))
    store.delete("b")
    store.put("d", bytes(100))
    assert held(store, "abcd") == "acd"


def test_empty_entries_are_bounded_too(bounded):
    store = bounded(2)
    for key in "abc":
        store.put(key, b"")
    assert held(store, "abc") == "bc"


def test_an_entry_larger_than_the_store_evicts_nothing(bounded):
    store = bounded(100)
    store.put("a", bytes(100))
    with pytest.raises(ValueError, match=r"101 bytes.*max_bytes, which is 100"):
        store.put("b", bytes(101))
    assert held(store, "ab") == "a"


def test_the_bound_is_exact_after_a_race(bounded):
    store = bounded(5)

    def work(thread):
        for step in range(100):
            store.put("abcdefgh"[(thread + step) % 8], b"x")
            store.delete("abcdefgh"[thread * step % 8])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for key in "uvwxyz":
        store.put(key, b"x")
    assert held(store, "abcdefghuvwxyz") == "vwxyz"


@pytest.mark.parametrize(
    ("max_bytes", "error"), [(0, ValueError), (-1, ValueError), (1e9, TypeError), (True, TypeError)]
)
def test_a_bad_bound_is_refused(bounded, max_bytes, error):
    with pytest.raises(error, match="max_bytes"):
        bounded(max_bytes)


def test_only_a_redis_store_needs_redis():
    script = """
import sys
sys.modules["redis"] = sys.modules["pyllama.raw"] = None
from pyllama.stores import MemoryStore, RedisStore
MemoryStore(1)
RedisStore("redis://127.0.0.1")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith('pip install ".[redis]"\n')
