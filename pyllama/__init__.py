"""llama.cpp for Python: a generated binding under an ownership layer.

Names load on first use, so that `pyllama.bindgen` and `pyllama.ownership` need no native library.
"""

import importlib
from typing import TYPE_CHECKING

import pyllama._support.system.fork  # noqa: F401  (makes fork() wait for a lazy import)
from pyllama import errors
from pyllama._support.lazy import lazy_names
from pyllama.errors import *  # noqa: F403

# Type checkers and editors cannot run `__getattr__`, so they read these imports. A test holds the
# imports and `_MODULES` to the same names and modules.
if TYPE_CHECKING:
    from pyllama.core.context.abort import Abort as Abort
    from pyllama.core.context.batch import Batch as Batch
    from pyllama.core.context.context import Context as Context
    from pyllama.core.context.context import Performance as Performance
    from pyllama.core.context.memory import Memory as Memory
    from pyllama.core.context.state import State as State
    from pyllama.core.context.step import Drawn as Drawn
    from pyllama.core.context.step import Feed as Feed
    from pyllama.core.media.image import Image as Image
    from pyllama.core.model.adapter import Adapter as Adapter
    from pyllama.core.model.control_vector import ControlVector as ControlVector
    from pyllama.core.model.model import Model as Model
    from pyllama.core.model.quantize import quantize as quantize
    from pyllama.core.model.vocabulary import SpecialTokens as SpecialTokens
    from pyllama.core.sampling.logprobs import Token as Token
    from pyllama.core.sampling.sampler import Sampler as Sampler
    from pyllama.core.sampling.sampling import Sampling as Sampling
    from pyllama.core.system import release_threads as release_threads
    from pyllama.core.system import system_info as system_info
    from pyllama.embedder.embedder import Embedder as Embedder
    from pyllama.engine.engine import Engine as Engine
    from pyllama.engine.stats import EngineStats as EngineStats
    from pyllama.generation.completion import Completion as Completion
    from pyllama.generation.result import Result as Result
    from pyllama.generation.speculation.draft_function import Drafter as Drafter
    from pyllama.ownership import Mutex as Mutex
    from pyllama.ownership import Parcel as Parcel
    from pyllama.ownership import ThreadBound as ThreadBound
    from pyllama.session.session import Session as Session

_MODULES = {
    "Abort": "core.context.abort",
    "Adapter": "core.model.adapter",
    "Batch": "core.context.batch",
    "Completion": "generation.completion",
    "Context": "core.context.context",
    "ControlVector": "core.model.control_vector",
    "Drafter": "generation.speculation.draft_function",
    "Drawn": "core.context.step",
    "Embedder": "embedder.embedder",
    "Engine": "engine.engine",
    "EngineStats": "engine.stats",
    "Feed": "core.context.step",
    "Image": "core.media.image",
    "Memory": "core.context.memory",
    "Model": "core.model.model",
    "Mutex": "ownership",
    "Parcel": "ownership",
    "Performance": "core.context.context",
    "Result": "generation.result",
    "Sampler": "core.sampling.sampler",
    "Sampling": "core.sampling.sampling",
    "Session": "session.session",
    "SpecialTokens": "core.model.vocabulary",
    "State": "core.context.state",
    "ThreadBound": "ownership",
    "Token": "core.sampling.logprobs",
    "quantize": "core.model.quantize",
    "release_threads": "core.system",
    "system_info": "core.system",
}
_PACKAGES = (
    "bindgen",
    "chat",
    "checked",
    "hub",
    "llama_cpp",
    "ownership",
    "raw",
    "server",
    "stores",
    "testing",
)

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name
    __all__ = sorted([*_MODULES, *(name for name in vars(errors) if name.endswith("Error"))])
    _load = lazy_names(__name__, _MODULES)

    def __getattr__(name):
        return importlib.import_module(f"pyllama.{name}") if name in _PACKAGES else _load(name)

    def __dir__():
        return [*__all__, *_PACKAGES]
