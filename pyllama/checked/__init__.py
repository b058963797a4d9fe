"""The whole C API, as in `pyllama.raw`, with every handle under the ownership rules.

Threads and lifetimes are checked. Buffers, their lengths and token ids are not.
"""

from pyllama.checked.binding import bare, ffi, lib
from pyllama.ownership.pointee import reclaim, send

__all__ = ["bare", "ffi", "lib", "reclaim", "send"]
