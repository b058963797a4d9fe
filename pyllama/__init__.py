"""llama.cpp for Python: a generated binding under an ownership layer.

Names load on first use, so that `pyllama.bindgen` and `pyllama.ownership` need no native library.
"""

import importlib
from typing import TYPE_CHECKING

from pyllama.errors import (
    AbortedError,
    BusyError,
    ClosedError,
    ContextFullError,
    Error,
    ForkError,
    GrammarError,
    ModelLoadError,
    MovedError,
    NativeError,
    OverloadedError,
    OwnershipError,
    StateError,
    WrongThreadError,
)

if TYPE_CHECKING:
    from pyllama.core.abort import Abort
    from pyllama.core.adapter import Adapter
    from pyllama.core.batch import Batch
    from pyllama.core.context import Context, Performance
    from pyllama.core.logprobs import Token
    from pyllama.core.memory import Memory
    from pyllama.core.model import Model, SpecialTokens
    from pyllama.core.quantize import quantize
    from pyllama.core.sampler import Sampler
    from pyllama.core.sampling import Sampling
    from pyllama.core.state import State
    from pyllama.core.step import Drawn, Feed
    from pyllama.core.system import release_threads, system_info
    from pyllama.engine.engine import Engine
    from pyllama.engine.stats import EngineStats
    from pyllama.generation.completion import Completion
    from pyllama.generation.result import Result
    from pyllama.generation.speculation import Drafter
    from pyllama.ownership import Mutex, Parcel, ThreadBound
    from pyllama.session import Session

_MODULES = {
    "Abort": "core.abort",
    "Adapter": "core.adapter",
    "Batch": "core.batch",
    "Completion": "generation.completion",
    "Context": "core.context",
    "Drafter": "generation.speculation",
    "Drawn": "core.step",
    "Engine": "engine.engine",
    "EngineStats": "engine.stats",
    "Feed": "core.step",
    "Memory": "core.memory",
    "Model": "core.model",
    "Mutex": "ownership",
    "Parcel": "ownership",
    "Performance": "core.context",
    "Result": "generation.result",
    "Sampler": "core.sampler",
    "Sampling": "core.sampling",
    "Session": "session",
    "SpecialTokens": "core.model",
    "State": "core.state",
    "ThreadBound": "ownership",
    "Token": "core.logprobs",
    "quantize": "core.quantize",
    "release_threads": "core.system",
    "system_info": "core.system",
}
_SUBPACKAGES = ("bindgen", "hub", "ownership", "raw", "stores", "testing")

__all__ = [
    "Abort",
    "AbortedError",
    "Adapter",
    "Batch",
    "BusyError",
    "ClosedError",
    "Completion",
    "Context",
    "ContextFullError",
    "Drafter",
    "Drawn",
    "Engine",
    "EngineStats",
    "Error",
    "Feed",
    "ForkError",
    "GrammarError",
    "Memory",
    "Model",
    "ModelLoadError",
    "MovedError",
    "Mutex",
    "NativeError",
    "OverloadedError",
    "OwnershipError",
    "Parcel",
    "Performance",
    "Result",
    "Sampler",
    "Sampling",
    "Session",
    "SpecialTokens",
    "State",
    "StateError",
    "ThreadBound",
    "Token",
    "WrongThreadError",
    "quantize",
    "release_threads",
    "system_info",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name in _SUBPACKAGES:
            return importlib.import_module(f"pyllama.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'pyllama' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"pyllama.{_MODULES[name]}"), name
        )
        return value

    def __dir__():
        return [*__all__, *_SUBPACKAGES]
