"""One argument that names either a model's file or its repository on the hub."""

import os
import re
from pathlib import Path

from pyllama import hub

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_EXTENSION = re.compile(r"\.[A-Za-z]+$")  # but not the ".5B" or ".1" that ends a model's name


def locate_model(source: str | os.PathLike[str], filename: str | None = None) -> Path:
    """The model's file. What could be a mistyped path is never sent to the hub."""
    path = Path(source).expanduser() if str(source).startswith("~/") else Path(source)
    if isinstance(source, str) and _REPOSITORY.fullmatch(source) and not os.path.lexists(path):
        like_a_path = path.parent.is_dir() or _EXTENSION.search(source)
        if filename is not None or not like_a_path:
            return hub.fetch(source, filename)
    if not path.exists():
        raise FileNotFoundError(
            f"there is no model file {os.fspath(source)!r}. Give the path of a .gguf file, or a "
            "repository as owner/name; if that looks like a path, also give its file's name"
        )
    if filename is not None:
        raise ValueError(f"a filename picks a file of a repository, and {path} is a local path")
    return path
