"""llama.cpp's own headers and libraries, and where they lie in a prefix.

A prefix is an installation (`include/` and `lib/`), a CMake build folder (libraries in `bin/`, and
the source's path in `CMakeCache.txt`), or a release, whose headers come from `include_dirs`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pyllama._support.system import shared_libraries
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.exports import find_library
from pyllama.bindgen.library import NOT_EXPORTED, Binding, Library, StrPath, read_library

_HEADERS = ("llama.h", "gguf.h", "mtmd.h", "mtmd-helper.h")
_HEADERS_IN_SOURCE = ("include", "ggml/include", "tools/mtmd")
# Each comes after those that it depends on.
_LIBRARIES = ("ggml-base", "ggml-cpu", "ggml", "llama", "mtmd")
_OPTIONAL_LIBRARIES = ("ggml-cpu", "mtmd")
_LIBRARY_FOLDERS = (*shared_libraries.LIBRARY_FOLDERS, "bin", ".", "build/bin")
_HOW_TO_MAKE_ONE = (
    "A prefix is a folder with llama.cpp's include/ and lib/. Make one with `cmake -B build "
    "-DBUILD_SHARED_LIBS=ON && cmake --build build && cmake --install build --prefix DIR`, "
    "or install llama.cpp from conda-forge or Homebrew."
)


@dataclass(frozen=True)
class Prefix:
    """A llama.cpp whose folder is not enough to say, as in `Prefix(release, [source])`."""

    folder: StrPath
    include_dirs: Sequence[StrPath] = ()
    """Folders of headers, or the root of llama.cpp's source. They come before the prefix's own."""
    defines: Sequence[str] = ()
    """Each is `NAME` or `NAME=VALUE`."""


def headers_of(prefix: Prefix) -> Library:
    """The headers that are bound, which include the rest, and the folders that those are in."""
    folder = Path(prefix.folder).absolute()
    given = [Path(each).absolute() for each in prefix.include_dirs]
    source = _cmake_cache(folder).get("llama.cpp_SOURCE_DIR")
    roots = [*given, Path(source) if source else folder]
    inner = (root / name for root in roots for name in _HEADERS_IN_SOURCE)
    folders = [*given, *filter(Path.is_dir, inner)]

    def find(name: str) -> Path | None:
        return next((each / name for each in folders if (each / name).is_file()), None)

    if not find("llama.h"):
        advice = _HOW_TO_MAKE_ONE
        if source:
            advice = f"{folder} was built from that source. If it has moved, name it with -I."
        elif _library_folder(folder):
            advice = "For a release that has only libraries, name its source with -I SOURCE."
        raise BindgenError(f"Found no {roots[-1] / 'include/llama.h'}. {advice}")
    return Library(list(filter(None, map(find, _HEADERS))), (), folders, prefix.defines)


def find_headers(prefix: StrPath) -> list[Path]:
    """The headers of an installation, which has them all in its `include/`."""
    headers = [Path(each) for each in headers_of(Prefix(prefix)).headers]
    if elsewhere := [
        each for each in headers if each.parent != Path(prefix).absolute() / "include"
    ]:
        raise BindgenError(f"{elsewhere[0]} is not installed in {prefix}. {_HOW_TO_MAKE_ONE}")
    return headers


def find_libraries(prefix: StrPath) -> dict[str, Path]:
    root = Path(prefix).absolute()
    cache = _cmake_cache(root)
    folder = _library_folder(root) or root / ("bin" if cache else "lib")
    found = {name: path for name in _LIBRARIES if (path := find_library(folder, name))}
    missing = [name for name in _LIBRARIES if name not in (*found, *_OPTIONAL_LIBRARIES)]
    is_static = cache.get("BUILD_SHARED_LIBS", "ON").upper() in ("OFF", "0", "FALSE", "NO", "N")
    if is_static or (missing and any(root.glob("*/libllama.a"))):
        raise BindgenError(
            f"The llama.cpp in {root} is a static build, which Python cannot load. "
            "Configure it with -DBUILD_SHARED_LIBS=ON, and build it again."
        )
    if missing:
        names = ", ".join(shared_libraries.library_patterns(name)[0] for name in missing)
        advice = f"Build them with `cmake --build {root}`." if cache else _HOW_TO_MAKE_ONE
        raise BindgenError(f"Found no {names} in {folder}. {advice}")
    return found


def read_prefix(prefix: Prefix, own_headers: Sequence[Path] = ()) -> Binding:
    """The model of a prefix, less the functions that its libraries lack.

    The functions of `own_headers` are the caller's to supply, and are all kept.
    """
    library = headers_of(prefix)
    library = replace(
        library,
        headers=[*library.headers, *own_headers],
        libraries=list(find_libraries(prefix.folder).values()),
    )
    binding = read_library(library, [header.name for header in own_headers])
    _check_match(prefix.folder, binding)
    if not {"ggml_version", "ggml_commit"} <= binding.versions.keys():
        raise BindgenError(
            f"The llama.cpp in {prefix.folder} is too old to tell its version; update it."
        )
    return replace(binding, name="llama.cpp")


def _library_folder(root: Path) -> Path | None:
    folders = (root / name for name in _LIBRARY_FOLDERS)
    return next((each for each in folders if find_library(each, "llama")), None)


def _cmake_cache(folder: Path) -> dict[str, str]:
    """The settings of a CMake build folder. Empty for any other folder."""
    try:
        text = (folder / "CMakeCache.txt").read_text("utf-8", "surrogateescape")
    except OSError:
        return {}
    return dict(re.findall(r"^([\w.-]+):\w+=(.*)$", text, re.MULTILINE))


def _check_match(folder: StrPath, binding: Binding) -> None:
    # llama.cpp sometimes declares a function or two that it does not define. If more are missing,
    # the libraries are of another version than the headers.
    omissions = (each for each in binding.api.omissions if each.reason == NOT_EXPORTED)
    absent = [each.name for each in omissions if each.location.file == "llama.h"]
    if len(absent) > 2:
        raise BindgenError(
            f"The libraries in {folder} do not match its headers: they lack {len(absent)} "
            f"functions of llama.h, such as {', '.join(absent[:3])}. Use the headers and the "
            "libraries of one version."
        )
