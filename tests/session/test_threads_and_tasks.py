import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama import Context, Session
from tests.generating import PATIENCE, TOLERANCE, SamplingPause, fresh_logits, random_tokens


def test_calls_from_many_threads_take_turns(tiny):
    with Session(tiny, n_threads=1) as session, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda token: session.advance([token] * 3), range(40)))
        tokens = session.tokens
        assert sorted(tokens) == sorted(list(range(40)) * 3)
        assert tokens[::3] == tokens[1::3] == tokens[2::3]
        np.testing.assert_allclose(session.logits(), fresh_logits(tiny, tokens), atol=TOLERANCE)


def test_the_async_calls(tiny):
    async def main():
        await session.advance_async([1, 2, 3])
        state = await session.save_async()
        assert await session.set_context_async([1, 2, 9]) == 2
        await session.restore_async(state)

    with Session(tiny, n_threads=1) as session:
        asyncio.run(main())
        assert session.tokens == [1, 2, 3]


def test_cancelling_a_task_stops_its_decode_and_the_loop_never_waits(any_tiny, monkeypatch):
    entered, cancelled, decode = threading.Event(), threading.Event(), Context.decode

    def decode_once_cancelled(*args):
        entered.set()
        assert cancelled.wait(PATIENCE)
        decode(*args)

    async def main():
        task = asyncio.create_task(session.advance_async(random_tokens(0, 500)))
        assert await asyncio.to_thread(entered.wait, PATIENCE)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    with Session(any_tiny, n_threads=1) as session:
        session.advance([1, 2, 3])
        monkeypatch.setattr(Context, "decode", decode_once_cancelled)
        asyncio.run(main())
        session.advance([4])
        assert session.tokens == [1, 2, 3, 4]
        expected = fresh_logits(any_tiny, [1, 2, 3, 4])
        np.testing.assert_allclose(session.logits(), expected, atol=TOLERANCE)


@pytest.mark.parametrize("iterating", [False, True])
def test_cancelling_the_task_that_reads_cancels_the_completion(tiny, iterating):
    async def read():
        return [piece async for piece in completion] if iterating else await completion

    async def main():
        task = asyncio.create_task(read())
        await asyncio.to_thread(pause.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    with Session(tiny, n_threads=1) as session:
        session.advance([1])
        pause = SamplingPause(at=2)
        completion = session.complete(None, pause.sampling)
        asyncio.run(main())
        pause.open()
        assert completion.result().finish_reason == "cancelled"
        assert len(session.tokens) == 4
