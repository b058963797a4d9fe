"""What a forked child may do with what it inherited."""

import asyncio

import pytest

from pyllama import ForkError, Mutex
from pyllama.testing import Pause
from tests.core.support import run_python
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


SLOW_IMPORT = """
import os, signal, sys, threading, time
import pyllama.ownership
from pyllama._support.system import fork
sys.path.append(sys.argv[1])
importing, finish, waits, sleep = threading.Event(), threading.Event(), [], time.sleep
time.sleep = lambda seconds: (waits.append(seconds), sleep(seconds))
threading.Thread(target=__import__, args=["slow"], daemon=True).start()
importing.wait()
def waits_of_a_fork():
    waits.clear()
    if not os.fork():
        os._exit(0)
    os.wait()
    return len(waits)
"""


def run_beside_a_slow_import(folder, script):
    folder.mkdir()
    (folder / "slow.py").write_text(
        "import __main__\n__main__.importing.set()\n__main__.finish.wait()\nwhole = True"
    )
    status, _, errors = run_python(SLOW_IMPORT + script, folder)
    assert status == 0, errors


def test_a_fork_waits_for_a_library_that_another_thread_imports(tmp_path):
    script = """
time.sleep = lambda seconds: (finish.set(), sleep(seconds))
if not os.fork():
    signal.alarm(10)
    import slow
    os._exit(not slow.whole)
assert os.wait()[1] == 0
"""
    run_beside_a_slow_import(tmp_path / "site-packages", script)


def test_file_locks_work_while_a_fork_waits_for_an_import(tmp_path):
    script = """
from pyllama.stores import DirectoryStore
from filelock import FileLock
locker, blocked = threading.Thread(target=FileLock(sys.argv[1] + "/lock").acquire), []
def while_the_fork_waits(seconds):
    if not blocked:
        locker.start()
        locker.join(5)
        blocked.append(locker.is_alive())
    finish.set()
time.sleep = while_the_fork_waits
waits_of_a_fork()
assert blocked == [False]
"""
    run_beside_a_slow_import(tmp_path / "site-packages", script)


def test_a_fork_does_not_wait_for_a_program_that_runs_inside_an_import(tmp_path):
    run_beside_a_slow_import(tmp_path / "program", "assert waits_of_a_fork() == 0")


def test_only_one_fork_waits_for_an_import_that_never_ends(tmp_path):
    script = "fork._IMPORT_TIMEOUT = 0.5; assert waits_of_a_fork() > 0 == waits_of_a_fork()"
    run_beside_a_slow_import(tmp_path / "site-packages", script)


def test_a_fork_survives_collections_that_let_other_threads_run():
    """On Python 3.11, this crashes a fork hook that reads the frames of the other thread."""
    script = """
import gc, os, threading, time, warnings
import pyllama.ownership
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork beside threads
def small(depth):
    return small(depth - 1) if depth else time.sleep(0)
def large(depth):
    a = b = c = d = e = f = g = h = [depth]
    return large(depth - 1) if depth else time.sleep(0)
def work():
    while True:
        small(30), large(17)
threading.Thread(target=work, daemon=True).start()
gc.freeze()
gc.callbacks.append(lambda *_: time.sleep(0.0001))
for number in range(200):
    gc.set_threshold(1 + number % 20)
    if not os.fork():
        os._exit(0)
    os.wait()
"""
    assert run_python(script) == (0, "", "")
