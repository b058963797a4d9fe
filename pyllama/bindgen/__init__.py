"""Reads a C library's headers into one model, and writes bindings from it. Needs no compiler.

preprocess.py    headers -> statements and macros; system.py stands in for the C library's headers
parse.py         those -> an `Api` (model.py), with constants computed by evaluate.py
library.py       leaves out the functions that no library exports, which exports.py finds out
emit_*.py        an `Api` -> a CFFI cdef, its stubs or a ctypes module
checks/          an `Api` and a rules file -> the checks of `pyllama.checked`
compare.py       two of them -> a list of changes

prefix.py knows llama.cpp's files and folders, and ggml.py its versions and back-end modules.
"""

from pyllama.bindgen import model
from pyllama.bindgen.backends import Generated, generate, read_headers
from pyllama.bindgen.compare import Change, diff
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.library import Library
from pyllama.bindgen.prefix import Prefix

__all__ = [
    "BindgenError",
    "Change",
    "Generated",
    "Library",
    "Prefix",
    "diff",
    "generate",
    "model",
    "read_headers",
]
