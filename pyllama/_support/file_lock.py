"""Locking a file against other threads and processes."""

import io
import time
from collections.abc import Callable, Generator
from pathlib import Path

# Importing filelock registers hooks for fork(), which fail if another thread is forking just then.
# So it is imported here, as the program imports a store, and not at the first write.
import filelock

from pyllama._support.block import block
from pyllama._support.system.fork import at_fork, wait_for_imports

_POLL_SECONDS = 0.002

_open_lock_files: set[io.FileIO] = set()


@block
def locked_file(path: Path, timeout: float) -> Generator[int, None, None]:
    """Create the file if it is missing, wait for its exclusive lock, and yield its descriptor.

    The file is never truncated or deleted, so the holder of the lock can keep data in it.

    This uses filelock's functions for a descriptor, because its `FileLock` class is not safe under
    Ctrl-C. That class records each acquire and release in a table for the whole process, and an
    interrupt can leave an entry there for ever. A later `fork()` on another thread then stalls
    for 30 seconds, and filelock ends the child.
    """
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


# From its own hook until the fork is over, filelock makes other threads' locks wait and their forks
# fail. The hook that is registered last runs first, so this keeps our wait out of that time.
at_fork(before=wait_for_imports, after_in_child=_close_inherited_lock_files)
