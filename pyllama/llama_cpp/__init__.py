"""llama-cpp-python's interface, on pyllama's public API.

    from pyllama.llama_cpp import Llama

The modules whose names begin with `llama` are those that programs import from that package. A call
of a `Llama` (llama.py) goes through the others:

    settings.py         the constructor's arguments, as pyllama's
    runtime.py          the model, and the engine and embedder that all threads share
    sampling.py         a call's sampling arguments, as a `Sampling`
    completions.py      a prompt to a completion's dicts
    chat_arguments.py   a chat's messages, tools and format, as pyllama's
    chats.py            messages to a chat's dicts, by one of the templates.py
    sequence.py         the tokens that `eval`, `sample` and `generate` work on, for each thread
"""

import contextlib
import sys
import types
from typing import Any

from pyllama.llama_cpp import (
    llama,
    llama_cache,
    llama_chat_format,
    llama_cpp,
    llama_grammar,
    llama_speculative,
    llama_tokenizer,
    llama_types,
)
from pyllama.llama_cpp.llama import Llama
from pyllama.llama_cpp.llama_cache import BaseLlamaCache, LlamaCache, LlamaDiskCache, LlamaRAMCache
from pyllama.llama_cpp.llama_grammar import LlamaGrammar
from pyllama.llama_cpp.llama_speculative import LlamaDraftModel
from pyllama.llama_cpp.llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from pyllama.llama_cpp.sampling import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
)
from pyllama.llama_cpp.sequence import LlamaState

__all__ = [
    "BaseLlamaCache",
    "BaseLlamaTokenizer",
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "install",
]

__all__.extend([*llama_types.__all__, *llama_cpp.CONSTANTS])  # for `from llama_cpp import *`

__version__ = "0.3.38"
"""The release of llama-cpp-python whose behaviour this follows."""

_SUBMODULES = (
    llama,
    llama_cache,
    llama_chat_format,
    llama_cpp,
    llama_grammar,
    llama_speculative,
    llama_tokenizer,
    llama_types,
)


def install() -> None:
    """Make `import llama_cpp` give this package, for libraries that import it themselves.

    Call it before anything imports `llama_cpp`. Calling it again does nothing.
    """
    package = sys.modules[__name__]
    if (sys.modules.get("llama_cpp") or package) is not package:
        # The modules that imported it would keep its classes, and mix them with these.
        raise RuntimeError(
            "llama-cpp-python has been imported already; call pyllama.llama_cpp.install() before "
            "importing llama_cpp, or any library that does"
        )
    for module in (*_SUBMODULES, package):
        sys.modules[module.__name__.removeprefix("pyllama.")] = module
    # Programs import this private name to silence llama.cpp, which prints nothing here.
    utilities = sys.modules.setdefault("llama_cpp._utils", types.ModuleType("llama_cpp._utils"))
    vars(utilities)["suppress_stdout_stderr"] = lambda disable=False: contextlib.nullcontext()


def __getattr__(name: str) -> Any:
    """The names of the result types, and of the C API's functions and constants."""
    return getattr(llama_types if name in llama_types.__all__ else llama_cpp, name)
