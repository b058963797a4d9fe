"""A lock that excludes other threads and other processes."""

import contextlib
import io
import time
from collections.abc import Generator
from pathlib import Path

from pyllama._support.block import block
from pyllama._support.system.fork import at_fork

with contextlib.suppress(ImportError):  # then only taking a lock fails
    import fcntl

_open_files: set[io.FileIO] = set()


def _close_inherited() -> None:
    """A child's copy of the file would keep the lock if the parent died holding it."""
    while _open_files:
        _open_files.pop().close()


at_fork(after_in_child=_close_inherited)


@block
def locked_file(path: Path, patience: float) -> Generator[int, None, None]:
    """Create the file if need be, wait for its lock, and yield its descriptor."""
    io.FileIO(path, "a").close()
    # flock belongs to the open file, so opening anew excludes threads as well as processes.
    with io.FileIO(path, "r+") as file:
        try:
            _open_files.add(file)
            _lock(file, path, patience)
            yield file.fileno()
        finally:
            try:
                if not file.closed:  # closing is not enough while a new child still has a copy
                    fcntl.flock(file, fcntl.LOCK_UN)
            finally:
                _open_files.discard(file)


def _lock(file: io.FileIO, path: Path, patience: float) -> None:
    # Polled, since flock has no timeout and a stopped process would hold us for ever.
    deadline = time.monotonic() + patience
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"other writers have held {path} for {patience:g} s") from None
            time.sleep(0.002)
