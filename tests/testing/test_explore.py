"""`explore` finds planted races on every seed, replays them, and passes the mended code."""

import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pyllama import BusyError
from pyllama.testing import CannotExploreError, ExplorationFailure, explore
from pyllama.testing.exploration import scheduler
from tests.testing import races
from tests.testing.async_races import ASYNC
from tests.testing.defences import DEFENCES, take_out

SEEDS = range(3)


def run(scenario, **options):
    setup, threads, check = scenario
    return explore(setup, *threads, check=check, **options)


def failure_of(scenario, **options):
    with pytest.raises(ExplorationFailure) as raised:
        run(scenario, **options)
    return raised.value


def steps_in(error):
    return [line for line in str(error).splitlines() if ".py:" in line and line[0] == " "]


def assert_found_and_replayed(scenario):
    for seed in SEEDS:
        found = failure_of(scenario, seed=seed)
        again = failure_of(scenario, replay=found.schedule)
        assert steps_in(again) == steps_in(found)


@pytest.mark.parametrize("race", [*races.USERS, *ASYNC])
def test_a_users_race_is_found_and_its_cure_passes(race):
    assert_found_and_replayed(race(mended=False))
    assert run(race(mended=True), seed=0).complete


@pytest.mark.parametrize("race", DEFENCES)
def test_a_missing_defence_is_found(race, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_TIMEOUTS", 50)  # a deadlock is then reported sooner
    take_out(monkeypatch, *DEFENCES[race])
    assert_found_and_replayed(race())


def test_a_schedule_replays_in_another_process():
    schedule = failure_of(races.lazy_initialisation(False), seed=0).schedule
    script = (
        "import sys; from tests.testing.test_explore import *\n"
        "print(failure_of(races.lazy_initialisation(False), replay=sys.argv[1]).schedule)"
    )
    command = [sys.executable, "-c", script, schedule]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == schedule, done.stderr


def test_all_that_it_patches_is_put_back():
    def patched():
        names = threading.Lock, threading.Thread.start, queue.SimpleQueue, time.sleep, races.Lock
        return *names, races.MODULE_LOCK

    before = patched()
    run(races.lost_update(True), runs=5)
    failure_of(races.lock_order(False), seed=0)
    assert all(now is was for now, was in zip(patched(), before, strict=True))
    assert not races.MODULE_LOCK.locked()


def test_what_the_threads_did_to_earlier_locks_is_not_undone():
    pool, named, other = [threading.Lock()], {"gone": threading.Lock()}, object()
    rebound = [threading.Lock()]

    def change(_):
        pool.clear()
        named.clear()
        rebound[0] = other

    explore(list, change, len, runs=2)
    assert (pool, named, rebound) == ([], {}, [other])


def test_a_loop_that_waits_gives_way_and_one_that_never_ends_fails(monkeypatch):
    def spin(flags):
        while not flags:
            len(flags)

    assert explore(list, spin, lambda flags: flags.append(1), runs=20).runs > 2
    monkeypatch.setattr(scheduler, "MAX_STEPS", 5000)
    with pytest.raises(CannotExploreError, match="looping"):
        explore(list, spin)


def test_a_background_thread_that_polls_can_be_stopped_by_the_check():
    def setup():
        def poll():
            while not stop.is_set():
                time.sleep(1)

        stop = threading.Event()
        threading.Thread(target=poll, daemon=True).start()
        return stop

    assert explore(setup, threading.Event.is_set, check=threading.Event.set, runs=20).runs > 1


def test_a_condition_that_was_made_earlier_is_scheduled():
    changed, items = threading.Condition(), []

    def wait(_):
        with changed:
            changed.wait_for(lambda: items)

    def add(_):
        with changed:
            items.append(1)
            changed.notify()

    assert explore(items.clear, wait, add, runs=100).runs > 2


def test_numpys_false_fails_a_check():
    assert "returned False" in str(failure_of((lambda: np.zeros(1), [len], np.all)))


def test_bad_arguments():
    def generator(_):
        yield

    for arguments, options, error in [
        ([list], {}, TypeError),
        ([list, [len, len]], {}, TypeError),
        ([list, generator], {}, TypeError),
        ([list, lambda it: generator(it)], {}, TypeError),
        ([list, len], {"runs": 0}, ValueError),
        ([list, len], {"replay": "nonsense"}, ValueError),
        ([lambda: explore(list, len), len], {}, BusyError),
        ([lambda: 1 / 0, len], {}, ZeroDivisionError),
    ]:
        with pytest.raises(error):
            explore(*arguments, **options)
    assert explore(list, len).complete
