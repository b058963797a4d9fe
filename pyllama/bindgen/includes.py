"""Which file an `#include` means, and what each file is called in messages."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from pyllama.bindgen.system import is_system_header

_MULTIARCH = sysconfig.get_config_var("MULTIARCH") or ""
_DEFAULT_FOLDERS = (
    Path("/usr/local/include"),
    Path("/usr/include", _MULTIARCH),
    Path("/usr/include"),
)


class IncludePath:
    """Searches as a compiler does, but never finds a header of the C library.

    After the `-I` folders come the headers' own, and any folder named `include` above them. So
    `DIR/include/git2/blob.h` finds `<git2/types.h>` with no `-I`.
    """

    def __init__(self, headers: Sequence[Path], include_dirs: Sequence[Path]) -> None:
        self._given = list(include_dirs)
        above = [up for header in headers for up in header.parents if up.name == "include"]
        self._implied = [*(header.parent for header in headers), *above, *_DEFAULT_FOLDERS]
        self._names: dict[Path, str] = {}

    def find(self, name: str, beside: Path | None) -> Path | None:
        """`beside` is the including file's folder for `"name"`, and None for `<name>`."""
        folders = [beside, *self._given] if beside else self._given
        if is_system_header(name):
            # A library may have a "time.h" or an "error.h" of its own, in a folder of its own.
            folders = [each for each in folders if not _holds_the_c_library(each)]
        else:
            folders = [*folders, *self._implied]
        return next((each / name for each in folders if os.path.isfile(each / name)), None)

    def short_name(self, path: Path) -> str:
        """The file's name, with as many of its folders as tell it from the files before it."""
        real = path.resolve()
        if real not in self._names:
            parts = Path(os.path.normpath(path)).parts
            tails = (Path(*parts[-count:]).as_posix() for count in range(1, len(parts) + 1))
            free = (tail for tail in tails if tail not in self._names.values())
            self._names[real] = next(free, str(real))
        return self._names[real]


def _holds_the_c_library(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("stdio.h", "sys/types.h"))
