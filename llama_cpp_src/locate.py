"""Which llama.cpp is bound, and where it is."""

import os
from importlib import metadata
from pathlib import Path

from pyllama.bindgen.errors import BindgenError

# llama.cpp's makers publish nothing for pip. This package compiles it and installs a prefix.
_PINNED_NAME, _PINNED_VERSION = "llama-cpp-python", "0.3.38"
PIN = f"{_PINNED_NAME}=={_PINNED_VERSION}"


def users_prefix() -> Path | None:
    """The user's own llama.cpp, if one is named."""
    named = os.environ.get("LLAMA_CPP_PREFIX")
    return Path(named).expanduser().absolute() if named else None


def build_requirements() -> list[str]:
    if users_prefix():
        return []
    return [PIN, *(f"{tool}; sys_platform == 'linux'" for tool in ("patchelf", "pyelftools"))]


def pinned_prefix() -> Path:
    for found in metadata.distributions(name=_PINNED_NAME):
        if found.version == _PINNED_VERSION:
            return Path(str(found.locate_file("")))
    raise BindgenError(
        f"The build needs {PIN}, which pip installs for it unless build isolation is off. "
        "Install it, or set LLAMA_CPP_PREFIX to a llama.cpp of your own."
    )
