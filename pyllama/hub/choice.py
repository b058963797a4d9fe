"""Which of a repository's files make up the model that was asked for.

Only the names are looked at. Take a repository with these files:

    m-Q4_K_M.gguf
    BF16/m-BF16-00001-of-00002.gguf
    BF16/m-BF16-00002-of-00002.gguf
    mmproj-F16.gguf
    m.imatrix.gguf

It has two models, since the last two files are a vision projector and an importance matrix. The tag
"q4_k_m" chooses the first file. The tag "bf16", or the filename "*BF16.gguf", chooses the next two,
which are the parts of one split model. With no tag and no filename, an error lists both models.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from posixpath import basename

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_VISION_PROJECTOR = re.compile(r"mmproj[^/]*$", re.IGNORECASE)  # a GGUF file, but no model
# Importance matrices and draft heads are GGUF files that accompany a model. llama.cpp's own
# downloader recognises them by the same words.
_COMPANION = re.compile(r"(imatrix|mtp-|eagle3-|dflash-|dspark-)[^/]*$")
_QUANTIZATION = re.compile(r"(?<![a-z])(i?q\d|b?f16|f32)", re.IGNORECASE)
_F16 = re.compile(r"(?<!b)f16", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> list[str]:
    """One file name for each model. A split model is named by its first part."""
    ggufs = (name for name in files if name.lower().endswith(".gguf"))
    names = sorted({_parts(name)[0] for name in ggufs if not _VISION_PROJECTOR.search(name)})
    models = [name for name in names if not _COMPANION.search(name)]
    # A model's own name can have one of those words, as in "model-Q4_K_M-imatrix.gguf". So if every
    # file looks like a companion, those that name a quantization type are the models.
    return models or [name for name in names if _QUANTIZATION.search(name)]


def choose(repo: str, files: list[str], filename: str | None, tag: str | None) -> list[str]:
    """The parts of the chosen model, in order."""
    models = matching = gguf_models(files)
    if tag is not None:
        whole_word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
        matching = list(filter(whole_word.search, models))
    elif filename is not None:
        is_exact = filename in files and filename.lower().endswith(".gguf")
        matching = [filename] if is_exact else [m for m in models if _matches(m, filename)]
        # The pattern may single out a model whose name only looks like a companion's.
        matching = matching or gguf_models(name for name in files if _matches(name, filename))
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
    """Whether the name matches, with or without its folder and its "-00001-of-00002"."""
    unnumbered = re.sub(r"-\d{5}-of-\d{5}(?=\.gguf$)", "", model)
    names = model, unnumbered, basename(model), basename(unnumbered)
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)


def _listed(names: list[str]) -> str:
    return "".join(f"\n  {name}" for name in names)


def choose_projector(repo: str, files: list[str], filename: str | None) -> str | None:
    """The projector that `filename` picks. By default, the first in F16, or else the first."""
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
    """The names of all parts of a split model, given any one. Another file is its own only part."""
    split = _SPLIT.fullmatch(filename)
    if split is None or int(split["count"]) == 0:
        return [filename]
    stem, count = split["stem"], int(split["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
