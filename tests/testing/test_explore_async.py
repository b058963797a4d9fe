"""`explore` and `explore_cancellations` on tasks: no false alarm, and no false pass."""

import asyncio
import contextlib
import functools
import time
from types import SimpleNamespace

import pytest

from pyllama.testing import ExplorationFailure, explore, explore_cancellations
from tests.ownership.toys import Tally
from tests.testing.async_races import Wrapper
from tests.testing.test_explore import steps_in


async def created_task_has_begun_after_a_yield(log):
    async def begin():
        mine.append(1)

    mine = []
    task = asyncio.create_task(begin())
    await asyncio.sleep(0)
    log.append(1)
    assert mine
    await task


async def a_threads_callbacks_keep_their_order(log):
    def produce():
        for number in range(3):
            loop.call_soon_threadsafe(queue.put_nowait, number)

    loop, queue = asyncio.get_running_loop(), asyncio.Queue()
    await asyncio.to_thread(produce)
    assert [await queue.get() for _ in range(3)] == [0, 1, 2]


async def a_timeout_that_only_guards(log):
    await asyncio.wait_for(asyncio.to_thread(log.append, 1), 5)


async def a_guard_that_raises_its_own_error(log):
    try:
        await a_timeout_that_only_guards(log)
    except TimeoutError:
        pytest.fail("it hangs")


async def a_long_timeout_never_comes_first(log):
    _, pending = await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(int))], timeout=601)
    assert not pending


async def sleeps_take_their_time(log):
    before = time.monotonic(), time.time()
    await asyncio.sleep(3600)
    assert time.monotonic() - before[0] >= 3600 <= time.time() - before[1] + 0.001
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await asyncio.Event().wait()


async def a_task_group_and_a_semaphore(log):
    async def one():
        async with limit:
            mine.append(1)
            await asyncio.sleep(0)
            assert mine.pop() and not mine

    limit, mine = asyncio.Semaphore(1), []
    async with asyncio.TaskGroup() as group:
        group.create_task(one())
        group.create_task(one())


async def a_poll_that_never_blocks(log):
    work = asyncio.ensure_future(asyncio.to_thread(int))
    while not work.done():
        await asyncio.sleep(0)


async def a_heartbeat_that_is_left_running(log):
    async def beat():
        while True:
            await asyncio.sleep(1)

    log.append(asyncio.create_task(beat()))
    await asyncio.to_thread(int)


def a_loop_of_its_own(log):
    asyncio.run(asyncio.to_thread(log.append, 1))


@pytest.mark.parametrize(
    "worker",
    [
        created_task_has_begun_after_a_yield,
        a_threads_callbacks_keep_their_order,
        a_timeout_that_only_guards,
        a_guard_that_raises_its_own_error,
        a_long_timeout_never_comes_first,
        sleeps_take_their_time,
        a_task_group_and_a_semaphore,
        a_poll_that_never_blocks,
        a_heartbeat_that_is_left_running,
        a_loop_of_its_own,
    ],
)
def test_correct_code_passes(worker):
    assert explore(list, worker, worker, runs=40, seed=0).runs > 1


async def fail(*_):
    await asyncio.sleep(0)
    raise KeyError


async def failing_stream():
    yield await fail()


async def forget_a_task(_):
    asyncio.create_task(fail())  # noqa: RUF006


async def keep_a_task(kept):
    kept.append(asyncio.create_task(fail()))


async def fail_in_a_callback(_):
    asyncio.get_running_loop().call_soon({}.pop, 1)


@pytest.mark.parametrize(
    "worker",
    [
        fail,
        lambda it: fail(it),
        functools.partial(fail),
        forget_a_task,
        keep_a_task,
        fail_in_a_callback,
        lambda it: asyncio.gather(fail(it)),
        lambda _: anext(failing_stream()),
    ],
)
def test_an_exception_anywhere_fails(worker):
    with pytest.raises(ExplorationFailure, match="KeyError"):
        explore(list, worker)


@pytest.mark.parametrize("check", [fail, lambda it: fail(it), lambda _: asyncio.sleep(0, False)])
def test_an_async_check_is_awaited(check):
    with pytest.raises(ExplorationFailure, match="the check raised"):
        explore(list, len, check=check)


def test_an_error_in_an_async_setup_is_raised_as_it_is():
    with pytest.raises(KeyError):
        explore(fail, len)


def test_the_check_comes_after_what_the_workers_left_behind():
    async def stream(lock):
        async with lock:
            await asyncio.sleep(0)
            yield

    async def leave_early(lock):
        async for _ in stream(lock):
            break

    async def leave_two_tasks(log):
        async def add():
            log.append(1)

        return asyncio.create_task(add()), asyncio.create_task(asyncio.to_thread(log.append, 2))

    assert explore(
        asyncio.Lock, leave_early, leave_early, check=lambda it: not it.locked()
    ).complete
    assert explore(list, leave_two_tasks, check=lambda log: len(log) == 2).complete


def test_native_calls_behind_to_thread_go_in_any_order():
    async def both(log):
        await asyncio.gather(asyncio.to_thread(log.append, 1), asyncio.to_thread(log.append, 2))

    with pytest.raises(ExplorationFailure):
        explore(list, both, check=lambda log: log == [1, 2])


def test_a_constructor_may_start_a_task():
    def setup():
        return asyncio.create_task(asyncio.sleep(0, "done"))

    async def wait(task):
        assert await task == "done"

    assert explore(setup, wait).complete


def test_a_timeout_that_nobody_catches_does_not_hide_the_race_behind_it():
    async def impatient(wrapper):
        await asyncio.wait_for(wrapper.generate(), 120)

    with pytest.raises(ExplorationFailure, match="two threads in one context"):
        explore(lambda: Wrapper(mended=False), impatient, Wrapper.generate)


def test_a_task_that_a_thread_wakes_can_go_before_that_threads_result():
    async def stream(_):
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()
        work = loop.run_in_executor(None, loop.call_soon_threadsafe, queue.put_nowait, 1)
        while not work.done() or not queue.empty():
            await queue.get()

    with pytest.raises(ExplorationFailure, match="deadlock"):
        explore(list, stream)


def test_a_thread_that_uses_asyncio_directly_fails():
    with pytest.raises(ExplorationFailure, match="Non-thread-safe"):
        explore(asyncio.Event, asyncio.Event.wait, asyncio.Event.set)


@pytest.mark.parametrize("error", [AssertionError, type("Stop", (Exception,), {})])
def test_an_error_on_a_thread_whose_caller_has_left_fails_unless_it_is_a_signal(error):
    def decode(closed):
        if closed:
            raise error

    def search():
        return explore_cancellations(list, lambda it: asyncio.to_thread(decode, it), close)

    def close(closed):
        closed.append(True)

    if error is AssertionError:
        with pytest.raises(ExplorationFailure, match="whose result nobody read"):
            search()
    else:
        assert search().complete


def test_a_timeout_that_always_passes_fails():
    async def too_slow(_):
        await asyncio.wait_for(asyncio.to_thread(time.sleep, 2), 1)

    with pytest.raises(ExplorationFailure, match="TimeoutError"):
        explore(list, too_slow)


def test_a_race_inside_a_loop_that_the_code_starts_is_found():
    async def twice(it):
        def add():
            it.count += 1

        await asyncio.gather(asyncio.to_thread(add), asyncio.to_thread(add))
        assert it.count == 2

    with pytest.raises(ExplorationFailure, match=r"The race is on SimpleNamespace\.count"):
        explore(lambda: SimpleNamespace(count=0), lambda it: asyncio.run(twice(it)))


def test_tasks_own_what_setup_makes_and_a_loop_may_be_running_already():
    async def add(tally):
        tally.add()

    async def main():
        return explore(Tally, add, add, check=lambda tally: tally.add() == 3)

    assert asyncio.run(main()).complete


def test_a_cancellation_lands_on_every_await_also_in_a_child_task():
    async def child(log):
        for number in range(3):
            log.append(number)
            await asyncio.sleep(0)

    async def call(log):
        await asyncio.sleep(0)
        await asyncio.gather(child(log))
        await asyncio.to_thread(int)
        log.append("end")

    seen = set()
    assert explore_cancellations(list, call, lambda log: seen.add(tuple(log))).complete
    assert seen == {(), (0,), (0, 1), (0, 1, 2), (0, 1, 2, "end")}


def test_the_result_says_how_many_cancellation_points_were_reached():
    async def call(_):
        for _ in range(5):
            await asyncio.sleep(0)

    assert explore_cancellations(list, call).cancellations == (5, 5)
    assert "cancelled at 2 of 5 points" in str(explore_cancellations(list, call, runs=4))
    assert explore(list, call).cancellations == (0, 0)


def test_a_lock_that_a_cancellation_leaves_held_is_found_and_replayed():
    async def use(lock):
        await lock.acquire()
        await asyncio.sleep(1)
        lock.release()

    with pytest.raises(ExplorationFailure, match=r"sleep\(1\) +<- cancelled here") as found:
        explore_cancellations(asyncio.Lock, use)
    with pytest.raises(ExplorationFailure) as again:
        explore_cancellations(asyncio.Lock, use, replay=found.value.schedule)
    assert steps_in(again.value) == steps_in(found.value)


def test_a_thread_that_a_cancellation_leaves_behind_is_found():
    with pytest.raises(ExplorationFailure, match="two threads in one context"):
        explore_cancellations(lambda: Wrapper(mended=False), Wrapper.generate)
    assert explore_cancellations(lambda: Wrapper(mended=True), Wrapper.generate).complete


def test_a_call_that_turns_the_cancellation_into_an_error_fails():
    async def call(_):
        with contextlib.suppress(asyncio.CancelledError):
            value = await asyncio.sleep(0)
        return value

    with pytest.raises(ExplorationFailure, match="the call raised UnboundLocalError"):
        explore_cancellations(list, call)


def test_a_plain_function_cannot_be_cancelled():
    with pytest.raises(TypeError, match="not async"):
        explore_cancellations(list, len)
