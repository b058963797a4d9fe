"""What an exploration covered, or the few lines that made it fail."""

import linecache
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from pyllama.testing.exploration.scheduler import Run, Step

_PYLLAMA = str(Path(__file__).parents[2])
_LINES_AT_EACH_END = 3  # A long turn of a thread shows only its first and last lines.
_MAX_TURNS = 12


@dataclass(frozen=True)
class Exploration:
    """An exploration that found no failure."""

    seed: int | None
    runs: int
    single_preemptions: tuple[int, int]
    """How many schedules with one preemption were tried, and how many there are."""

    def __str__(self) -> str:
        tried, known = self.single_preemptions
        return f"no failure in {self.runs:,} runs, with {tried:,} of {known:,} single preemptions"


class ExplorationFailure(AssertionError):
    """An exception, a failed check or a deadlock."""

    schedule: str
    """What `explore` takes as `replay`."""


def failure(run: Run, found: str) -> ExplorationFailure:
    cause = run.errors[0][1] if run.errors else None
    what = f"{run.errors[0][0].name} raised {cause!r}" if cause else run.stuck
    lines = [what, "", *_turns(run), "", f"{found} Pass replay='{run.schedule}' to run it again."]
    error = ExplorationFailure("\n".join(lines))
    error.schedule, error.__cause__ = str(run.schedule), cause
    return error


def _turns(run: Run) -> list[str]:
    """For each stretch in which one thread ran, its name and the lines of source that it ran."""
    turns = []
    for task, group in groupby(enumerate(run.steps), lambda each: each[1].thread):
        indices, steps = zip(*group, strict=True)
        is_preempted = indices[-1] in run.preempted
        # Show pyllama's lines only where the thread was preempted, or if it ran no others.
        users_steps = [step for step in steps if not step.code.co_filename.startswith(_PYLLAMA)]
        shown = [*(users_steps or steps), *steps[-1:] * is_preempted]
        lines = [text for text, _ in groupby(map(_line, shown))]
        if len(lines) > 2 * _LINES_AT_EACH_END + 1:
            lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["..."]
        lines[-1] += "    <- preempted here" * is_preempted
        turns.append("\n".join([f"{task.name}:", *(f"  {line}" for line in lines)]))
    return turns if len(turns) <= _MAX_TURNS else [*turns[:2], "...", *turns[2 - _MAX_TURNS :]]


def _line(step: Step) -> str:
    file = step.code.co_filename
    return f"{Path(file).name}:{step.line}  {linecache.getline(file, step.line).strip()}"
