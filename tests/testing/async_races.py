"""Races in async wrappers. Each function gives `explore`'s arguments, mended or not."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from pyllama import Mutex
from tests.ownership.toys import Tally


class Exclusive:
    """Like a context, it must not be used by two threads at once."""

    def __init__(self):
        self.busy = False

    def decode(self):
        assert not self.busy, "two threads in one context"
        self.busy = True
        self.busy = False


class Wrapper:
    """Its lock is given up when a caller is cancelled, and only the cure waits for the thread."""

    def __init__(self, mended):
        self.context, self.lock, self.mended = Exclusive(), asyncio.Lock(), mended

    async def generate(self):
        async with self.lock:
            work = asyncio.get_running_loop().run_in_executor(None, self.context.decode)
            try:
                await (asyncio.shield(work) if self.mended else work)
            finally:
                await asyncio.wait([work])


def guard(mended):
    return asyncio.Lock() if mended else contextlib.nullcontext()


def check_then_await(mended):
    async def use(it):
        async with it.lock:
            if it.model is None:
                it.loads += 1
                it.model = await asyncio.to_thread(object)

    def setup():
        return SimpleNamespace(model=None, loads=0, lock=guard(mended))

    return setup, [use, use], lambda it: it.loads == 1


def closed_during_an_await(mended):
    """asyncio's own order never shows it, since `close` waits longer."""

    async def use(it):
        async with it.lock:
            if it.model:
                await asyncio.sleep(0)
                it.model.decode()

    async def close(it):
        for _ in range(3):
            await asyncio.sleep(0)
        async with it.lock:
            it.model = None

    return lambda: SimpleNamespace(model=Exclusive(), lock=guard(mended)), [use, close], None


def thread_outlives_a_cancelled_task(mended):
    async def give_up(wrapper):
        task = asyncio.create_task(wrapper.generate())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    return lambda: Wrapper(mended), [give_up, Wrapper.generate], None


def thread_outlives_a_timeout(mended):
    async def retry(wrapper):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wrapper.generate(), 30)
        await wrapper.generate()

    return lambda: Wrapper(mended), [retry], None


def task_against_its_executor(mended):
    def add(it):
        with it.lock:
            it.count += 1

    async def both(it):
        with ThreadPoolExecutor(1) as pool:
            added = asyncio.get_running_loop().run_in_executor(pool, add, it)
            add(it)
            await added

    def setup():
        return SimpleNamespace(count=0, lock=threading.Lock() if mended else guard(False))

    return setup, [both], lambda it: it.count == 2


def two_calls_of_mutex_run(mended):
    def top_up(tally):
        return tally.add() if tally.add(0) == 0 else None

    async def ensure(mutex):
        if mended:
            await mutex.run(top_up)
        elif await mutex.run(Tally.add, 0) == 0:
            await mutex.run(Tally.add)

    async def was_added_once(mutex):
        return await mutex.run(Tally.add) == 2

    return lambda: Mutex(Tally()), [ensure, ensure], was_added_once


def async_lock_order(mended):
    async def forward(locks):
        async with locks[0]:
            await asyncio.sleep(0)
            async with locks[1]:
                pass

    async def backward(locks):
        for _ in range(2):
            await asyncio.sleep(0)
        await forward(locks if mended else locks[::-1])

    return lambda: [asyncio.Lock(), asyncio.Lock()], [forward, backward], None


def async_queue_emptied_by_another(mended):
    async def take(jobs):
        if not jobs.empty():
            await asyncio.sleep(0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(jobs.get(), 5 if mended else None)

    def setup():
        (jobs := asyncio.Queue()).put_nowait(1)
        return jobs

    return setup, [take, take], None


def shared_load_cancelled_by_one_caller(mended):
    async def get(it):
        it.loading = it.loading or asyncio.ensure_future(asyncio.sleep(2))
        await (asyncio.shield(it.loading) if mended else it.loading)

    async def give_up(it):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await get(it)

    return lambda: SimpleNamespace(loading=None), [get, give_up], None


def thread_against_a_task(mended):
    async def swap(it):
        old, it.items = it.items, []
        it.flushed += old

    def add(it):
        it.loop.call_soon_threadsafe(lambda: it.items.append(1)) if mended else it.items.append(1)

    async def setup():
        return SimpleNamespace(items=[], flushed=[], loop=asyncio.get_running_loop())

    return setup, [add, swap], lambda it: it.items + it.flushed == [1]


ASYNC = [
    check_then_await,
    closed_during_an_await,
    thread_outlives_a_cancelled_task,
    thread_outlives_a_timeout,
    task_against_its_executor,
    two_calls_of_mutex_run,
    async_lock_order,
    async_queue_emptied_by_another,
    shared_load_cancelled_by_one_caller,
    thread_against_a_task,
]
