"""Workloads with async operations, and with others whose body a plain call does not run."""

import asyncio
import contextlib
import functools
import threading

from pyllama.testing import operation
from tests.ownership.toys import Tally


def decorated(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class Batching:
    """A usual async wrapper: a lock, a queue, and a task that alone uses a thread-bound object."""

    def __init__(self):
        self.tally, self.lock, self.queue = Tally(), asyncio.Lock(), asyncio.Queue()
        self.server = asyncio.create_task(self.serve())
        self.answers = []

    async def serve(self):
        while True:
            (await self.queue.get()).set_result(self.tally.add())

    async def request(self):
        self.queue.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer

    @operation
    @decorated
    async def ask(self, random):
        async with self.lock:
            expected = len(self.answers) + 1
            self.answers.append(await self.request())
            assert self.answers[-1] == expected, "another task came between"

    @operation
    def plain(self, random):
        assert threading.current_thread().name.startswith("stress-")

    def finish(self):
        assert self.tally.view.value == len(self.answers) > 0


class Unlocked(Batching):
    def __init__(self):
        super().__init__()
        self.lock = contextlib.nullcontext()


class Meeting:
    """Ends only if the operations of three threads are in progress at once."""

    def __init__(self):
        self.barrier = asyncio.Barrier(3)

    @operation
    async def meet(self, random):
        await self.barrier.wait()


class OwnLoops:
    def __init__(self):
        self.finish()

    @operation
    def rest(self, random):
        self.finish()

    def finish(self):
        asyncio.run(asyncio.sleep(0))


async def fault():
    await asyncio.sleep(0)
    raise ValueError("the body ran")


class Coroutine:
    @operation
    async def run(self, random):
        await fault()


class ReturnsCoroutine:
    @operation
    def run(self, random):
        return fault()


class CoroutineReturnsCoroutine:
    @operation
    async def run(self, random):
        return fault()


class Generator:
    @operation
    def run(self, random):
        yield
        raise ValueError("the body ran")


class AsyncGenerator:
    @operation
    async def run(self, random):
        yield
        await fault()


class AsyncFinish(Batching):
    async def finish(self):
        await self.request()
        await fault()


class DroppedTask:
    @operation
    async def run(self, random):
        await asyncio.wait([asyncio.create_task(fault())])


class KeptTask:
    tasks = []  # noqa: RUF012

    @operation
    async def run(self, random):
        self.tasks.append(asyncio.create_task(fault()))
        await asyncio.wait(self.tasks)


class DropsCoroutine:
    @operation
    def run(self, random):
        fault()


class Cancelled:
    @operation
    async def run(self, random):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)


class DeadServer(Batching):
    async def serve(self):
        await fault()

    async def answers_as_they_come(self):
        yield await self.request()

    @operation
    async def ask(self, random):
        async for _ in self.answers_as_they_come():
            pass


class Stubborn(Batching):
    async def serve(self):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await super().serve()
