"""Finding a repository's model or projector, on disk if possible.

Three places are tried, in this order:

1. The commits that pyllama has fetched from before. This makes no request.
2. The commit that the hub names for the revision. What is missing of it is downloaded.
3. Only if the hub gives no listing: the files that other programs have downloaded.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from pyllama.errors import ModelLoadError
from pyllama.hub.choice import choose, choose_projector, gguf_models
from pyllama.hub.snapshot import (
    MAIN,
    NotCachedError,
    Snapshot,
    create_once,
    current_snapshot,
    downloaded_snapshots,
    listed_snapshots,
)

Found = TypeVar("Found")

# A revision becomes part of a path in the cache, so it must not start with "/" or contain "/../".
_REVISION = re.compile(r"\w[\w.+=@-]*(/\w[\w.+=@-]*)*")
_SMOLLM2 = re.compile(r"HuggingFaceTB/SmolLM2-(135M|360M|1\.7B)(-Instruct)?", re.IGNORECASE)


def find_model(name: str, filename: str | None, quantize: str, revision: str | None) -> Path:
    repo, tag = _repo_and_tag(name)
    if tag and filename is not None:
        raise ValueError(f"both ':{tag}' and filename pick a file; give one of them")
    return _find(repo, revision, lambda snapshot: _model_in(snapshot, filename, tag, quantize))


def find_projector(name: str, filename: str | None, revision: str | None) -> Path | None:
    def projector_in(snapshot: Snapshot) -> Path | None:
        chosen = choose_projector(snapshot.repo, snapshot.files, filename)
        return snapshot.path(chosen) if chosen else None

    return _find(_repo_and_tag(name)[0], revision, projector_in)


def _repo_and_tag(name: str) -> tuple[str, str | None]:
    """Split "owner/name:Q8_0" into the repository and the tag, which names a quantization type."""
    repo, colon, tag = name.partition(":")
    with contextlib.suppress(HFValidationError):
        validate_repo_id(repo)
        if not colon or re.fullmatch(r"[\w.-]+", tag):
            return repo, tag or None
    raise ValueError(f"{name!r} is not a repository name such as 'owner/name' or 'owner/name:Q8_0'")


def _find(repo: str, revision: str | None, look_in: Callable[[Snapshot], Found]) -> Found:
    """Return what `look_in` finds in the repository. It raises if a snapshot lacks the file."""
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a str or None, not {type(revision).__name__}")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    try:
        return _search(repo, revision or MAIN, look_in)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ModelLoadError(
            f"cannot use the cache for {repo!r}: {error}. Set HF_HOME to a folder that you "
            "can write to and that has room"
        ) from error


def _search(repo: str, revision: str, look_in: Callable[[Snapshot], Found]) -> Found:
    with contextlib.suppress(NotCachedError):
        return _search_cache(listed_snapshots(repo, revision), look_in)
    try:
        snapshot = current_snapshot(repo, revision)
    except ModelLoadError:
        with contextlib.suppress(NotCachedError):
            return _search_cache(downloaded_snapshots(repo, revision), look_in)
        raise
    if not _has_model(snapshot):
        raise ModelLoadError(
            f"{repo!r} has no GGUF model, and pyllama converts only SmolLM2. Name a repository "
            "that has one, or convert this one with llama.cpp's convert_hf_to_gguf.py"
        )
    found = look_in(snapshot)
    snapshot.save_listing()
    snapshot.save_ref()
    return found


def _search_cache(snapshots: Iterable[Snapshot], look_in: Callable[[Snapshot], Found]) -> Found:
    """What `look_in` finds in the first snapshot that has it on disk."""
    for snapshot in filter(_has_model, snapshots):
        try:
            found = look_in(snapshot)
        except (NotCachedError, FileNotFoundError, ValueError):
            # No file matched, or several did, or the one that did is not on disk. These file names
            # may be out of date, so only those from the hub are a reason to refuse the request.
            continue
        with contextlib.suppress(OSError):  # the cache may be read-only
            snapshot.save_ref()
        return found
    raise NotCachedError


def _has_model(snapshot: Snapshot) -> bool:
    """Whether it has a GGUF model, or weights that we can convert."""
    return bool(gguf_models(snapshot.files) or _SMOLLM2.fullmatch(snapshot.repo))


def _model_in(snapshot: Snapshot, filename: str | None, tag: str | None, quantize: str) -> Path:
    if filename is None and not gguf_models(snapshot.files):
        if tag and tag.lower() not in ("q8_0", "f16"):
            raise FileNotFoundError(
                f"{snapshot.repo!r} is converted to Q8_0 or F16, not {tag}; "
                "`pyllama.quantize` makes other types from the F16"
            )
        return _converted(snapshot, tag.lower() if tag else quantize)
    parts = [snapshot.path(part) for part in choose(snapshot.repo, snapshot.files, filename, tag)]
    # The paths are symbolic links to files that are named by their hashes. They must not be
    # resolved, because llama.cpp finds the other parts by the name of the first.
    return parts[0]


def _converted(snapshot: Snapshot, quantize: str) -> Path:
    """The GGUF file that is made from a SmolLM2 repository's weights on first use."""
    name = snapshot.repo.partition("/")[2]
    target = snapshot.assets / f"{name}-{quantize}.gguf"
    if not target.exists():
        from pyllama.hub import smollm2  # it imports gguf and NumPy, which are slow to load

        sources = {source: snapshot.path(source) for source in smollm2.SOURCES}
        create_once(target, lambda path: smollm2.convert(name, sources, quantize, path))
    return target
