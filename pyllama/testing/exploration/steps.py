"""What a run leaves behind: its steps, and what each of them read and wrote."""

import enum
import linecache
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_PYLLAMA = str(Path(__file__).parents[2])


class Kind(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    REWRITE = enum.auto()  # of the value that is there already, so it conflicts as a read does
    # An acquire waits for a release, so unlike a write it cannot be moved before one. Starting a
    # thread and scheduling a callback count as releases too, and their first steps as acquires.
    ACQUIRE = enum.auto()
    RELEASE = enum.auto()


READS = Kind.READ, Kind.REWRITE


WHOLE = "the whole object"
"""The key of an access that overlaps all of an object's attributes and items."""
ANY_OBJECT = "any object"
"""The owner of an attribute, if the tracer could not tell the object. Only the name counts then."""


class Access(NamedTuple):
    owner: Hashable  # the object
    key: Hashable  # its attribute or item
    kind: Kind
    name: str = ""  # as a report calls it, or empty if it would mean nothing to the reader
    # For `if jobs:`, some keys that `jobs` had. If one of them is never written, then the answer is
    # the same in any order, and the test races with nothing.
    witnesses: frozenset[Hashable] = frozenset()

    def conflicts_with(self, other: "Access") -> bool:
        return (
            not (self.kind in READS and other.kind in READS)
            and (self.owner == other.owner or ANY_OBJECT in (self.owner, other.owner))
            and (
                self.key == other.key
                or (WHOLE in (self.key, other.key) and self.owner == other.owner)
            )
        )


UNSURE = Access("nothing", WHOLE, Kind.READ)
"""It conflicts with nothing, but says that the step may touch more than its other accesses show."""


class Site(NamedTuple):
    """An instruction, or a place outside the traced code such as the start of a thread."""

    name: str  # which is the same in every process
    file: str = ""
    line: int = 0

    @property
    def is_pyllamas(self) -> bool:
        return self.file.startswith(_PYLLAMA)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{Path(self.file).name}:{self.line}  {code}" if self.line else ""


@dataclass(slots=True)
class Step:
    """One instruction of traced code, with all the native and library code that it runs."""

    strand: int
    thread: int  # the strand itself, or for a callback its loop's thread
    who: str  # the thread or the asyncio task
    site: Site
    visit: int  # how many times the strand has come to the site, with this one
    runnable: frozenset[int]  # the strands that could have taken a step in its place
    callback: int | None  # on an event loop, the index of the first step of its callback
    accesses: list[Access]
