"""Which of a repository's files make up the model that was asked for."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from posixpath import basename

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_VISION_PROJECTOR = re.compile(r"mmproj[^/]*$", re.IGNORECASE)  # a GGUF file, but no model
# Importance matrices and draft heads, by the words that llama.cpp's own downloader goes by.
_COMPANION = re.compile(r"(imatrix|mtp-|eagle3-|dflash-|dspark-)[^/]*$")
_QUANTIZATION = re.compile(r"(?<![a-z])(i?q\d|b?f16|f32)", re.IGNORECASE)
_F16 = re.compile(r"(?<!b)f16", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> list[str]:
    """One name for each model: its file, or the first part of a split one."""
    ggufs = (name for name in files if name.lower().endswith(".gguf"))
    weights = sorted({_parts(name)[0] for name in ggufs if not _VISION_PROJECTOR.search(name)})
    models = [name for name in weights if not _COMPANION.search(name)]
    # With nothing for it to accompany, "model-Q4_K_M-imatrix.gguf" is the model.
    return models or [name for name in weights if _QUANTIZATION.search(name)]


def choose(repo: str, files: list[str], filename: str | None, tag: str | None) -> list[str]:
    """The parts of the chosen model, in order."""
    models = matching = gguf_models(files)
    if tag is not None:
        whole_word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
        matching = list(filter(whole_word.search, models))
    elif filename is not None:
        is_exact = filename in files and filename.lower().endswith(".gguf")
        matching = [filename] if is_exact else [m for m in models if _matches(m, filename)]
    if len(matching) > 1:
        raise ValueError(f"{repo!r} has several models; pass one as filename:{_listed(matching)}")
    if not matching:
        way_out = f"; it has:{_listed(models)}" if models else ", nor any other; leave filename out"
        wanted = repr(filename) if tag is None else f"of the type {tag}"
        raise FileNotFoundError(f"{repo!r} has no GGUF file {wanted}{way_out}")
    parts = _parts(matching[0])
    for part in parts:
        if part not in files:
            raise FileNotFoundError(f"{repo!r} lacks {part!r}, a part of the split model")
    return parts


def _matches(model: str, pattern: str) -> bool:
    whole = re.sub(r"-\d{5}-of-\d{5}(?=\.gguf$)", "", model)  # "*Q8_0.gguf" means a split one too
    names = model, whole, basename(model), basename(whole)
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)


def _listed(names: list[str]) -> str:
    return "".join(f"\n  {name}" for name in names)


def choose_projector(repo: str, files: list[str], filename: str | None) -> str | None:
    ggufs = sorted(name for name in files if name.lower().endswith(".gguf"))
    projectors = [name for name in ggufs if _VISION_PROJECTOR.search(name)]
    if filename is None:
        return min(projectors, key=lambda name: not _F16.search(name), default=None)
    matching = [filename] if filename in ggufs else [p for p in projectors if _matches(p, filename)]
    if len(matching) > 1:
        raise ValueError(f"{repo!r} has several such projectors; name one:{_listed(matching)}")
    if not matching:
        choices = ", ".join(projectors) or "none"
        raise FileNotFoundError(f"{repo!r} has no projector {filename!r}; it has {choices}")
    return matching[0]


def _parts(filename: str) -> list[str]:
    split = _SPLIT.fullmatch(filename)
    if split is None or int(split["count"]) == 0:
        return [filename]
    stem, count = split["stem"], int(split["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
