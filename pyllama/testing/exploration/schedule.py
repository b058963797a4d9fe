"""The choices that decide one run, and the search for those that make it fail."""

import json
import random
from collections.abc import Iterator
from typing import NamedTuple

_DEPTHS = (1, 2, 1, 3)  # most races need one preemption, so half of the runs have just that


class Point(NamedTuple):
    """One visit of a thread to an instruction.

    Not the number of a step, which would change with what earlier runs have imported or cached.
    """

    thread: int
    function: str
    offset: int
    visit: int


class Schedule(NamedTuple):
    """The thread with the highest priority runs. At a preemption it gets the lowest."""

    priorities: tuple[int, ...]
    background: int = 0
    """The priority of the threads that the code under test starts: above all those, or below."""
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
    """Each thread first in turn; then, in random order, ever more places to preempt them."""

    def __init__(self, n_threads: int, seed: int) -> None:
        self._random = random.Random(seed)
        self._orders = self._first_orders(n_threads)
        self._untried: dict[int, list[tuple[Schedule, Point]]] = {depth: [] for depth in _DEPTHS}
        self._tried = dict.fromkeys(_DEPTHS, 0)
        self._n_threads = n_threads

    def __iter__(self) -> Iterator[Schedule]:
        yield from self._orders  # it grows meanwhile
        while any(self._untried.values()):
            for depth in _DEPTHS:
                if untried := self._untried[depth]:
                    index = self._random.randrange(len(untried))
                    untried[index], untried[-1] = untried[-1], untried[index]
                    base, point = untried.pop()
                    self._tried[depth] += 1
                    yield base._replace(preemptions=(*base.preemptions, point))

    def learn(self, schedule: Schedule, points: list[Point], n_threads: int) -> None:
        """`points` are those after the run's last preemption."""
        if (depth := len(schedule.preemptions) + 1) in _DEPTHS:
            self._untried[depth] += ((schedule, point) for point in points)
        if depth == 1 and n_threads > self._n_threads and not schedule.background:
            self._orders.append(schedule._replace(background=self._n_threads + 1))

    def single_preemptions(self) -> tuple[int, int]:
        """How many were tried, of how many."""
        return self._tried[1], self._tried[1] + len(self._untried[1])

    def _first_orders(self, n_threads: int) -> list[Schedule]:
        orders = []
        for first in range(n_threads):
            rest = self._random.sample(range(1, n_threads), n_threads - 1)
            orders.append(Schedule((*rest[:first], n_threads, *rest[first:])))
        return orders
