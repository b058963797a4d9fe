"""Models from the Hugging Face Hub, as GGUF files on this machine."""

from pathlib import Path

from pyllama._extras import needs_extra

__all__ = ["DEFAULT_MODEL", "fetch"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(repo: str, filename: str | None = None, quantize: str = "q8_0") -> Path:
    """Return the path of a repository's model, downloading it unless it is cached.

    `filename` picks one of several GGUF files. Of a split model all parts are fetched, and the
    first is returned. A SmolLM2 repository has no GGUF, so its weights are converted to
    `quantize`, "q8_0" or "f16". A model that was fetched before never touches the network.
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
        from pyllama.hub._lookup import find_model

        return find_model(repo, filename, quantize)
