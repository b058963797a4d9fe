"""The choices that decide one run, and the search for those that make it fail."""

import json
import random
from collections.abc import Iterator
from typing import NamedTuple

# The number of preemptions in successive runs. Most races need only one, so half of the runs do.
_DEPTHS = (1, 2, 1, 3)


class Point(NamedTuple):
    """A thread's `visit`th arrival at the instruction at `offset` in `function`.

    Counting all steps from the start of the run would be simpler. But that count changes with what
    earlier runs have imported or cached, and a schedule has to mean the same in every run.
    """

    thread: int
    function: str
    offset: int
    visit: int


class Schedule(NamedTuple):
    """Of the threads that can run, the one with the highest priority does.

    A thread that reaches one of `preemptions` gets the lowest priority.
    """

    priorities: tuple[int, ...]
    background: int = 0
    """The priority of threads that the code under test starts: below all `priorities` or above."""
    preemptions: tuple[Point, ...] = ()

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        try:
            priorities, background, points = json.loads(text)
            preemptions = tuple(Point(*each) for each in points)
            return cls(
                (int(priorities[0]), *map(int, priorities[1:])), int(background), preemptions
            )
        except (ValueError, TypeError, LookupError):
            raise ValueError(f"replay takes a failure's .schedule, not {text!r:.80}") from None


class Search:
    """Yields the schedules to try.

    First come those with no preemption, in which each thread goes first in turn. After each run,
    `learn` is told where that run could have been preempted. Every later schedule is one that has
    been run, plus one such point, drawn at random.
    """

    def __init__(self, n_threads: int, seed: int) -> None:
        self._random = random.Random(seed)
        self._orders = self._first_orders(n_threads)
        self._untried: dict[int, list[tuple[Schedule, Point]]] = {depth: [] for depth in _DEPTHS}
        self._tried = dict.fromkeys(_DEPTHS, 0)
        self._n_threads = n_threads

    def __iter__(self) -> Iterator[Schedule]:
        yield from self._orders  # `learn` may append to this list while we go through it.
        while any(self._untried.values()):
            for depth in _DEPTHS:
                if untried := self._untried[depth]:
                    index = self._random.randrange(len(untried))
                    untried[index], untried[-1] = untried[-1], untried[index]
                    base, point = untried.pop()
                    self._tried[depth] += 1
                    yield base._replace(preemptions=(*base.preemptions, point))

    def learn(self, schedule: Schedule, points: list[Point], n_threads: int) -> None:
        """Take note of a run that passed, and had `n_threads` threads in all.

        `points` are where it could have been preempted after its last preemption.
        """
        if (depth := len(schedule.preemptions) + 1) in _DEPTHS:
            self._untried[depth] += ((schedule, point) for point in points)
        # If the code under test started threads of its own, also try with those going first.
        if depth == 1 and n_threads > self._n_threads and not schedule.background:
            self._orders.append(schedule._replace(background=self._n_threads + 1))

    def single_preemptions(self) -> tuple[int, int]:
        """How many schedules with one preemption were tried, and how many are known."""
        return self._tried[1], self._tried[1] + len(self._untried[1])

    def _first_orders(self, n_threads: int) -> list[Schedule]:
        orders = []
        for first in range(n_threads):
            rest = self._random.sample(range(1, n_threads), n_threads - 1)
            orders.append(Schedule((*rest[:first], n_threads, *rest[first:])))
        return orders
