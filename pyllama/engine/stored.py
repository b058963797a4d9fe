"""The prefix cache in a store: pages and snapshots under hashes of their texts, and an index.

A store can only be asked for a key. So the index has to tell, in a few such questions, how much of
a text is stored. It is a binary search over the text's length.

When a text is written, and its first 20 tokens were there already, a `_Record` lists its tokens
from the 20th on and the pages of the whole text. The record is put under the hash of the text's
first N tokens, for a few N that are its *anchors*. The first anchor is the roundest number in the
new range, which is the one with the most trailing zero bits. Each further one is the roundest
below the last:

    >>> list(anchors(20, 45))
    [32, 24, 22, 21]

The search keeps a range in which the answer must lie, and asks for the roundest number in it. Say
that a prompt of 50 tokens has the first 27 of that text, and that another text has given it 20:

    (20, 50]   32 is missing, so the prompt has fewer than 32
    (20, 31]   24 is there, and the record's tokens show that the prompt has 27
    (27, 31]   28 is missing, which ends the search

The roundest number of any range that starts at or before 20 is an anchor, if it falls in the text.
So no search overlooks the text, and each question settles one bit of the answer. This is known as
fat binary search.

Nothing here needs a lock. If two writers collide, or the store forgets an entry, a search finds
less than there is, and the next write of that text mends it. docs/architecture.md has the format.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pyllama._support.exit import exit_waits_for
from pyllama._support.prefix import common_prefix
from pyllama.core.context.pages import Page, Saved, Snapshot, in_use, with_stops
from pyllama.core.context.state import State, relabelled, seal, unseal
from pyllama.core.media.chunks import chunks_in
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.errors import StateError
from pyllama.stores import Store
from pyllama.stores.entries import entry_name

MAX_PROBES = 32  # more than any text has bits in its length
_SNAPSHOTS_TRIED = 3
_MAX_REMEMBERED = 4096


def anchors(start: int, stop: int) -> Iterator[int]:
    while stop > start:
        yield (anchor := _roundest(start, stop))
        stop = anchor - 1


def _roundest(start: int, stop: int) -> int:
    """Of the numbers above `start`, up to and with `stop`."""
    zeros = (start ^ stop).bit_length() - 1
    return stop >> zeros << zeros


class Text:
    """Tokens in the form that every process agrees on, and the keys of what belongs to them."""

    def __init__(self, scope: bytes, ids: list[int]) -> None:
        self.scope, self.ids = scope, ids

    @classmethod
    def of_tokens(cls, scope: bytes, tokens: list[int]) -> "Text":
        return cls(scope, _portable(tokens))

    def branch(self, at: int, ids: list[int]) -> "Text":
        return Text(self.scope, self.ids[:at] + ids)

    def key(self, kind: str, length: int) -> str:
        digest = hashlib.sha256(self.scope + array("q", self.ids[:length]).tobytes())
        return f"prefix1-{kind}-{digest.hexdigest()}"

    def page_key(self, page: Page) -> str:
        """The page's last tokens may be another text's, and its key covers those."""
        return self.branch(page.start, _portable(page.tokens)).key(f"page{page.start}", page.stop)


def _portable(tokens: list[int]) -> list[int]:
    """A picture's id means nothing in another process, so a hash of its content takes its place."""
    ids = {}
    for chunk in chunks_in(tokens):
        digest = hashlib.sha256(chunk.shape.projector + chunk.shape.content).digest()
        ids[chunk.id] = -1 - (int.from_bytes(digest[:8], "little") >> 1)
    return [ids.get(token, token) for token in tokens] if ids else tokens


class _PageRef(NamedTuple):
    start: int
    stop: int
    key: str


class _Record(NamedTuple):
    start: int
    ids: list[int]
    """The text from `start` on. What comes before is implied by the record's key."""
    pages: list[_PageRef]
    snapshots: list[int]
    """The lengths at which the text has one."""


@dataclass
class _Found:
    """What the index says about a text's longest stored prefix. It may be out of date."""

    length: int = 0
    pages: tuple[_PageRef, ...] = ()
    snapshots: set[int] = field(default_factory=set)
    record: _Record | None = None
    """The one that gave the length."""
    keys: list[str] = field(default_factory=list)
    """Those of the records that led there."""


class Wanted(NamedTuple):
    """What a request wants from the store."""

    text: Text
    parked: Saved
    """Pages that need not be read, since they are in memory."""
    at_hand: int
    """A prefix is of use only if it is longer than this."""
    max_cells: int
    go_on: Callable[[], bool]
    """False once the request cannot wait any longer. What has been read by then is returned."""


class StoredPrefixes:
    """Any thread may use it. What the store raises is passed on, and a bad entry goes to `warn`."""

    def __init__(
        self, store: Store, needs_snapshots: bool, warn: Callable[[str, object], None]
    ) -> None:
        self._store, self._needs_snapshots, self._warn = store, needs_snapshots, warn
        self._lost: set[str] = set()  # entries that were missing or bad, and must be written again
        self._named_read: set[str] = set()

    def read(self, wanted: Wanted) -> Saved:
        """The longest prefix that can be loaded. Only `matched` is set if it is of no use."""
        text, parked = wanted.text, wanted.parked
        found = self._search(text, wanted.at_hand, wanted.go_on)
        too_large = (ref.start for ref in found.pages if ref.stop > wanted.max_cells)
        usable = min(too_large, default=found.length)
        lengths = [usable]
        if self._needs_snapshots:
            lengths = sorted((each for each in found.snapshots if each <= usable), reverse=True)
        lengths = [each for each in lengths[:_SNAPSHOTS_TRIED] if each > wanted.at_hand]

        pages, covered = list(parked.pages), parked.length
        for ref, stop in with_stops(found.pages, found.length):
            if covered < min(stop, max(lengths, default=0)):
                if not (wanted.go_on() and (entry := self._get(ref.key, is_listed=True))):
                    break
                pages.append(Page(ref.start, entry[1], entry[0]))
                covered = stop
        if not self._needs_snapshots:
            length = min(covered, usable)
            if length > wanted.at_hand:
                return Saved(length, in_use(pages, length), matched=length)
        else:
            for length in (each for each in lengths if each <= covered and wanted.go_on()):
                if entry := self._get(text.key("snapshot", length), is_listed=True):
                    snapshot = Snapshot(length, entry[0])
                    return Saved(length, in_use(pages, length), (snapshot,), found.length)
        return Saved(matched=found.length)

    def read_named(self, name: str, fingerprint: Fingerprint) -> State | None:
        """The whole state that an earlier release, or a user, put under a conversation's name."""
        for weights in dict.fromkeys(fingerprint):
            if (key := conversation_key(weights, name)) in self._named_read:
                break  # it can be large, and what was of use in it has been stored again as pages
            if (data := exit_waits_for(self._store.get, key)) is not None:
                _remember(self._named_read, key)
                return relabelled(State.from_bytes(data), fingerprint.sampled, fingerprint.whole)
        return None

    def write(self, text: Text, saved: Saved) -> None:
        """Write what the store lacks of the text: the data first, and then what points to it."""
        found = self._search(text, 0, lambda: True)
        for key in found.keys:
            self._touch(key)
        # Pages are touched and written from the last to the first, so that a full store forgets
        # the end of a text first.
        gone = [ref.start for ref in reversed(found.pages) if self._touch(ref.key) is False]
        kept = min(gone, default=found.length)
        for snapshot in saved.snapshots:
            is_there = self._touch(key := text.key("snapshot", snapshot.length))
            if is_there is False or (is_there is None and snapshot.length not in found.snapshots):
                self._put(key, snapshot.data)
        new = [page for page, stop in with_stops(saved.pages, saved.length) if stop > kept]
        refs = [_PageRef(page.start, page.stop, text.page_key(page)) for page in new]
        for page, ref in zip(reversed(new), reversed(refs), strict=True):
            if not self._touch(ref.key):
                self._put(ref.key, page.cells, page.tokens)

        lengths = {each.length for each in saved.snapshots}
        # Other texts that part from the stored one where this does will find only its record.
        shared = {each for each in lengths if each <= found.length} - found.snapshots
        if shared and (old := found.record):
            old = old._replace(snapshots=sorted({*old.snapshots, *shared}))
            self._put_record(text.branch(old.start, old.ids), old)
        if kept < saved.length:
            start = 0 if gone else kept  # old records must not lead a search to what is gone
            pages = list(in_use([*in_use(found.pages, kept), *refs], saved.length))
            snapshots = sorted(found.snapshots | lengths)
            self._put_record(text, _Record(start, text.ids[start:], pages, snapshots))

    def discard(self, text: Text, saved: Saved) -> None:
        """Have these parts written again, since they turned out to be bad."""
        for page in saved.pages:
            _remember(self._lost, text.page_key(page))
        for snapshot in saved.snapshots:
            _remember(self._lost, text.key("snapshot", snapshot.length))

    def _search(self, text: Text, at_least: int, go_on: Callable[[], bool]) -> _Found:
        """It gives up once the answer cannot be over `at_least`."""
        found, high = _Found(), len(text.ids)
        for _ in range(MAX_PROBES):
            if high <= max(found.length, at_least):
                break
            anchor = _roundest(found.length, high)
            if entry := self._get(key := text.key("index", anchor)):
                record = _Record(**json.loads(bytes(entry[0])))
                length = record.start + common_prefix(record.ids, text.ids[record.start :])
                found.length, found.record = length, record
                found.pages = in_use((_PageRef(*each) for each in record.pages), length)
                found.snapshots.update(each for each in record.snapshots if each <= length)
                found.keys.append(key)
                if length > high:  # so the anchor that was missing has been forgotten
                    high = len(text.ids)
            else:
                high = anchor - 1
            if not go_on():
                break
        return found

    def _put_record(self, text: Text, record: _Record) -> None:
        data = json.dumps(record._asdict(), separators=(",", ":")).encode()
        # The roundest comes last, so that whoever finds it also finds the others.
        for anchor in sorted(anchors(record.start, record.start + len(record.ids))):
            self._put(text.key("index", anchor), data)

    def _get(self, key: str, is_listed: bool = False) -> tuple[memoryview, list[int]] | None:
        """The entry's data and tokens. `is_listed` says that the index promised it."""
        if is_listed and key in self._lost:
            return None
        if (sealed := exit_waits_for(self._store.get, key)) is not None:
            try:
                return unseal(_label(key), sealed)
            except (StateError, TypeError) as error:
                self._warn("holds an entry that cannot be used", error)
        if is_listed:
            _remember(self._lost, key)
        return None

    def _put(self, key: str, data: bytes | memoryview, tokens: list[int] | None = None) -> None:
        exit_waits_for(self._store.put, key, seal(_label(key), data, tokens or ()))
        self._lost.discard(key)

    def _touch(self, key: str) -> bool | None:
        """Mark the entry as used, and return whether it is there. None if the store cannot say."""
        if key in self._lost:
            return False
        touch = getattr(self._store, "touch", None)
        return None if touch is None else bool(exit_waits_for(touch, key))


def _remember(keys: set[str], key: str) -> None:
    if len(keys) >= _MAX_REMEMBERED:
        keys.clear()
    keys.add(key)


def conversation_key(fingerprint: bytes, name: str) -> str:
    """This is part of the stored format. The name is hashed so that no store has to escape it."""
    return f"{fingerprint.hex()}-{entry_name(name)}"


def _label(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:16]
