"""The C API's types, for annotations: `from pyllama.raw.types import llama_context_p`.

A struct has its C name, and a pointer to it has `_p` added. They come from the generated stubs,
so only a type checker tells them apart; at run time each is `ffi.CData`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _pyllama_native.binding import *  # noqa: F403
else:
    from pyllama.raw.load import ffi

    def __getattr__(name):
        if name.removesuffix("_p") not in ffi.list_types()[1]:
            raise AttributeError(f"llama.cpp has no struct {name.removesuffix('_p')!r}")
        return ffi.CData
