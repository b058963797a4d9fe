"""Cache files that are whole or absent."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from pyllama._support.system.file_lock import locked_file


def create_once(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file, unless it exists or another process is making it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked_file(Path(f"{path}.lock"), math.inf):
        # Whoever held the lock before us has usually done the work.
        if path.exists():
            return
        # The lock makes one name enough, so what a killed writer left is overwritten.
        partial = Path(f"{path}.partial")
        try:
            write(partial)
            with partial.open("rb+") as file:
                # Else a power cut could leave a cut-off file under the final name for good.
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
