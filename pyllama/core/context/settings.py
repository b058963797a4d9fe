"""The settings that a context is really made with."""

from typing import Any

import xxhash

from pyllama._support.system.machine import usable_cpus
from pyllama.core import params as parameters
from pyllama.core.context.footprint import CACHE_PADDING
from pyllama.core.context.no_effect import check_context
from pyllama.core.model.native import NativeModel, check_gpu_is_usable
from pyllama.raw import build, lib

DEFAULT_CONTEXT_CAP = 4096
_EMBEDDING_CAP = 8192
_EMBEDDING_SEQUENCES = 32
_EMBEDDING_PART = 512


def context_size(n_ctx: int | None, n_ctx_train: int) -> int:
    trained = n_ctx_train or DEFAULT_CONTEXT_CAP
    if n_ctx is None:
        n_ctx = min(trained, DEFAULT_CONTEXT_CAP)
    n_ctx = parameters.CONTEXT["n_ctx"]("n_ctx", n_ctx) or min(trained, parameters.MAX_CONTEXT)
    # Padded here, not by llama.cpp, which would first cap the batch size by the unpadded one.
    return int(-(-n_ctx // CACHE_PADDING) * CACHE_PADDING)


def resolve(model: NativeModel, given: dict[str, Any]) -> dict[str, Any]:
    values = parameters.checked("Context", given, parameters.CONTEXT, "adapters", "parallel_gpu")
    model.require_tokenizer()
    if model.vocab_only:
        raise ValueError("a model loaded with vocab_only=True has no weights to run")
    check_gpu_is_usable()

    values.setdefault("n_seq_max", 1)
    asked = dict(values)
    values["n_ctx"] = context_size(values.get("n_ctx"), model.n_ctx_train)
    values.setdefault("kv_unified", True)
    if "n_threads" not in values:
        values["n_threads"] = min(usable_cpus(), parameters.MAX_THREADS)
    values.setdefault("n_threads_batch", values["n_threads"])

    if values.get("embeddings"):
        _resolve_embeddings(model, values, "n_ctx" in asked)
    elif "pooling" in values:
        raise ValueError("pooling is for a context made with embeddings=True")
    elif not model.causal:
        values["pooling"] = lib.LLAMA_POOLING_TYPE_NONE
    if model.has_encoder:
        if values["n_seq_max"] > 1 and not values.get("embeddings"):
            raise ValueError(
                "an encoder-decoder model has one sequence, so no Engine can batch it; "
                "use a Session, or a Context with n_seq_max=1"
            )
        if not values.keys() & {"n_batch", "n_ubatch"}:  # its input lies in one micro-batch
            values["n_ubatch"] = min(values["n_ctx"], parameters.MAX_BATCH)
        values["n_seq_max"] = 1
        values["kv_unified"] = False  # the same for one sequence, and T5 asserts on a unified one

    if values.get("rope_freq_scale", 1) != 1 and model.setting("rope.scaling.type") == "none":
        values.setdefault("rope_scaling_type", lib.LLAMA_ROPE_SCALING_TYPE_LINEAR)

    defaults = lib.llama_context_default_params()
    values.setdefault("n_batch", max(defaults.n_batch, values.get("n_ubatch", 0)))
    for name in ("n_batch", "n_ubatch"):  # llama.cpp aborts on a batch smaller than n_seq_max
        values[name] = max(values.get(name, getattr(defaults, name)), values["n_seq_max"])
    check_context(model, asked, values)
    return values | {"no_perf": False}


def pools_last_token(model: NativeModel, values: dict[str, Any]) -> bool:
    """Whether it is a decoder whose last token stands for a text, which can then come in parts."""
    last = values.get("pooling") in (lib.LLAMA_POOLING_TYPE_LAST, lib.LLAMA_POOLING_TYPE_RANK)
    return last and model.causal and not model.has_encoder


def _resolve_embeddings(model: NativeModel, values: dict[str, Any], sized: bool) -> None:
    trained_pooling = int(model.setting("pooling_type") or 0)
    ranks = trained_pooling == lib.LLAMA_POOLING_TYPE_RANK
    if (ranks or (trained_pooling <= 0 and model.classifies)) and "pooling" not in values:
        raise ValueError(
            "this model has a classification head: it ranks texts, as a cross-encoder does, and "
            'its embeddings mean nothing; pass pooling="rank" and call rank(), or use an embedder'
        )
    if values.get("pooling") == lib.LLAMA_POOLING_TYPE_RANK and not model.classifies:
        raise ValueError(
            'pooling="rank" needs a reranker, and this model has no classification head; '
            "to compare texts with it, use embed()"
        )
    values.setdefault("pooling", max(trained_pooling, 0) or lib.LLAMA_POOLING_TYPE_MEAN)
    in_parts = pools_last_token(model, values)
    if not sized and (in_parts or not model.causal) and model.n_ctx_train:
        values["n_ctx"] = context_size(min(model.n_ctx_train, _EMBEDDING_CAP), model.n_ctx_train)
    # Any other text is pooled rightly only if it lies in one micro-batch.
    default = min(_EMBEDDING_PART, values["n_ctx"]) if in_parts else values["n_ctx"]
    longest = values.get("n_ubatch", values.get("n_batch", default))
    values["n_batch"] = values["n_ubatch"] = min(longest, parameters.MAX_BATCH)
    values["kv_unified"] = True
    if values["n_seq_max"] == 1 and not model.is_recurrent:
        values["n_seq_max"] = _EMBEDDING_SEQUENCES


def cache_layout(model: NativeModel, values: dict[str, Any]) -> bytes:
    """A digest of all that, beside the weights, decides the bytes cached for given tokens."""
    # LongRoPE models switch their frequencies by the length that a sequence may reach.
    original = model.setting("rope.scaling.original_context_length")
    per_sequence = values["n_ctx"] // (1 if values["kv_unified"] else values["n_seq_max"])
    extended = original is not None and per_sequence > int(original)
    settings = [values.get(name) for name in parameters.CacheParams.__annotations__]
    return xxhash.xxh3_128_digest(repr([build.identity, extended, settings]).encode())
