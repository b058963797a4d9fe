"""When memory is freed: once, never under a user, and never late."""

import gc
import itertools
import subprocess
import sys
import threading

import pytest

from pyllama import ClosedError, Mutex
from pyllama.ownership import Handle, live_resources
from pyllama.testing import Actor, Pause, assert_no_leaks
from tests.ownership.toys import Pair, Tally, Weights

pytestmark = pytest.mark.usefixtures("collector_off")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("closing", [True, False])
def test_a_parent_goes_last_in_any_order(order, closing):
    freed = []
    held = {0: Weights(freed)}
    held |= {1: Tally(freed, held[0], name="1"), 2: Tally(freed, held[0], name="2")}
    for index in order:
        assert "weights" not in freed
        if closing:
            held[index].close()
            held[index].close()
        else:
            del held[index]
    assert freed == [*(str(index) for index in order if index), "weights"]


def test_a_closed_object_says_so_on_any_thread(other_thread):
    with Tally() as tally, Weights() as weights:
        view = tally.view
        assert not tally.closed and not weights.closed
    for call in (tally.add, tally.send, lambda: view.value, weights.read, weights.share):
        with pytest.raises(ClosedError):
            other_thread.do(call)
    for each in (tally, weights):
        assert other_thread.do(lambda each=each: each.close() or each.closed)
        with pytest.raises(ClosedError), each:
            pass


def test_a_holder_closes_its_parts_last_first():
    freed = []
    pair = Pair(freed)
    pair.close()
    assert freed == ["right", "left"]


def test_an_override_of_close_runs_once():
    class Noisy(Pair):
        closings = 0

        def close(self):
            self.closings += 1
            super().close()

    with Noisy() as noisy:
        noisy.close()
    noisy.close()
    assert noisy.closings == 1


def test_a_view_and_a_shared_clone_keep_the_memory():
    freed = []
    view = Tally(freed).view
    with Weights(freed) as weights:
        clone = weights.share()
    assert (view.value, clone.read(), freed) == (0, 0, [])
    del view, clone
    assert freed == ["tally", "weights"]


def test_closing_during_another_threads_call_frees_after_it(other_thread):
    freed = []
    weights = Weights(freed)
    with Pause() as pause:
        reading = other_thread.start(weights.read, pause)
        pause.wait()
        weights.close()
        assert weights.closed and not freed
    assert (reading.result(), freed) == (0, ["weights"])


def test_closing_during_a_borrow_frees_after_it():
    weights = Weights()
    with weights.pointer() as memory:
        weights.close()
        assert memory.value == 0
    assert memory.value is None


def test_racing_readers_and_closers_free_once():
    def race(weights, together):
        together.wait()
        try:
            return weights.read()
        except ClosedError:
            return 0
        finally:
            weights.close()

    with Actor() as a, Actor() as b, Actor() as c:
        for _ in range(200):
            freed = []
            arguments = Weights(freed), threading.Barrier(3)
            reads = [actor.start(race, *arguments) for actor in (a, b, c)]
            assert ([each.result() for each in reads], freed) == ([0, 0, 0], ["weights"])


def test_a_dependent_of_a_closed_parent_is_freed_and_refused():
    freed, open_parent, closed_parent = [], Weights(), Weights()
    closed_parent.close()
    with pytest.raises(ClosedError):
        Tally(freed, open_parent, closed_parent)
    assert freed == ["tally"]


def test_a_failing_free_still_releases_the_parent():
    freed = []
    handle = Handle(0, lambda pointer: 1 / pointer, [Weights(freed)])
    with pytest.raises(ZeroDivisionError):
        handle.close()
    assert handle.closed and freed == ["weights"]


@pytest.mark.parametrize("wrap", [Pair.send, Mutex, lambda pair: pair])
def test_dropping_on_any_thread_frees_with_no_collector(wrap, other_thread):
    freed = []
    other_thread.do([wrap(Pair(freed))].clear)
    assert sorted(freed) == ["left", "right"]


def test_a_garbage_cycle_is_freed_children_first_by_any_thread(other_thread):
    freed = []
    weights = Weights(freed)
    weights.tally = Tally(freed, weights)
    weights.tally.weights = weights
    del weights
    assert not freed
    other_thread.do(gc.collect)
    assert freed == ["tally", "weights"]


def test_an_object_revived_from_a_cycle_is_closed_not_dangling():
    revived = []

    class Reviver:
        def __del__(self):
            revived.extend(self.handles)

    reviver = Reviver()
    reviver.cycle, reviver.handles = reviver, [Tally().add, Weights().read]
    del reviver
    gc.collect()
    assert len(revived) == 2
    for call in revived:
        with pytest.raises(ClosedError):
            call()


def test_a_finalizer_may_run_at_any_allocation():
    threshold = gc.get_threshold()
    with assert_no_leaks():
        weights, mutex = Weights(), Mutex(Tally())
        gc.enable()
        gc.set_threshold(1)
        try:
            for count in range(1, 300):
                litter = Tally(None, weights)
                litter.cycle = litter, weights.share(), Mutex(Pair())
                with mutex.lock() as tally:
                    assert tally.add() == count
        finally:
            gc.set_threshold(*threshold)
        del weights, mutex, litter, tally


def test_live_resources_counts_by_class():
    class Counted(Tally):
        pass

    both = [Counted(), Counted()]
    assert live_resources()["Counted"] == 2
    both[0].close()
    assert live_resources()["Counted"] == 1


def test_exit_is_silent_whatever_is_open_locked_or_waited_for():
    script = """
import threading
from pyllama import Mutex
from tests.ownership.toys import *
weights, mutex, parcel = Weights(), Mutex(Pair()), Pair().send()
tally = Tally(None, weights)
tally.cycle = tally
borrow, lock = tally.pointer(), mutex.lock()
borrow.__enter__(), lock.__enter__()
threading.Thread(target=mutex.close, daemon=True).start()
until(lambda: len(mutex._queue) == 2)
"""
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path}{script}"]
    ended = subprocess.run(command, capture_output=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


def test_finalizers_free_after_exit_has_cleared_the_modules(monkeypatch):
    from pyllama.ownership import Handle, SharedHandle, owner, resource

    freed = []
    parent = SharedHandle("parent", freed.append)
    child = Handle("child", freed.append, [parent])
    with monkeypatch.context() as exiting:
        for module in (owner, resource):
            for name in [name for name in vars(module) if not name.startswith("__")]:
                exiting.setattr(module, name, None)
        del parent, child
    assert freed == ["child", "parent"]
