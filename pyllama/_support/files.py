"""Writing a file atomically, and locking a file against other threads and processes."""

import io
import os
import time
from collections.abc import Callable, Generator
from pathlib import Path

from pyllama._support.block import block
from pyllama._support.system.fork import at_fork

_POLL_SECONDS = 0.002

_open_lock_files: set[io.FileIO] = set()


def write_atomically(
    target: Path, write: Callable[[Path], object], *, partial: Path, sync: bool = True
) -> None:
    """Call `write(partial)`, then rename `partial` to `target`.

    A reader sees the old file or the whole new one. If `write` fails, `target` is unchanged and
    `partial` is removed. `partial` must be on the same file system as `target`, and no other
    writer may use it at the same time: either give it a random name, or hold a lock.

    With `sync`, the data reaches the disk before the rename. Otherwise a power cut can leave a
    truncated file under the name of `target`.
    """
    try:
        write(partial)
        if sync:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@block
def locked_file(path: Path, timeout: float) -> Generator[int, None, None]:
    """Create the file if it is missing, wait for its exclusive lock, and yield its descriptor.

    The file is never truncated or deleted, so the holder of the lock can keep data in it.

    This uses filelock's functions for a descriptor, because its `FileLock` class is not safe under
    Ctrl-C. That class records each acquire and release in a table for the whole process, and an
    interrupt can leave an entry there for ever. A later `fork()` on another thread then stalls
    for 30 seconds, and filelock ends the child.
    """
    import filelock  # it is slow to import, and most programs never lock a file

    io.FileIO(path, "a").close()
    # The lock belongs to the open file. Each call opens its own, so threads exclude each other too.
    with io.FileIO(path, "r+") as file:
        try:
            _open_lock_files.add(file)
            if not _poll(lambda: filelock.lock_descriptor(file.fileno(), blocking=False), timeout):
                raise TimeoutError(f"other writers have held {path} for {timeout:g} s")
            yield file.fileno()
        finally:
            try:
                # Closing would not release the lock while a child that has just been forked still
                # has a copy of the descriptor. In such a child, the file is closed already.
                if not file.closed:
                    filelock.unlock_descriptor(file.fileno())
            finally:
                _open_lock_files.discard(file)


def _poll(attempt: Callable[[], bool], timeout: float) -> bool:
    """Repeat `attempt` until it succeeds. Return False if `timeout` seconds pass first."""
    deadline = time.monotonic() + timeout
    while not attempt():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _close_inherited_lock_files() -> None:
    """If the parent died while it held a lock, a child's copy of the descriptor would keep it."""
    while _open_lock_files:
        _open_lock_files.pop().close()


at_fork(after_in_child=_close_inherited_lock_files)
