"""Each thread's last operations, in a mapped file that outlives a crash."""

import mmap
import struct
import threading
import time
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("<qdQ64s")
_KEPT = 8
IDLE = "(idle)"


class Entry(NamedTuple):
    number: int  # among its thread's, from 1
    began: float
    ident: int
    name: str


class Journal:
    """Has a lane for each thread, so that writing takes no lock, which could hide a race."""

    def __init__(self, path: Path, lanes: int) -> None:
        self.lanes = lanes
        self._written = [0] * lanes
        with path.open("a+b") as file:
            file.truncate(lanes * _KEPT * _RECORD.size)
            self._map = mmap.mmap(file.fileno(), 0)

    def note(self, lane: int, name: str) -> None:
        number = self._written[lane] = self._written[lane] + 1
        record = _RECORD.pack(number, time.monotonic(), threading.get_ident(), name.encode())
        at = (lane * _KEPT + number % _KEPT) * _RECORD.size
        self._map[at : at + _RECORD.size] = record

    def entries(self, lane: int) -> list[Entry]:
        """Oldest first."""
        size = _KEPT * _RECORD.size
        records = sorted(_RECORD.iter_unpack(self._map[lane * size : (lane + 1) * size]))
        return [
            Entry(number, began, ident, name.rstrip(b"\0").decode(errors="replace"))
            for number, began, ident, name in records
            if number
        ]

    def close(self) -> None:
        self._map.close()


def lane_name(lane: int) -> str:
    return f"stress-{lane}" if lane else "main"
