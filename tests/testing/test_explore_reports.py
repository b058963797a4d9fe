"""What a failure or a pass says."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest

from pyllama.testing import explore
from tests.testing import async_races, races
from tests.testing.test_explore import failure_of


def test_the_report_has_the_cause_and_the_lines_by_thread():
    error = failure_of(races.evicted_between_check_and_use(False), seed=0)
    assert isinstance(error.__cause__, KeyError)
    assert str(error).startswith("thread 1 (get) raised KeyError('key')")
    order = ["thread 1 (get):", '"key" in cache', "preempted here", "thread 2 (<lambda>):"]
    places = [str(error).index(text) for text in [*order, "<- writes cache"]]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("race", "name"),
    [
        (races.lost_update, "SimpleNamespace.count"),
        (races.evicted_between_check_and_use, "cache['key']"),
        (races.race_inside_a_pool, "SimpleNamespace.count"),
        (async_races.check_then_await, "SimpleNamespace.model"),
        (async_races.thread_outlives_a_cancelled_task, "Exclusive.busy"),
    ],
)
def test_it_names_what_both_touched(race, name):
    assert f"The race is on {name}, between" in str(failure_of(race(False), seed=0))


def test_the_guilty_line_is_shown_in_the_middle_of_a_long_turn():
    def busy(own):
        own.append(1)
        own.append(2)
        own.append(3)
        own.append(4)

    def close(it):
        busy([])
        it.pool = None
        busy([])

    def use(it):
        return it.pool and it.pool.copy()

    text = str(failure_of((lambda: SimpleNamespace(pool=[1]), [use, close], None)))
    assert "it.pool = None    <- writes SimpleNamespace.pool" in text
    assert "  ...\n" in text


@pytest.mark.parametrize("seed", range(5))
def test_a_schedule_keeps_only_the_preemptions_that_matter(seed):
    def add(it):
        it.noise += 1
        it.noise += 1
        it.count += 1

    scenario = lambda: SimpleNamespace(noise=0, count=0), [add] * 3, lambda it: it.count == 3
    assert len(json.loads(failure_of(scenario, seed=seed).schedule)) == 1


def test_a_failed_check_shows_the_state():
    @dataclass(slots=True)
    class Job:
        tries: int = 2

    class Broken:
        def __repr__(self):
            raise RuntimeError

    class Wrapper:
        def __init__(self):
            self.jobs, self.big, self.broken = [Job()], list(range(10**5)), Broken()

    text = str(failure_of((Wrapper, [id], lambda _: False)))
    assert "The state was Wrapper(jobs=[Job(tries=2)], big=[0, 1, " in text
    assert len(text) < 1000


def test_a_deadlock_shows_where_each_task_waits():
    text = str(failure_of(async_races.async_lock_order(False), seed=0))
    assert re.search(r"task 2 \(backward\) waits at .*async with locks\[1\]", text)


def write_often(it):
    for number in range(1, 9):
        it.value = number


def test_a_pass_says_how_far_it_got():
    setup = lambda: SimpleNamespace(value=0)  # noqa: E731
    assert str(explore(setup, write_often, id)) == "no failure in 2 runs; the search is complete"
    partial = explore(setup, write_often, write_often, runs=20)
    assert not partial.complete
    assert "complete" not in str(partial)
    assert "schedules are left" in str(partial)


def test_code_that_does_not_repeat_itself_is_never_complete():
    def other(it):
        it.value = -1

    def sometimes(it):
        if it.run == 1:
            write_often(it)

    runs = count()
    passed = explore(lambda: SimpleNamespace(value=0, run=next(runs)), sometimes, other)
    assert not passed.complete
    assert "another path" in str(passed)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(is_terminal):
    script = (
        "from pyllama.testing.exploration import explorer\n"
        "explorer._PROGRESS_SECONDS = 0\n"
        "explorer.explore(list, lambda it: it.append(1), lambda it: it.append(2))"
    )
    ours, theirs = os.openpty() if is_terminal else os.pipe()
    with open(ours, "rb", buffering=0) as reader, open(theirs, "wb", buffering=0) as writer:
        subprocess.run([sys.executable, "-c", script], stderr=writer, check=True)
        writer.write(b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += reader.read(4096)
    assert (b"explore: 3 runs" in shown) if is_terminal else shown == b"end"
