"""Writes the report of a failed run: what went wrong, the race, and the lines of each turn."""

import reprlib
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

from pyllama.testing.exploration.outcomes import ExplorationFailure
from pyllama.testing.exploration.races import Races
from pyllama.testing.exploration.schedule import CANCEL, EXPIRE, format_schedule
from pyllama.testing.exploration.scheduler import Run, Taken
from pyllama.testing.exploration.stalls import innermost_site
from pyllama.testing.exploration.steps import WHOLE, Access, Kind, Site

_CONTEXT = 2  # lines that are shown at each end of a turn, and before each line of a race
_MAX_RACES, _MAX_TURNS = 3, 14


class _Shared(NamedTuple):
    """An attribute, item or object that several threads or tasks touched."""

    name: str
    between: str
    accesses: list[tuple[int, Access]]  # with the indices of their steps


class _Rank(NamedTuple):
    """How likely a `_Shared` is to be the cause of a failure. The first fields count most."""

    is_users: bool  # touched outside pyllama's own code
    is_at_error: bool  # touched by the line that raised
    is_racing: bool  # with no lock to order the accesses
    was_overtaken: bool  # touched while a preemption put another access off
    is_interleaved: bool  # touched by one between two accesses of another
    is_read: bool
    earliness: int


class _Line(NamedTuple):
    who: str
    site: Site
    marks: list[str]


def failure(run: Run, found: str) -> ExplorationFailure:
    cause = run.errors[0][1] if run.errors else None
    lines = [f"{run.errors[0][0]} raised {cause!r}" if cause else run.stuck]
    if not cause:
        lines += (f"  {who} {waits}  {at}" for who, waits, at in run.waiting if at.line)
    if run.state:
        lines.append(f"The state was {run.state}")
    shared = _likely_causes(run)
    lines += (f"The race is on {each.name}, between {each.between}." for each in shared[:1])
    lines += (f"There is also one on {each.name}, between {each.between}." for each in shared[1:])
    schedule = format_schedule(run.decisions)
    lines += ["", *_turns(run, shared), "", f"{found} Pass replay='{schedule}' to run it again."]
    error = ExplorationFailure("\n".join(lines))
    error.schedule, error.__cause__ = schedule, cause
    return error


def describe(state: object) -> str:
    """A short `repr` that also shows the attributes of objects that have no `repr` of their own."""
    return _StateRepr().repr(state)[:2000]


class _StateRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = self.maxdeque = 12

    def repr_instance(self, value: Any, level: int) -> str:
        kind: Any = type(value)
        is_plain = kind.__repr__ in (object.__repr__, SimpleNamespace.__repr__)
        if not (is_plain or hasattr(kind, "__dataclass_fields__")):
            return super().repr_instance(value, level)
        if level <= 0 or (is_plain and kind.__module__.startswith("pyllama.")):
            return f"{kind.__name__}(...)"
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        fields = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        fields |= getattr(value, "__dict__", {})
        shown = (f"{name}={self.repr1(each, level - 1)}" for name, each in fields.items())
        return f"{kind.__name__}({', '.join(shown)})"


def _shared(run: Run) -> Iterable[_Shared]:
    by_owner: dict[Hashable, list[tuple[int, Access]]] = defaultdict(list)
    for at, step in enumerate(run.steps):
        for access in step.accesses:
            if access.name and step.site.line:
                by_owner[access.owner].append((at, access))
    for accesses in by_owner.values():
        for key in dict.fromkeys(each.key for _, each in accesses if each.kind is not Kind.READ):
            same = [it for it in accesses if key in (WHOLE, it[1].key) or it[1].key == WHOLE]
            *others, last = dict.fromkeys(run.steps[at].who for at, _ in same)
            if others:
                name = max((each.name for _, each in same), key=len)  # `cache['a']` over `cache`
                yield _Shared(name, f"{', '.join(others)} and {last}", same)


def _likely_causes(run: Run) -> list[_Shared]:
    steps, races = run.steps, Races(run.steps)
    racing = {at for pair in races.pairs for index in pair for at in races.move(index)}
    # For each step that a preemption put off, the steps that overtook it.
    overtaking: dict[int, range] = {}
    for index, (point, action), _, _ in run.taken:
        later = (at for at in range(index, len(steps)) if steps[at].strand == point.strand)
        if action >= 0 and (resumed := next(later, None)):
            overtaking |= dict.fromkeys(races.move(resumed), range(index, resumed))

    frames = traceback.walk_tb(run.errors[0][1].__traceback__ if run.errors else None)
    raised = innermost_site(reversed(list(frames)))

    def rank(shared: _Shared) -> _Rank:
        indices = [at for at, _ in shared.accesses]
        delayed = overtaking.keys() & indices
        turns = [who for who, _ in groupby(steps[at].who for at in indices)]
        return _Rank(
            is_users=not all(steps[at].site.is_pyllamas for at in indices),
            is_at_error=any(steps[at].site[1:] == raised[1:] for at in indices),
            is_racing=bool(racing.intersection(indices)),
            was_overtaken=any(at in overtaking[each] for each in delayed for at in indices),
            is_interleaved=len(turns) > len(set(turns)),
            is_read=any(each.kind is Kind.READ for _, each in shared.accesses),
            earliness=-indices[0],
        )

    # Code that works shares things too, above all pyllama's own. And what a cancellation has left
    # behind is no race, unless something else came in between.
    is_cancelled = any(each.decision.action == CANCEL for each in run.taken)
    ranked = [
        (it, shared)
        for shared in _shared(run)
        if (it := rank(shared)).was_overtaken
        or (it.is_users and (it.is_interleaved or (it.is_racing and not is_cancelled)))
    ]
    ranked.sort(key=lambda each: each[0], reverse=True)
    by_name: dict[str, _Shared] = {}
    for it, shared in ranked:
        best = ranked[0][0]
        if (it.is_users, it.is_racing) == (best.is_users, best.is_racing):
            by_name.setdefault(shared.name, shared)
    return list(by_name.values())[:_MAX_RACES]


def _turns(run: Run, shared: list[_Shared]) -> list[str]:
    """For each stretch in which one thread or task ran, its name and the lines that it ran."""
    marks: dict[int, list[str]] = defaultdict(list)
    for at, access in (it for each in shared for it in each.accesses):
        marks[at].append(f"{'reads' if access.kind is Kind.READ else 'writes'} {access.name}")
    lines, latest = [], dict[int, Site]()
    for at, step in enumerate(run.steps):
        # A thread that wakes up goes on in the line that was shown when it began to wait.
        is_repeat = latest.get(step.strand) is step.site and not marks[at]
        lines.append(_Line(step.who, Site("") if is_repeat else step.site, marks[at]))
        latest[step.strand] = step.site
    for taken in reversed(run.taken):
        lines.insert(taken.index, _decision(taken))
    # pyllama's own lines, and generated ones such as a dataclass's `__init__`, are shown only where
    # they matter, or if there are no others.
    lines = [each for each in lines if each.site.line or each.marks]
    users = (
        it for it in lines if it.marks or not (it.site.is_pyllamas or it.site.file == "<string>")
    )
    lines = list(users) or lines

    turns = [(who, _turn(group)) for who, group in groupby(lines, lambda line: line.who)]
    # Of many turns, the last ones with a mark are kept, and then the last of the others.
    kept = sorted(range(len(turns)), key=lambda at: "    <- " in turns[at][1])[-_MAX_TURNS:]
    texts = (f"{who}:\n{text}" if at in kept else "..." for at, (who, text) in enumerate(turns))
    return [text for text, _ in groupby(texts)]


def _decision(taken: Taken) -> _Line:
    if taken.decision.action == EXPIRE:
        marks = [f"a timer of {taken.site.name} expires, while a thread is still at work"]
    elif taken.decision.action == CANCEL:
        marks = ["cancelled here"]
    else:  # Before a thread's first line or between callbacks, the order of the turns says it all.
        marks = ["preempted here"] if taken.site.line else []
    return _Line(taken.who, taken.site, marks)


def _turn(lines: Iterable[_Line]) -> str:
    texts: list[str] = []
    marked: dict[str, int] = {}  # A loop's line is shown only once.
    for source, group in groupby(lines, lambda each: str(each.site)):
        marks = ", ".join(dict.fromkeys(mark for each in group for mark in each.marks))
        texts.append(f"  {source}    <- {marks}" if marks else f"  {source}")
        if marks:
            marked.setdefault(texts[-1], len(texts) - 1)
    # What comes before a line of the race is often its cause: a condition, or a call.
    ends = _CONTEXT - 1, len(texts) - 1, *marked.values()
    kept = {at for end in ends for at in range(end - _CONTEXT, end + 1)}
    kept |= {at + 1 for at in kept if at + 2 in kept}  # "..." would be no shorter than one line
    shown = (text if at in kept else "  ..." for at, text in enumerate(texts))
    return "\n".join(text for text, _ in groupby(shown))
