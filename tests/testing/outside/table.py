"""The outcomes as a Markdown table, with the range over the seeds in each cell."""

import re

from tests.testing.outside.bugs import BUGS
from tests.testing.outside.tools import FRONTRUN_SECONDS, RUNS, TOOLS


def shows_the_bug(name, outcome):
    return outcome.result == "failed" and bool(re.search(BUGS[name].symptom, outcome.report))


def markdown(outcomes):
    """`outcomes` has a list, with an item for each seed, under each `(bug, release, tool)`."""
    lines = ["| Bug | Tool | Before the fix | After the fix |", "|---|---|---|---|"]
    for name, bug in BUGS.items():
        versions = {key[1]: each[0].version for key, each in outcomes.items() if key[0] == name}
        releases = " and ".join(versions[it] for it in ("before", "after") if it in versions)
        for tool in TOOLS:
            cells = [
                _cell(name, it, outcomes.get((name, it, tool), [])) for it in ("before", "after")
            ]
            if any(cells):
                title = f"{name} issue {bug.issue}, {releases}"
                lines.append(f"| {' | '.join([title, tool, *cells])} |")
    limits = (
        f"Each search stops after {RUNS:,} runs, and frontrun's also after {FRONTRUN_SECONDS:g} s. "
        "The brackets count seeds. For frontrun, complete means within two preemptions."
    )
    return "\n".join([*lines, "", limits])


def _cell(name, release, outcomes):
    groups = {}
    for outcome in outcomes:
        groups.setdefault(_in_words(name, release, outcome), []).append(outcome)
    return "; ".join(
        f"{words} ({len(group)} of {len(outcomes)}): "
        f"{_range([it.runs for it in group], ',')} run{'s' * any(it.runs > 1 for it in group)}, "
        f"{_range([it.seconds for it in group], '.2f')} s"
        for words, group in groups.items()
    )


def _in_words(name, release, outcome):
    if outcome.result == "failed":
        return "found" if shows_the_bug(name, outcome) else "another failure"
    if outcome.result == "passed":
        verb = "not found" if release == "before" else "passed"
        return f"{verb}, {'complete' if outcome.complete else 'stopped at the limit'}"
    return outcome.result


def _range(values, style):
    return " to ".join(dict.fromkeys(format(it, style) for it in (min(values), max(values))))
