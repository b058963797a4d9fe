"""Models from the Hugging Face Hub, as GGUF files on this machine."""

from pathlib import Path

from pyllama._support.extras import needs_extra

__all__ = ["DEFAULT_MODEL", "fetch", "fetch_projector"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(
    repo: str, filename: str | None = None, quantize: str = "q8_0", *, revision: str | None = None
) -> Path:
    """Return the path of a repository's model, downloading it unless it is cached.

    If the repository has several GGUF files, `owner/name:Q4_K_M` picks one by its type, and
    `filename` picks one by its name or by a pattern such as `"*q4_0.gguf"`. `revision` is a branch,
    a tag or a commit.

    All parts of a split model are fetched, and the first is returned. A SmolLM2 repository has no
    GGUF file, so its weights are converted to the type `quantize`, which is "q8_0" or "f16". For a
    model that was fetched before, no request is made.
    """
    if not isinstance(repo, str):
        raise TypeError(f"repo must be a str such as {DEFAULT_MODEL!r}, not {type(repo).__name__}")
    if not isinstance(filename, str | None):
        raise TypeError(f"filename must be a str or None, not {type(filename).__name__}")
    if quantize not in ("q8_0", "f16"):
        raise ValueError(
            f"quantize must be 'q8_0' or 'f16', not {quantize!r}; "
            "to pick one of a repository's GGUF files, pass filename"
        )
    with needs_extra("hub", "Fetching a model"):
        from pyllama.hub.lookup import find_model

        return find_model(repo, filename, quantize, revision)


def fetch_projector(
    repo: str, filename: str | None = None, *, revision: str | None = None
) -> Path | None:
    """The path of a vision model's projector, or None if its repository has none.

    If there are several, `filename` picks one. Without it, the one in F16 is preferred.
    """
    with needs_extra("hub", "Fetching a projector"):
        from pyllama.hub.lookup import find_projector

        return find_projector(repo, filename, revision)
