"""The bytes that a context's cache takes, known before it is made.

llama.cpp fills the whole cache at once. So an allocation that is too large can succeed, and the
kernel then kill the process.
"""

import contextlib
from typing import Any

from pyllama._support.system.machine import usable_memory
from pyllama.core import params as parameters
from pyllama.core.model.gguf_file import open_gguf
from pyllama.core.model.native import NativeModel
from pyllama.core.model.overrides import native_overrides
from pyllama.errors import ModelLoadError, NativeError
from pyllama.raw import lib

CACHE_PADDING = 256
_ALWAYS_FITS = 64 << 20
_ESTIMATE_MARGIN = 4  # for layers that are wider than the metadata says
_STATE_PER_WIDTH = 1024 * 4  # bytes of a recurrent layer, generously, for each unit of n_embd


def check_cache_fits(model: NativeModel, values: dict[str, Any]) -> None:
    if model.on_gpu or not model.causal:
        return
    estimate = _attention_estimate(model, values) + _recurrent_estimate(model, values)
    if estimate <= _ALWAYS_FITS or estimate * _ESTIMATE_MARGIN <= (memory := usable_memory()):
        return  # a dry run reads the vocabulary again, which is too slow for every context
    size = measured_size(model, values)
    if size is None and _is_plain(model):
        size = estimate
    if size is not None and size > memory:
        lower = "n_ctx or n_seq_max" if model.is_recurrent or not values["kv_unified"] else "n_ctx"
        raise NativeError(
            f"cannot create a context: a cache of {_cells(values)} cells takes {size >> 20} MB, "
            f"and this process may use {memory >> 20} MB of memory; lower {lower}"
        )


def measured_size(model: NativeModel, values: dict[str, Any]) -> int | None:
    """By a dry run. None if this llama.cpp has none, or the model's file is gone or changed."""
    loading = parameters.fill(lib.llama_model_default_params(), {"use_mmap": False})
    loading.kv_overrides = _entries = native_overrides(model.overrides)
    settings = parameters.fill(lib.llama_context_default_params(), values)
    with contextlib.suppress(OSError, ModelLoadError), open_gguf(model.absolute_path) as file:
        if file.identity == model.file_identity:
            size: int = lib.pyllama_cache_size(file.names[0], loading, settings)
            return size if size >= 0 else None
    return None


def _is_plain(model: NativeModel) -> bool:
    """Whether the estimate is exact."""
    unusual = model.is_recurrent or model.sliding_window or model.setting("attention.kv_lora_rank")
    heads = model.setting("attention.head_count") and model.setting("attention.head_count_kv")
    return bool(heads) and not unusual


def _cells(values: dict[str, Any]) -> int:
    least = 0 if values["kv_unified"] else values["n_seq_max"] * CACHE_PADDING
    return int(max(values["n_ctx"], least))


def _attention_estimate(model: NativeModel, values: dict[str, Any]) -> int:
    """As if every layer kept keys and values for every cell."""
    n_embd = lib.llama_model_n_embd(model.raw)
    heads = max(int(model.setting("attention.head_count") or 1), 1)
    shared = int(model.setting("attention.head_count_kv") or heads)
    size = 0
    for length, kind in (("attention.key_length", "type_k"), ("attention.value_length", "type_v")):
        width = int(model.setting(length) or n_embd // heads) * shared
        if not model.setting("attention.head_count"):  # it differs by layer
            width = max(width, n_embd)
        element = values.get(kind, lib.GGML_TYPE_F16)
        size += _cells(values) * width * lib.ggml_type_size(element) // lib.ggml_blck_size(element)
    return size * lib.llama_model_n_layer(model.raw)


def _recurrent_estimate(model: NativeModel, values: dict[str, Any]) -> int:
    if not model.is_recurrent:
        return 0
    widths = lib.llama_model_n_embd(model.raw) * lib.llama_model_n_layer(model.raw)
    return int(values["n_seq_max"] * widths * _STATE_PER_WIDTH)
