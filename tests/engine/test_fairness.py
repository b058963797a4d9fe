"""Who waits for whom, on the simulated cache. Time is counted in steps and tokens."""

import pytest

from pyllama._support import prefix
from pyllama.engine import scheduler
from pyllama.engine.job import SHORT_PROMPT, JobState
from pyllama.engine.pacing import TILE
from pyllama.engine.waiting import WaitQueue
from tests.engine.jobs import make_job
from tests.engine.test_scheduler import Simulation

ENDLESS = 10**4


def choices(simulation, count=32, prompt=(1,) * 20):
    group = object()
    return [simulation.submit(list(prompt), ENDLESS, group=group) for _ in range(count)]


def separate_streams(simulation):
    return [simulation.submit([user] * 3, ENDLESS) for user in range(10, 50)]


def long_prompts(simulation, group=None):
    return [simulation.submit([user] * 900, 1, group=group) for user in range(10, 50)]


def long_prompts_together(simulation):
    return long_prompts(simulation, object())


def steps_to_first_token(simulation, job):
    for count in range(1, 100):
        simulation.step()
        if len(job.tokens) > job.generation.prompt_length:
            return count
    return None


def run(simulation, steps):
    for _ in range(steps):
        simulation.step()


def test_groups_take_turns_in_the_queue():
    queue, first, second = WaitQueue(), object(), object()
    a1, a2, a3, b1 = jobs = [make_job([1], 9, group=each) for each in [first] * 3 + [second]]
    for job in jobs:
        queue.add(job)
    assert list(queue) == [a1, b1, a2, a3]
    queue.remove(a1)
    assert (list(queue), len(queue), a1 in queue) == ([b1, a2, a3], 3, False)


@pytest.mark.parametrize("heavy", [choices, separate_streams, long_prompts, long_prompts_together])
@pytest.mark.parametrize(("cells", "places"), [(10**5, 8), (10**5, 1), (1000, 8)])
def test_a_short_prompt_has_its_first_token_at_once_beside_heavy_work(heavy, cells, places):
    simulation = Simulation(cells, places, spare=places, chunk=32)
    heavy(simulation)
    for user in range(100, 105):
        run(simulation, 13)
        # A job that has just been admitted keeps its place for half a second, which is five steps.
        assert steps_to_first_token(simulation, simulation.submit([user] * 10, 1)) <= 7


@pytest.mark.parametrize("places", [1, 8])
def test_a_short_prompt_does_not_wait_long_for_streams_that_overtook_the_queue(places):
    simulation = Simulation(10**5, places, spare=places, chunk=64)
    separate_streams(simulation)
    for user in range(100, 100 + 3 * places):
        run(simulation, 7)
        assert steps_to_first_token(simulation, simulation.submit([user] * 3, ENDLESS)) <= 14


@pytest.mark.parametrize("heavy", [choices, long_prompts])
def test_a_few_short_prompts_that_come_together_are_no_burst(heavy):
    simulation = Simulation(10**5, max_running=8, chunk=64)
    heavy(simulation)
    run(simulation, 7)
    jobs = [simulation.submit([user] * 5, 1) for user in range(100, 103)]
    simulation.step()
    assert simulation.finished == jobs


def test_an_urgent_jobs_conversation_is_read_from_the_store_however_long_the_queue():
    simulation = Simulation(10**5, max_running=1)
    long_prompts(simulation)
    short = simulation.submit([2] * 10, 1)
    short.move_to(JobState.WAITING_FOR_STORE)
    assert simulation.scheduler.upcoming(lambda job: True)[0] is short


def test_a_long_prompt_does_not_wait_for_another_requests_choices():
    simulation = Simulation(10**5, max_running=8, chunk=512)
    choices(simulation)
    run(simulation, 3)
    assert steps_to_first_token(simulation, simulation.submit([2] * 2 * SHORT_PROMPT, 1)) == 1


def test_two_requests_with_many_choices_share_the_places_evenly_and_then_stay_put():
    simulation = Simulation(10**5, max_running=9, chunk=64)
    first = choices(simulation)
    run(simulation, 5)
    second = choices(simulation, prompt=[2] * 20)
    for _ in range(30):
        simulation.step(5)
    running = set(simulation.scheduler.running)
    assert (len(running & set(first)), len(running & set(second))) == (5, 4)
    assert simulation.scheduler.total_preemptions == 4


@pytest.mark.parametrize("cells", [10**5, 700])
def test_a_lone_stream_is_not_preempted_for_choices(cells):
    simulation = Simulation(cells, max_running=8, chunk=64)
    choices(simulation)
    run(simulation, 5)
    stream = simulation.submit([2] * 5, 200)
    for _ in range(200):
        assert stream in [each.job for each in simulation.step(5)]


def test_a_burst_of_short_prompts_runs_in_order_with_no_preemption():
    simulation = Simulation(10**5, max_running=4, chunk=64)
    jobs = [simulation.submit([user] * 3, 20) for user in range(100)]
    simulation.drain()
    assert simulation.finished == jobs
    assert simulation.scheduler.total_preemptions == 0


def test_a_prompt_that_would_lose_its_cache_is_not_preempted():
    simulation = Simulation(1000, max_running=1, chunk=32, parked_bytes=0)
    long = simulation.submit([1] * 900, 1)
    run(simulation, 10)
    short = simulation.submit([2] * 10, 1)
    simulation.drain()
    assert (simulation.finished, simulation.decoded) == ([long, short], 910)


def test_a_prompt_is_short_if_most_of_it_is_cached():
    simulation = Simulation(10**5, max_running=2, spare=2, chunk=512)
    history = simulation.submit([1] * 2000, 1)
    simulation.drain()
    assert simulation.submit([*history.tokens, 5, 6], 1).is_urgent


@pytest.mark.parametrize("heavy", [choices, long_prompts])
def test_on_a_slow_model_an_urgent_job_has_a_step_to_itself(heavy):
    simulation = Simulation(10**5, max_running=8, chunk=16, beside_urgent=0)
    heavy(simulation)
    run(simulation, 10)
    short = simulation.submit([2] * 40, 5)
    assert [(each.job, each.size) for each in simulation.step()] == [(short, 40)]
    assert len(simulation.step()) > 1


def test_urgent_jobs_keep_a_stream_waiting_for_a_tile_at_most():
    simulation = Simulation(10**5, max_running=8, chunk=16, beside_urgent=0)
    stream, since_its_turn = simulation.submit([1], ENDLESS), 0
    simulation.step()
    for user in range(10, 60):
        simulation.submit([user] * 50, 1)
        batch = {each.job: each.size for each in simulation.step(1)}
        since_its_turn = 0 if stream in batch else since_its_turn + sum(batch.values())
        assert since_its_turn <= TILE
    assert stream.state is JobState.RUNNING


def test_questions_on_one_document_are_compared_with_it_once(monkeypatch):
    compared = []

    def common_prefix(first, second):
        compared.append(len(first))
        return prefix.common_prefix(first, second)

    monkeypatch.setattr(scheduler, "common_prefix", common_prefix)
    simulation = Simulation(10**5, max_running=16, chunk=64)
    for question in range(16):
        simulation.submit([1] * 3000 + [10 + question], 1)
    simulation.drain()
    assert (len(compared), simulation.decoded) == (15, 3000 + 16)


def test_an_answer_that_loses_its_cache_to_short_prompts_does_not_mostly_recompute_it():
    simulation = Simulation(10**4, max_running=1, chunk=16, parked_bytes=0)
    long, short, streaming = simulation.submit([1] * 400, 200), None, []
    while long not in simulation.finished:
        if short is None or short in simulation.finished:
            short = simulation.submit([2] * 5, 1)
        streaming += [each.size == 1 for each in simulation.step() if each.job is long]
    assert sum(streaming) > 0.4 * len(streaming)
