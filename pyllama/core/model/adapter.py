"""LoRA adapters, and the `adapters` argument, which takes control vectors as well."""

import struct
from collections.abc import Generator, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from pyllama._support.block import block
from pyllama._support.checks import instance, number
from pyllama._support.no_effect import warn_no_effect
from pyllama.core.loans import lend
from pyllama.core.model.control_vector import ControlVector, Directions, weighted_sum
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.core.model.footprint import check_file_fits
from pyllama.core.model.gguf_file import PathLike, open_gguf
from pyllama.core.model.model import Model, free_native, native_model
from pyllama.core.model.native import NativeModel
from pyllama.ownership import SharedHandle, reads
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_adapter_lora_p


class NativeAdapter:
    fingerprint: Fingerprint

    def __init__(self, raw: llama_adapter_lora_p, model: NativeModel) -> None:
        self.raw, self.model = raw, model
        self.free = partial(lib.pyllama_adapter_free, raw)


class Adapter(SharedHandle[NativeAdapter]):
    """A LoRA adapter for one model. Any number of contexts, on any threads, may apply it."""

    def __init__(self, model: Model, path: PathLike) -> None:
        with instance("model", model, Model).share() as model, open_gguf(path) as file:
            base = native_model(model)
            if base.vocab_only:
                raise ValueError("a model loaded with vocab_only=True has no weights to adapt")
            check_file_fits(file, base.on_gpu)
            native = NativeAdapter(lib.pyllama_adapter_load(base.pointer, file.names[0]), base)
            super().__init__(native, free_native, depends_on=[model])
            try:
                native.fingerprint = file.fingerprint()
                file.check_unchanged()
                if lib.llama_adapter_get_alora_n_invocation_tokens(native.raw):
                    raise ValueError(
                        f"{path} is an activated LoRA, which only the raw API can apply"
                    )
            except BaseException:
                self.close()
                raise

    @block
    def pointer(self) -> Generator[llama_adapter_lora_p, None, None]:
        """Borrow the raw pointer. It stays valid until the block ends."""
        with super().pointer() as native, self.share() as own, lend(own, native.raw) as pointer:
            yield pointer


AnyAdapter: TypeAlias = Adapter | ControlVector
Adapters: TypeAlias = (
    Mapping[Adapter, float]
    | Mapping[ControlVector, float]
    | Mapping[AnyAdapter, float]
    | Iterable[AnyAdapter]
)


@reads
def native_adapter(_: AnyAdapter, native: NativeAdapter | Directions) -> NativeAdapter | Directions:
    """The caller must keep a handle on the adapter open for as long as it uses the pointer."""
    return native


def shared_with_scales(adapters: Adapters, model: NativeModel) -> list[tuple[AnyAdapter, float]]:
    """Check an `adapters` argument, and give a new handle on each adapter, with its scale.

    The new handles keep the adapters alive if the user closes the ones that were passed. An adapter
    with a scale of 0 is left out.
    """
    if not isinstance(adapters, Iterable):
        raise TypeError("adapters must be a list of Adapter, or a dict from Adapter to its scale")
    scales: Mapping[Any, float]
    if isinstance(adapters, Mapping):
        scales = adapters
    else:
        listed = list(adapters)
        scales = dict.fromkeys(listed, 1.0)
        if len(scales) < len(listed):
            warn_no_effect("listing an adapter twice", "here: give it a scale, as in {adapter: 2}")
    for adapter, scale in scales.items():
        number("an adapter's scale", scale, -1e3, 1e3)
        if not isinstance(adapter, Adapter | ControlVector):
            kind = type(adapter).__name__
            raise TypeError(f"each adapter must be an Adapter or a ControlVector, not {kind}")
        if native_adapter(adapter).model is not model:
            raise ValueError("this adapter was loaded for another model; load it for this one")
    if len(set(map(native_adapter, scales))) < len(scales):
        raise ValueError("an adapter is given twice; give it once, with the sum of its scales")
    return [(adapter.share(), float(scale)) for adapter, scale in scales.items() if scale]


def native_arguments(
    adapters: Iterable[tuple[AnyAdapter, float]],
) -> tuple[Any, Any, int, Any, int]:
    """For `pyllama_context_set_adapters`: the LoRAs with their scales, and one control vector."""
    loaded = [(native_adapter(adapter), scale) for adapter, scale in adapters]
    loras = {each.raw: scale for each, scale in loaded if isinstance(each, NativeAdapter)}
    rows = weighted_sum((each, scale) for each, scale in loaded if isinstance(each, Directions))
    return [*loras], [*loras.values()], len(loras), ffi.from_buffer("float[]", rows), rows.size


def fingerprint_with(
    model: NativeModel, adapters: Iterable[tuple[AnyAdapter, float]]
) -> Fingerprint:
    """The fingerprint of the model with these adapters at these scales, in whatever order."""
    parts = [
        (native_adapter(each).fingerprint, struct.pack("<f", scale)) for each, scale in adapters
    ]
    return model.fingerprint.followed_by(
        b"".join(sorted(fingerprint.whole + scale for fingerprint, scale in parts)),
        b"".join(sorted(fingerprint.sampled + scale for fingerprint, scale in parts)),
    )


class AdapterSet:
    """Adapters with their scales, kept alive. Equal sets have the same `fingerprint`."""

    def __init__(self, model: Model, adapters: Adapters) -> None:
        base = native_model(model)
        self.scales = dict(shared_with_scales(adapters, base))
        self.fingerprint, self.sampled_fingerprint = fingerprint_with(base, self.scales.items())

    def close(self) -> None:
        for adapter in self.scales:
            adapter.close()
