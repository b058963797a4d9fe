"""A folder's write lock, and the count of bytes that spares a writer from scanning it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE = 30.0
_DIGITS = 20


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self) -> int | None:
        """The bytes in use, or None if they have to be counted."""
        text = os.pread(self._descriptor, _DIGITS, 0)
        return int(text) if len(text) == _DIGITS and text.isdigit() else None

    def write(self, used: int | None) -> None:
        text = b"?" * _DIGITS if used is None else b"%0*d" % (_DIGITS, used)
        os.pwrite(self._descriptor, text, 0)


@contextlib.contextmanager
def locked_ledger(path: Path) -> Iterator[Ledger]:
    # flock belongs to the open file, so opening anew excludes threads as well as processes.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor, path)
        try:
            yield Ledger(descriptor)
        finally:
            # Closing is not enough: a child forked meanwhile would keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path) -> None:
    # Polled, since flock has no timeout and a stopped process would hold us for ever.
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"other writers have held {path} for {_PATIENCE:g} s") from None
            time.sleep(0.002)
