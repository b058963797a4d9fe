"""Chooses the schedules to try. The first has no decisions, and each later one reverses a race.

A schedule that reverses a race has the decisions of the run that had the race, as far as the race's
first step, and a preemption there. When none is left, every order that matters has been tried.

That holds only if every access was seen. So where a step is `UNSURE`, the search also *guesses*: it
tries single preemptions around it, with no race to go by.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pyllama.testing.exploration.races import Races, Reversal
from pyllama.testing.exploration.schedule import CANCEL, Decision, Point, Schedule
from pyllama.testing.exploration.scheduler import Run
from pyllama.testing.exploration.steps import UNSURE, Access

_GUESSED_VISITS = 2  # a loop is preempted on a guess only in its first rounds


class _Sleeper(NamedTuple):
    """A strand that could have gone at one of a run's preemptions, and does in an earlier branch.

    Until some step conflicts with its next one, letting it go would only repeat that branch. The
    literature calls these strands a sleep set.
    """

    strand: int
    start: int
    stop: int  # the last index at which it is asleep
    next_step: int

    def is_asleep(self, index: int) -> bool:
        return self.start <= index <= self.stop


class Search:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._untried: dict[int, list[Schedule]] = defaultdict(list, {0: [()]})  # by depth
        self._tried: Counter[int] = Counter()
        # For a point and the decisions before it, the strands that go there in some schedule. The
        # first is the one that goes by default, and the rest are in the order they were planned.
        # Each has the path that it then takes, once that is known.
        self._branches: dict[tuple[Schedule, Point], dict[int, int | None]] = {}
        self._guesses: list[Schedule] = []  # untried
        self._guessed: set[Decision] = set()  # each is tried in only one schedule
        self._is_guess = False  # whether the latest schedule is one
        self.diverged = 0
        """How many runs never came to a decision of theirs, since the code took another path."""

    def __iter__(self) -> Iterator[Schedule]:
        while self.untried:
            # Most races need few preemptions, so the shallowest schedules get most of the runs.
            # Those with none come before all else, since they have the cancellations.
            depths = sorted(depth for depth, untried in self._untried.items() if untried)
            draw = 0 if self._untried[0] else self._random.random()
            self._is_guess = not depths or (draw > 0.85 and bool(self._guesses))
            if self._is_guess:
                untried = self._guesses
            else:
                depth = depths[1] if draw > 0.6 and len(depths) > 1 else depths[0]
                untried = self._untried[depth]
                self._tried[depth] += 1
            index = self._random.randrange(len(untried))
            untried[index], untried[-1] = untried[-1], untried[index]
            yield untried.pop()

    @property
    def untried(self) -> int:
        return sum(map(len, self._untried.values())) + len(self._guesses)

    @property
    def cancellations(self) -> tuple[int, int]:
        tried = self._tried[0] - 1  # The first schedule of that depth has no cancellation either.
        return tried, tried + len(self._untried[0])

    @property
    def single_preemptions(self) -> tuple[int, int]:
        return self._tried[1], self._tried[1] + len(self._untried[1])

    @property
    def preemptions(self) -> int:
        unfinished = [depth for depth, untried in self._untried.items() if untried]
        return max(min(unfinished) - 1, 0) if unfinished else max(self._tried)

    def learn(self, run: Run) -> None:
        """Plan the schedules that a finished run suggests."""
        if run.decisions != run.schedule:
            self.diverged += 1
            return
        self._guess(run)
        if self._is_guess:
            return
        races = Races(run.steps)
        if run.taken and (last := run.taken[-1]).decision.action >= 0:
            point, strand = last.decision
            self._branches[run.schedule[:-1], point][strand] = _path(run, races.move(last.index))
        for option in run.options:
            self._plan((*run.schedule, option))
        sleepers = list(self._sleepers(run, races))
        # If a sleeping strand has run all the same, the rest of the run was nothing new. One that
        # was awake should have gone in its place.
        end = min(
            (each.next_step for each in sleepers if each.is_asleep(each.next_step)), default=None
        )
        reversals = list(races.reversals(before=end))
        if end is not None:
            asleep = {each.strand for each in sleepers if each.is_asleep(end)}
            if awake := sorted(run.steps[end].runnable - asleep):
                reversals.append(Reversal(end, awake))
        for index, strands in reversals:
            if not any(each.strand in strands and each.is_asleep(index) for each in sleepers):
                self._branch(run, races, index, strands)

    def _guess(self, run: Run) -> None:
        """Plan preemptions in the user's code, wherever one side may touch more than we saw."""
        steps = [(at, step) for at, step in enumerate(run.steps) if not step.site.is_pyllamas]
        unsure = {step.strand for _, step in steps if UNSURE in step.accesses}
        start = run.taken[-1].index + 1 if run.taken else 0
        for at, step in steps if unsure else ():
            if (
                at < start
                or step.visit > _GUESSED_VISITS
                or not any(map(_is_to_object, step.accesses))
            ):
                continue
            # Another thread can come in at the step itself, but a callback only before its own.
            for index in (at,) if step.callback is None else (at, step.callback):
                there = run.steps[index]
                rivals = there.runnable if UNSURE in step.accesses else there.runnable & unsure
                for rival in sorted(rivals - {there.strand}) if index >= start else ():
                    decision = Decision(Point(there.strand, there.site.name, there.visit), rival)
                    if decision not in self._guessed:
                        self._guessed.add(decision)
                        self._guesses.append((*run.schedule, decision))

    def _branch(self, run: Run, races: Races, index: int, strands: list[int]) -> None:
        """Plan a run in which one of `strands` goes at step `index`, unless there is one."""
        step = run.steps[index]
        taken = [each for each in run.taken if each.index <= index]
        point = Point(step.strand, step.site.name, step.visit)
        if taken and taken[-1].index == index and taken[-1].decision.action >= 0:
            point = taken.pop().decision.point  # another branch of the same preemption
        before = tuple(each.decision for each in taken)
        if (before, point) not in self._branches:
            self._branches[before, point] = {point.strand: _path(run, races.move(index))}
        if (branches := self._branches[before, point]).keys().isdisjoint(strands):
            branches[strands[0]] = None
            self._plan((*before, Decision(point, strands[0])))

    def _plan(self, schedule: Schedule) -> None:
        self._untried[sum(each.action != CANCEL for each in schedule)].append(schedule)

    def _sleepers(self, run: Run, races: Races) -> Iterator[_Sleeper]:
        steps, stop = run.steps, len(run.steps)
        for count, (start, (point, action), _, _) in reversed(list(enumerate(run.taken))):
            if action < 0:  # A timer or a cancellation may change what anyone does next.
                stop = start - 1
                continue
            branches = self._branches[run.schedule[:count], point]
            order = list(branches)
            for strand in order[: order.index(action)]:
                own = (at for at in range(start, len(steps)) if steps[at].strand == strand)
                if (next_step := next(own, None)) is None:
                    continue
                # A callback that took another path in its own branch may touch other things there.
                move = races.move(next_step)
                if steps[next_step].callback is None or branches[strand] == _path(run, move):
                    woken = races.first_conflict(move, start)
                    yield _Sleeper(strand, start, min(woken, stop), next_step)


def _is_to_object(access: Access) -> bool:
    """Unseen code seldom assigns to a variable, and reading one is the commonest step of all."""
    return type(access.owner) is not tuple


def _path(run: Run, indices: list[int]) -> int:
    return hash(tuple(run.steps[at].site.name for at in indices))
