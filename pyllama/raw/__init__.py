"""The whole C API of llama.cpp: C names and C semantics, with the GIL released.

A C++ exception or a failed `GGML_ASSERT` on the calling thread is raised as `NativeError`, and
llama.cpp's log goes to `logging`. Nothing else is checked.
"""

from pyllama.raw import guard, load
from pyllama.raw.load import build, ffi, lib

__all__ = ["build", "ffi", "lib"]

guard.install()
load.load_backends()  # after the guard is installed, so that what they log goes to `logging`
