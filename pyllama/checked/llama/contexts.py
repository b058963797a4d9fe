"""What llama.cpp asserts about a model and about a context's settings, checked beforehand."""

import os
from typing import Any

from pyllama.checked.api import Api

_MAX_SEQUENCES = 256
# The architectures that `llama_model_save_to_file` asserts on, by `is_recent`.
_NEVER_SAVED = {
    True: "apertus bitnet clef gemma3n inkling2_loop sensenova_u1 step35 t5 vllm-decision2",
    False: "afmoe apertus bitnet cohere2 exaone-moe gemma3 gemma3n mimo2 olmo2 plamo3 qwen35 "
    "qwen35moe qwen3next step35 t5",
}


def architecture_of(api: Api, model: Any) -> bytes:
    return _setting(api, model, b"general.architecture")


def _setting(api: Api, model: Any, key: bytes) -> bytes:
    value = api.scratch("char", 64)
    api.lib.llama_model_meta_val_str(model, key, value, 64)
    return api.text(value)


def is_recent(api: Api) -> bool:
    """Some assertions came, and others became error codes, at about the time of `llama_process`."""
    return hasattr(api.lib, "llama_process")


def can_save(api: Api, model: Any) -> bool:
    is_known = architecture_of(api, model).decode() not in _NEVER_SAVED[is_recent(api)].split()
    return (
        is_known and api.lib.llama_model_n_embd(model) > 0 and not api.notes(model).get("no_alloc")
    )


def settings_problem(api: Api, model: Any, params: Any) -> str | None:
    lib, n_sequences = api.lib, max(params.n_seq_max, 1)
    for field in ("type_k", "type_v"):
        kind = getattr(params, field)
        if kind != lib.GGML_TYPE_F32 and not (
            kind < lib.GGML_TYPE_COUNT
            and lib.ggml_get_type_traits(kind)[0].to_float
            and lib.ggml_get_type_traits_cpu(kind)[0].from_float
        ):
            return f"{field} is {kind}, a type that no cache can have; use GGML_TYPE_F16"
    if n_sequences > _MAX_SEQUENCES or params.n_batch == params.n_ubatch == 0:
        return None  # llama.cpp answers these with a null pointer
    if params.n_ctx >= 2**31 or params.n_batch >= 2**31:
        return "n_ctx and n_batch must be below 2**31; for the model's own length, n_ctx is 0"
    if not params.n_batch:
        return "n_batch is 0"
    architecture, is_later = architecture_of(api, model), is_recent(api)
    if architecture == b"t5":
        if n_sequences > 1 and not params.kv_unified:
            return "an encoder-decoder model has one sequence, so n_seq_max must be 1"
        if is_later and params.kv_unified and params.flash_attn_type:
            return "for an encoder-decoder model, turn off kv_unified or flash attention"
    if not is_later or not (n_ctx := params.n_ctx or lib.llama_model_n_ctx_train(model)):
        return None

    # These are the sizes that llama.cpp will arrive at.
    is_causal = params.attention_type == lib.LLAMA_ATTENTION_TYPE_CAUSAL or (
        params.attention_type == lib.LLAMA_ATTENTION_TYPE_UNSPECIFIED
        and _setting(api, model, architecture + b".attention.causal") != b"false"
    )
    n_batch = min(params.n_batch, n_ctx) if is_causal else params.n_batch
    padding = 256 if params.kv_unified else 256 * n_sequences
    n_ubatch = min(params.n_ubatch or n_batch, n_batch, -(-n_ctx // padding) * padding)
    if (params.n_outputs_max or n_batch) < n_sequences:
        return f"n_ctx, n_batch and n_outputs_max must each be at least n_seq_max, {n_sequences}"
    pooling = params.pooling_type
    if pooling == lib.LLAMA_POOLING_TYPE_UNSPECIFIED:
        pooling = int(_setting(api, model, architecture + b".pooling_type") or 0)
    if params.embeddings and pooling == lib.LLAMA_POOLING_TYPE_MEAN:
        return _mean_pooling_problem(n_ubatch, n_sequences, params.n_outputs_max)
    return None


def embeddings_problem(api: Api, ctx: Any, wanted: bool) -> str | None:
    """For `llama_set_embeddings`, after which the graph is laid out as for a new context."""
    lib = api.lib
    is_mean = lib.llama_pooling_type(ctx) == lib.LLAMA_POOLING_TYPE_MEAN
    if not (wanted and is_mean and is_recent(api)):
        return None
    n_ubatch = min(lib.llama_n_ubatch(ctx), lib.llama_n_ctx(ctx))
    n_outputs_max = api.notes(ctx).get("n_outputs_max", 0)
    return _mean_pooling_problem(n_ubatch, lib.llama_n_seq_max(ctx), n_outputs_max)


def _mean_pooling_problem(n_ubatch: int, n_sequences: int, n_outputs_max: int) -> str | None:
    if n_ubatch % n_sequences or 0 < n_outputs_max < n_ubatch:
        return (
            f"for mean pooling n_ubatch, here {n_ubatch}, must be a multiple of n_seq_max, "
            "and must not exceed n_outputs_max"
        )
    return None


def note_settings(api: Api, ctx: Any, params: Any) -> None:
    """Record the settings that llama.cpp cannot be asked for later."""
    if ctx:
        notes = api.notes(ctx)
        notes.update(n_outputs_max=getattr(params, "n_outputs_max", 0))
        notes.update(embeddings=params.embeddings, has_encoded=False)
        notes["causal"] = params.attention_type != api.lib.LLAMA_ATTENTION_TYPE_NON_CAUSAL


def note_memory(api: Api, ctx: Any) -> None:
    """Record what the functions need to know that are given only the context's memory."""
    lib, notes, model = api.lib, api.notes(ctx), api.lib.llama_get_model(ctx)
    n_sequences, n_cells = lib.llama_n_seq_max(ctx), lib.llama_n_ctx_seq(ctx)
    is_recurrent = lib.llama_model_is_recurrent(model)
    has_streams = n_cells < lib.llama_n_ctx(ctx) and not is_recurrent
    notes["cells_to_copy"] = n_cells if has_streams else 0
    # A cache with one stream of cells takes any id, whatever n_seq_max is.
    takes_any = not (has_streams or is_recurrent or lib.llama_model_is_hybrid(model))
    notes["n_sequences"] = _MAX_SEQUENCES if takes_any else n_sequences
    notes["is_recurrent"] = is_recurrent


def context_sequences(api: Api, ctx: Any) -> int:
    if "n_sequences" not in api.notes(ctx):
        note_memory(api, ctx)
    return int(api.notes(ctx).get("n_sequences", _MAX_SEQUENCES))


def is_same_file(api: Api, one: Any, other: Any) -> bool:
    try:
        return os.path.samefile(api.text(one), api.text(other))
    except OSError:
        return False


def maps_file(api: Api, params: Any) -> bool:
    if hasattr(params, "use_mmap"):
        return bool(params.use_mmap)
    names = "LLAMA_LOAD_MODE_NONE", "LLAMA_LOAD_MODE_MLOCK", "LLAMA_LOAD_MODE_DIRECT_IO"
    return params.load_mode not in [getattr(api.lib, name, None) for name in names]
