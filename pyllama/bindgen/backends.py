"""From a library or a prefix to the text of a binding."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pyllama.bindgen.checks.emit import emit_checks
from pyllama.bindgen.checks.syntax import LLAMA_RULES, Rules, read_rules
from pyllama.bindgen.emit_cffi import emit_cdef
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
    """In a checked module, the types, buffers and values that no rule covers."""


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
    rules: StrPath | None = None,
) -> Generated:
    """Write a ctypes module, a CFFI cdef, or stubs for CFFI's `lib`.

    `prefix` is the folder of a llama.cpp, a `Prefix`, or the `Library` of any other C library.
    A ctypes module that is `checked` has the checks that follow from its signatures and from the
    file `rules`. For llama.cpp that is pyllama's own by default.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if checked and backend != "ctypes":
        raise ValueError("only a ctypes module is generated checked; for CFFI use pyllama.checked")
    if rules and not checked:
        raise ValueError("rules are for a checked module; pass checked=True too")
    given_rules = read_rules(Path(rules)) if rules else None
    binding = (
        read_library(prefix) if isinstance(prefix, Library) else read_prefix(_as_prefix(prefix))
    )
    if backend == "ctypes":
        binding = replace(binding, api=callable_by_ctypes(binding.api))
        text = emit_ctypes(binding)
    else:
        text = emit_cdef(binding.api) if backend == "cffi" else emit_pyi(binding.api)
    if not checked:
        return Generated(text, binding.api.omissions)
    checks = emit_checks(binding.api, given_rules or _default_rules(binding.api), for_ctypes=True)
    return Generated(text + checks.ctypes_text, binding.api.omissions, checks.unchecked)


def unchecked(api: Api) -> tuple[Omission, ...]:
    """What a checked module of these headers would leave out, under the default rules."""
    return emit_checks(api, _default_rules(api), for_ctypes=True).unchecked


def _default_rules(api: Api) -> Rules:
    return read_rules(LLAMA_RULES) if "llama.h" in api.headers else Rules()
