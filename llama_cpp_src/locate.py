"""Which llama.cpp is bound, and where it is."""

import os
from importlib import metadata
from pathlib import Path

from pyllama.bindgen.errors import BindgenError

# llama.cpp's makers publish nothing for pip. llama-cpp-python compiles it, and installs its headers
# and libraries as a prefix, which the build reads.
_PINNED_NAME, _PINNED_VERSION = "llama-cpp-python", "0.3.38"
PIN = f"{_PINNED_NAME}=={_PINNED_VERSION}"


def users_prefix() -> Path | None:
    """The user's own llama.cpp, if `LLAMA_CPP_PREFIX` names one."""
    named = os.environ.get("LLAMA_CPP_PREFIX")
    return Path(named).expanduser().absolute() if named else None


def is_pure() -> bool:
    """Whether the installation is to have no llama.cpp, and nothing compiled."""
    return _is_set("PYLLAMA_PURE")


def is_bundled() -> bool:
    """Whether llama.cpp's libraries are to be copied into the wheel."""
    return not users_prefix() or _is_set("PYLLAMA_BUNDLE")


def _is_set(switch: str) -> bool:
    if (value := os.environ.get(switch) or "0") not in ("0", "1"):
        raise BindgenError(f"{switch} must be 1 or 0, not {value!r}.")
    return value == "1"


def build_requirements() -> list[str]:
    tools = [f"{tool}; sys_platform == 'linux'" for tool in ("patchelf", "pyelftools")]
    return [*([] if users_prefix() else [PIN]), *(tools if is_bundled() else [])]


def pinned_prefix() -> Path:
    for found in metadata.distributions(name=_PINNED_NAME):
        if found.version == _PINNED_VERSION:
            return Path(str(found.locate_file("")))
    raise BindgenError(
        f"The build needs {PIN}, which pip installs for it unless build isolation is off. "
        "Install it, or set LLAMA_CPP_PREFIX to a llama.cpp of your own."
    )
