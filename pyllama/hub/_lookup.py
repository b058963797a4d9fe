"""Where a model comes from: the cache if it can, else the hub, else other programs' downloads."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from pyllama.errors import ModelLoadError
from pyllama.hub._atomic import create_once
from pyllama.hub._choice import choose, gguf_models
from pyllama.hub._snapshot import (
    NotCachedError,
    Snapshot,
    current_snapshot,
    downloaded_snapshots,
    remember,
    remembered_snapshots,
)

_SMOLLM2 = re.compile(r"HuggingFaceTB/SmolLM2-(135M|360M|1\.7B)(-Instruct)?", re.IGNORECASE)


def find_model(repo: str, filename: str | None, quantize: str) -> Path:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise ValueError(f"{repo!r} is not a repository name of the form 'owner/name'") from error
    try:
        return _find_model(repo, filename, quantize)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ModelLoadError(
            f"cannot use the cache for {repo!r}: {error}. Set HF_HOME to a folder that you "
            "can write to and that has room"
        ) from error


def _find_model(repo: str, filename: str | None, quantize: str) -> Path:
    if path := _first_cached(remembered_snapshots(repo), filename, quantize):
        return path
    try:
        snapshot = current_snapshot(repo)
    except ModelLoadError:
        if path := _first_cached(downloaded_snapshots(repo), filename, quantize):
            return path
        raise
    if not gguf_models(snapshot.files) and not _SMOLLM2.fullmatch(repo):
        raise ModelLoadError(
            f"{repo!r} has no GGUF model, and pyllama converts only SmolLM2. Name a repository "
            "that has one, or convert this one with llama.cpp's convert_hf_to_gguf.py"
        )
    path = _model_in(snapshot, filename, quantize)
    remember(snapshot)
    return path


def _first_cached(
    snapshots: Iterable[Snapshot], filename: str | None, quantize: str
) -> Path | None:
    for snapshot in snapshots:
        if gguf_models(snapshot.files) or _SMOLLM2.fullmatch(snapshot.repo):
            # An old list of files is no ground for a refusal: the hub has the last word.
            with contextlib.suppress(NotCachedError, FileNotFoundError, ValueError):
                return _model_in(snapshot, filename, quantize)
    return None


def _model_in(snapshot: Snapshot, filename: str | None, quantize: str) -> Path:
    if filename is None and not gguf_models(snapshot.files):
        return _converted(snapshot, quantize)
    parts = [snapshot.path(part) for part in choose(snapshot.repo, snapshot.files, filename)]
    # Not resolved: llama.cpp finds the other parts by the names of these links.
    return parts[0]


def _converted(snapshot: Snapshot, quantize: str) -> Path:
    name = snapshot.repo.partition("/")[2]
    target = snapshot.assets / f"{name}-{quantize}.gguf"
    if not target.exists():
        from pyllama.hub import _smollm2  # a cached model does not wait for gguf and NumPy

        sources = {source: snapshot.path(source) for source in _smollm2.SOURCES}
        create_once(target, lambda path: _smollm2.convert(name, sources, quantize, path))
    return target
