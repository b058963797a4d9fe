"""Control vectors: directions that are added to the layers' outputs, to steer a model."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from pyllama._support.checks import float_rows, instance
from pyllama._support.no_effect import warn_no_effect
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.core.model.gguf_file import PathLike, open_gguf
from pyllama.core.model.model import Model, native_model
from pyllama.core.model.native import NativeModel
from pyllama.errors import ModelLoadError
from pyllama.ownership import SharedHandle
from pyllama.raw import ffi, lib

_DTYPES = {lib.GGML_TYPE_F32: np.float32, lib.GGML_TYPE_F16: np.float16}
# llama.cpp's graphs for these leave a control vector out, and nothing in its API says so. With an
# encoder, it adds the decoder's directions to the encoder's layers as well.
_NOT_STEERED = {"plamo2", "hy_v4", "inkling2", "inkling2_loop", "metis16"}
_DIRECTION = re.compile(rb"direction\.(\d+)")


@dataclass(frozen=True, eq=False)
class Directions:
    model: NativeModel
    rows: npt.NDArray[np.float32]
    """As llama.cpp takes them: from layer 1 on."""
    fingerprint: Fingerprint


class ControlVector(SharedHandle[Directions]):
    """A direction to add to each layer's output. It goes wherever an `Adapter` does.

    `source` is a GGUF file, or an array `[n_layer, n_embd]` with a row for each layer. llama.cpp
    cannot steer layer 0, so that row should be zeros.
    """

    def __init__(self, model: Model, source: PathLike | npt.ArrayLike) -> None:
        with instance("model", model, Model).share() as model:
            base, shape = native_model(model), (model.n_layer, model.n_embd)
            if base.vocab_only or not base.causal:
                raise ValueError("only a model that generates text, with its weights, is steered")
            if base.has_encoder or base.architecture in _NOT_STEERED:
                raise ValueError(f"llama.cpp cannot steer {base.architecture}; use an Adapter")
            is_path = isinstance(source, str | os.PathLike)
            rows = float_rows("a control vector", _read(source, *shape) if is_path else source)
            if rows.shape != shape:
                raise ValueError(
                    f"a control vector for this model has the shape {shape}, which is n_layer and "
                    f"n_embd, and not {rows.shape}; leave zeros for a layer that is not steered"
                )
            if rows[0].any():
                warn_no_effect("a control vector's row 0", "here: llama.cpp cannot steer layer 0")
            rows.flags.writeable = False
            digest = xxhash.xxh3_128_digest(b"control vector" + rows[1:].tobytes())
            directions = Directions(base, rows[1:], Fingerprint(digest, digest))
            super().__init__(directions, lambda _: None, depends_on=[model])


def weighted_sum(vectors: Iterable[tuple[Directions, float]]) -> npt.NDArray[np.float32]:
    """llama.cpp applies one vector. With none to add up, the result is empty."""
    # Sorted, so that the rounding is the same wherever the fingerprint is.
    ordered = sorted(vectors, key=lambda pair: (pair[0].fingerprint, pair[1]))
    scaled = [directions.rows * np.float32(scale) for directions, scale in ordered]
    return np.sum(scaled, axis=0, dtype=np.float32) if scaled else np.empty(0, np.float32)


def _read(path: Any, n_layer: int, n_embd: int) -> npt.NDArray[np.float32]:
    """The file has a tensor `direction.N` for each layer N that it steers."""
    rows = np.zeros((n_layer + 1, n_embd), np.float32)
    with open_gguf(path) as file:
        refusal = f"cannot load {file.path}"
        if not (header := file.header()) or not (count := lib.gguf_get_n_tensors(header)):
            raise ModelLoadError(f"{refusal}: it is damaged, or has no directions")
        for index in range(count):
            name = ffi.string(lib.gguf_get_tensor_name(header, index))
            if not (match := _DIRECTION.fullmatch(name)):
                raise ModelLoadError(
                    f"{refusal}: it is not a control vector, since it has the tensor {name!r}; "
                    "load a LoRA as an Adapter"
                )
            if not (dtype := _DTYPES.get(lib.gguf_get_tensor_type(header, index))):
                raise ModelLoadError(f"{refusal}: {name!r} is not in F32 or F16; convert it")
            width = lib.gguf_get_tensor_size(header, index) // np.dtype(dtype).itemsize
            if (layer := int(match[1])) > n_layer or width != n_embd:
                raise ModelLoadError(
                    f"{refusal}: it has {width} numbers for layer {layer}, and this model has "
                    f"{n_layer} layers of {n_embd}; use a vector that was made for it"
                )
            start = lib.gguf_get_data_offset(header) + lib.gguf_get_tensor_offset(header, index)
            if len(row := np.fromfile(file.names[0], dtype, width, offset=start)) < width:
                raise ModelLoadError(f"{refusal}: it is cut off; download it again")
            rows[layer] += row
        file.check_unchanged()
    if rows[n_layer].any():  # llama.cpp's own programs take such a file too
        warn_no_effect(f"direction.{n_layer}", f"here: the last layer is {n_layer - 1}")
    return rows[:n_layer]
