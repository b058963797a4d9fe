"""Finds shared libraries, and learns what they export by loading them in a child process."""

import contextlib
import ctypes.util
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pyllama._support.system import shared_libraries
from pyllama.bindgen.errors import BindgenError

_FILE_NAME = re.compile(r"(?:lib)?(.+?)(?:\.so(?:\.[\w.]+)?|(?:\.\d+)*\.dylib)")


@dataclass(frozen=True)
class Plugin:
    """A library that one of the others chooses and loads, when it is asked to."""

    name: str
    host: str
    """The name of the library to ask."""
    subfolder: str
    code: str
    """Defines `_load_plugin(host, subfolder)`, for the probe and the generated module to run."""


@dataclass(frozen=True)
class Exports:
    files: dict[str, dict[str, str]]
    """For each library, in an order that loads: its functions, and the file that defines each. That
    may be the file of a library that it depends on."""
    results: dict[str, str | int]

    def home_of(self, function: str) -> str | None:
        return next((name for name, found in self.files.items() if function in found), None)


def library_name(path: Path) -> str:
    """`z` for libz.so.1."""
    return found[1] if (found := _FILE_NAME.fullmatch(path.name)) else path.name


def find_library(folder: Path, name: str) -> Path | None:
    found = (
        path
        for glob in shared_libraries.library_patterns(name)
        for path in sorted(folder.glob(glob))
    )
    return next((path for path in found if path.is_file()), None)


def locate_library(given: str, folders: Sequence[Path]) -> Path:
    """The library that a path, a file's name (`libz.so.1`) or a bare name (`z`) means.

    A name is looked for in `folders`. If it is not there, the result has no folder either, and is
    left for the system's loader to find.
    """
    path = Path(given)
    if path.suffix == ".a":
        raise BindgenError(
            f"{given} is a static library, which Python cannot load. Name the shared one; "
            "CMake builds it with -DBUILD_SHARED_LIBS=ON."
        )
    is_bare = path.name == given and not _FILE_NAME.fullmatch(given)
    if path.is_file() and not is_bare:
        return _past_linker_script(path.absolute())
    if path.name != given:
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise BindgenError(f"The library {given} {problem}. Name a shared library's file.")
    if not is_bare:
        return next((each / given for each in folders if (each / given).is_file()), path)
    for name in dict.fromkeys([given, given.removeprefix("lib")]):
        found = next(filter(None, (find_library(each, name) for each in folders)), None)
        if known := found or ctypes.util.find_library(name):
            return Path(known)
    raise BindgenError(
        f"Found no library named {given}. Give its path, or its name as the linker takes it: "
        f"z for {shared_libraries.library_patterns('z')[0]}."
    )


def _past_linker_script(path: Path) -> Path:
    """A development package's libx.so may be a text for the linker, which names the library."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if found := re.match(rb"[^\0]*?\b(?:INPUT|GROUP)\s*\(\s*([^\s,)]+)", file.read(1024)):
            return path.parent / os.fsdecode(found[1])
    return path


def run_time_name(path: Path) -> str:
    """The name to load a library by: libz.so.1 for the link libz.so.

    Only a machine with the development package has the plain name, and there it may come to mean a
    version with another ABI.
    """
    plain, versioned = shared_libraries.library_patterns(library_name(path))
    if path.name != plain or not path.is_absolute():
        return path.name
    same = (each.name for each in path.parent.glob(versioned) if each.resolve() == path.resolve())
    return min(same, key=len, default=plain)


def read_exports(
    libraries: Mapping[str, Path],
    functions: Iterable[str],
    calls: Mapping[str, str],
    plugin: Plugin | None = None,
) -> Exports:
    """`calls` names functions of no parameters to call, each with the ctypes type of its result."""
    question = {
        "libraries": {name: os.fspath(path) for name, path in libraries.items()},
        "functions": list(functions),
        "calls": calls,
        "plugin": plugin and asdict(plugin),
    }
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py"))]
    done = subprocess.run(
        command, input=json.dumps(question), capture_output=True, text=True, errors="replace"
    )
    if done.returncode == 0 and done.stdout:
        return Exports(**json.loads(done.stdout))
    why = done.stderr.strip() or f"loading them ended the process with status {done.returncode}"
    if done.returncode == -signal.SIGILL:
        why = "they were compiled for a CPU with instructions that this one lacks"
    folders = dict.fromkeys(str(path.parent) for path in libraries.values() if path.is_absolute())
    raise BindgenError(
        f"Cannot load the libraries{' in ' * bool(folders)}{', '.join(folders)}: "
        f"{why.rstrip('.')}. Each must be a shared library for this machine. If one needs a "
        "library that the system does not find, name that too, or set LD_LIBRARY_PATH."
    )
