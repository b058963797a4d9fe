"""From a prefix to the text of a binding."""

from dataclasses import dataclass, replace
from typing import Literal

from pyllama.bindgen.checks.emit import emit_checks
from pyllama.bindgen.checks.syntax import LLAMA_RULES, read_rules
from pyllama.bindgen.emit_cffi import emit_cdef
from pyllama.bindgen.emit_ctypes import callable_by_ctypes, emit_ctypes
from pyllama.bindgen.emit_pyi import emit_pyi
from pyllama.bindgen.model import Omission
from pyllama.bindgen.prefix import StrPath, read_prefix

BACKENDS = ("ctypes", "cffi", "pyi")


@dataclass(frozen=True)
class Generated:
    text: str
    omissions: tuple[Omission, ...]
    """What the headers have and `text` lacks, each with its file and line."""
    unchecked: tuple[Omission, ...] = ()
    """In a checked module, the handle types that have no ownership rules."""


def generate(
    prefix: StrPath, backend: Literal["ctypes", "cffi", "pyi"], *, checked: bool = False
) -> Generated:
    """Bind the llama.cpp in `prefix`: a ctypes module, a CFFI cdef, or stubs for CFFI's `lib`.

    A ctypes module that is `checked` has its handles under the rules of `pyllama.ownership`.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if checked and backend != "ctypes":
        raise ValueError("only a ctypes module is generated checked; for CFFI use pyllama.checked")
    binding = read_prefix(prefix)
    if backend == "ctypes":
        binding = replace(binding, api=callable_by_ctypes(binding.api))
        text = emit_ctypes(binding)
    else:
        text = emit_cdef(binding.api) if backend == "cffi" else emit_pyi(binding.api)
    if not checked:
        return Generated(text, binding.api.omissions)
    checks = emit_checks(binding.api, read_rules(LLAMA_RULES), for_ctypes=True)
    return Generated(text + checks.ctypes_text, binding.api.omissions, checks.unchecked)
