"""A store in a folder, which processes may share. docs/architecture.md gives the layout."""

import contextlib
import os
import re
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from pyllama._support.block import block
from pyllama._support.system.file_lock import locked_file
from pyllama.stores.entries import check_data, check_max_bytes, counted_size, entry_name
from pyllama.stores.usage import UsageFile

_ENTRY = re.compile(r"[0-9a-f]{64}\.pyllama")
_LOCK_FILE = ".pyllama-lock"
_PARTIAL = ".pyllama-partial"
_PATIENCE = 30.0


class DirectoryStore:
    """Holds up to `max_bytes` in files under `path`; the least recently used goes first.

    Writers take turns; readers wait for no one. Other files in the folder are left alone.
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

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        check_data(data, self._max_bytes)
        size = counted_size(len(data))
        with self._writing() as usage:
            others = _total_without(path, usage)
            if others is None or others + size > self._max_bytes:
                others = self._make_room(size, replacing=path)
            partial = self._folder / _PARTIAL
            try:
                partial.write_bytes(data)
                _mark_used(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            usage.write(others + size)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._writing() as usage:
            others = _total_without(path, usage)
            path.unlink(missing_ok=True)
            usage.write(others)

    def __repr__(self) -> str:
        return f"DirectoryStore({str(self._folder)!r}, max_bytes={self._max_bytes})"

    def _path(self, key: str) -> Path:
        return self._folder / f"{entry_name(key)}.pyllama"

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # conversations are private

    @block
    def _writing(self) -> Generator[UsageFile, None, None]:
        self._make_folder()  # someone may have emptied the cache by deleting it
        with locked_file(self._folder / _LOCK_FILE, _PATIENCE) as descriptor:
            # Only the lock's holder writes this file, so one that is here is a dead writer's.
            (self._folder / _PARTIAL).unlink(missing_ok=True)
            yield UsageFile(descriptor)

    def _make_room(self, size: int, replacing: Path) -> int:
        """Count the other entries, evict until `size` fits, and return what they then take."""
        entries = sorted(self._scan(skip=replacing.name))
        used = sum(entry_size for _, entry_size, _ in entries)
        limit = self._max_bytes - size
        if used <= limit:
            return used
        # Up to a tenth more goes, so that a full store is not scanned at every put.
        floor = limit - self._max_bytes // 10
        for _, entry_size, name in entries:
            if used <= limit and used - entry_size < floor:
                break
            (self._folder / name).unlink(missing_ok=True)
            used -= entry_size
        return used

    def _scan(self, skip: str) -> Iterator[tuple[int, int, str]]:
        """The time of last use, size and name of each entry."""
        with os.scandir(self._folder) as files:
            for file in files:
                if file.name != skip and _ENTRY.fullmatch(file.name) and file.is_file():
                    try:
                        status = file.stat()
                    except FileNotFoundError:  # deleted by hand meanwhile
                        continue
                    yield status.st_mtime_ns, counted_size(status.st_size), file.name


def _total_without(path: Path, usage: UsageFile) -> int | None:
    """What the other entries take, if known. The count is void until it is next written."""
    used = usage.read()
    # If we fail or die before the folder and the count agree again, the next writer counts.
    usage.write(None)
    if used is None:
        return None
    with contextlib.suppress(FileNotFoundError):
        used -= counted_size(path.stat().st_size)
    return used if used >= 0 else None


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to order quick uses
    # It may have just been evicted, or be another user's; neither spoils what was read.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))
