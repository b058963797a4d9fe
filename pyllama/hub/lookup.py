"""Where a model comes from: the cache if it can, else the hub, else other programs' downloads."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from pyllama.errors import ModelLoadError
from pyllama.hub.atomic import create_once
from pyllama.hub.choice import choose, choose_projector, gguf_models
from pyllama.hub.snapshot import (
    MAIN,
    NotCachedError,
    Snapshot,
    current_snapshot,
    downloaded_snapshots,
    record_ref,
    remember,
    remembered_snapshots,
)

Found = TypeVar("Found")

_REVISION = re.compile(r"\w[\w.+=@-]*(/\w[\w.+=@-]*)*")  # it becomes a path in the cache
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
    repo, colon, tag = name.partition(":")
    with contextlib.suppress(HFValidationError):
        validate_repo_id(repo)
        if not colon or re.fullmatch(r"[\w.-]+", tag):
            return repo, tag or None
    raise ValueError(f"{name!r} is not a repository name such as 'owner/name' or 'owner/name:Q8_0'")


def _find(repo: str, revision: str | None, look_in: Callable[[Snapshot], Found]) -> Found:
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a str or None, not {type(revision).__name__}")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}")
    try:
        return _first_found(repo, revision or MAIN, look_in)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ModelLoadError(
            f"cannot use the cache for {repo!r}: {error}. Set HF_HOME to a folder that you "
            "can write to and that has room"
        ) from error


def _first_found(repo: str, revision: str, look_in: Callable[[Snapshot], Found]) -> Found:
    for found in _cached(remembered_snapshots(repo, revision), look_in):
        return found
    try:
        snapshot = current_snapshot(repo, revision)
    except ModelLoadError:
        for found in _cached(downloaded_snapshots(repo, revision), look_in):
            return found
        raise
    if not gguf_models(snapshot.files) and not _SMOLLM2.fullmatch(repo):
        raise ModelLoadError(
            f"{repo!r} has no GGUF model, and pyllama converts only SmolLM2. Name a repository "
            "that has one, or convert this one with llama.cpp's convert_hf_to_gguf.py"
        )
    found = look_in(snapshot)
    remember(snapshot)
    record_ref(snapshot)
    return found


def _cached(snapshots: Iterable[Snapshot], look_in: Callable[[Snapshot], Found]) -> Iterator[Found]:
    for snapshot in snapshots:
        if gguf_models(snapshot.files) or _SMOLLM2.fullmatch(snapshot.repo):
            # An old list of files is no ground for a refusal: the hub has the last word.
            with contextlib.suppress(NotCachedError, FileNotFoundError, ValueError):
                found = look_in(snapshot)
                with contextlib.suppress(OSError):  # a full cache may well be read-only
                    record_ref(snapshot)
                yield found


def _model_in(snapshot: Snapshot, filename: str | None, tag: str | None, quantize: str) -> Path:
    if filename is None and not gguf_models(snapshot.files):
        if tag and tag.lower() not in ("q8_0", "f16"):
            raise FileNotFoundError(
                f"{snapshot.repo!r} is converted to Q8_0 or F16, not {tag}; "
                "`pyllama.quantize` makes other types from the F16"
            )
        return _converted(snapshot, tag.lower() if tag else quantize)
    parts = [snapshot.path(part) for part in choose(snapshot.repo, snapshot.files, filename, tag)]
    # Not resolved: llama.cpp finds the other parts by the names of these links.
    return parts[0]


def _converted(snapshot: Snapshot, quantize: str) -> Path:
    name = snapshot.repo.partition("/")[2]
    target = snapshot.assets / f"{name}-{quantize}.gguf"
    if not target.exists():
        from pyllama.hub import smollm2  # a cached model does not wait for gguf and NumPy

        sources = {source: snapshot.path(source) for source in smollm2.SOURCES}
        create_once(target, lambda path: smollm2.convert(name, sources, quantize, path))
    return target
