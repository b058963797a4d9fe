"""Writing a file atomically."""

import os
from collections.abc import Callable
from pathlib import Path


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
