"""How a llama.cpp was configured, and whether that is what `CMAKE_ARGS` asked for."""

import os
import re
from pathlib import Path

from pyllama.bindgen.errors import BindgenError

REBUILD_ADVICE = (
    "pip and uv reuse their cached build of llama.cpp whatever CMAKE_ARGS says, and whichever CPU "
    "made it. Install again with PIP_NO_CACHE_DIR=1 set, or for uv with UV_NO_CACHE=1."
)
_ON, _OFF = ("1", "ON", "YES", "TRUE", "Y"), ("0", "OFF", "NO", "FALSE", "N")
# Older guides still give these names.
_RENAMED = {"LLAMA_CUBLAS": "GGML_CUDA"} | {
    f"LLAMA_{name}": f"GGML_{name}" for name in ("CUDA", "METAL", "NATIVE", "RPC", "SYCL", "CANN")
}


def configured_switches(library_dir: Path) -> dict[str, bool]:
    """ggml's on/off options, as its CMake package records them. Empty if it has no such package."""
    config = library_dir / "cmake" / "ggml" / "ggml-config.cmake"
    text = config.read_text("utf-8") if config.is_file() else ""
    return _switches(re.findall(r'^set\((GGML_\w+) "(\w+)"\)', text, re.MULTILINE))


def check_cmake_args(library_dir: Path) -> None:
    """Refuse a llama.cpp from pip's cache that was not built as `CMAKE_ARGS` asks."""
    arguments = os.environ.get("CMAKE_ARGS", "")
    for old_name, name in _RENAMED.items():
        arguments = re.sub(rf"{old_name}\b", name, arguments)
    asked = _switches(re.findall(r"-D\s*(GGML_\w+)(?::\w+)?=[\"']?(\w+)", arguments))
    built = configured_switches(library_dir)
    unmet = [
        f"{name}={'ON' if wanted else 'OFF'}"
        for name, wanted in asked.items()
        if built.get(name, False) != wanted
    ]
    if unmet:
        raise BindgenError(
            f"CMAKE_ARGS asks for {', '.join(unmet)}, but llama.cpp was built otherwise. "
            + REBUILD_ADVICE
        )


def _switches(settings: list[tuple[str, str]]) -> dict[str, bool]:
    return {name: value.upper() in _ON for name, value in settings if value.upper() in _ON + _OFF}
