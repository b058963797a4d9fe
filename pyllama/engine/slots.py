"""The scheduler's picture of the cache: what each sequence holds, and which cells they share."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

Span = tuple[int, int]
"""The first so many cells of a block. A block is a run of cells that one sequence computed."""

_blocks = itertools.count()


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    """The prompt, and then what is generated. Only the scheduler's caller appends to it."""
    max_length: int
    ready: bool = True
    """False until its saved state has been looked up."""
    saved_useful: int = 0
    saved_length: int = 0
    """A saved state this long can be restored, and its first `saved_useful` tokens are ours."""
    slot: "Slot | None" = None
    """Where it runs; or, while it is parked, where its tokens still are."""
    started: bool = False
    fed: bool = False
    """Whether it has been in a batch since it was last admitted."""
    streaming_since: float | None = None

    @property
    def pending(self) -> int:
        assert self.slot
        return len(self.tokens) - len(self.slot.tokens)

    @property
    def room(self) -> int:
        return self.max_length - len(self.tokens)


@dataclass(eq=False, slots=True)
class Slot:
    seq: int
    tokens: list[int] = field(default_factory=list)
    parked: Request | None = None
    _earlier: list[Span] = field(default_factory=list)
    _earlier_length: int = 0
    _block: int = field(default_factory=lambda: next(_blocks))

    def spans(self, length: int | None = None) -> list[Span]:
        """The cells of its first `length` tokens, or of all."""
        spans = [*self._earlier, (self._block, len(self.tokens) - self._earlier_length)]
        if length is None:
            return spans
        kept = []
        for block, count in spans:
            if min(count, length) > 0:
                kept.append((block, min(count, length)))
            length -= count
        return kept

    def become(self, source: "Slot", length: int) -> None:
        """Hold the first `length` tokens of `source`, which may be itself, in the same cells."""
        self._earlier = source.spans(length)
        self._earlier_length = length
        self.tokens = source.tokens[:length]
        self._block = next(_blocks)


def count_cells(slots: Iterable[Slot], more: Iterable[Span] = ()) -> int:
    longest: dict[int, int] = {}
    for block, count in itertools.chain(more, *(slot.spans() for slot in slots)):
        if count > longest.get(block, 0):
            longest[block] = count
    return sum(longest.values())
