"""Writes `_pyllama_native`, the package of build products, all but its two extensions.

Only an installation has that package. So a checkout's `pyllama/` may shadow the installed one,
and each virtual environment can bind one checkout to another llama.cpp.
"""

import hashlib
import importlib.util
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from pprint import pformat

from llama_cpp_src.options import REBUILD_ADVICE, configured_switches
from pyllama.bindgen import host
from pyllama.bindgen.emit_pyi import emit_pyi
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.model import Api
from pyllama.bindgen.prefix import Binding, find_library

NAME = "_pyllama_native"
NATIVE_SOURCES = Path("llama_cpp_src/native")


def bundle(prefix: Path, binding: Binding, package: Path) -> None:
    """Make `package` a prefix that holds a copy of this one."""
    (package / "include").mkdir(parents=True, exist_ok=True)
    for header in _headers(prefix, binding):
        shutil.copyfile(header, package / "include" / header.name)
    folder = binding.libraries["llama"].parent
    back_ends = {path.name.split(".")[0].removeprefix("lib") for path in folder.glob("libggml-*")}
    libraries = {name: path for name in back_ends if (path := find_library(folder, name))}
    (package / "lib").mkdir(exist_ok=True)
    host.copy_privately(libraries | binding.libraries, package / "lib")
    shutil.copyfile(Path(__file__).with_name("LICENSE.llama.cpp"), package / "LICENSE.llama.cpp")


def write_stubs(api: Api, package: Path) -> None:
    (package / "py.typed").touch()
    (package / "binding.pyi").write_text(emit_pyi(api), "utf-8")
    (package / "cpu.pyi").write_text("FEATURES: str\n")


def required_cpu_features(binding: Binding, cpu_extension: str) -> list[str]:
    """What ggml says that it uses; after `-march=native`, also all that the compiler may have."""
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


def write_facts(
    package: Path, prefix: Path, binding: Binding, libraries: Iterable[Path], cpu: list[str]
) -> None:
    """Record what `pyllama.raw` checks at import. Paths in `package` are kept relative to it."""

    def portable(path: Path) -> str:
        return str(path.relative_to(package) if path.is_relative_to(package) else path)

    headers = _headers(prefix, binding)
    identifying = headers.copy()
    if binding.versions["ggml_commit"] == "unknown":  # built from an archive
        identifying.append(binding.libraries["llama"])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in identifying)).hexdigest()
    facts = {
        "VERSION: str": binding.version,
        "IDENTITY: str": f"{binding.version} {digest[:16]}",
        "VERSIONS: dict[str, str]": binding.versions,
        "PREFIX: str": portable(prefix),
        "LIBRARIES: list[str]": [portable(path) for path in libraries],
        "CPU_FEATURES: list[str]": cpu,
        "HEADERS: dict[str, int]": _checksums(headers),
        "NATIVE_SOURCES: dict[str, int]": _checksums(
            sorted([*NATIVE_SOURCES.glob("*.h"), *NATIVE_SOURCES.glob("*.cpp")])
        ),
    }
    lines = ['"""What the build of pyllama made, and from what. Private."""', ""]
    lines += [f"{name} = {pformat(value, sort_dicts=False)}" for name, value in facts.items()]
    (package / "__init__.py").write_text("\n".join(lines) + "\n", "utf-8")


def _headers(prefix: Path, binding: Binding) -> list[Path]:
    paths = (prefix / "include" / name for name in binding.api.headers)
    return [path for path in paths if path.is_file()]


def _checksums(paths: Iterable[Path]) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in paths}
