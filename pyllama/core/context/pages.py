"""The cache of some tokens, outside the context, in parts that several texts can share.

Say that chat A has 700 tokens, and that chat B has the first 600 of them and 50 of its own:

    A:  Page [0, 512)   Page [512, 700)
    B:  Page [0, 512)   Page [512, 700)   Page [600, 650)

B has the very same first two pages. A page is used up to the start of the next one, so B ignores
the last 100 tokens of the second.

A recurrent state or a sliding window is not in the pages, but in a `Snapshot` at one length. Such
a model can only go on from there. `context/pages.cpp` has the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeVar

from pyllama.core.context.state import State
from pyllama.core.media.chunks import chunks_in

PAGE_TOKENS = 512
"""Larger pages take fewer trips to a store, and smaller ones load less that is not needed."""
_BYTES_PER_TOKEN = 40  # an int in a list, which is all that a recurrent model's page has


@dataclass(frozen=True, eq=False)
class Page:
    start: int
    tokens: list[int]
    """They keep their pictures alive, so a text that has a page never encodes those again."""
    cells: memoryview
    size: int = field(init=False)

    def __post_init__(self) -> None:
        pictures = sum(chunk.embedding_bytes for chunk in chunks_in(self.tokens))
        size = len(self.cells) + pictures + _BYTES_PER_TOKEN * len(self.tokens)
        object.__setattr__(self, "size", size)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, eq=False)
class Snapshot:
    length: int
    data: memoryview

    @property
    def size(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Saved:
    """What gives a text its first `length` tokens. It is false if that is none."""

    length: int = 0
    pages: tuple[Page, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    """In order of length. For a model that needs them, the last is at `length`."""
    matched: int = 0
    """How many tokens were found in pages. For lack of a snapshot, `length` may be less."""
    state: State | None = None
    """In place of pages: a whole state, which is loaded and then cut back to `length`."""

    def __bool__(self) -> bool:
        return self.length > 0

    @property
    def start(self) -> int:
        """How many tokens the sequence must have cached already."""
        return self.pages[0].start if self.pages else 0

    @property
    def cells(self) -> int:
        """The most cells that the sequence takes while it is loaded, since pages come whole."""
        if self.state:
            return len(self.state.tokens)
        return max((page.stop for page in self.pages), default=0)

    @property
    def parts(self) -> tuple[Page | Snapshot, ...]:
        return (*self.pages, *self.snapshots)

    def after(self, cached: int) -> Self:
        """Without the pages that a sequence does not need if it has this many tokens cached."""
        if self.snapshots:  # to load one replaces what the sequence has
            return self
        skipped = sum(page.start <= cached for page in self.pages[1:])
        return replace(self, pages=self.pages[skipped:])


class _Starts(Protocol):
    @property
    def start(self) -> int: ...


_Part = TypeVar("_Part", bound=_Starts)


def in_use(pages: Iterable[_Part], length: int) -> tuple[_Part, ...]:
    """Those of a text's pages that its first `length` tokens need. A later page has precedence."""
    kept: list[_Part] = []
    for page in pages:
        if page.start < length:
            while kept and kept[-1].start >= page.start:
                kept.pop()
            kept.append(page)
    return tuple(kept)


def with_stops(pages: Sequence[_Part], length: int) -> list[tuple[_Part, int]]:
    """Each page of a text of this length, with the index up to which the text uses it."""
    return list(zip(pages, [*(page.start for page in pages[1:]), length], strict=False))
