"""A store in this process's memory."""

import threading
from collections import OrderedDict

from pyllama._support.block import holding
from pyllama._support.system.fork import PerProcess
from pyllama.stores.entries import check_data, check_max_bytes, counted_size, entry_name


class MemoryStore:
    """Holds up to `max_bytes` of data, and forgets the least recently used entry first."""

    def __init__(self, max_bytes: int) -> None:
        check_max_bytes(max_bytes)
        self._max_bytes = max_bytes
        self._lock = PerProcess(threading.Lock)  # keeps the entries and their total in step
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._used: int | None = 0  # the entries' total size, or None while they are being changed

    def get(self, key: str) -> bytes | None:
        name = entry_name(key)
        with holding(self._lock.get()):
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def touch(self, key: str) -> bool:
        return self.get(key) is not None

    def put(self, key: str, data: bytes) -> None:
        name = entry_name(key)
        check_data(data, self._max_bytes)
        with holding(self._lock.get()):
            used = self._begin_change(name) + counted_size(len(data))
            if name in self._entries:
                self._entries.move_to_end(name)  # so that _evict spares the entry being replaced
            used = self._evict(used)
            self._entries[name] = data
            self._used = used

    def delete(self, key: str) -> None:
        name = entry_name(key)
        with holding(self._lock.get()):
            used = self._begin_change(name)
            self._entries.pop(name, None)
            self._used = used

    def __repr__(self) -> str:
        return f"MemoryStore(max_bytes={self._max_bytes})"

    def _evict(self, used: int) -> int:
        """Drop the oldest entries until `used` is within the limit, and return what is left."""
        # This loop has its own function because on Python 3.13.0, a Ctrl-C in a `while` skips the
        # exit of a `with` around it in the same function. That would leave the lock held.
        while used > self._max_bytes:
            used -= counted_size(len(self._entries.popitem(last=False)[1]))
        return used

    def _begin_change(self, name: str) -> int:
        """Mark the total as unknown, and return the size of all entries except `name`.

        The caller sets `_used` when it has finished. If a Ctrl-C or a fork comes first, `_used`
        stays None, and the next writer adds the entries up again.
        """
        used, self._used = self._used, None
        if used is None:
            used = sum(counted_size(len(data)) for data in self._entries.values())
        return used - counted_size(len(self._entries[name])) if name in self._entries else used
