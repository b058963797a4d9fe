"""The prefix cache in memory, where a sequence's cache is *parked* when it leaves the context.

It is a tree of pages (see `core/context/pages.py`). A page hangs on the page in which its text
parts from the earlier ones, under the index and the token at which it does:

    scope --(0, a)--> [a b c d e] --(5, f)--> [f g]        the text a b c d e f g
                           |
                           +--------(3, x)--> [x y]        the text a b c x y

So each token is kept once, and a text's longest prefix is found in one walk. A snapshot hangs on
the page that has its last token.

The least recently used part is dropped first. Using a text makes each of its pages more recent
than those after it, so a text loses its end first, and no page outlives the one that it hangs on.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeAlias, TypeVar, cast

from pyllama._support.prefix import common_prefix
from pyllama._support.system.memory import available_memory
from pyllama.core.context.pages import Page, Saved, Snapshot, in_use, with_stops

# With no limit given, it takes up to this share of the memory that would be available without it.
DEFAULT_SHARE, MAX_DEFAULT_BYTES = 0.25, 8 << 30
_SECONDS_BETWEEN_LOOKS = 1.0  # at the available memory, which takes a moment

_Place: TypeAlias = tuple[bytes | Page, int, int]  # the parent, the index and the token
_Holder = TypeVar("_Holder", bound=Hashable)


class Holds(Generic[_Holder]):
    """The parts that some holders need. `bytes` counts a part once, however many need it."""

    def __init__(self) -> None:
        self.bytes = 0
        self.by_holder: dict[_Holder, Saved] = {}
        self._counts = Counter[Page | Snapshot]()

    def __contains__(self, part: Page | Snapshot) -> bool:
        return part in self._counts

    def add(self, holder: _Holder, saved: Saved) -> None:
        self.remove(holder)
        self.by_holder[holder] = saved
        self.bytes += sum(part.size for part in saved.parts if part not in self._counts)
        self._counts.update(saved.parts)

    def remove(self, holder: _Holder) -> None:
        if holder not in self.by_holder:
            return
        for part in self.by_holder.pop(holder).parts:
            self._counts[part] -= 1
            if not self._counts[part]:
                del self._counts[part]
                self.bytes -= part.size


class Parking:
    """Used by the engine's thread, except that any thread may read `bytes`.

    A *scope* stands for the weights and the salt. Texts of different scopes share nothing.
    """

    def __init__(self, max_bytes: int | None, needs_snapshots: bool) -> None:
        self.bytes = 0
        self._given_limit, self._needs_snapshots = max_bytes, needs_snapshots
        self._default_limit, self._next_look = 0, 0.0
        self._children: dict[_Place, Page] = {}
        self._snapshots: dict[Page, dict[int, Snapshot]] = {}
        # Every part with where it hangs, the least recently used first.
        self._parts = OrderedDict[Page | Snapshot, _Place | Page]()
        self._pins = Holds[Hashable]()

    @property
    def limit(self) -> int:
        if self._given_limit is not None:
            return self._given_limit
        if (now := time.monotonic()) >= self._next_look:
            share = int((available_memory() + self.bytes) * DEFAULT_SHARE)
            self._default_limit = min(share, MAX_DEFAULT_BYTES)
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
        return self._default_limit

    @property
    def room(self) -> int:
        """The bytes that another text could have, if all that is not pinned were dropped."""
        return max(self.limit - self._pins.bytes, 0)

    def find(self, scope: bytes, tokens: list[int], limit: int) -> Saved:
        """The longest prefix of `tokens[:limit]` that can be loaded."""
        path, matched = self._walk(scope, tokens, limit)
        if not self._needs_snapshots:
            return Saved(matched, in_use(path, matched), matched=matched)
        found = self._snapshots_on(path, matched)
        length = max(found, default=0)
        return Saved(length, in_use(path, length), (found[length],) if found else (), matched)

    def contents(self, scope: bytes, tokens: list[int]) -> Saved:
        """All the pages and snapshots that these tokens have, even those that cannot be loaded."""
        path, matched = self._walk(scope, tokens, len(tokens))
        snapshots = tuple(each for _, each in sorted(self._snapshots_on(path, matched).items()))
        return Saved(matched, in_use(path, matched), snapshots, matched)

    def add(self, scope: bytes, tokens: list[int], saved: Saved, pin: Hashable = None) -> None:
        """Keep what is new in `saved`, and make all of it the most recently used.

        With a `pin`, it is kept until `unpin`, as far as it fits beside what others have pinned.
        """
        path, at = self._walk(scope, tokens, saved.length)
        for page, stop in with_stops(saved.pages, saved.length):
            if page.start <= at < stop and (more := _common(page, tokens, at)):
                self._insert(page, (path[-1] if path else scope, at, tokens[at]))
                path.append(page)
                at += more
        snapshots = [
            self._add_snapshot(scope, tokens, each) for each in saved.snapshots if each.length <= at
        ]
        used: list[Page | Snapshot] = [*snapshots, *reversed(path)]
        for part in used:
            self._parts.move_to_end(part)
        self.make_room(0)
        if pin is not None:
            kept = Saved(
                pages=tuple(page for page in path if page in self._parts),
                snapshots=tuple(each for each in snapshots[-1:] if each in self._parts),
            )
            self._pins.add(pin, kept)

    def unpin(self, pin: Hashable) -> None:
        self._pins.remove(pin)

    def make_room(self, size: int) -> None:
        """Drop the least recently used parts, until `size` more bytes fit or the rest is pinned."""
        excess, dropped = self.bytes + size - self.limit, []
        for part in self._parts:
            if excess <= 0:
                break
            if part not in self._pins:
                dropped.append(part)
                excess -= part.size
        for part in dropped:
            self._drop(part)

    def discard(self, saved: Saved) -> None:
        """Forget parts that turned out to be bad, and all that hangs on them."""
        bad: set[object] = set(saved.parts)
        for part, place in reversed(self._parts.copy().items()):  # a parent before its children
            if part in bad or (place[0] if isinstance(place, tuple) else place) in bad:
                bad.add(part)
                self._drop(part)

    def _walk(self, scope: bytes, tokens: list[int], limit: int) -> tuple[list[Page], int]:
        path, at, parent = list[Page](), 0, cast(bytes | Page, scope)
        while at < limit and (page := self._children.get((parent, at, tokens[at]))):
            path.append(page)
            at, parent = at + _common(page, tokens, at), page
        return path, min(at, limit)

    def _snapshots_on(self, path: list[Page], matched: int) -> dict[int, Snapshot]:
        """A page's snapshots are for this text only up to where it leaves that page."""
        leaves = [*(self._index_of(page) for page in path[1:]), matched]
        return {
            length: snapshot
            for page, stop in zip(path, leaves, strict=False)
            for length, snapshot in self._snapshots.get(page, {}).items()
            if length <= stop
        }

    def _index_of(self, page: Page) -> int:
        place = self._parts[page]
        assert isinstance(place, tuple)
        return place[1]

    def _add_snapshot(self, scope: bytes, tokens: list[int], snapshot: Snapshot) -> Snapshot:
        page = self._walk(scope, tokens, snapshot.length)[0][-1]
        kept = self._snapshots.setdefault(page, {}).setdefault(snapshot.length, snapshot)
        if kept not in self._parts:
            self._parts[kept] = page
            self.bytes += kept.size
        return kept

    def _insert(self, page: Page, place: _Place) -> None:
        self._children[place], self._parts[page] = page, place
        self.bytes += page.size

    def _drop(self, part: Page | Snapshot) -> None:
        place = self._parts.pop(part)
        self.bytes -= part.size
        if isinstance(part, Page):
            assert isinstance(place, tuple)
            del self._children[place]
            self._snapshots.pop(part, None)
        elif isinstance(place, Page):
            self._snapshots.get(place, {}).pop(part.length, None)


def _common(page: Page, tokens: list[int], at: int) -> int:
    """How many tokens from the index `at` on are the same in the page and in the text."""
    return common_prefix(page.tokens[at - page.start :], tokens[at : page.stop])
