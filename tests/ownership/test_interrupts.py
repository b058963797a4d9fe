"""Wherever a Ctrl-C lands, what was taken is given back while the exception is still alive."""

import asyncio
import contextlib

import pytest

from pyllama import MovedError, Mutex
from pyllama.ownership import Handle, borrow_all
from tests.interrupts import each_interrupt
from tests.ownership.toys import Pair, Tally, Weights


def using(make_block, body=lambda borrowed: None):
    def use():
        with make_block() as borrowed:
            body(borrowed)

    return use


def test_the_method_finds_what_contextmanager_leaves_held():
    held = []

    @contextlib.contextmanager
    def holding():
        try:
            held.append(1)
            yield
        finally:
            held.clear()

    assert any(held for _ in each_interrupt(using(holding)))


def test_a_mutex_is_unlocked(other_thread):
    pair = Pair()
    mutex = Mutex(pair)
    for _ in each_interrupt(using(mutex.lock, Pair.add)):
        for call in (pair.add, pair.left.add, pair.right.add):
            with pytest.raises(MovedError):
                call()
        other_thread.do(using(lambda: mutex.lock(0), Pair.add))


def test_a_mutex_is_unlocked_when_its_block_fails_too():
    mutex = Mutex(Tally())

    def fail():
        with contextlib.suppress(ZeroDivisionError), mutex.lock():
            raise ZeroDivisionError

    for _ in each_interrupt(fail):
        using(lambda: mutex.lock(0), Tally.add)()


def test_a_waiter_leaves_the_queue(other_thread):
    mutex = Mutex(Tally())
    held = mutex.lock()
    other_thread.do(held.__enter__)

    def wait():
        with contextlib.suppress(TimeoutError), mutex.lock(0):
            pass

    for _ in each_interrupt(wait):
        assert len(mutex._queue) == 1


def test_a_lock_serves_as_a_decorator_and_in_an_exit_stack_but_not_twice():
    tally = Tally()
    lock = Mutex(tally).lock()
    add = lock(tally.add)
    assert (add(), add()) == (1, 2)
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(lock) is tally
        with pytest.raises(RuntimeError, match="make a new one"), lock:
            pass
        assert tally.add() == 3
    assert add() == 4


def test_run_leaves_its_worker_free():
    mutex = Mutex(Tally())

    async def main():
        def begin():
            running = mutex.run(Tally.add)
            running.send(None)
            running.close()

        for _ in each_interrupt(begin):
            assert await asyncio.wait_for(mutex.run(Tally.add), 30)

    asyncio.run(main())


def test_a_borrow_of_the_pointer_ends():
    tally = Tally()
    for _ in each_interrupt(using(tally.pointer, lambda _: None)):
        tally.send().receive()


def test_borrowed_pointers_are_put_back():
    tallies = [Tally(), Tally()]
    for _ in each_interrupt(lambda: (tallies[0].add(), borrow_all(tallies, len))):
        assert all(tally.add() for tally in tallies)


@pytest.mark.parametrize("use", [Weights.read, lambda weights: using(weights.pointer)()])
def test_a_shared_pointer_is_not_kept_from_being_freed(use):
    freed = []
    weights = Weights(freed)
    for _ in each_interrupt(lambda: use(weights)):
        weights.close()
        assert freed.pop() == "weights"
        weights = Weights(freed)


def test_closing_again_finishes_the_freeing():
    def make():
        with Weights(freed) as weights:
            handle = Handle("handle", freed.append, [weights])
            weights.__reference__.resource._free[:] = [freed.append]  # in C, as a native one is
        return handle

    freed = []
    handle = make()
    for _ in each_interrupt(lambda: handle.close()):
        handle.close()
        assert len(freed) == 2
        freed.clear()
        handle = make()


@pytest.mark.parametrize("move", [Pair.send, Mutex])
def test_what_was_to_be_moved_is_not_lost(move):
    pair = Pair()
    for _ in each_interrupt(lambda: move(pair)):
        assert pair.reclaim().add() == 2
        pair = Pair()


def test_a_parcel_is_received_whole_or_not_at_all():
    pair = Pair()
    parcel = pair.send()
    for _ in each_interrupt(lambda: parcel.receive()):
        with contextlib.suppress(MovedError):
            parcel.receive()
        assert pair.add()
        parcel = pair.send()
