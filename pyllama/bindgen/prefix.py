"""A prefix: a folder with llama.cpp's `include/` and `lib/`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pyllama._support.system import shared_libraries
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.model import Api, Function
from pyllama.bindgen.parse import parse_headers

StrPath = str | os.PathLike[str]

_HEADERS = ("llama.h", "gguf.h", "mtmd.h", "mtmd-helper.h")
# Each comes after those that it depends on.
_LIBRARIES = ("ggml-base", "ggml-cpu", "ggml", "llama", "mtmd")
_OPTIONAL_LIBRARIES = ("ggml-cpu", "mtmd")
VERSION_FUNCTIONS = ("llama_version", "ggml_version", "ggml_commit")
_CPU_FLAG = "ggml_cpu_has_"
_HOW_TO_MAKE_ONE = (
    "A prefix is a folder with llama.cpp's include/ and lib/. Make one with `cmake -B build "
    "-DBUILD_SHARED_LIBS=ON && cmake --build build && cmake --install build --prefix DIR`, "
    "or install llama.cpp from conda-forge or Homebrew."
)


@dataclass(frozen=True)
class Binding:
    """What a prefix both declares and exports."""

    api: Api
    libraries: dict[str, Path]
    exports: dict[str, str]
    """For each function, the name of the library that exports it."""
    versions: dict[str, str]
    """What the libraries' version functions answer."""
    cpu_features: tuple[str, ...]
    """The CPU features that ggml was compiled to use. Empty if it chooses its code at run time."""
    backend_folder: Path | None = None
    """Where the back ends are, if they are modules that ggml loads and not among `libraries`."""

    @property
    def version(self) -> str:
        known = self.versions
        ggml = f"ggml {known['ggml_version']}, commit {known['ggml_commit']}"
        return f"{known['llama_version']} ({ggml})" if "llama_version" in known else ggml


def find_headers(prefix: StrPath) -> list[Path]:
    """The headers that are bound; they include the rest."""
    include = Path(prefix).absolute() / "include"
    if not (include / "llama.h").is_file():
        raise BindgenError(f"Found no {include / 'llama.h'}. {_HOW_TO_MAKE_ONE}")
    return [include / name for name in _HEADERS if (include / name).is_file()]


def find_library(folder: Path, name: str) -> Path | None:
    found = (
        path
        for glob in shared_libraries.library_patterns(name)
        for path in sorted(folder.glob(glob))
    )
    return next((path for path in found if path.is_file()), None)


def find_libraries(prefix: StrPath) -> dict[str, Path]:
    folders = [Path(prefix).absolute() / name for name in shared_libraries.LIBRARY_FOLDERS]
    folder = next((each for each in folders if find_library(each, "llama")), folders[0])
    found = {name: path for name in _LIBRARIES if (path := find_library(folder, name))}
    missing = [name for name in _LIBRARIES if name not in (*found, *_OPTIONAL_LIBRARIES)]
    if missing:
        names = ", ".join(shared_libraries.library_patterns(name)[0] for name in missing)
        raise BindgenError(f"Found no {names} in {folder}. {_HOW_TO_MAKE_ONE}")
    return found


def _find_backend_folder(library_folder: Path) -> Path | None:
    """Find ggml's back-end modules. CMake installs them in bin/, and packagers in other places."""
    places = (".", "ggml", "ggml/*", "../bin", "../libexec")
    found = (path for place in places for path in library_folder.glob(f"{place}/libggml-cpu*.so"))
    return next((Path(os.path.normpath(path.parent)) for path in found), None)


def read_headers(prefix: StrPath) -> Api:
    """The model of a prefix's headers. Its libraries are not needed."""
    return parse_headers(find_headers(prefix))


def read_prefix(prefix: StrPath, own_headers: Sequence[Path] = ()) -> Binding:
    """The model of a prefix, less the functions that its libraries lack.

    The functions of `own_headers` are the caller's to supply, and are all kept.
    """
    headers, libraries = find_headers(prefix), find_libraries(prefix)
    api = parse_headers([*headers, *own_headers])
    of_prefix = [f for f in api.all(Function) if (headers[0].parent / f.location.file).is_file()]
    backend_folder = _find_backend_folder(libraries["llama"].parent)
    answer = json.loads(_probe(libraries, backend_folder, of_prefix))
    absent = [each for each in of_prefix if each.name not in answer["exports"]]
    _check_match(prefix, [each for each in absent if each.location.file == "llama.h"])
    if not {"ggml_version", "ggml_commit"} <= answer["versions"].keys():
        raise BindgenError(f"The llama.cpp in {prefix} is too old to tell its version; update it.")
    api = api.without(absent, "no library exports it")
    features = tuple(flag.removeprefix(_CPU_FLAG) for flag in answer["flags"])
    if not (backend_folder and answer["modules"]):
        return Binding(api, libraries, answer["exports"], answer["versions"], features)
    libraries.pop("ggml-cpu", None)
    # With a module for each kind of CPU, ggml picks one that fits, so no feature is required.
    if any(backend_folder.glob("libggml-cpu-*.so")):
        features = ()
    return Binding(api, libraries, answer["exports"], answer["versions"], features, backend_folder)


def _check_match(prefix: StrPath, absent: list[Function]) -> None:
    # llama.cpp sometimes declares a function or two that it does not define. If more are missing,
    # the libraries are of another version than the headers.
    if len(absent) > 2:
        names = ", ".join(each.name for each in absent[:3])
        raise BindgenError(
            f"The libraries in {prefix} do not match its headers: they lack {len(absent)} "
            f"functions of llama.h, such as {names}. Install one llama.cpp there, whole."
        )


def _probe(
    libraries: dict[str, Path], backend_folder: Path | None, functions: list[Function]
) -> str:
    getters = [each.name for each in functions if not each.signature.parameters]
    question = {
        "libraries": {name: str(path) for name, path in libraries.items()},
        "backend_folder": backend_folder and str(backend_folder),
        "functions": [each.name for each in functions],
        "versions": VERSION_FUNCTIONS,
        "flags": [name for name in getters if name.startswith(_CPU_FLAG)],
    }
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py"))]
    done = subprocess.run(command, input=json.dumps(question), capture_output=True, text=True)
    if done.returncode == 0:
        return done.stdout
    why = done.stderr.strip() or f"loading them ended the process with status {done.returncode}"
    if done.returncode == -signal.SIGILL:
        why = "they were compiled for a CPU with instructions that this one lacks"
    raise BindgenError(f"Cannot load the libraries in {libraries['llama'].parent}: {why}")
