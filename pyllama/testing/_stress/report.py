"""What a stress run did, or how it failed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pyllama.testing._stress.journal import IDLE, Journal, lane_name


@dataclass(frozen=True)
class StressReport:
    """A run with no fault."""

    seed: int
    threads: int
    seconds: float
    counts: Mapping[str, int]
    """How often each operation ran."""
    gil: bool
    """Whether the GIL was on at the end."""

    @property
    def operations(self) -> int:
        return sum(self.counts.values())

    def __str__(self) -> str:
        width = max(map(len, self.counts))
        rows = [f"  {name:{width}} {count:9,}" for name, count in sorted(self.counts.items())]
        summary = (
            f"no fault in {self.operations:,} operations on {self.threads} threads, in "
            f"{self.seconds:.1f} s (seed {self.seed}, GIL {'on' if self.gil else 'off'})"
        )
        return "\n".join([*rows, summary])


class StressFailure(AssertionError):
    """A crash, hang, exception or leak. The message has the seed, last operations and stacks."""


def failure(what: str, seed: int, journal: Journal, output: str) -> StressFailure:
    lines = [f"{what} (seed {seed}, {journal.lanes - 1} threads)", "", "Last operations:"]
    names = {}
    for lane in range(journal.lanes):
        if entries := [entry for entry in journal.entries(lane) if entry.name != IDLE]:
            listed = ", ".join(entry.name for entry in entries)
            lines.append(f"  {lane_name(lane)}, up to its number {entries[-1].number}: {listed}")
            names[entries[-1].ident] = lane_name(lane)

    def named(match: re.Match[str]) -> str:
        name = names.get(int(match[1], 16))
        return f"hread {name}" if name else match[0]

    stacks = re.sub(r"hread (0x[0-9a-f]+)(?: \[.*?\])?", named, output)
    return StressFailure("\n".join([*lines, "", stacks]).rstrip())
