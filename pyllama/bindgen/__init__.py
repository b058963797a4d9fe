"""Reads llama.cpp's headers into one model, and writes bindings from it. Needs no compiler."""

from pyllama.bindgen import model
from pyllama.bindgen.backends import Generated, generate
from pyllama.bindgen.compare import Change, diff
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.prefix import read_headers

__all__ = ["BindgenError", "Change", "Generated", "diff", "generate", "model", "read_headers"]
