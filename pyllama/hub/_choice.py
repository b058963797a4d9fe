"""Which of a repository's files make up the model that was asked for."""

import re
from collections.abc import Iterable

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_VISION_PROJECTOR = re.compile(r"mmproj[^/]*$", re.IGNORECASE)  # a GGUF file, but no model


def gguf_models(files: Iterable[str]) -> list[str]:
    """One name for each model: its file, or the first part of a split one."""
    ggufs = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({_parts(name)[0] for name in ggufs if not _VISION_PROJECTOR.search(name)})


def choose(repo: str, files: list[str], filename: str | None) -> list[str]:
    """The parts of the chosen model, in order."""
    models = gguf_models(files)
    choices = "".join(f"\n  {name}" for name in models)
    if filename is None:
        if len(models) > 1:
            raise ValueError(f"{repo!r} has several models; pass one as filename:{choices}")
        filename = models[0]
    elif filename not in files or not filename.lower().endswith(".gguf"):
        way_out = f"; it has:{choices}" if models else ", nor any other; leave filename out"
        raise FileNotFoundError(f"{repo!r} has no GGUF file {filename!r}{way_out}")
    parts = _parts(filename)
    for part in parts:
        if part not in files:
            raise FileNotFoundError(f"{repo!r} lacks {part!r}, a part of the split model")
    return parts


def _parts(filename: str) -> list[str]:
    split = _SPLIT.fullmatch(filename)
    if split is None or int(split["count"]) == 0:
        return [filename]
    stem, count = split["stem"], int(split["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
