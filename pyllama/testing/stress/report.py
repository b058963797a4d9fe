"""What a stress run did, or how it failed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from pyllama.testing.stress.operation_log import IDLE, OperationLog, worker_name

# A frame of the harness, of `threading` or of the event loop, with the lines of source below it.
_OWN_MODULES = (
    r"pyllama/testing/(?:stress/\w+|deferred)|threading|selectors|asyncio/(?:base_events|events)"
).replace("/", r"[/\\]")
_OWN_FRAME = re.compile(
    rf'^  File "(?:.*[/\\](?:{_OWN_MODULES})\.py|<string>)".*\n(?:    .*\n)*',
    re.MULTILINE,
)
_EMPTY_STACK = re.compile(r"^(?:Current t|T)hread .*:\n(?:\n|\Z)", re.MULTILINE)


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


def failure(what: str, trace: str, seed: int, log: OperationLog, output: str) -> StressFailure:
    lines = [f"{what} (seed {seed}, {log.workers - 1} threads)", ""]
    lines += [_OWN_FRAME.sub("", trace)] * bool(trace) + ["Last operations:"]
    names = {}
    for worker in range(log.workers):
        if entries := [entry for entry in log.entries(worker) if entry.name != IDLE]:
            runs = [(name, len(list(same))) for name, same in groupby(it.name for it in entries)]
            listed = ", ".join(name + f" ({count} times)" * (count > 1) for name, count in runs)
            lines.append(
                f"  {worker_name(worker)}, up to its number {entries[-1].number}: {listed}"
            )
            names[entries[-1].ident] = worker_name(worker)

    # `faulthandler` heads each stack with "Thread 0x..." or "Current thread 0x...".
    def named(match: re.Match[str]) -> str:
        name = names.get(int(match[1], 16))
        return f"hread {name}" if name else match[0]

    stacks = re.sub(r"hread (0x[0-9a-f]+)(?: \[.*?\])?", named, _OWN_FRAME.sub("", output))
    stacks = _EMPTY_STACK.sub("", stacks)
    return StressFailure("\n".join([*lines, "", stacks]).rstrip())
