"""What a forked child may do with what it inherited."""

import asyncio
import subprocess
import sys

import pytest

from pyllama import ForkError, Mutex
from pyllama.testing import Pause
from tests.ownership.toys import Pair, Tally, Weights, in_forked_child


def test_what_has_an_owner_raises_and_new_objects_work(other_thread):
    pair, foreign, parcel, weights = Pair(), other_thread.do(Tally), Tally().send(), Weights()

    def child():
        for call in (pair.add, pair.left.add, pair.send, foreign.reclaim, parcel.receive):
            with pytest.raises(ForkError, match="spawn"):
                call()
        assert Tally(None, weights).send().receive().add() == 1 + weights.read()

    in_forked_child(child)
    assert pair.add() == 2


def test_a_mutex_that_another_thread_holds_raises_and_does_not_hang(other_thread):
    mutex = Mutex(Tally())

    def hold(pause):
        with mutex.lock():
            pause()

    def child():
        with pytest.raises(ForkError), mutex.lock():
            pass
        with pytest.raises(ForkError):
            asyncio.run(mutex.run(Tally.add))
        mutex.close()

    with Pause() as pause:
        other_thread.start(hold, pause)
        pause.wait()
        in_forked_child(child)


def test_a_lock_held_across_the_fork_gives_the_child_nothing():
    lock = Mutex(Tally()).lock()
    tally = lock.__enter__()

    def child():
        with pytest.raises(ForkError):
            tally.add()
        lock.__exit__(None, None, None)

    in_forked_child(child)
    assert tally.add() == 1


def test_closing_or_dropping_in_the_child_frees_nothing():
    freed = []
    held = [Tally(freed), Pair(freed), Weights(freed), Mutex(Tally(freed))]

    def child():
        while held:
            held.pop().close()
        assert not freed

    in_forked_child(child)


def test_a_fork_waits_for_what_another_thread_imports_for_pyllama(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__\n__main__.importing.set()\n__main__.waiting.wait(5)\nwhole = True"
    )
    script = """
import os, signal, threading, time
import pyllama.ownership
importing, waiting, sleep = threading.Event(), threading.Event(), time.sleep
time.sleep = lambda seconds: (waiting.set(), sleep(seconds))
threading.Thread(target=exec, args=["import slow", {"__name__": "pyllama.lazy"}]).start()
importing.wait()
if not os.fork():
    signal.alarm(10)
    import slow
    os._exit(not slow.whole)
assert os.wait()[1] == 0
"""
    script = f"import sys; sys.path.append({str(tmp_path)!r})\n{script}"
    subprocess.run([sys.executable, "-c", script], check=True)
