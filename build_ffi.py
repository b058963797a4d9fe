"""Writes the C++ source of the CFFI module, from the API that `pyllama.bindgen` has read."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cffi import FFI

from pyllama.bindgen.emit_cffi import emit_cdef
from pyllama.bindgen.model import Api, Declaration, Function


def write_module(
    api: Api, name: str, headers: list[Path], folder: Path, unlinked: Iterable[str]
) -> Path:
    """Write the module `name` and "declared.h" into `folder`, and return the module's path.

    "declared.h" tells our C++ which functions this llama.cpp has (see native/versions.h). The
    `unlinked` functions belong to a CPU back end that ggml chooses at run time, so each becomes a
    macro that looks the function up when it is called.
    """
    declared = [
        f"#define PYLLAMA_HAS_{function.name} {len(function.signature.parameters)}\n"
        for function in api.all(Function)
    ]
    (folder / "declared.h").write_text("#pragma once\n" + "".join(declared))

    included = [header.name for header in headers]
    included += ["guard/guard.h", "platform/backends.h", "pyllama.h"]
    lines = [f'#include "{header}"\n' for header in included]
    lines += [
        f'#define {f}(...) decltype(&{f})(pyllama::cpu_backend_function("{f}"))(__VA_ARGS__)\n'
        for f in unlinked
    ]
    builder = FFI()
    builder.cdef(emit_cdef(api))
    builder.set_source(name, "".join(lines))
    source = folder / "binding.cpp"
    builder.emit_c_code(str(source))
    return source


def guardable(api: Api) -> Api:
    """Drop the `...` from the functions that never return, such as `ggml_abort`.

    CFFI writes no wrapper for a variadic function, so the guard could not catch its abort.
    """

    def fixed(each: Declaration) -> Declaration:
        if isinstance(each, Function) and not each.returns:
            return replace(each, signature=replace(each.signature, variadic=False))
        return each

    return replace(api, declarations=tuple(map(fixed, api.declarations)))
