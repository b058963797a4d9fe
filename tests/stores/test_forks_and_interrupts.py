"""A store stays usable, and right, after a Ctrl-C or a fork at any point."""

# ruff: noqa: F811

import os
import sys

import pytest

from pyllama.stores import DirectoryStore, MemoryStore
from pyllama.testing import Actor, Pause
from tests.interrupts import each_interrupt
from tests.ownership.toys import in_forked_child
from tests.stores.test_every_store import bounded, held, store  # noqa: F401


def check_it_holds_three(store):
    for key in "wxyz":
        store.put(key, bytes(10))
    assert held(store, "abcdwxyz") == "xyz"


def fill(store):
    for key in "abc":
        store.put(key, bytes(10))


CHANGES = [
    lambda it: it.put("d", bytes(20)),
    lambda it: it.put("a", bytes(20)),
    lambda it: it.delete("b"),
]


@pytest.mark.parametrize("change", CHANGES)
def test_an_interrupted_change_keeps_no_lock_and_the_right_count(bounded, change):
    small = bounded(30)
    fill(small)
    for _ in each_interrupt(lambda: change(small)):
        check_it_holds_three(small)
        fill(small)


def test_another_thread_can_fork_after_a_put_was_interrupted(tmp_path):
    """This fails with `filelock.FileLock`: the fork stalls, and then the child is ended."""
    folder = DirectoryStore(tmp_path, 30)
    fill(folder)
    for _ in each_interrupt(lambda: folder.put("d", bytes(20))):
        pass
    with Actor() as forker:
        forker.do(in_forked_child, lambda: check_it_holds_three(folder))


def test_the_reply_to_an_interrupted_get_does_not_reach_the_next_get(store):
    store.put("a", b"first")
    store.put("b", b"second")
    with Actor() as other:
        for _ in each_interrupt(lambda: store.get("a")):
            assert other.do(store.get, "b") == b"second"


@pytest.mark.parametrize("change", CHANGES)
def test_a_child_forked_at_any_line_of_a_change_has_a_sound_memory_store(change):
    memory, forks = MemoryStore(30), []
    fill(memory)

    def trace(frame, event, _):
        if event == "line" and frame.f_globals["__name__"] == MemoryStore.__module__:
            forks.append(forker.do(in_forked_child, lambda: check_it_holds_three(memory)))
        return trace

    with Actor() as forker, Actor() as writer:
        writer.do(sys.settrace, trace)
        writer.do(change, memory)
    assert len(forks) > 5


def test_a_child_keeps_no_copy_of_a_folders_lock(tmp_path, monkeypatch):
    folder, opened, write = DirectoryStore(tmp_path), [], os.pwrite

    def child():
        with pytest.raises(OSError):
            os.fstat(opened[0])

    with Actor() as writer, Pause() as pause:
        monkeypatch.setattr(os, "pwrite", lambda *a: (opened.append(a[0]), pause(), write(*a)))
        writer.start(folder.put, "a", b"data")
        pause.wait()
        in_forked_child(child)


def test_a_child_uses_the_store_that_it_inherited(store):
    store.put("a", b"parent")
    in_forked_child(lambda: store.put("b", store.get("a") + b" and child"))
    assert store.get("a") == b"parent"
    assert store.get("b") == (None if isinstance(store, MemoryStore) else b"parent and child")
