"""A store in a folder, which several processes may share.

After `DirectoryStore(path).put("abc", b"hello")`, the folder holds two files:

    ba7816bf...f20015ad.pyllama    hello
    .pyllama-lock                  00000000000000000005

The first is the entry. It is named by the SHA-256 of its key, and its modification time is the
time of its last use. The second is the file that writers lock. It also holds the total size of the
entries, so that a `put` need not scan the folder to know whether there is room.

A writer overwrites that total with question marks before it changes an entry, and writes the new
total afterwards. If it dies or is interrupted in between, the next `put` finds no number, and
scans the folder.

Processes of other releases may use the same folder, so this layout must not change.
docs/architecture.md specifies it.
"""

import contextlib
import os
import re
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from pyllama._support.block import block
from pyllama._support.file_lock import locked_file
from pyllama._support.files import write_atomically
from pyllama.stores.entries import check_data, check_max_bytes, counted_size, entry_name

_ENTRY = re.compile(r"[0-9a-f]{64}\.pyllama")
_LOCK_FILE = ".pyllama-lock"
_PARTIAL_FILE = ".pyllama-partial"
_LOCK_TIMEOUT = 30.0
_TOTAL_DIGITS = 20


class DirectoryStore:
    """Holds up to `max_bytes` in files under `path`, and evicts the least recently used first.

    Writers take turns, and readers never wait. Other files in the folder are left alone.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int = 10 * 2**30) -> None:
        check_max_bytes(max_bytes)
        self._folder = Path(path).expanduser().absolute()  # a later chdir must not move it
        self._max_bytes = max_bytes
        self._make_folder()

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        _mark_used(path)
        return data

    def touch(self, key: str) -> bool:
        _mark_used(path := self._path(key))
        return path.exists()

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        check_data(data, self._max_bytes)
        size = counted_size(len(data))

        def write(partial: Path) -> None:
            partial.write_bytes(data)
            _mark_used(partial)

        with self._locked() as lock_file:
            other_bytes = _begin_change(lock_file, path)
            if other_bytes is None or other_bytes + size > self._max_bytes:
                other_bytes = self._make_room(size, replacing=path)
            # A store is only a cache, so an entry is not worth a wait for the disk.
            write_atomically(path, write, partial=self._folder / _PARTIAL_FILE, sync=False)
            _write_total(lock_file, other_bytes + size)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._locked() as lock_file:
            other_bytes = _begin_change(lock_file, path)
            path.unlink(missing_ok=True)
            _write_total(lock_file, other_bytes)

    def __repr__(self) -> str:
        return f"DirectoryStore({str(self._folder)!r}, max_bytes={self._max_bytes})"

    def _path(self, key: str) -> Path:
        return self._folder / f"{entry_name(key)}.pyllama"

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # conversations are private

    @block
    def _locked(self) -> Generator[int, None, None]:
        """Hold the writers' lock, and yield the descriptor of the lock file."""
        self._make_folder()  # someone may have emptied the cache by deleting it
        with locked_file(self._folder / _LOCK_FILE, _LOCK_TIMEOUT) as lock_file:
            # Only the lock's holder writes a partial file, so a writer that died left this one.
            (self._folder / _PARTIAL_FILE).unlink(missing_ok=True)
            yield lock_file

    def _make_room(self, size: int, replacing: Path) -> int:
        """Scan the folder, and evict entries until `size` more bytes fit.

        Returns the total size of the entries that remain, not counting `replacing`.
        """
        entries = sorted(self._scan(skip=replacing.name))
        used = sum(entry_size for _, entry_size, _ in entries)
        limit = self._max_bytes - size
        if used <= limit:
            return used
        # Free up to a tenth of the store more, or a full store would be scanned at every put.
        floor = limit - self._max_bytes // 10
        for _, entry_size, name in entries:
            if used <= limit and used - entry_size < floor:
                break
            (self._folder / name).unlink(missing_ok=True)
            used -= entry_size
        return used

    def _scan(self, skip: str) -> Iterator[tuple[int, int, str]]:
        """The time of last use, the size and the file name of each entry except `skip`."""
        with os.scandir(self._folder) as files:
            for file in files:
                if file.name != skip and _ENTRY.fullmatch(file.name) and file.is_file():
                    try:
                        status = file.stat()
                    except FileNotFoundError:  # deleted by hand meanwhile
                        continue
                    yield status.st_mtime_ns, counted_size(status.st_size), file.name


def _begin_change(lock_file: int, entry: Path) -> int | None:
    """Mark the stored total as unknown, because `entry` is about to change.

    Returns the total size of the other entries, or None if only a scan can tell.
    """
    digits = os.pread(lock_file, _TOTAL_DIGITS, 0)
    _write_total(lock_file, None)
    if len(digits) != _TOTAL_DIGITS or not digits.isdigit():
        return None
    total = int(digits)
    with contextlib.suppress(FileNotFoundError):
        total -= counted_size(entry.stat().st_size)
    return total if total >= 0 else None


def _write_total(lock_file: int, total: int | None) -> None:
    text = b"?" * _TOTAL_DIGITS if total is None else b"%0*d" % (_TOTAL_DIGITS, total)
    os.pwrite(lock_file, text, 0)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to order quick uses
    # This fails if the entry has just been evicted or belongs to another user. The data that the
    # caller has read is good in both cases.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))
