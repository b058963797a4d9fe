"""What the explorer sees through, and what it says of the rest."""

import _thread
import asyncio
import collections
import functools
import heapq
import os
import socket
import sysconfig
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from pyllama._support.threads import Workers
from pyllama.testing import CannotExploreError, ExplorationFailure, explore
from pyllama.testing.exploration import stalls

COUNT = 0
# Without the GIL, an object that another thread drops is freed later, by the one that made it.
FREES_AT_ONCE = not sysconfig.get_config_var("Py_GIL_DISABLED")


class Recent(collections.OrderedDict):
    def add(self):
        super().__setitem__("n", super().get("n", 0) + 1)


class Holder:
    shared = 0

    def __init__(self, folder):
        global COUNT
        COUNT = Holder.shared = 0
        count = 0

        def in_a_closure():
            nonlocal count
            count += 1
            return count

        def load():
            self.hidden["n"] += 1

        self.in_a_closure, self.path = in_a_closure, folder / "made"
        self.path.unlink(missing_ok=True)
        self.hidden, self.nested, self.recent = {"n": 0}, {"a": [0]}, Recent()
        self.array, self.heap, self.load = np.zeros(1), [1], functools.cache(load)
        self.numbers = (number for number in range(9) if self.hidden)
        self.kept = Recent()
        self.weak = weakref.ref(self.kept)

    @property
    def table(self):
        return self.hidden


def a_global(it):
    global COUNT
    COUNT += 1
    return COUNT


def a_class_attribute(it):
    Holder.shared = it.shared + 1
    return it.shared


def an_item_behind_a_property(it):
    it.table["n"] += 1
    return it.hidden["n"]


def an_item_behind_get(it):
    it.nested.get("a")[0] += 1
    return it.nested["a"][0]


def a_subclass_of_dict(it):
    it.recent.add()
    return it.recent["n"]


def an_array(it):
    it.array[0] = it.array[0] + 1
    return it.array[0]


def setattr_by_name(it):
    setattr(it, name := "by_name", getattr(it, name, 0) + 1)
    return vars(it)[name]


def an_object_that_native_code_returns(it):
    max([it]).shared += 1
    return it.shared


def an_item_under_a_computed_key(it):
    it.nested["A".lower()][0] += 1
    return it.nested["a"][0]


def a_view_of_an_array(it):
    row = it.array[:]
    row[0] = row[0] + 1
    return row[0]


def the_vars_of_an_object(it):
    vars(it)["by_name"] = getattr(it, "by_name", 0) + 1
    return it.by_name


def a_closure(it):
    return it.in_a_closure()


@pytest.mark.parametrize(
    "add",
    [
        a_global,
        a_class_attribute,
        an_item_behind_a_property,
        an_item_behind_get,
        a_subclass_of_dict,
        an_array,
        setattr_by_name,
        an_object_that_native_code_returns,
        an_item_under_a_computed_key,
        a_view_of_an_array,
        the_vars_of_an_object,
        a_closure,
    ],
)
def test_a_lost_update_is_found_in(add, tmp_path):
    def check(it):
        return add(it) == 3

    with pytest.raises(ExplorationFailure, match="returned False"):
        explore(lambda: Holder(tmp_path), add, add, check=check)


def a_file(it):
    if not os.path.exists(it.path):
        it.path.touch(exist_ok=False)


def a_library_function(it):
    if it.heap:
        heapq.heappop(it.heap)


def a_match(it):
    match it.heap:
        case [_]:
            it.heap.pop()


def a_comprehension(it):
    [str(key) for key in it.nested]
    it.nested[object()] = 1


def a_cache(it):
    it.load()
    assert it.hidden["n"] == 1


def a_generator(it):
    next(it.numbers)


def a_weak_reference(it):
    if it.weak() is not None:
        it.weak().copy()
    it.kept = None


@pytest.mark.parametrize(
    "use",
    [
        a_file,
        a_library_function,
        a_match,
        a_comprehension,
        a_cache,
        a_generator,
        *[a_weak_reference] * FREES_AT_ONCE,
    ],
)
def test_a_race_is_found_on(use, tmp_path):
    with pytest.raises(ExplorationFailure):
        explore(lambda: Holder(tmp_path), use, use)


def test_a_thread_is_still_traced_when_another_has_left_its_function():
    def add(it):
        it.together.wait()
        it.count += 1

    def setup():
        return SimpleNamespace(count=0, together=threading.Barrier(2))

    with pytest.raises(ExplorationFailure):
        explore(setup, add, add, check=lambda it: it.count == 2)


def test_a_native_function_in_a_pool_races_too():
    def both(log):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(log.append, 1)
            log.append(2)

    seen = set()
    explore(list, both, check=lambda log: seen.add(tuple(log)))
    assert seen == {(1, 2), (2, 1)}


def test_a_librarys_idle_thread_does_not_outlive_its_run():
    def use(_):
        shared.start((done := threading.Event()).set)
        done.wait()

    shared = Workers("idle", idle_seconds=10)
    assert explore(list, use, use, runs=10).runs == 10


def test_a_lock_in_a_default_argument_is_scheduled():
    def add(it, lock=threading.Lock()):  # noqa: B008
        it.append(1)
        with lock:
            it.append(2)

    assert explore(list, add, add).complete


def test_a_deadlock_prints_nothing_from_an_idle_pool(caplog):
    def wait(pool):
        pool.submit(int).result()
        threading.Event().wait()

    with pytest.raises(ExplorationFailure, match="deadlock") as raised:
        explore(ThreadPoolExecutor, wait)
    assert str(raised.value).count("waits for") == 1
    assert not caplog.records


def test_an_asyncio_lock_from_an_earlier_run_is_an_error():
    async def use(_):
        async with lock:
            await asyncio.sleep(0)

    lock = asyncio.Lock()
    with pytest.raises(CannotExploreError, match="new event loop"):
        explore(list, use, use)


def test_threads_that_share_nothing_they_write_need_no_preemption():
    def work(settings):
        rows = [{"size": size, "parts": [size]} for size in settings.sizes]
        for row in rows:
            row["parts"].append(SimpleNamespace(total=sum(settings.sizes)).total)

    passed = explore(lambda: SimpleNamespace(sizes=list(range(50))), work, work, work)
    assert (passed.runs, passed.complete) == (2, True)


def test_a_set_is_true_in_any_order_while_one_member_stays():
    def visit(members):
        members.add(id(thread := threading.current_thread()))
        members.discard(id(thread))
        if not members:
            raise LookupError

    assert explore(lambda: {"stays"}, visit, visit, visit).runs == 2
    with pytest.raises(ExplorationFailure, match="members"):
        explore(lambda: {"goes"}, visit, lambda members: members.discard("goes"))


def test_tracing_keeps_nothing_alive():
    def drop(it):
        held = [Recent()]
        gone = weakref.ref(held[0])
        held.append(1)
        del held
        assert gone() is None

    assert explore(list, drop, drop).complete


@pytest.mark.parametrize("make", [lambda: _thread.allocate_lock(), lambda: _thread.RLock()])
def test_the_locks_of_thread_are_scheduled(make):
    def add(it):
        with it.lock:
            it.seen.append(it.count)
            it.count += 1

    def add_too(it):
        it.seen.append(None)
        add(it)

    def setup():
        return SimpleNamespace(count=0, seen=[], lock=make())

    assert explore(setup, add, add_too, check=lambda it: it.count == 2).complete


def test_a_deadline_on_the_wall_clock_passes():
    def wait(_):
        deadline = time.time() + 100
        while time.time() < deadline:
            time.sleep(1)

    assert explore(list, wait).complete


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "IDLE_SECONDS", 0.3)


def test_a_blocking_call_is_an_error_that_shows_its_line(impatient):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with pytest.raises(CannotExploreError, match=r"(?s)is blocked.*ours.recv"):
            explore(list, lambda _: ours.recv(1))
        theirs.send(b"1")


def test_a_socket_on_the_loop_is_an_error():
    async def read(_):
        await asyncio.get_running_loop().sock_recv(ours, 1)

    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs, pytest.raises(CannotExploreError, match="socket"):
        explore(list, read)


@pytest.mark.parametrize("timeout", [None, 5])
@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_for_an_earlier_thread_is_an_error_and_no_deadlock(is_async, timeout):
    async def in_a_task(_):
        await asyncio.wait_for(asyncio.wrap_future(pool.submit(time.sleep, 0.1)), timeout)

    def on_a_thread(_):
        pool.submit(time.sleep, 0.1).result(timeout)

    with ThreadPoolExecutor(1, "early") as pool:
        pool.submit(int).result()
        with pytest.raises(CannotExploreError, match=r"began before this run.*early"):
            explore(list, in_a_task if is_async else on_a_thread)


def test_a_deadlock_beside_an_idle_earlier_thread_is_still_one(impatient):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(ExplorationFailure, match="deadlock"):
            explore(threading.Event, threading.Event.wait)
