"""Compiles the extension and bundles llama.cpp. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

CHECKOUT = Path(__file__).absolute().parent
sys.path.insert(0, str(CHECKOUT))

import build_ffi
from llama_cpp_src import locate, options, package
from llama_cpp_src.object_cache import compile_cached
from llama_cpp_src.sanitizers import sanitizer_flags
from pyllama._support.system import shared_libraries
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.prefix import Prefix, find_headers, find_libraries, read_prefix

FLAGS = ["-std=c++17", "-fvisibility=hidden", "-g0", "-Wno-deprecated-declarations"]
# With the stable ABI, one wheel serves every Python from 3.11 on. Free-threaded Pythons lack it.
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")
FLAGS += ["-DPy_LIMITED_API=0x030B0000"] * ABI3


def check_requirements() -> None:
    """Fail with advice if something is missing, before pip spends minutes on llama.cpp."""
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX"))[0]
    if not shutil.which(compiler):
        raise BindgenError(
            f"Building needs a C++17 compiler, and `{compiler}` is not on PATH. Install one "
            "(`apt install build-essential`, `xcode-select --install`), or name it in CXX."
        )
    if not (python_h := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        raise BindgenError(f"Found no {python_h}. Install it (`apt install python3-dev`).")
    if prefix := locate.users_prefix():
        try:
            find_headers(prefix)
            find_libraries(prefix)
        except BindgenError as error:
            raise BindgenError(
                f"LLAMA_CPP_PREFIX is set. {error} Or unset it, for the pinned llama.cpp."
            ) from None


class BuildNative(build_ext):
    """Generates the binding from llama.cpp's headers, and compiles it with our own C++."""

    def build_extensions(self) -> None:
        cpu, module = self.extensions
        target = Path(self.build_lib, package.NAME).absolute()
        generated = Path(self.build_temp)
        generated.mkdir(parents=True, exist_ok=True)

        # Taken before compiling, so that the import notices a file that is edited meanwhile.
        checksums = package.source_checksums()
        prefix = locate.users_prefix() or locate.pinned_prefix()
        if not locate.users_prefix():
            options.check_cmake_args(find_libraries(prefix)["llama"].parent)
        binding = read_prefix(Prefix(prefix), [package.NATIVE_SOURCES / "pyllama.h"])
        for omission in binding.api.omissions:
            print(f"not bound: {omission}")
        self.build_extension(cpu)
        features = package.required_cpu_features(binding, self.get_ext_fullpath(cpu.name))
        identity = package.identity(prefix, binding)
        run_path = str(binding.libraries["llama"].parent)
        if locate.is_bundled():
            binding = package.bundle(prefix, binding, target)
            prefix, run_path = target, f"{shared_libraries.ORIGIN}/lib"
        libraries = reversed(binding.libraries.values())

        api = build_ffi.guardable(binding.api)
        unlinked = [name for name, home in binding.exports.items() if home not in binding.libraries]
        source = build_ffi.write_module(api, module.name, find_headers(prefix), generated, unlinked)
        includes = [package.NATIVE_SOURCES, generated, prefix / "include"]
        # CFFI's thousand thin wrappers are not optimised. That would save 3 ns a call, and triple
        # the time that they take to compile.
        jobs = {source: ["-O0", "-w"]}
        level = "-O1" if sanitizer_flags() else "-O3"  # with a sanitizer, -O3 compiles slowly
        jobs |= {own: [level] for own in sorted(package.NATIVE_SOURCES.rglob("*.cpp"))}
        module.extra_objects = self._compile(jobs, includes)
        module.extra_link_args = [
            *map(str, libraries),
            f"-Wl,-rpath,{run_path}",
            *sanitizer_flags(),
        ]
        self.build_extension(module)
        package.write_stubs(api, target)
        package.write_rules(api, target)
        package.write_build_info(target, prefix, binding, identity, features, checksums)

    def _compile(self, jobs: dict[Path, list[str]], includes: list[Path]) -> list[str]:
        """Compile each source with its own flags, in parallel and through the cache."""
        includes = [*includes, *map(Path, self.compiler.include_dirs)]  # Python's headers

        def compile_one(number: int, source: Path) -> str:
            command = [*self.compiler.compiler_so_cxx, *FLAGS, *jobs[source], *sanitizer_flags()]
            output = Path(self.build_temp, f"{number}-{source.stem}.o")
            output.write_bytes(compile_cached(command, includes, source))
            return str(output)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            return list(pool.map(compile_one, range(len(jobs)), jobs))


class EditableWheel(bdist_wheel):
    """A wheel with the build products, and the checkout's path in place of its Python files.

    setuptools' own editable install puts the products into the checkout. Two virtual environments
    could then not share one checkout.
    """

    def run(self) -> None:
        self.distribution.packages = []
        contents = Path(self.get_finalized_command("build").build_lib)
        contents.mkdir(parents=True, exist_ok=True)
        (contents / "pyllama_editable.pth").write_text(f"{CHECKOUT}\n", "utf-8")
        super().run()


def native_parts() -> dict[str, Any]:
    check_requirements()
    cpu_sources = ["llama_cpp_src/cpu.cpp"]
    return {
        "setup_requires": locate.build_requirements(),
        "ext_modules": [
            Extension(
                f"{package.NAME}.cpu", cpu_sources, extra_compile_args=FLAGS, py_limited_api=ABI3
            ),
            Extension(f"{package.NAME}.binding", [], language="c++", py_limited_api=ABI3),
        ],
    }


def main(scratch: str) -> None:
    abi = {"py_limited_api": "cp311"} if ABI3 else {}
    setup(
        **({} if locate.is_pure() else native_parts()),
        cmdclass={"build_ext": BuildNative, "editable_wheel": EditableWheel},
        # Each build gets a new folder, or files from a build on another llama.cpp would end up in
        # this wheel. What is safe to reuse comes from llama_cpp_src/object_cache.py.
        options={"build": {"build_base": scratch}, "bdist_wheel": abi, "editable_wheel": abi},
    )


try:
    with TemporaryDirectory(prefix="pyllama-build-") as folder:
        main(folder)
except BindgenError as error:
    sys.exit(f"error: {error}")
