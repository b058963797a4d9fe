"""Tasks that never outlive the request that started them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

Returned = TypeVar("Returned")


@contextlib.asynccontextmanager
async def child_task(work: Awaitable[Returned]) -> AsyncIterator[asyncio.Future[Returned]]:
    """Run `work` beside the block. When the block ends, cancel the work and wait for its end.

    Cancelling alone is not enough. It takes a round of the event loop for each level of tasks, and
    meanwhile an inner one could still send a part of a response that the web server has given up.
    Unlike in a `TaskGroup`, the work's error does not end the block. It is in the task's `result`.
    """
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        is_cancelled = False
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                is_cancelled = True
        if not task.cancelled():
            task.exception()  # or asyncio would log its message, which may quote the request
        if is_cancelled:
            raise asyncio.CancelledError
