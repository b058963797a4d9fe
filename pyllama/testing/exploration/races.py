"""Finds the races of a finished run, and how another run could reverse each.

Two steps of different strands *conflict* if they touch the same thing and one of them writes it.
Step A *happens before* step B if a chain of conflicts and of steps of one strand leads from A to B.
Swapping steps that no such chain orders changes nothing. A *race* is a conflict that is the only
link between its two steps, so that they could be swapped, and that might change something.

This is dynamic partial-order reduction with source sets (Abdulla, Aronis, Jonsson and Sagonas,
2014). A step's *past* is a vector clock: for each strand, the last step that happens before it.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pyllama.testing.exploration.steps import ANY_OBJECT, READS, WHOLE, Access, Kind, Step

Past = dict[int, int]


class Reversal(NamedTuple):
    """To reverse a race, a run lets any one of `strands` go in place of the step `index`."""

    index: int  # type: ignore[assignment]
    strands: list[int]


@dataclass(slots=True)
class _History:
    """The last steps that touched one attribute, item or whole object."""

    write: int | None = None
    reads: dict[int, int] = field(default_factory=dict)  # since then, by strand
    is_released: bool = False  # whether that write was a release
    acquire: int | None = None  # the last write that was not


def shared_accesses(steps: Sequence[Step]) -> dict[int, list[Access]]:
    """By step, the accesses to objects that several strands touch and one of them writes."""
    everything = [(at, each) for at, step in enumerate(steps) for each in step.accesses]
    # An attribute of an unknown object overlaps that attribute of every object. So each such name
    # becomes an object of its own, in which the known objects are the keys.
    unknown = {each.key for _, each in everything if each.owner == ANY_OBJECT}
    everything += [
        (at, Access(("named", key), WHOLE if owner == ANY_OBJECT else owner, kind, name))
        for at, (owner, key, kind, name, _) in everything
        if key in unknown
    ]
    strands, written = defaultdict(set), defaultdict(set)
    for at, (owner, key, kind, _, _) in everything:
        strands[owner].add(steps[at].strand)
        if kind not in READS:
            written[owner].add(key)
    shared = defaultdict(list)
    for at, access in everything:
        keys = written.get(access.owner, ())
        sees_any_key = access.key == WHOLE and access.witnesses.issubset(keys)
        is_written = access.key in keys or WHOLE in keys or (sees_any_key and keys)
        if is_written and len(strands[access.owner]) > 1 and access.owner != ANY_OBJECT:
            shared[at].append(access)
    return dict(sorted(shared.items()))


class Races:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.shared = shared_accesses(steps)
        self._pasts: dict[int, Past] = {}
        self._causes: dict[int, list[int]] = {}  # the earlier steps that each conflicts with
        self._by_strand: dict[int, list[int]] = defaultdict(list)
        self._histories: dict[Hashable, dict[Hashable, _History]] = defaultdict(dict)
        self._callback_ends = {
            step.callback: at for at, step in enumerate(steps) if step.callback is not None
        }
        self._found: list[tuple[int, int, Past]] = []
        for index in self.shared:
            self._add(index)
        self.pairs = [(first, second) for first, second, _ in self._found]
        """Each race, as the indices of its steps."""
        self._racing_with_threads = {
            at for a, b in self.pairs if steps[a].thread != steps[b].thread for at in (a, b)
        }

    def reversals(self, before: int | None = None) -> Iterator[Reversal]:
        for first, second, past in self._found:
            if before is not None and second >= before:
                return
            # A callback is moved whole, so it needs what its later steps need too.
            for cause in (
                each for at in self.move(second)[1:] for each in self._causes.get(at, ())
            ):
                if cause < second and not self._is_in(first, self._pasts[cause]):
                    _join(past, self._pasts[cause])
            yield from self._reverse(first, second, past)

    def move(self, index: int) -> list[int]:
        """The step `index`, and if it is in a callback, the rest of that."""
        step = self._steps[index]
        end = index if step.callback is None else self._callback_ends[step.callback]
        return [at for at in range(index, end + 1) if self._steps[at].strand == step.strand]

    def first_conflict(self, move: list[int], start: int) -> int:
        """The first step from `start` on that `move` could not be swapped with, or else its own."""
        steps, thread = self._steps, self._steps[move[0]].thread
        mine = [access for at in move for access in self.shared.get(at, ())]
        # Another thread can step in halfway through a callback. The loop's other callbacks cannot,
        # so it matters on which side they are, even if they share nothing with this one.
        can_be_entered = len(move) > 1 and self._racing_with_threads.intersection(move)
        for at in range(start, move[0]):
            conflicts = any(a.conflicts_with(b) for a in self.shared.get(at, ()) for b in mine)
            if conflicts or (can_be_entered and steps[at].thread == thread):
                return at
        return move[0]

    def _add(self, index: int) -> None:
        """Work out a step's past, and note its races.

        Each conflict gives a `rival`, the earlier step that this one might have come before, and a
        `cause`, the step that it did come after. For a write and then a read, both are the write.
        If A acquires and releases a lock and B then acquires it, the cause is A's release, but the
        rival is A's acquire. It is a race unless something else puts the rival in the past.
        """
        step, pasts = self._steps[index], self._pasts
        own = self._by_strand[step.strand]
        fixed = dict(pasts[own[-1]]) if own else {}  # what no other order could change
        earlier: dict[int, int] = {}  # the cause for each rival
        for access in self.shared[index]:
            for rival, cause in self._record(index, access):
                if rival is None or self._is_in(rival, fixed):
                    _join(fixed, pasts[cause])
                else:
                    rival, cause = self._whole_callback(rival, cause, step)
                    earlier[rival] = max(cause, earlier.get(rival, 0))
        past = dict(fixed)
        for rival, cause in earlier.items():
            _join(past, pasts[cause])
            without = dict(fixed)  # the step's past, were it not for this conflict
            for other, its_cause in earlier.items():
                if other != rival and its_cause != cause:
                    _join(without, pasts[its_cause])
            if not self._is_in(rival, without) and self._steps[rival].strand != step.strand:
                self._found.append((rival, index, without))
        past[step.strand] = index
        pasts[index], self._causes[index] = past, list(earlier.values())
        own.append(index)

    def _record(self, index: int, access: Access) -> list[tuple[int | None, int]]:
        """Note an access, and return those that it conflicts with, as `_add` describes them."""
        by_key, key, kind = self._histories[access.owner], access.key, access.kind
        mine = by_key.setdefault(key, _History())
        found: list[tuple[int | None, int]] = []
        for history in by_key.values() if key == WHOLE else (mine, by_key.get(WHOLE)):
            if history and history.write is not None:
                waited = kind is Kind.ACQUIRE and history.is_released
                found.append((history.acquire if waited else history.write, history.write))
            if history and kind not in READS:
                found += ((at, at) for at in history.reads.values())
        if kind in READS:
            mine.reads[self._steps[index].strand] = index
        else:
            acquire = mine.acquire if kind is Kind.RELEASE else index
            if key == WHOLE:
                by_key.clear()
            by_key[key] = _History(index, {}, kind is Kind.RELEASE, acquire)
        return [(rival, cause) for rival, cause in found if cause != index]

    def _whole_callback(self, rival: int, cause: int, step: Step) -> tuple[int, int]:
        """Two callbacks of one loop never overlap, so they can only be swapped whole."""
        other = self._steps[rival]
        if other.callback is None or step.callback is None or other.thread != step.thread:
            return rival, cause
        own = self._by_strand[other.strand]
        last = own[bisect.bisect_right(own, self._callback_ends[other.callback]) - 1]
        return other.callback, max(cause, last)

    def _is_in(self, index: int, past: Past) -> bool:
        return past.get(self._steps[index].strand, -1) >= index

    def _reverse(self, first: int, second: int, past: Past) -> Iterator[Reversal]:
        """Which strands could begin, at `first`, to do what `second` needs and then `second`."""
        steps, starters = self._steps, {}
        for strand in {steps[second].strand, *(each for each, at in past.items() if at > first)}:
            own = self._by_strand[strand]
            start = own[bisect.bisect_right(own, first)]
            # As much of its first step, or of its first callback, as `second` needs.
            move = [at for at in self.move(start) if at in self._pasts]
            needed = max(at for at in move if at == start or self._is_in(at, past))
            before = past if second in move else self._pasts[needed]
            if all(at < first for each, at in before.items() if each != strand):
                starters[strand] = start
        if able := [each for each in starters if each in steps[first].runnable]:
            yield Reversal(first, sorted(able, key=lambda each: -starters[each]))
            return
        # A callback cannot begin while another is under way on its loop. That one has to end first,
        # or not to have begun.
        threads = {steps[start].thread for start in starters.values()}
        for callback, end in self._callback_ends.items():
            if callback < first <= end and steps[callback].thread in threads:
                strand = steps[callback].strand
                if strand != steps[first].strand and strand in steps[first].runnable:
                    yield Reversal(first, [strand])
                if not self._is_in(callback, past):
                    yield from self._reverse(callback, second, past)


def _join(past: Past, other: Past) -> None:
    for strand, index in other.items():
        if past.get(strand, -1) < index:
            past[strand] = index
