"""Writes `_pyllama_native`, the package of build products. setup.py adds its two extensions.

That package exists only in an installation, and never in the checkout. So a checkout's `pyllama/`
may shadow the installed one, and several virtual environments can share one checkout, each with a
different llama.cpp.
"""

import hashlib
import importlib.util
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from pprint import pformat

from llama_cpp_src.options import REBUILD_ADVICE, configured_switches
from pyllama._support.system import shared_libraries
from pyllama.bindgen.checks.emit import emit_checks
from pyllama.bindgen.checks.syntax import LLAMA_RULES, read_rules
from pyllama.bindgen.emit_pyi import emit_pyi
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.exports import find_library
from pyllama.bindgen.library import Binding
from pyllama.bindgen.model import Api, Function

NAME = "_pyllama_native"
NATIVE_SOURCES = Path("llama_cpp_src/native")


def bundle(prefix: Path, binding: Binding, package: Path) -> Binding:
    """Copy the prefix's headers and libraries into `package`, and describe the copy."""
    (package / "include").mkdir(parents=True, exist_ok=True)
    for header in _headers(prefix, binding):
        shutil.copyfile(header, package / "include" / header.name)
    libraries, modules = dict(binding.libraries), []
    if binding.backend_folder:
        modules = sorted({*binding.backend_folder.glob("libggml-*.so")} - {*libraries.values()})
    else:
        folder = libraries["llama"].parent
        names = {path.name.split(".")[0].removeprefix("lib") for path in folder.glob("libggml-*")}
        libraries |= {name: path for name in names if (path := find_library(folder, name))}
    (package / "lib").mkdir(exist_ok=True)
    copies = shared_libraries.copy_privately(libraries, modules, package / "lib")
    shutil.copyfile(Path(__file__).with_name("LICENSE.llama.cpp"), package / "LICENSE.llama.cpp")
    return replace(
        binding,
        libraries={name: copies[name] for name in binding.libraries},
        backend_folder=binding.backend_folder and package / "lib",
    )


def write_stubs(api: Api, package: Path) -> None:
    (package / "py.typed").touch()
    (package / "binding.pyi").write_text(emit_pyi(api), "utf-8")
    (package / "cpu.pyi").write_text("FEATURES: str\n")


def write_rules(api: Api, package: Path) -> None:
    """Write the rules by which `pyllama.checked` checks each function, and print what they lack."""
    public = api.without([f for f in api.all(Function) if f.name.startswith("pyllama_")], "ours")
    checks = emit_checks(public, read_rules(LLAMA_RULES), for_ctypes=False)
    (package / "rules.json").write_text(checks.json, "utf-8")
    for omission in checks.unchecked:
        print(f"not checked: {omission}")


def required_cpu_features(binding: Binding, cpu_extension: str) -> list[str]:
    """The CPU features that a machine must have to load this llama.cpp.

    They are those that ggml says it uses. If it was compiled with `-march=native`, they are all the
    features of this machine, since the compiler was free to use any of them.
    """
    spec = importlib.util.spec_from_file_location("cpu", cpu_extension)
    assert spec and spec.loader
    cpu = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cpu)
    here = {word[1:]: word[0] == "+" for word in cpu.FEATURES.split()}
    if lacking := [name for name in binding.cpu_features if not here.get(name, True)]:
        raise BindgenError(
            f"llama.cpp was compiled for a CPU with {', '.join(lacking)}, which this one lacks. "
            + REBUILD_ADVICE
        )
    native = configured_switches(binding.libraries["llama"].parent).get("GGML_NATIVE", False)
    return [name for name, has in here.items() if has and (native or name in binding.cpu_features)]


def identity(prefix: Path, binding: Binding) -> str:
    """A text that differs between any two llama.cpp whose saved states could differ.

    Call it before `bundle`, which changes the bytes of the libraries that it renames.
    """
    identifying = _headers(prefix, binding)
    if binding.versions["ggml_commit"] == "unknown":  # so the version does not identify the code
        identifying.append(binding.libraries["llama"])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in identifying)).hexdigest()
    return f"{binding.version} {digest[:16]}"


def source_checksums() -> dict[str, int]:
    """A checksum of each of our C++ files, by its path in `NATIVE_SOURCES`."""
    sources = [*NATIVE_SOURCES.rglob("*.h"), *NATIVE_SOURCES.rglob("*.cpp")]
    return _checksums(NATIVE_SOURCES, sorted(sources))


def write_build_info(
    package: Path,
    prefix: Path,
    binding: Binding,
    identity: str,
    cpu: list[str],
    sources: dict[str, int],
) -> None:
    """Record what `pyllama.raw` checks at import. Paths in `package` are kept relative to it."""

    def portable(path: Path) -> str:
        return str(path.relative_to(package) if path.is_relative_to(package) else path)

    info = {
        "VERSION: str": binding.version,
        "IDENTITY: str": identity,
        "VERSIONS: dict[str, str]": binding.versions,
        "PREFIX: str": portable(prefix),
        "LIBRARIES: list[str]": [portable(path) for path in reversed(binding.libraries.values())],
        "BACKEND_FOLDER: str | None": binding.backend_folder and portable(binding.backend_folder),
        "CPU_FEATURES: list[str]": cpu,
        "HEADERS: dict[str, int]": _checksums(prefix / "include", _headers(prefix, binding)),
        "NATIVE_SOURCES: dict[str, int]": sources,
    }
    lines = ['"""What the build of pyllama made, and from what. Private."""', ""]
    lines += [f"{name} = {pformat(value, sort_dicts=False)}" for name, value in info.items()]
    (package / "__init__.py").write_text("\n".join(lines) + "\n", "utf-8")


def _headers(prefix: Path, binding: Binding) -> list[Path]:
    paths = (prefix / "include" / name for name in binding.api.headers)
    return [path for path in paths if path.is_file()]


def _checksums(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in paths}
