"""LoRA adapters."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from pyllama._checks import instance, number
from pyllama.core.gguf_file import GgufFile, PathLike
from pyllama.core.model import Model
from pyllama.ownership import SharedHandle, reads
from pyllama.raw import lib


class Adapter(SharedHandle[Any]):
    """A LoRA adapter for one model. Any number of contexts, on any threads, may apply it."""

    def __init__(self, model: Model, path: PathLike) -> None:
        with instance("model", model, Model).share() as model:
            self._file = GgufFile(path)
            self._vocabulary = model._vocabulary  # one per loaded model, so it identifies ours
            name = os.fsencode(self._file.path)
            if model._vocab_only:
                raise ValueError("a model loaded with vocab_only=True has no weights to adapt")
            native = model._with_native(lambda parent: lib.pyllama_adapter_load(parent, name))
            super().__init__(native, lib.pyllama_adapter_free, depends_on=[model])
        if lib.llama_adapter_get_alora_n_invocation_tokens(native):
            self.close()
            raise ValueError(f"{path} is an activated LoRA, which only the raw API can apply")

    @reads
    def _native(self, native: Any) -> Any:
        """For a caller that holds its own handle for as long as it uses the pointer."""
        return native


Adapters: TypeAlias = Mapping[Adapter, float] | Iterable[Adapter]


def scaled(adapters: Adapters, model: Model) -> list[tuple[Adapter, float]]:
    """Handles of our own on the adapters, so that closing the caller's cannot free them."""
    if not isinstance(adapters, Iterable):
        raise TypeError("adapters must be a list of Adapter, or a dict from Adapter to its scale")
    scales = adapters if isinstance(adapters, Mapping) else dict.fromkeys(adapters, 1.0)
    for adapter, scale in scales.items():
        number("an adapter's scale", scale, -1e3, 1e3)
        if instance("each adapter", adapter, Adapter)._vocabulary is not model._vocabulary:
            raise ValueError("this adapter was loaded for another model; load it for this one")
    if len({adapter._file for adapter in scales}) < len(scales):
        raise ValueError("an adapter is given twice; give it once, with the sum of its scales")
    return [(adapter.share(), float(scale)) for adapter, scale in scales.items() if scale]
