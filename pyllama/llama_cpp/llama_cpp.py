"""The constants of the C API, and those of its functions that only read a model or the machine.

Libraries call these with ctypes' conventions, to learn a vocabulary:

    vocab = llama_model_get_vocab(llm.model)
    size = llama_token_to_piece(vocab, token, ctypes_buffer, len(ctypes_buffer), 0, True)

Each call goes to `pyllama.checked`, so a wrong token or length raises, and does not crash.
"""

import contextlib
import ctypes
import functools
import re
import types
from collections.abc import Callable
from typing import Any, Self

from pyllama import Model, checked, raw

_FUNCTIONS = re.compile(
    r"""llama_(
        vocab_\w+ | token_to_piece | tokenize | detokenize
        | model_(n_\w+ | has_\w+ | is_\w+ | size | desc | meta_\w+ | chat_template)
        | supports_\w+ | max_\w+ | print_system_info | time_us
    )""",
    re.VERBOSE,
)
_FORMER_NAMES = {
    **{f"llama_token_{end}": f"llama_vocab_{end}" for end in ("get_attr", "get_text", "is_eog")},
    **{f"llama_token_{end}": f"llama_vocab_{end}" for end in ("bos", "eos", "eot", "nl")},
    **{f"llama_{end}": f"llama_model_{end}" for end in ("n_ctx_train", "n_embd", "n_layer")},
    "llama_n_vocab": "llama_vocab_n_tokens",
}

CONSTANTS = [name for name in dir(raw.lib) if name.startswith(("LLAMA_", "GGML_"))]

llama_token = ctypes.c_int32
llama_log_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


class Pointer(int):
    """An address, as ctypes gives one. What it points to stays valid for as long as it lives."""

    lent: Any
    """The same pointer, as the checked API takes it."""
    owner: object

    def __new__(cls, lent: Any, owner: object) -> Self:
        self = super().__new__(cls, int(raw.ffi.cast("uintptr_t", lent)))
        self.lent, self.owner = lent, owner
        return self


llama_model_p = llama_vocab_p = Pointer


def model_pointer(model: Model) -> Pointer:
    """A pointer that keeps the weights loaded, even after the model is closed.

    llguidance keeps the bare address of the vocabulary, and could not be told of a `close`.
    """
    loan = contextlib.ExitStack()  # the loan ends when this is collected
    return Pointer(loan.enter_context(model.pointer()), loan)


def llama_model_get_vocab(model: Pointer) -> Pointer:
    return Pointer(checked.lib.llama_model_get_vocab(_argument(model)), model)


def llama_backend_init(*ignored: object, **also_ignored: object) -> None:
    """Importing pyllama has done this."""


def llama_backend_free() -> None:
    """pyllama does this when the process exits."""


def llama_log_set(log_callback: object, user_data: object) -> None:
    """Programs call this to silence llama.cpp. Its log goes to `logging`, and never to them."""


def _argument(value: Any) -> Any:
    if isinstance(value, Pointer):
        return value.lent
    if isinstance(value, ctypes.Array):
        kind = "llama_token[]" if value._type_ is llama_token else "char[]"
        return checked.ffi.from_buffer(kind, value)
    if value is None:
        return checked.ffi.NULL
    return getattr(value, "value", value)  # such as `llama_token(7)`


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    function = getattr(checked.lib, name)

    def call(*arguments: Any) -> Any:
        result = function(*map(_argument, arguments))
        if result is None or isinstance(result, int | float | bytes):
            return result
        return checked.ffi.string(result) if result else None  # the others return text

    return call


def __getattr__(name: str) -> Any:
    if name == "_lib":  # llguidance takes this function's address, and calls it from Rust
        library: Any = raw.lib
        address = raw.ffi.cast("uintptr_t", raw.ffi.addressof(library, "llama_tokenize"))
        return types.SimpleNamespace(llama_tokenize=ctypes.c_void_p(int(address)))
    name = _FORMER_NAMES.get(name, name)
    if name in CONSTANTS:
        return getattr(checked.lib, name)
    if _FUNCTIONS.fullmatch(name) and hasattr(checked.lib, name):
        return _function(name)
    advice = "; the whole C API is in pyllama.checked.lib" if hasattr(checked.lib, name) else ""
    raise AttributeError(f"pyllama.llama_cpp has no {name!r}{advice}")
