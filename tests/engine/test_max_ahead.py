"""A request that waits for its reader."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama import Engine, Sampling
from tests.generating import PATIENCE, assert_greedy, random_tokens
from tests.waiting import eventually

ENDLESS = Sampling(temperature=0, ignore_eos=True)


def paused(engine, prompt=(1,)):
    completion = engine.submit(prompt, 20, ENDLESS, max_ahead=3)
    eventually(lambda: engine.stats().parked == 1)
    assert engine.stats().generated_tokens == 3
    return completion


def test_it_gives_up_its_place_and_goes_on_where_it_was(any_tiny):
    prompt = random_tokens(0, 40)
    with Engine(any_tiny, 128, max_sequences=1, n_threads=1) as engine:
        completion = paused(engine, prompt)
        engine.submit(random_tokens(1, 120), 4).result(PATIENCE)  # this needs all the cache
        tokens = [token.id for token in completion.stream_tokens()]
    assert len(tokens) == 20
    assert_greedy(any_tiny, prompt, tokens)


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda *_: None, "length"),
        (lambda c, _: c.cancel(), "cancelled"),
        (lambda _, e: e.close(), "cancelled"),
    ],
)
def test_it_ends_when_its_result_is_wanted_or_it_is_stopped(tiny, end, reason):
    with Engine(tiny, n_threads=1) as engine:
        completion = paused(engine)
        end(completion, engine)
        assert (completion.result(PATIENCE).finish_reason, engine.stats().parked) == (reason, 0)


def test_no_reader_in_step_is_left_waiting(tiny):
    async def read(completion):
        return [token async for token in completion.stream_tokens()]

    def count(number):
        completion = engine.submit([number], 200, ENDLESS, max_ahead=1)
        return len(asyncio.run(read(completion)) if number % 2 else [*completion.stream_tokens()])

    with Engine(tiny, max_sequences=3, n_threads=1) as engine, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(count, range(6))) == [200] * 6


def test_a_reader_that_keeps_up_keeps_its_place_on_a_full_engine(tiny, monkeypatch):
    monkeypatch.setattr("pyllama.engine.scheduler.PLACE_KEPT_SECONDS", 2 * PATIENCE)
    monkeypatch.setattr("pyllama.engine.preemption.SLICE_BEFORE_NEW", 2 * PATIENCE)
    with Engine(tiny, max_sequences=1, n_threads=1) as engine:
        first, second = paused(engine), engine.submit([2], 20, ENDLESS)
        for _ in itertools.islice(first.stream_tokens(), 12):
            assert engine.stats().generated_tokens <= 15  # none of the second's
        assert [len(each.result(PATIENCE).tokens) for each in (first, second)] == [20, 20]


def test_polling_for_the_result_lets_it_go_on(tiny):
    with Engine(tiny, n_threads=1) as engine:
        completion = paused(engine)
        with pytest.raises(TimeoutError):
            completion.result(0)
        eventually(lambda: engine.stats().generated_tokens == 20)
