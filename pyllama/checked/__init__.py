"""The whole C API, as in `pyllama.raw`, with every handle under the ownership rules.

Threads and lifetimes are checked. Buffers, their lengths and token ids are not.

A ctypes module that was generated with `--checked` runs on the same checks, also where pyllama has
no native module. So only `binding.py` imports `pyllama.raw`, and the names that it defines are
loaded when they are first used.
"""

from typing import TYPE_CHECKING

from pyllama._support.lazy import lazy_names
from pyllama.checked.pointee import reclaim, send

__all__ = ["bare", "ffi", "lib", "reclaim", "send"]

if TYPE_CHECKING:
    from pyllama.checked.binding import bare, ffi, lib
else:
    __getattr__ = lazy_names(__name__, dict.fromkeys(("bare", "ffi", "lib"), "binding"))
