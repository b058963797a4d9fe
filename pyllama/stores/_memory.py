"""A store in this process's memory."""

import threading
from collections import OrderedDict

from pyllama.stores._entries import charge, check_data, check_max_bytes, entry_name


class MemoryStore:
    """Holds up to `max_bytes` of data, and forgets the least recently used entry first."""

    def __init__(self, max_bytes: int) -> None:
        check_max_bytes(max_bytes)
        self._max_bytes = max_bytes
        self._lock = threading.Lock()  # keeps the order, the entries and their total in step
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._used = 0

    def get(self, key: str) -> bytes | None:
        name = entry_name(key)
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def put(self, key: str, data: bytes) -> None:
        name = entry_name(key)
        check_data(data, self._max_bytes)
        with self._lock:
            self._forget(name)
            self._entries[name] = data
            self._used += charge(len(data))
            while self._used > self._max_bytes:
                self._forget(next(iter(self._entries)))

    def delete(self, key: str) -> None:
        name = entry_name(key)
        with self._lock:
            self._forget(name)

    def __repr__(self) -> str:
        return f"MemoryStore(max_bytes={self._max_bytes})"

    def _forget(self, name: str) -> None:
        if name in self._entries:
            self._used -= charge(len(self._entries.pop(name)))
