"""`from_pretrained`: a file from the Hugging Face Hub, by a pattern for its name."""

import fnmatch
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pyllama import ModelLoadError


def fetch_file(
    repo_id: str,
    filename: str | None,
    fetch: Callable[[str, str | None], Path | None],
    additional_files: Sequence[str] | None = None,
    local_dir: str | os.PathLike[str] | None = None,
    local_dir_use_symlinks: object = "auto",
    cache_dir: str | os.PathLike[str] | None = None,
) -> str:
    """`fetch` is a function of `pyllama.hub`, which knows only the Hub's default cache."""
    if not (additional_files or local_dir or cache_dir):
        try:
            path = fetch(repo_id, filename)
        except (ModelLoadError, FileNotFoundError) as error:
            raise ValueError(str(error)) from error
        if path is None:
            raise ValueError(f"{repo_id} has no such file as {filename!r}")
        return str(path)

    from huggingface_hub import hf_hub_download, list_repo_files

    patterns = [filename or "*.gguf", *(additional_files or ())]
    # A file that is named in full needs no listing, so one that was fetched before opens offline.
    is_listed = any(set(pattern) & set("*?[") for pattern in patterns)
    files = list_repo_files(repo_id) if is_listed else patterns
    names = [_only_match(repo_id, files, pattern) for pattern in patterns]
    local, cache = (Path(folder) if folder else None for folder in (local_dir, cache_dir))
    paths = [hf_hub_download(repo_id, name, local_dir=local, cache_dir=cache) for name in names]
    return paths[0]


def _only_match(repo_id: str, files: Sequence[str], pattern: str) -> str:
    matches = sorted(set(fnmatch.filter(files, pattern)))
    if len(matches) != 1:
        raise ValueError(
            f"{pattern!r} must match one file of {repo_id}, and matches {len(matches)}; "
            f"choose from {', '.join(matches or files)}"
        )
    return matches[0]
