"""Telling a model's local path from a repository's name, where one argument takes either."""

import os
import re
from pathlib import Path

from pyllama import hub

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_EXTENSION = re.compile(r"\.[A-Za-z]+$")  # but not the ".5B" or ".1" that ends a model's name


def is_repository(source: str | os.PathLike[str], filename: str | None = None) -> bool:
    """Whether `source` is of the form "owner/name", and is not a local path.

    A mistyped path must not be sent to the hub. So "models/llama" counts as a path if there is a
    folder "models", and "modles/llama.gguf" does because it has a file extension. A `filename`
    overrides these two rules, since only a repository takes one.
    """
    if not isinstance(source, str) or not _REPOSITORY.fullmatch(source) or os.path.lexists(source):
        return False
    return filename is not None or not (Path(source).parent.is_dir() or _EXTENSION.search(source))


def locate_model(
    source: str | os.PathLike[str], filename: str | None = None, revision: str | None = None
) -> Path:
    """The model's file, which is fetched if `source` names a repository."""
    if is_repository(source, filename):
        return hub.fetch(str(source), filename, revision=revision)
    path = Path(source).expanduser() if str(source).startswith("~/") else Path(source)
    if not path.exists():
        raise FileNotFoundError(
            f"there is no model file {os.fspath(source)!r}. Give the path of a .gguf file, or a "
            "repository as owner/name; if that looks like a path, also give its file's name"
        )
    if filename is not None or revision is not None:
        option = "revision" if filename is None else "filename"
        raise ValueError(f"a {option} picks a file of a repository, and {path} is a local path")
    return path
