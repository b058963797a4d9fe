"""Prints how soon `explore` and `stress` find each planted race: python -m tests.testing.planted"""

import asyncio
import inspect
import os
import re
import threading
import time

import pytest

from pyllama.testing import ExplorationFailure, StressFailure, explore, operation, stress
from tests.testing.async_races import ASYNC
from tests.testing.defences import DEFENCES, take_out
from tests.testing.races import USERS

RACES = {race.__name__: race for race in (*USERS, *ASYNC, *DEFENCES)}
SEEDS, STRESS_SECONDS = range(10), 1


def planted(name, monkeypatch):
    if (race := RACES[name]) in DEFENCES:
        take_out(monkeypatch, *DEFENCES[race])
        return race()
    return race(mended=False)


class LeftToChance:
    """The same runs on fresh state, with the switches that Python happens to make."""

    def __init__(self):
        self.setup, self.functions, self.check = planted(os.environ["RACE"], pytest.MonkeyPatch())

    @operation
    def race(self, random):
        if any(map(inspect.iscoroutinefunction, self.functions)):
            return asyncio.run(self._race_on_a_loop())
        state, together = self.setup(), threading.Barrier(len(self.functions))

        def start(function):
            together.wait()
            function(state)

        threads = [threading.Thread(target=start, args=[each]) for each in self.functions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not self.check or self.check(state)

    async def _race_on_a_loop(self):
        async def call(function, *arguments):
            result = function(*arguments)
            return await result if inspect.iscoroutine(result) else result

        state = await call(self.setup)
        await asyncio.gather(
            *(
                each(state) if inspect.iscoroutinefunction(each) else asyncio.to_thread(each, state)
                for each in self.functions
            )
        )
        assert not self.check or await call(self.check, state)


def explored(name, seed):
    with pytest.MonkeyPatch.context() as monkeypatch:
        setup, threads, check = planted(name, monkeypatch)
        began = time.perf_counter()
        with pytest.raises(ExplorationFailure) as raised:
            explore(setup, *threads, check=check, seed=seed)
    return int(re.search(r"in run (\d+)", str(raised.value))[1]), time.perf_counter() - began


def stressed(name):
    os.environ["RACE"] = name
    try:
        stress(LeftToChance, seconds=STRESS_SECONDS, threads=1, seed=0, patience=15)
    except StressFailure:
        return "Found"
    return "Missed"


if __name__ == "__main__":
    for name in RACES:
        runs, seconds = map(max, zip(*(explored(name, seed) for seed in SEEDS), strict=True))
        print(f"| {name.replace('_', ' ')} | {runs} | {seconds:.2f} s | {stressed(name)} |")
