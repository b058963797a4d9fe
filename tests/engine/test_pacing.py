import doctest

import pytest

from pyllama.engine import pacing
from pyllama.engine.pacing import Pacer


def chunks(fixed, per_token, steps=60):
    pacer, chosen = Pacer(512), []
    for _ in range(steps):
        chosen.append(pacer.budget(streams=1, jobs=5, backlog=0))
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
    assert max(chunks(0.05, 0.03, steps=500)) == 128


def test_prompts_are_decoded_together_only_when_no_one_is_streaming():
    pacer = Pacer(512)
    budgets = [pacer.budget(streams, jobs, 0) for streams, jobs in [(1, 9), (0, 1), (0, 99)]]
    assert budgets == [64, 256, 1024]


def test_a_backlog_lengthens_the_step_within_a_bound():
    assert [Pacer(512).budget(1, 9, backlog) for backlog in (250, 500, 10**6)] == [64, 128, 256]
