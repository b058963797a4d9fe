"""From a library or a prefix to the text of a binding."""

from dataclasses import dataclass, replace
from typing import Literal

from pyllama.bindgen.emit_cffi import emit_cdef
from pyllama.bindgen.emit_checks import emit_ctypes_checks, unchecked_types
from pyllama.bindgen.emit_ctypes import callable_by_ctypes, emit_ctypes
from pyllama.bindgen.emit_pyi import emit_pyi
from pyllama.bindgen.library import Library, StrPath, read_api, read_library
from pyllama.bindgen.model import Api, Omission
from pyllama.bindgen.prefix import Prefix, headers_of, read_prefix

BACKENDS = ("ctypes", "cffi", "pyi")


@dataclass(frozen=True)
class Generated:
    text: str
    omissions: tuple[Omission, ...]
    """What the headers have and `text` lacks, each with its file and line."""
    unchecked: tuple[Omission, ...] = ()
    """In a checked module, the handle types that have no ownership rules."""


def read_headers(prefix: StrPath | Prefix | Library) -> Api:
    """The model of a llama.cpp's headers, or of any `Library`'s. The libraries are not needed."""
    return read_api(prefix if isinstance(prefix, Library) else headers_of(_as_prefix(prefix)))


def _as_prefix(prefix: StrPath | Prefix) -> Prefix:
    return prefix if isinstance(prefix, Prefix) else Prefix(prefix)


def generate(
    prefix: StrPath | Prefix | Library,
    backend: Literal["ctypes", "cffi", "pyi"],
    *,
    checked: bool = False,
) -> Generated:
    """Write a ctypes module, a CFFI cdef, or stubs for CFFI's `lib`.

    `prefix` is the folder of a llama.cpp, a `Prefix`, or the `Library` of any other C library.
    A ctypes module that is `checked` has its handles under the rules of `pyllama.ownership`.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if checked and backend != "ctypes":
        raise ValueError("only a ctypes module is generated checked; for CFFI use pyllama.checked")
    binding = (
        read_library(prefix) if isinstance(prefix, Library) else read_prefix(_as_prefix(prefix))
    )
    if backend == "ctypes":
        binding = replace(binding, api=callable_by_ctypes(binding.api))
        text = emit_ctypes(binding)
    else:
        text = emit_cdef(binding.api) if backend == "cffi" else emit_pyi(binding.api)
    if checked:
        text += emit_ctypes_checks(binding.api)
    return Generated(text, binding.api.omissions, unchecked_types(binding.api) if checked else ())
