"""From the settings that a caller gives to those that a context is made with.

`resolve` checks the given settings and fills in the defaults. It also changes the values that
llama.cpp would abort on or compute wrongly with, and warns when that overrides the caller. For
example, `Context(model, n_ctx=300, n_seq_max=4, n_batch=2)` is made with `n_ctx=512` (a multiple
of 256) and `n_batch=4` (a token for each sequence), and warns that `n_batch` has no effect.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from pyllama._support.no_effect import warn_no_effect
from pyllama._support.system.machine import usable_cpus
from pyllama.core import params as parameters
from pyllama.core.context.footprint import CACHE_PADDING
from pyllama.core.model.native import NativeModel, check_gpu_is_usable
from pyllama.raw import build, lib

DEFAULT_CONTEXT = 4096
_EMBEDDING_CONTEXT_CAP = 8192
_EMBEDDING_SEQUENCES = 32
_EMBEDDING_MICRO_BATCH = 512  # for a model that can read a text in several micro-batches


def context_size(n_ctx: int | None, n_ctx_train: int) -> int:
    """The number of cells for a caller's `n_ctx`: None is the default, and 0 the trained length."""
    trained = n_ctx_train or DEFAULT_CONTEXT
    if n_ctx is None:
        n_ctx = min(trained, DEFAULT_CONTEXT)
    n_ctx = parameters.CONTEXT["n_ctx"]("n_ctx", n_ctx) or min(trained, parameters.MAX_CONTEXT)
    # llama.cpp would round up too, but only after it has capped n_batch by the smaller number.
    return int(-(-n_ctx // CACHE_PADDING) * CACHE_PADDING)


def resolve(model: NativeModel, given: dict[str, Any]) -> dict[str, Any]:
    """The settings to make a context with, as llama.cpp takes them."""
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
        _resolve_pooling(model, values)
        _resolve_embedding_sizes(model, values, n_ctx_was_given="n_ctx" in asked)
    elif "pooling" in values:
        raise ValueError("pooling is for a context made with embeddings=True")
    elif not model.causal:
        values["pooling"] = lib.LLAMA_POOLING_TYPE_NONE
    if model.has_encoder:
        _resolve_encoder_decoder(values)

    # llama.cpp would ignore the caller's scale if the model's file says that RoPE is not scaled.
    if values.get("rope_freq_scale", 1) != 1 and model.setting("rope.scaling.type") == "none":
        values.setdefault("rope_scaling_type", lib.LLAMA_ROPE_SCALING_TYPE_LINEAR)

    if model.projector:
        values.setdefault("n_ubatch", model.projector.micro_batch)
    defaults = lib.llama_context_default_params()
    values.setdefault("n_batch", max(defaults.n_batch, values.get("n_ubatch", 0)))
    for name in ("n_batch", "n_ubatch"):  # llama.cpp aborts on a batch smaller than n_seq_max
        values[name] = max(values.get(name, getattr(defaults, name)), values["n_seq_max"])

    for name, reason in (*_overridden(asked, values), *_not_for_this_model(model, asked)):
        warn_no_effect(name, f"here: {reason}")
    return values | {"no_perf": False}


def pools_last_token(model: NativeModel, values: dict[str, Any]) -> bool:
    """Whether the model is a decoder whose last token's embedding stands for the whole text.

    Such a model can read a text in several micro-batches, because the earlier ones are cached.
    """
    last = values.get("pooling") in (lib.LLAMA_POOLING_TYPE_LAST, lib.LLAMA_POOLING_TYPE_RANK)
    return last and model.causal and not model.has_encoder


def is_reranker(model: NativeModel) -> bool:
    pooling = _trained_pooling(model)
    return pooling == lib.LLAMA_POOLING_TYPE_RANK or (not pooling and model.classifies)


def _trained_pooling(model: NativeModel) -> int:
    """0 if the model's file says "none", or leaves it unspecified."""
    return max(int(model.setting("pooling_type") or 0), 0)


def _resolve_pooling(model: NativeModel, values: dict[str, Any]) -> None:
    if is_reranker(model) and "pooling" not in values:
        raise ValueError(
            "this model has a classification head: it ranks texts, as a cross-encoder does, and "
            'its embeddings mean nothing; pass pooling="rank" and call rank(), or use an embedder'
        )
    if values.get("pooling") == lib.LLAMA_POOLING_TYPE_RANK and not model.classifies:
        raise ValueError(
            'pooling="rank" needs a reranker, and this model has no classification head; '
            "to compare texts with it, use embed()"
        )
    values.setdefault("pooling", _trained_pooling(model) or lib.LLAMA_POOLING_TYPE_MEAN)


def _resolve_embedding_sizes(
    model: NativeModel, values: dict[str, Any], n_ctx_was_given: bool
) -> None:
    reads_in_parts = pools_last_token(model, values)
    if not n_ctx_was_given and (reads_in_parts or not model.causal) and model.n_ctx_train:
        longest_text = min(model.n_ctx_train, _EMBEDDING_CONTEXT_CAP)
        values["n_ctx"] = context_size(longest_text, model.n_ctx_train)
    # llama.cpp pools each micro-batch by itself. So unless only the last token counts, a whole
    # text must fit in one micro-batch.
    default = min(_EMBEDDING_MICRO_BATCH, values["n_ctx"]) if reads_in_parts else values["n_ctx"]
    micro_batch = values.get("n_ubatch", values.get("n_batch", default))
    values["n_batch"] = values["n_ubatch"] = min(micro_batch, parameters.MAX_BATCH)
    values["kv_unified"] = True
    if values["n_seq_max"] == 1 and not model.is_recurrent:
        values["n_seq_max"] = _EMBEDDING_SEQUENCES
    if values.get("pooling") == lib.LLAMA_POOLING_TYPE_MEAN:
        # llama.cpp cannot lay mean pooling out unless the sequences divide a micro-batch evenly.
        size, wanted = min(values["n_ubatch"], values["n_ctx"]), values["n_seq_max"]
        divisors = [n for n in range(1, parameters.MAX_SEQUENCES + 1) if size % n == 0]
        if size > wanted:  # Otherwise the micro-batch is raised to the number of sequences.
            values["n_seq_max"] = next((n for n in divisors if n >= wanted), divisors[-1])


def _resolve_encoder_decoder(values: dict[str, Any]) -> None:
    if values["n_seq_max"] > 1 and not values.get("embeddings"):
        raise ValueError(
            "an encoder-decoder model has one sequence, so no Engine can batch it; "
            "use a Session, or a Context with n_seq_max=1"
        )
    if not values.keys() & {"n_batch", "n_ubatch"}:  # the encoder's input is one micro-batch
        values["n_ubatch"] = min(values["n_ctx"], parameters.MAX_BATCH)
    values["n_seq_max"] = 1
    # For one sequence the two kinds of cache are the same, but T5 asserts on a unified cache.
    values["kv_unified"] = False


def _overridden(asked: dict[str, Any], used: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each of the caller's settings that the context is made without, and the reason."""
    for name in ("n_batch", "n_ubatch"):
        if asked.get(name, used[name]) < used[name] == used["n_seq_max"]:
            yield name, f"it is raised to {used[name]}, the number of sequences"
        elif asked.get(name, used[name]) != used[name]:
            yield name, "a context for embeddings goes by n_ubatch"
    if asked.get("n_ubatch", 0) > used["n_batch"]:
        yield "n_ubatch", f"it is lowered to n_batch, which is {used['n_batch']}"
    if asked["n_seq_max"] > used["n_seq_max"]:
        yield (
            "n_seq_max",
            (
                "for mean pooling it must divide n_ubatch"
                if used["kv_unified"]
                else "an encoder-decoder model has one sequence"
            ),
        )
    if asked.get("kv_unified") is False and used["kv_unified"]:
        yield "kv_unified", "a context for embeddings always shares its cells"


def _not_for_this_model(model: NativeModel, asked: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting for a feature that the loaded model does not have, and the reason.

    A value that describes what happens anyway, such as `swa_full=True`, is not a mistake.
    """
    if lib.llama_model_is_recurrent(model.raw):
        for name in ("type_k", "type_v"):
            if asked.get(name, lib.GGML_TYPE_F16) != lib.GGML_TYPE_F16:
                yield name, "this model caches no keys and values"
    if asked.get("swa_full") is False and not model.sliding_window:
        yield "swa_full", "this model has no sliding window"
    if asked.get("moe_cache_size") and not model.on_gpu:
        yield "moe_cache_size", "it is for a mixture of experts on a GPU"
    if lib.llama_model_rope_type(model.raw) == lib.LLAMA_ROPE_TYPE_NONE or model.has_position_table:
        for name in asked:
            if name.startswith(("rope_", "yarn_")):
                yield name, "this model has no RoPE"


def cache_parts(values: Mapping[str, Any]) -> int:
    """Into how many equal parts the cells go. A cache that is not unified has one per sequence."""
    return 1 if values.get("kv_unified", True) else int(values.get("n_seq_max", 1))


def long_rope_threshold(model: NativeModel) -> int:
    """In a cache of more cells than this, a LongRoPE model uses other frequencies. Else it is 0."""
    if not model.has_long_rope:
        return 0
    return int(model.setting("rope.scaling.original_context_length") or model.n_ctx_train)


def cache_layout(model: NativeModel, values: dict[str, Any]) -> bytes:
    """A hash of everything but the weights that decides which bytes are cached for given tokens.

    A saved state carries this hash, and its cache is used only by a context with the same one.
    """
    per_sequence = values["n_ctx"] // cache_parts(values)
    extended = 0 < long_rope_threshold(model) < per_sequence
    settings = [values.get(name) for name in parameters.CacheParams.__annotations__]
    return xxhash.xxh3_128_digest(repr([build.identity, extended, settings]).encode())
