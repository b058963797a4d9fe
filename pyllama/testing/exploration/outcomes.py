"""How an exploration ends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Exploration:
    """An exploration that found no failure."""

    seed: int | None
    """None for a replay."""
    runs: int
    single_preemptions: tuple[int, int]
    """How many schedules with one preemption were tried, and how many are known."""
    preemptions: int = 0
    """Every known race that takes up to this many preemptions was tried."""
    untried: int = 0
    """How many schedules were known and left when the runs ran out. They would lead to more."""
    diverged: int = 0
    """How many runs could not follow their schedule, since the code does not repeat itself."""
    cancellations: tuple[int, int] = (0, 0)
    """At how many points the call was cancelled with no preemption, and how many there are."""

    @property
    def complete(self) -> bool:
        """Whether every order of the steps that touch the same things was tried."""
        return self.seed is not None and not self.untried and not self.diverged

    def __str__(self) -> str:
        tried, known = self.single_preemptions
        cancelled, points = self.cancellations
        parts = [f"no failure in {self.runs:,} runs"]
        if points:
            parts.append(f"cancelled at {cancelled:,} of {points:,} points")
        if self.complete:
            parts.append("the search is complete")
        elif self.untried and self.preemptions > 1:
            parts.append(f"tried every known race with up to {self.preemptions} preemptions")
        elif self.untried:
            parts.append(f"tried {tried:,} of {known:,} single preemptions")
        if self.untried:
            parts.append(f"at least {self.untried:,} schedules are left")
        if self.diverged:
            parts.append(f"in {self.diverged:,} the code took another path than before")
        return "; ".join(parts)


class ExplorationFailure(AssertionError):
    """An exception, a failed check or a deadlock."""

    schedule: str
    """What `explore` takes as `replay`."""


class CannotExploreError(RuntimeError):
    """The code does something that the explorer cannot control. It may well be correct."""
