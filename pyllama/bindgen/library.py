"""Any C library: what its headers declare, less the functions that its files do not export."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pyllama._support.system import shared_libraries
from pyllama.bindgen import ggml
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.exports import Plugin, library_name, locate_library, read_exports
from pyllama.bindgen.model import Api, Function
from pyllama.bindgen.parse import parse_headers

StrPath = str | os.PathLike[str]
NOT_EXPORTED = "no library exports it"


@dataclass(frozen=True)
class Library:
    """A C library to bind, as in `Library(["/usr/include/zlib.h"], ["z"])`."""

    headers: Sequence[StrPath]
    """They are read in this order, with all that they include but the C library's headers."""
    libraries: Sequence[StrPath] = ()
    """Each is a path, a file's name such as `libz.so.1`, or a bare name such as `z`."""
    include_dirs: Sequence[StrPath] = ()
    defines: Sequence[str] = ()
    """Each is `NAME` or `NAME=VALUE`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, str | bytes | os.PathLike):
                raise TypeError(f"{name} must be a list, as in [{value!r}]")
        if not self.headers:
            raise ValueError("headers must name at least one file")


@dataclass(frozen=True)
class Binding:
    """What a library both declares and exports."""

    name: str
    api: Api
    libraries: dict[str, Path]
    """In an order that loads. One with no folder is for the system's loader to find."""
    exports: dict[str, str]
    """For each function, the name of the library or plugin that exports it."""
    versions: dict[str, str]
    """What the libraries' version functions answer, if any are known."""
    cpu_features: tuple[str, ...]
    """The CPU features that ggml was compiled to use. Empty if it chooses its code at run time."""
    plugin: Plugin | None = None
    backend_folder: Path | None = None
    """Where the back ends are, if they are modules that ggml loads and not among `libraries`."""

    @property
    def version(self) -> str:
        return ggml.describe(self.versions)


def read_api(library: Library) -> Api:
    folders = [Path(each).absolute() for each in library.include_dirs]
    if absent := [each for each in folders if not each.is_dir()]:
        raise BindgenError(f"{absent[0]} is not a folder. Give -I a folder that has headers.")
    return parse_headers(
        [Path(each).absolute() for each in library.headers], folders, library.defines
    )


def read_library(library: Library, supplied: Sequence[str] = ()) -> Binding:
    """The functions of the headers named in `supplied` are the caller's to supply, and are kept."""
    api, paths = read_api(library), _locate_all(library)
    functions = [each for each in api.all(Function) if each.location.file not in supplied]
    names, calls = [*(each.name for each in functions), *ggml.TELLTALES], ggml.calls(functions)
    found = read_exports(paths, names, calls)
    plugin, folder = ggml.cpu_module(found) or (None, None)
    if plugin:
        paths.pop(plugin.name, None)
        found = read_exports(paths, names, calls, plugin)
    exports = {each.name: home for each in functions if (home := found.home_of(each.name))}
    # Of several libraries, the binding is named after the one that goes with the first header.
    ranked = sorted(functions, key=lambda each: each.location.file != api.headers[0])
    main = next((exports[each.name] for each in ranked if each.name in exports), next(iter(paths)))
    if functions and not exports:
        raise BindgenError(
            f"{functions[0].location}: {functions[0].name} is not in "
            f"{', '.join(map(str, paths.values()))}, nor is any other function of these headers. "
            "Name the library that goes with them."
        )
    return Binding(
        f"lib{main}",
        api.without([each for each in functions if each.name not in exports], NOT_EXPORTED),
        {name: paths[name] for name in found.files if name in paths},
        exports,
        {name: text for name, text in found.results.items() if isinstance(text, str)},
        ggml.cpu_features(found, folder),
        plugin,
        folder,
    )


def _locate_all(library: Library) -> dict[str, Path]:
    if not library.libraries:
        raise BindgenError("Headers alone cannot be bound. Name their library with --library.")
    # What is installed in DIR/include has its libraries in DIR/lib. Those of /usr are left to the
    # system's loader, which knows this machine's among those of other architectures.
    above = (up for each in library.headers for up in Path(each).absolute().parents)
    roots = [up.parent for up in above if up.name == "include" and up.parent != Path("/usr")]
    folders = [root / name for root in roots for name in shared_libraries.LIBRARY_FOLDERS]
    paths: dict[str, Path] = {}
    for given in library.libraries:
        path = locate_library(os.fspath(given), folders)
        if (first := paths.setdefault(library_name(path), path)).resolve() != path.resolve():
            raise BindgenError(f"{first} and {path} are two libraries of one name. Keep one.")
    return paths
