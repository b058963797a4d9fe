"""llama.cpp for Python: a generated binding under an ownership layer.

Names load on first use, so that `pyllama.bindgen` and `pyllama.ownership` need no native library.
"""

import importlib
from typing import TYPE_CHECKING

import pyllama._support.moved
import pyllama._support.system.fork  # noqa: F401  (makes fork() wait for a lazy import)
from pyllama import errors
from pyllama.errors import *  # noqa: F403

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
    from pyllama.core.model.model import Model as Model
    from pyllama.core.model.quantize import quantize as quantize
    from pyllama.core.model.vocabulary import SpecialTokens as SpecialTokens
    from pyllama.core.sampling.logprobs import Token as Token
    from pyllama.core.sampling.sampler import Sampler as Sampler
    from pyllama.core.sampling.sampling import Sampling as Sampling
    from pyllama.core.system import release_threads as release_threads
    from pyllama.core.system import system_info as system_info
    from pyllama.engine.engine import Engine as Engine
    from pyllama.engine.stats import EngineStats as EngineStats
    from pyllama.generation.completion import Completion as Completion
    from pyllama.generation.result import Result as Result
    from pyllama.generation.speculation.drafters import Drafter as Drafter
    from pyllama.ownership import Mutex as Mutex
    from pyllama.ownership import Parcel as Parcel
    from pyllama.ownership import ThreadBound as ThreadBound
    from pyllama.session.session import Session as Session

_MODULES = {
    "errors": [name for name in vars(errors) if name.endswith("Error")],
    "core.context.abort": ["Abort"],
    "core.context.batch": ["Batch"],
    "core.context.context": ["Context", "Performance"],
    "core.context.memory": ["Memory"],
    "core.context.state": ["State"],
    "core.context.step": ["Drawn", "Feed"],
    "core.model.adapter": ["Adapter"],
    "core.media.image": ["Image"],
    "core.model.model": ["Model"],
    "core.model.quantize": ["quantize"],
    "core.model.vocabulary": ["SpecialTokens"],
    "core.sampling.logprobs": ["Token"],
    "core.sampling.sampler": ["Sampler"],
    "core.sampling.sampling": ["Sampling"],
    "core.system": ["release_threads", "system_info"],
    "engine.engine": ["Engine"],
    "engine.stats": ["EngineStats"],
    "generation.completion": ["Completion"],
    "generation.result": ["Result"],
    "generation.drafting.drafters": ["Drafter"],
    "ownership": ["Mutex", "Parcel", "ThreadBound"],
    "session": ["Session"],
}
_SUBPACKAGES = (
    "bindgen",
    "chat",
    "checked",
    "hub",
    "ownership",
    "raw",
    "server",
    "stores",
    "testing",
)

if not TYPE_CHECKING:  # or a type checker would accept any name
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name):
        if name in _SUBPACKAGES:
            return importlib.import_module(f"pyllama.{name}")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"pyllama.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'pyllama' has no attribute {name!r}")

    def __dir__():
        return [*__all__, *_SUBPACKAGES]
