"""Taking turns, from threads and from asyncio."""

import asyncio
import contextlib
import gc
import threading
import time

import pytest

from pyllama import BusyError, ClosedError, MovedError, Mutex, WrongThreadError
from pyllama.ownership.owner import Ownership
from pyllama.testing import Actor, Pause
from tests.ownership.toys import Pair, Tally, until, until_async


def add(mutex, timeout=None, **options):
    with mutex.lock(timeout) as tally:
        return tally.add(**options)


def holding(mutex):
    with mutex.lock() as borrowed:
        yield borrowed


def test_the_object_is_of_use_only_to_the_holder(other_thread):
    pair = Pair()
    mutex = Mutex(pair)
    with mutex.lock() as borrowed:
        assert borrowed is pair and pair.add() == 2
        with pytest.raises(WrongThreadError):
            other_thread.do(pair.left.add)
        for escape in (Pair.send, Mutex, Pair().adopt):
            with pytest.raises(MovedError, match="part of a Mutex"):
                escape(pair)
    for call in (pair.add, pair.left.add, pair.close, pair.reclaim):
        with pytest.raises(MovedError, match=r"mutex\.lock"):
            call()


def test_several_objects_are_taken_together_or_not_at_all(other_thread):
    first, second = Tally(), Tally()
    with pytest.raises(WrongThreadError):
        Mutex(first, other_thread.do(Tally))
    with pytest.raises(TypeError):
        Mutex(first, "text")
    with Mutex(first, second).lock() as borrowed:
        assert borrowed == (first, second) and first.add() == second.add() == 1


def test_no_update_is_lost():
    mutex = Mutex(Tally())

    def work():
        return [add(mutex, meanwhile=lambda: time.sleep(0)) for _ in range(100)]

    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(Actor()).start(work) for _ in range(8)]
    assert sorted(count for each in results for count in each.result()) == list(range(1, 801))


def test_threads_are_served_in_the_order_they_ask():
    mutex, turns = Mutex(Tally()), []
    with contextlib.ExitStack() as stack, mutex.lock():
        for _ in range(4):
            turns.append(stack.enter_context(Actor()).start(add, mutex))
            until(lambda: len(mutex._queue) == len(turns) + 1)
    assert [turn.result() for turn in turns] == [1, 2, 3, 4]


def test_a_timeout_names_the_holder_and_disturbs_no_one(other_thread):
    mutex = Mutex(Tally())
    with Pause() as pause:
        adding = other_thread.start(add, mutex, meanwhile=pause)
        pause.wait()
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError, match="'other'"):
                add(mutex, timeout)
    assert (adding.result(), add(mutex, 0)) == (1, 2)


@pytest.mark.parametrize(
    ("timeout", "error"), [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]
)
def test_a_bad_timeout(timeout, error):
    with pytest.raises(error, match="timeout"):
        add(Mutex(Tally()), timeout)


def test_locking_twice_is_busy_and_keeps_the_lock():
    mutex = Mutex(Tally())
    with mutex.lock() as tally:
        for again in (add, Mutex.close, lambda mutex: asyncio.run(mutex.run(Tally.add))):
            with pytest.raises(BusyError, match="already holds"):
                again(mutex)
        assert tally.add() == 1


@pytest.mark.parametrize("size", [2, 3])
def test_a_circle_of_waits_is_broken_by_an_error(size):
    mutexes, together = [Mutex(Tally()) for _ in range(size)], threading.Barrier(size)

    def take_two(index):
        with mutexes[index].lock():
            together.wait()
            return add(mutexes[index - 1])

    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(Actor()).start(take_two, index) for index in range(size)]
    errors = [error for each in results if (error := each.exception())]
    assert errors and all(type(e) is BusyError and "deadlock" in str(e) for e in errors)
    assert sum(add(mutex, 0) - 1 for mutex in mutexes) == size - len(errors)


def test_a_circle_that_a_timeout_will_break_is_no_deadlock(other_thread):
    first, second = Mutex(Tally()), Mutex(Tally())

    def take_both():
        with second.lock():
            return add(first)

    with first.lock():
        taking = other_thread.start(take_both)
        until(lambda: len(first._queue) == 2)
        with pytest.raises(TimeoutError):
            add(second, 0.5)
    assert taking.result() == 1


def test_an_exception_unlocks(other_thread):
    mutex = Mutex(Tally())
    with pytest.raises(ZeroDivisionError):
        add(mutex, meanwhile=lambda: 1 / 0)
    assert other_thread.do(add, mutex, 0) == 1


def test_an_interrupt_in_the_middle_of_unlocking_unlocks(other_thread, monkeypatch):
    def interrupted(ownership, owner):
        monkeypatch.undo()
        raise KeyboardInterrupt

    mutex = Mutex(Tally())
    with pytest.raises(KeyboardInterrupt), mutex.lock():
        monkeypatch.setattr(Ownership, "move", interrupted)
    assert other_thread.do(add, mutex, 0) == 1


def test_a_holder_whose_thread_ends_gives_the_lock_up(other_thread):
    mutex = Mutex(Tally())
    stale = holding(mutex)
    with Actor() as holder:
        holder.do(next, stale)
        waiting = other_thread.start(add, mutex)
        until(lambda: len(mutex._queue) == 2)
    assert waiting.result() == 1
    with mutex.lock() as tally:
        stale.close()  # must not unlock what is now another's
        assert tally.add() == 2


def test_a_generator_collected_inside_the_lock_unlocks(other_thread):
    mutex = Mutex(Tally())
    cycle = [holding(mutex)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    other_thread.do(gc.collect)
    assert other_thread.do(add, mutex, 0) == 1


def test_close_waits_for_the_holder(other_thread):
    freed = []
    with Mutex(Tally(freed)) as mutex, mutex.lock() as tally:
        closing = other_thread.start(mutex.close)
        until(lambda: len(mutex._queue) == 2)
        assert tally.add() == 1 and not freed
    assert (closing.result(), freed) == (None, ["tally"])
    with pytest.raises(ClosedError):
        add(mutex)


def test_run_takes_turns_off_the_loop():
    mutex = Mutex(Tally(), Tally())

    def both(first, second, amount):
        assert threading.current_thread() is not threading.main_thread()
        return first.add(amount) + second.add(amount)

    async def main():
        return await asyncio.gather(*[mutex.run(both, 5) for _ in range(20)])

    assert asyncio.run(main()) == list(range(10, 210, 10))


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: next(iter(())), RuntimeError)],
)
def test_run_raises_what_the_function_does(function, error):
    mutex = Mutex(Tally())
    with pytest.raises(error):
        asyncio.run(mutex.run(function))
    assert add(mutex) == 1


def test_a_run_cancelled_while_waiting_never_runs(other_thread):
    mutex = Mutex(Tally())

    async def main():
        with Pause() as pause:
            other_thread.start(add, mutex, meanwhile=pause)
            await asyncio.to_thread(pause.wait)
            tasks = [asyncio.create_task(mutex.run(Tally.add, 100)) for _ in range(2)]
            await until_async(lambda: len(mutex._queue) == 2)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return await mutex.run(Tally.add)

    assert asyncio.run(main()) == 2


def test_a_run_cancelled_while_running_keeps_the_lock_until_it_ends():
    mutex = Mutex(Tally())

    async def main(pause):
        task = asyncio.create_task(mutex.run(Tally.add, 1, pause))
        await asyncio.to_thread(pause.wait)
        task.cancel()

    with Pause() as pause:
        asyncio.run(main(pause))
        with pytest.raises(TimeoutError):
            add(mutex, 0)
    assert add(mutex) == 2
