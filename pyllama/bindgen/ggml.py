"""What is particular to a library that is built on ggml, such as llama.cpp or whisper.cpp.

Their structs change from one commit to the next, so a binding records their versions. And ggml's
back ends may be modules, which define some of the headers' functions and load only on request.
"""

import os
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.exports import Exports, Plugin
from pyllama.bindgen.model import Function

_VERSION_FUNCTIONS = ("llama_version", "whisper_version", "ggml_version", "ggml_commit")
_CPU_FLAG = "ggml_cpu_has_"
_LOADS_MODULES, _LINKED_CPU = "ggml_backend_load_all_from_path", "ggml_backend_cpu_reg"
TELLTALES = (_LOADS_MODULES, _LINKED_CPU)
"""The functions whose presence tells whether the back ends are modules."""
# CMake installs the modules in bin/, and packagers in other places.
_PLACES = (".", "ggml", "ggml/*", "../bin", "../libexec")


def calls(functions: Iterable[Function]) -> dict[str, str]:
    """The functions that describe a build, each with the ctypes type of its result."""
    getters = [each.name for each in functions if not each.signature.parameters]
    versions = {name: "c_char_p" for name in _VERSION_FUNCTIONS if name in getters}
    return versions | {name: "c_int" for name in getters if name.startswith(_CPU_FLAG)}


def cpu_module(exports: Exports) -> tuple[Plugin, Path] | None:
    """The CPU back end and its folder, if the back ends are modules."""
    host = exports.home_of(_LOADS_MODULES)
    if host is None or _LINKED_CPU in exports.files[host]:
        return None
    home = Path(exports.files[host][_LOADS_MODULES]).parent
    found = (path for place in _PLACES for path in sorted(home.glob(f"{place}/libggml-cpu*.so")))
    if not (module := next(found, None)):
        raise BindgenError(
            f"The ggml in {home} loads its back ends at run time, and has no libggml-cpu*.so. "
            "Put them in that folder."
        )
    code = files("pyllama.bindgen").joinpath("templates/ggml.txt").read_text("utf-8")
    plugin = Plugin("ggml-cpu", host, str(module.parent.relative_to(home)), code)
    return plugin, Path(os.path.normpath(module.parent))


def cpu_features(exports: Exports, module_folder: Path | None) -> tuple[str, ...]:
    # With a module for each kind of CPU, ggml picks one that fits, so no feature is required.
    if module_folder and any(module_folder.glob("libggml-cpu-*.so")):
        return ()
    flags = (name for name, has in exports.results.items() if has and name.startswith(_CPU_FLAG))
    return tuple(name.removeprefix(_CPU_FLAG) for name in flags)


def describe(versions: dict[str, str]) -> str:
    """Such as `1.8.2 (ggml 0.9.4, commit 4979e04)`. Empty for a library with no ggml."""
    labels = {"ggml_version": "ggml", "ggml_commit": "commit"}
    ggml = ", ".join(f"{labels[name]} {text}" for name, text in versions.items() if name in labels)
    own = next((text for name, text in versions.items() if name not in labels), "")
    return f"{own} ({ggml})" if own and ggml else own or ggml
