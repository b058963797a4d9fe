"""A handle that depends on a thread-bound one, as a statement does on its connection."""

import contextlib
import ctypes
import ctypes.util
import gc
import itertools

import pytest

from pyllama import (
    BusyError,
    ClosedError,
    ForkError,
    MovedError,
    Mutex,
    WrongThreadError,
)
from pyllama.ownership import Handle, SharedHandle, borrow_all, borrows, family, owner, resource
from pyllama.testing import Actor, Pause, assert_no_leaks, explore, explore_interrupts
from tests.components import missing
from tests.ownership.toys import Memory, Pair, Tally, Weights, in_forked_child, until

pytestmark = pytest.mark.usefixtures("collector_off")


def make(log=None, children=1):
    parent = Tally(log, name="parent")
    return [parent, *(Tally(log, parent, name="child") for _ in range(children))]


def give(actor, *handles):
    for handle in handles:
        actor.do(handle.send().receive)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("ways", list(itertools.product(["close", "drop", "collect"], repeat=3)))
def test_each_goes_before_its_parent_in_any_order(order, ways):
    freed, held = [], {}
    held[0] = Tally(freed, name=0)
    held[1] = Tally(freed, held[0], name=1)
    held[2] = Tally(freed, held[1], name=2)
    for index, way in zip(order, ways, strict=True):
        if way == "close":
            held[index].close()
        elif way == "collect":
            held[index].cycle = held[index]
        del held[index]
        gc.collect()
        assert freed == list(range(2, max(held, default=-1), -1))
        assert all(each.add() for each in held.values())


def test_a_garbage_cycle_is_freed_children_first_by_any_thread(other_thread):
    freed = []
    parent, *parent.children = make(freed, 2)
    parent.cycle = parent
    del parent
    other_thread.do(gc.collect)
    assert freed == ["child", "child", "parent"]


def test_a_call_needs_every_open_ancestor(other_thread):
    parent, child = make()
    grandchild = Tally(None, Weights(), child.view)
    parcel = parent.send()
    with pytest.raises(MovedError, match=r"a Tally needs its Tally: .* parcel"):
        child.add()
    other_thread.do(parcel.receive)
    child.close()
    for use in grandchild.add, lambda: grandchild.view.value, grandchild.pointer().__enter__:
        with pytest.raises(WrongThreadError, match="needs its Tally"):
            use()
    give(other_thread, grandchild)
    assert other_thread.do(lambda: grandchild.add(2, meanwhile=list)) == 2


@pytest.mark.parametrize(
    "together", [lambda p, c: Mutex(p, c), lambda p, c: Mutex(p.adopt(c) and p)]
)
def test_both_can_be_shared_through_a_mutex(together, other_thread):
    parent, child = make()
    mutex = together(parent, child)

    def use():
        with mutex.lock():
            return child.add()

    assert (other_thread.do(use), use()) == (1, 2)
    mutex.close()
    assert child.closed


def test_a_callback_cannot_use_move_or_close_a_relative():
    parent, child, sibling = make(children=2)
    for meanwhile in parent.add, parent.send, parent.close, sibling.add, child.add, child.close:
        with pytest.raises(BusyError):
            child.add(1, meanwhile)
    with pytest.raises(BusyError, match="needs its Tally, which is in the middle of a call"):
        parent.add(1, child.add)
    parent.close()
    with pytest.raises(BusyError):
        child.add(1, sibling.add)
    assert child.add() == sibling.add() == 1


def test_a_borrowed_pointer_allows_calls_but_pins_the_parent():
    parent, child = make()
    with child.pointer() as memory:
        assert child.add() == memory.value == parent.add()
        for refused in parent.send, parent.close:
            with pytest.raises(BusyError):
                refused()
    parent.close()


def test_relatives_can_be_borrowed_together():
    parent, first, second = make(children=2)
    pointers = borrow_all([parent, first, second], list)
    assert [each.name for each in pointers] == ["parent", "child", "child"]
    with pytest.raises(BusyError):
        borrow_all([first, first], pytest.fail)
    with pytest.raises(BusyError):
        borrow_all([first, second], lambda _: parent.add())
    parent.send()
    with pytest.raises(MovedError):
        borrow_all([first, second], pytest.fail)


@pytest.mark.parametrize("occasion", ["call", "sibling's close", "parent's close"])
def test_a_free_is_put_off_while_the_parent_is_elsewhere(occasion, other_thread):
    freed = []
    parent, child, sibling = make(freed, 2)
    give(other_thread, parent, sibling)
    child.close()
    assert child.closed and not freed
    act = {"call": sibling.add, "sibling's close": sibling.close, "parent's close": parent.close}
    other_thread.do(act[occasion])
    assert freed == ["child"] * (1 + (occasion == "sibling's close"))


def test_a_free_is_put_off_during_the_parents_own_call():
    freed = []
    parent, *children = make(freed)
    parent.add(1, children.clear)
    assert not freed
    del parent
    assert freed == ["child", "parent"]


def test_a_free_may_drop_a_sibling():
    freed = []
    parent, *children = make(freed)
    Handle(children, list.clear, [parent]).close()
    assert freed == ["child"]


@pytest.mark.parametrize("hold", ["call", "pointer"])
def test_dependents_of_a_closed_parent_take_turns(hold, other_thread):
    freed = []
    parent, first, second, third = make(freed, 3)
    queue = parent.__ownership__.relative.queue
    parent.close()

    def stay_inside(pause):
        if hold == "call":
            return first.add(1, pause)
        with first.pointer():
            return first.add(), pause()

    with Actor() as waiter:
        give(other_thread, first)
        give(waiter, second)
        with Pause() as pause:
            staying = other_thread.start(stay_inside, pause)
            pause.wait()
            waiting = waiter.start(second.add)
            until(lambda: len(queue) == 2)
            third.close()
            assert not freed and not waiting.done()
        assert staying.result() and waiting.result() == 1
        other_thread.do(first.close), waiter.do(second.close)
    assert freed == ["child", "child", "child", "parent"]


class Shared:
    """A parent's memory, which notices two threads inside it, and a use after its free."""

    def __init__(self):
        self.inside, self.faults, self.freed = 0, [], []

    def touch(self, name=None):
        self.inside += 1
        if self.inside > 1 or "parent" in self.freed:
            self.faults.append(name)
        if name:
            self.freed.append(name)
        self.inside -= 1


class Toucher(Handle):
    def __init__(self, shared, name, *parents):
        super().__init__(shared, lambda shared: shared.touch(name), parents)

    @borrows
    def touch(self, shared):
        shared.touch()


@pytest.mark.parametrize("parent_is_open", [True, False])
def test_no_schedule_lets_two_threads_in_or_leaves_anything_unfreed(parent_is_open):
    def setup():
        parent = Toucher(shared := Shared(), "parent")
        children = [Toucher(shared, "child", parent) for _ in range(2)]
        return shared, [each.send() for each in [*children, parent][: 2 + parent_is_open]]

    elsewhere = (MovedError, WrongThreadError) if parent_is_open else ()

    def use(index):
        def thread(state):
            with state[1][index].receive() as handle, contextlib.suppress(*elsewhere):
                handle.touch()

        return thread

    def check(state):
        assert (state[0].faults, state[0].freed) == ([], ["child", "child", "parent"])

    explore(setup, *map(use, range(2 + parent_is_open)), check=check, runs=300)


def closed():
    with Tally() as tally:
        return tally


@pytest.mark.parametrize(
    ("kind", "parents", "error", "message"),
    [
        (SharedHandle, lambda _: [Tally()], TypeError, "SharedHandle cannot depend on a Tally"),
        (SharedHandle, lambda _: [5], TypeError, "Handle or a SharedHandle, not int"),
        (Handle, lambda _: [Tally(), None], TypeError, "not NoneType"),
        (Handle, lambda _: [Pair()], TypeError, "not Pair"),
        (Handle, lambda _: Tally(), TypeError, "not iterable"),
        (Handle, lambda _: [closed()], ClosedError, "Tally is closed"),
        (Handle, lambda other: [other.do(Tally)], WrongThreadError, "Tally belongs to"),
    ],
)
def test_a_refused_dependent_is_freed(kind, parents, error, message, other_thread):
    freed = []
    with pytest.raises(error, match=message):
        kind(Memory("refused", freed), Memory.free, parents(other_thread))
    assert freed == ["refused"]


def test_a_failing_free_still_releases_the_parent():
    freed = []
    handle = Handle(0, lambda pointer: 1 / pointer, [Tally(freed)])
    with pytest.raises(ZeroDivisionError):
        handle.close()
    assert handle.closed and freed == ["tally"]


def test_a_forked_child_neither_uses_nor_frees():
    freed = []
    held = make(freed)

    def check():
        with pytest.raises(ForkError):
            held[1].add()
        held.clear()
        assert not freed

    in_forked_child(check)


def test_finalizers_are_silent_after_exit_has_cleared_the_modules(monkeypatch):
    unraisable, held = [], make()
    relatives = [each.__ownership__.relative for each in held]
    monkeypatch.setattr("sys.unraisablehook", unraisable.append)
    with monkeypatch.context() as exiting:
        for module in (family, owner, resource):
            for name in [name for name in vars(module) if not name.startswith("__")]:
                exiting.setattr(module, name, None)
        held.clear()
    assert not unraisable
    for each in relatives:
        each.end()


def borrow_pointer(handle):
    with handle.pointer():
        pass


@pytest.mark.parametrize("parent_is_open", [True, False])
@pytest.mark.parametrize("use", [Tally.add, borrow_pointer, Tally.close])
def test_a_ctrl_c_leaves_nothing_held(use, parent_is_open, other_thread):
    def setup():
        freed = []
        parent = Handle("parent", freed.append)  # a free in C, as a native one is
        children = [Tally(None, parent) for _ in range(2)]
        children[0].__ownership__.resource._free[:] = [freed.append]
        if not parent_is_open:
            parent.close()
        return freed, parent, *children

    def check(state):
        freed, parent, child, sibling = state
        give(other_thread, *(each for each in (parent, sibling) if not each.closed))
        assert other_thread.do(sibling.add) == 1
        child.close()
        for each in sibling, parent:
            other_thread.do(each.close)
        assert freed[1:] == ["parent"]

    assert explore_interrupts(setup, lambda state: use(state[2]), check) > 10


@pytest.fixture(scope="module")
def sqlite():
    library = ctypes.CDLL(ctypes.util.find_library("sqlite3") or missing("libsqlite3 is missing"))
    library.sqlite3_memory_used.restype = ctypes.c_int64
    return library


def test_on_sqlite(sqlite, other_thread):
    closings = []

    class Connection(Handle):
        def __init__(self):
            db = ctypes.c_void_p()
            assert sqlite.sqlite3_open(b":memory:", ctypes.byref(db)) == 0
            # This gives SQLITE_BUSY, and frees nothing, while a statement is left.
            super().__init__(db, lambda db: closings.append(sqlite.sqlite3_close(db)))

        @borrows
        def prepare(self, db, sql):
            out = ctypes.c_void_p()
            assert sqlite.sqlite3_prepare_v2(db, sql, -1, ctypes.byref(out), None) == 0
            return Statement(out, sqlite.sqlite3_finalize, depends_on=[self])

    class Statement(Handle):
        @borrows
        def next(self, statement):
            assert sqlite.sqlite3_step(statement) == 100  # SQLITE_ROW
            return sqlite.sqlite3_column_int(statement, 0)

    before = sqlite.sqlite3_memory_used()
    with assert_no_leaks():
        connection = Connection()
        rows, unused = connection.prepare(b"VALUES (1), (2), (3)"), connection.prepare(b"SELECT 1")
        assert rows.next() == 1
        give(other_thread, connection)
        with pytest.raises(WrongThreadError, match="a Statement needs its Connection"):
            rows.next()
        del unused
        other_thread.do(connection.close)
        assert rows.next() == 2 and not closings
        assert sqlite.sqlite3_memory_used() > before
        del rows
    assert closings == [0] and sqlite.sqlite3_memory_used() == before
