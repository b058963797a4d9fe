import doctest
import time
import types

import pytest

from pyllama import Engine
from pyllama.engine import pacing, runner
from pyllama.engine.pacing import Pacer
from tests.engine.test_serving import hold


def fast():
    pacer = Pacer(512)
    pacer.record_speed(64, 0.001)
    return pacer


def chunks(fixed, per_token, steps=60):
    pacer, chosen = Pacer(512), []
    for _ in range(steps):
        chosen.append(pacer.budget(streams=1, backlog=0).prefill)
        pacer.record_speed(1 + chosen[-1], fixed + per_token * chosen[-1])
        pacer.record(1, chosen[-1], fixed + per_token * chosen[-1])
    return chosen


@pytest.mark.parametrize(
    ("fixed", "per_token", "settled"),
    [(0.001, 0.0001, 512), (0.01, 0.002, 128), (0.05, 0.03, 16), (0.4, 0.003, 256)],
    ids=["fast", "middling", "slow", "mostly fixed cost"],
)
def test_the_chunk_settles_where_steps_are_short_or_could_not_be(fixed, per_token, settled):
    assert set(chunks(fixed, per_token)[10:]) == {settled}


def test_the_worked_example():
    failed, attempted = doctest.testmod(pacing)
    assert attempted and not failed


def test_a_slow_model_is_never_tried_on_a_huge_chunk():
    assert max(chunks(0.05, 0.03, steps=500)) == 64


def test_prompts_are_decoded_together_only_when_no_one_is_streaming():
    assert [fast().budget(streams, 0).prefill for streams in (1, 0)] == [64, 1024]


def test_a_backlog_lengthens_the_step_within_a_bound():
    budgets = [fast().budget(1, backlog).prefill for backlog in (250, 500, 10**6)]
    assert budgets == [64, 128, 512]


def long_prompt(pacer, fixed, per_token, streams=0):
    """The sizes of a long prompt's first steps."""
    sizes = []
    for _ in range(40):
        sizes.append(size := pacer.budget(streams, backlog=10**6).prefill)
        pacer.record(streams, size, fixed + per_token * size)
        pacer.record_speed(streams + size, fixed + per_token * size)
    return sizes


def test_a_slow_model_reads_a_long_prompt_a_tile_at_a_time_whatever_came_before():
    pacer = Pacer(512)
    for size in (70, 40, 45, 20, 60):
        pacer.record(0, size, 0.2 + 0.05 * size)
        pacer.record_speed(size, 0.2 + 0.05 * size)
    sizes = long_prompt(pacer, 0.2, 0.05)
    assert max(sizes) == 64 and set(sizes[5:]) == {64}


def test_a_step_stays_short_when_the_model_slows_down():
    pacer = Pacer(512)
    assert long_prompt(pacer, 0.001, 0.0001)[-1] == 1024
    assert max(long_prompt(pacer, 0.01, 0.005)[3:]) * 0.005 <= pacing.LONGEST_STEP_SECONDS


@pytest.mark.parametrize("streams", [0, 4])
@pytest.mark.parametrize("fixed", [0.6, 0.9, 1.1, 2])
def test_a_long_step_is_taken_where_a_short_one_would_be_no_quicker(fixed, streams):
    assert min(long_prompt(Pacer(512), fixed, 0.0005, streams)[10:]) >= 512


def test_a_lone_caller_stops_paying_for_the_pause_that_gathers_a_burst(tiny, monkeypatch):
    pauses = []
    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append)
    monkeypatch.setattr(runner, "time", clock)
    with Engine(tiny, n_threads=1) as engine:

        def pauses_for_a_call():
            before = len(pauses)
            engine.submit([1], 1).result()
            return len(pauses) - before

        assert pauses_for_a_call()
        assert [pauses_for_a_call() for _ in range(2 * runner.LONE_REQUESTS)][-1] == 0
        gate = hold(engine)
        burst = [engine.submit([token], 1) for token in range(2)]
        gate.open()
        assert all(each.result().prompt_tokens for each in burst)
        assert pauses_for_a_call() + pauses_for_a_call()
