"""Reads llama.cpp's headers into one model, and writes bindings from it. Needs no compiler.

preprocess.py    headers -> top-level statements and macros
parse.py         those -> an `Api` (model.py), with constants computed by evaluate.py
prefix.py        leaves out the functions that no library exports, which probe.py finds out
emit_*.py        an `Api` -> a CFFI cdef, its stubs, a ctypes module, or the checked API's rules
compare.py       two of them -> a list of changes
"""

from pyllama.bindgen import model
from pyllama.bindgen.backends import Generated, generate
from pyllama.bindgen.compare import Change, diff
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.prefix import read_headers

__all__ = ["BindgenError", "Change", "Generated", "diff", "generate", "model", "read_headers"]
