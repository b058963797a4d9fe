"""The whole C API, as in `pyllama.raw`, with its handles, buffers and ranges checked.

`pyllama.bindgen` derives the checks from the headers and a rules file. A call goes through:

    checks.py    finds the `Pointee` (pointee.py, loan.py) of each handle, and borrows it
    bodies.py    runs the generated code, which checks the other arguments (buffers.py, api.py),
                 calls C, and wraps the result (copies.py, structs.py, views.py)
    effects.py   records what the call made, took over or keeps

A ctypes module that was generated with `--checked` runs on the same code, also where pyllama has no
native module. So only `binding.py` imports `pyllama.raw`, and its names are loaded on first use.
`backend.py` says what differs between CFFI and ctypes, for which the `cffi_*` and `ctypes_*` files
are. Only `llama/` knows llama.cpp.
"""

from typing import TYPE_CHECKING

from pyllama._support.lazy import lazy_names
from pyllama.checked.pointee import reclaim, send

__all__ = ["bare", "ffi", "lib", "reclaim", "send"]

if TYPE_CHECKING:
    from pyllama.checked.binding import bare, ffi, lib
else:
    __getattr__ = lazy_names(__name__, dict.fromkeys(("bare", "ffi", "lib"), "binding"))
