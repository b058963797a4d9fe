"""Each thread's last operations, in a mapped file that outlives a crash."""

import mmap
import struct
import threading
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("<qQ64s")
_KEPT = 8
IDLE = "(idle)"


class Entry(NamedTuple):
    number: int  # counts this thread's operations, from 1
    ident: int  # the thread's id, by which `faulthandler` names its stack
    name: str


class OperationLog:
    """Has a ring buffer for each worker, of which number 0 is the main thread.

    Writing therefore needs no lock. A lock would order the threads, and so could hide a race.
    """

    def __init__(self, path: Path, workers: int) -> None:
        self.workers = workers
        self._written = [0] * workers
        self._idents = [0] * workers
        with path.open("a+b") as file:
            file.truncate(workers * _KEPT * _RECORD.size)
            self._map = mmap.mmap(file.fileno(), 0)

    def note(self, worker: int, name: str) -> None:
        self._written[worker] += 1
        self._idents[worker] = threading.get_ident()
        self.rename(worker, name)

    def rename(self, worker: int, name: str) -> None:
        """Change the name of the worker's latest entry. Any thread may call this."""
        number = self._written[worker]
        record = _RECORD.pack(number, self._idents[worker], name.encode())
        at = (worker * _KEPT + number % _KEPT) * _RECORD.size
        self._map[at : at + _RECORD.size] = record

    def entries(self, worker: int) -> list[Entry]:
        """Oldest first."""
        size = _KEPT * _RECORD.size
        records = sorted(_RECORD.iter_unpack(self._map[worker * size : (worker + 1) * size]))
        return [
            Entry(number, ident, name.rstrip(b"\0").decode(errors="replace"))
            for number, ident, name in records
            if number
        ]

    def close(self) -> None:
        self._map.close()


def worker_name(worker: int) -> str:
    return f"stress-{worker}" if worker else "main"
