"""The settings that a context is really made with."""

import os
from typing import Any

import xxhash

from pyllama.core import params as parameters
from pyllama.core.machine import usable_cpus, usable_memory
from pyllama.core.model import Model
from pyllama.errors import NativeError
from pyllama.ownership.owner import fork_error
from pyllama.raw import build, lib

DEFAULT_CONTEXT_CAP = 4096
_EMBEDDING_SEQUENCES = 32
_CACHE_PADDING = 256
_ALWAYS_FITS = 64 << 20


def resolve(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    values = parameters.checked("Context", given, parameters.CONTEXT, "adapters", "parallel_gpu")
    model._require_tokenizer()
    if model._vocab_only:
        raise ValueError("a model loaded with vocab_only=True has no weights to run")
    if model._pid != os.getpid() and model._with_native(lambda native: native.on_gpu):
        raise fork_error("Model on a GPU")

    trained = model.n_ctx_train or DEFAULT_CONTEXT_CAP
    n_ctx = values.get("n_ctx", min(trained, DEFAULT_CONTEXT_CAP))
    n_ctx = n_ctx or min(trained, parameters.MAX_CONTEXT)
    # Padded here, not by llama.cpp, which would first cap the batch size by the unpadded one.
    values["n_ctx"] = -(-n_ctx // _CACHE_PADDING) * _CACHE_PADDING
    values.setdefault("n_seq_max", 1)
    values.setdefault("kv_unified", True)
    if "n_threads" not in values:
        values["n_threads"] = min(usable_cpus(), parameters.MAX_THREADS)
    values.setdefault("n_threads_batch", values["n_threads"])

    if values.get("embeddings"):
        _resolve_embeddings(model, values)
    elif "pooling" in values:
        raise ValueError("pooling is for a context made with embeddings=True")
    elif model._setting("attention.causal") == "false":
        values["pooling"] = lib.LLAMA_POOLING_TYPE_NONE
    if model._with_native(lambda native: lib.llama_model_has_encoder(native.raw)):
        if values["n_seq_max"] > 1 and not values.get("embeddings"):
            raise ValueError("an encoder-decoder model has one sequence; leave n_seq_max at 1")
        values["n_seq_max"] = 1
        values["kv_unified"] = False  # the same for one sequence, and T5 asserts on a unified one

    defaults = lib.llama_context_default_params()
    for name in ("n_batch", "n_ubatch"):  # llama.cpp aborts on a batch smaller than n_seq_max
        values[name] = max(values.get(name, getattr(defaults, name)), values["n_seq_max"])
    _check_cache_fits(model, values)
    return values | {"no_perf": False}


def _check_cache_fits(model: Model, values: dict[str, Any]) -> None:
    """The allocation could succeed, and the kernel then kill the process as llama.cpp fills it."""
    heads, shared = (
        model._setting("attention.head_count"),
        model._setting("attention.head_count_kv"),
    )
    unusual = model.is_recurrent or model.sliding_window or model._setting("attention.kv_lora_rank")
    uncached = model._setting("attention.causal") == "false"
    if not heads or not shared or unusual or uncached or model._with_native(lambda it: it.on_gpu):
        return  # no size can be told from the metadata
    cells = values["n_ctx"]
    if not values["kv_unified"]:
        cells = max(cells, values["n_seq_max"] * _CACHE_PADDING)
    size = 0
    for length, kind in (("attention.key_length", "type_k"), ("attention.value_length", "type_v")):
        width = int(model._setting(length) or model.n_embd // max(int(heads), 1)) * int(shared)
        element = values.get(kind, lib.GGML_TYPE_F16)
        layer = cells * width * lib.ggml_type_size(element) // lib.ggml_blck_size(element)
        size += layer * model.n_layer
    if size > _ALWAYS_FITS and size > (memory := usable_memory()):
        raise NativeError(
            f"cannot create a context: a cache of {cells} cells takes {size >> 20} MB, and this "
            f"process may use {memory >> 20} MB of memory; lower n_ctx, or set type_k and type_v"
        )


def _resolve_embeddings(model: Model, values: dict[str, Any]) -> None:
    trained_pooling = int(model._setting("pooling_type") or 0)
    if trained_pooling == lib.LLAMA_POOLING_TYPE_RANK and "pooling" not in values:
        raise ValueError("this model ranks texts, which only the raw API offers")
    values.setdefault("pooling", max(trained_pooling, 0) or lib.LLAMA_POOLING_TYPE_MEAN)
    # A text is pooled rightly only if it lies in one micro-batch.
    longest = values.get("n_ubatch", values.get("n_batch", values["n_ctx"]))
    values["n_batch"] = values["n_ubatch"] = min(longest, parameters.MAX_BATCH)
    values["kv_unified"] = True
    if not model.is_recurrent:
        values["n_seq_max"] = max(values["n_seq_max"], _EMBEDDING_SEQUENCES)


def cache_layout(model: Model, values: dict[str, Any]) -> bytes:
    """A digest of all that, beside the weights, decides the bytes cached for given tokens."""
    # LongRoPE models switch their frequencies by the length that a sequence may reach.
    original = model._setting("rope.scaling.original_context_length")
    per_sequence = values["n_ctx"] // (1 if values["kv_unified"] else values["n_seq_max"])
    extended = original is not None and per_sequence > int(original)
    settings = [values.get(name) for name in parameters.CACHE_LAYOUT]
    return xxhash.xxh3_128_digest(repr([build.identity, extended, settings]).encode())
