"""What llama.cpp asserts about a context's settings and about a batch, checked beforehand."""

from collections.abc import Sequence
from typing import Any

from pyllama.checked.api import Api

# These look each position up in a table, so one past the trained length is out of bounds.
_LEARNED_POSITIONS = b"bert", b"gpt2", b"starcoder"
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
    return architecture_of(api, model).decode() not in _NEVER_SAVED[is_recent(api)].split()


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
        notes.update(n_outputs_max=getattr(params, "n_outputs_max", 0), unified=params.kv_unified)
        notes.update(embeddings=params.embeddings, has_encoded=False)
        notes["causal"] = params.attention_type != api.lib.LLAMA_ATTENTION_TYPE_NON_CAUSAL


def note_memory(api: Api, ctx: Any) -> None:
    """Record what the functions need to know that are given only the context's memory."""
    lib, notes, model = api.lib, api.notes(ctx), api.lib.llama_get_model(ctx)
    n_sequences, n_cells = lib.llama_n_seq_max(ctx), lib.llama_n_ctx_seq(ctx)
    is_recurrent = lib.llama_model_is_recurrent(model)
    has_streams = n_cells < lib.llama_n_ctx(ctx) and not is_recurrent
    notes["cells_to_copy"] = n_cells if has_streams else 0
    takes_any = notes.get("unified") and not (is_recurrent or lib.llama_model_is_hybrid(model))
    notes["n_sequences"] = _MAX_SEQUENCES if takes_any else n_sequences


def batch_problem(api: Api, ctx: Any, batch: Any, encodes: bool) -> str | None:
    """For a `llama_batch`, whose arrays the program has filled itself."""
    lib, count, model = api.lib, batch.n_tokens, api.lib.llama_get_model(ctx)
    if count <= 0:
        return f"the batch has {count} tokens" if count else None
    if not batch.token and not batch.embd:
        return "the batch has neither tokens nor embeddings"
    n_positions = count
    if batch.embd:
        width = (lib.llama_model_n_embd_out if batch.token else lib.llama_model_n_embd_inp)(model)
        api.field(batch, "embd", count * width, 4)
        sections = lib.LLAMA_ROPE_TYPE_MROPE, lib.LLAMA_ROPE_TYPE_IMROPE
        n_positions *= 4 if not batch.token and lib.llama_model_rope_type(model) in sections else 1
    arrays = ("token", count, 4), ("pos", n_positions, 4), ("n_seq_id", count, 4)
    for field, length, item_size in (*arrays, ("seq_id", count, 8), ("logits", count, 1)):
        if getattr(batch, field):
            api.field(batch, field, length, item_size)
    if (batch.n_seq_id or batch.seq_id) and (problem := _sequences_problem(api, ctx, batch)):
        return problem
    n_outputs = count - api.items(batch.logits, count).count(0) if batch.logits else 1
    positions = api.items(batch.pos, count)
    return _size_problem(api, ctx, encodes, count, n_outputs, positions)


def _sequences_problem(api: Api, ctx: Any, batch: Any) -> str | None:
    count, size_at = batch.n_tokens, api.backend.sizes_in(batch)
    if not batch.n_seq_id and not is_recent(api):
        return "seq_id needs n_seq_id, which is null"
    counts, rows = api.items(batch.n_seq_id, count) or [1] * count, api.items(batch.seq_id, count)
    if min(counts) < 1 or (not rows and max(counts) > 1):
        at = counts.index(min(counts) if min(counts) < 1 else max(counts))
        return f"n_seq_id[{at}] is {counts[at]}; set it to the number of ids in seq_id[{at}]"
    if max(counts) > 1 and (problem := _sharing_problem(api, ctx)):
        return problem
    for at, (row, n_ids) in enumerate(zip(rows, counts, strict=False)):
        address = api.address(row)
        api.check_length(f"seq_id[{at}]", address, size_at(address or 0), n_ids, 4)
        # With positions llama.cpp refuses a bad id itself. Without, it first uses it as an index.
        if not batch.pos and not 0 <= row[0] < (n_sequences := api.lib.llama_n_seq_max(ctx)):
            return f"seq_id[{at}][0] is {row[0]}, and the context has {n_sequences} sequences"
    return None


def _sharing_problem(api: Api, ctx: Any) -> str | None:
    """For a token of several sequences, which llama.cpp itself refuses only when it generates."""
    lib, notes = api.lib, api.notes(ctx)
    has_streams = lib.llama_n_ctx_seq(ctx) < lib.llama_n_ctx(ctx) and lib.llama_get_memory(ctx)
    if has_streams and (notes.get("embeddings") or not notes.get("causal", True)):
        return "a token can be in several sequences only if the context has kv_unified"
    return None


def note_entry(api: Api, batch: Any, index: int) -> None:
    """Count an entry of a `llama_batch_ext`. A refused token or embedding leaves a blank one."""
    notes = api.notes(batch)
    if index >= 0 or index == -2:
        notes["count"] = notes.get("count", 0) + 1


def extended_batch_problem(api: Api, ctx: Any, kind: int, batch: Any) -> str | None:
    """For a `llama_batch_ext`, of which only the notes of the checked calls can tell."""
    lib, notes = api.lib, api.notes(batch)
    if kind not in (lib.LLAMA_PROCESS_TYPE_ENCODE, lib.LLAMA_PROCESS_TYPE_DECODE):
        return None
    if notes.get("shares_tokens") and (problem := _sharing_problem(api, ctx)):
        return problem
    n_outputs, positions = sum(notes.get("outputs", {}).values()), notes.get("positions", {})
    encodes = kind == lib.LLAMA_PROCESS_TYPE_ENCODE
    count = notes.get("count", 0)
    return _size_problem(api, ctx, encodes, count, n_outputs, [*positions.values()] or [0])


def _size_problem(
    api: Api, ctx: Any, encodes: bool, count: int, n_outputs: int, positions: Sequence[int]
) -> str | None:
    lib, notes, model = api.lib, api.notes(ctx), api.lib.llama_get_model(ctx)
    if not count:
        return None
    if not lib.llama_model_n_embd(model) or api.notes(model).get("no_alloc"):
        return "the model was loaded without its weights; leave vocab_only and no_alloc false"
    memory, architecture = lib.llama_get_memory(ctx), notes.get("architecture")
    if architecture is None:
        architecture = notes["architecture"] = architecture_of(api, model)
    if encodes and memory and not lib.llama_model_has_encoder(model):
        return "this model has no encoder; decode the batch instead"
    if architecture in _LEARNED_POSITIONS:
        limit = lib.llama_model_n_ctx_train(model)
        positions = positions or [0, lib.llama_memory_seq_pos_max(memory, 0) + count]
        if min(positions) < 0 or max(positions) >= limit:
            return f"this model has only the positions 0 to {limit - 1}; shorten the input"
    n_batch, n_ubatch = lib.llama_n_batch(ctx), lib.llama_n_ubatch(ctx)
    if encodes or not memory:
        reads_at_once = not is_recent(api)  # A later llama.cpp answers with an error.
    elif architecture == b"t5" and not notes.get("has_encoded", True):
        return "an encoder-decoder model must encode before it decodes"
    elif count > n_batch:
        return f"the batch has {count} tokens, and n_batch is {n_batch}; decode it in parts"
    elif hasattr(lib, "llama_get_causal_attn"):
        reads_at_once = not lib.llama_get_causal_attn(ctx)
    else:
        reads_at_once = not notes.get("causal", True)
    if reads_at_once and count > n_ubatch:
        return f"these {count} tokens must be read at once, and n_ubatch is {n_ubatch}; raise that"
    n_outputs = count if notes.get("embeddings") or not memory else n_outputs
    if 0 < (limit := notes.get("n_outputs_max", 0)) < n_outputs and architecture != b"t5":
        return f"the batch has {n_outputs} outputs, and n_outputs_max is {limit}; raise that"
    notes["n_tokens"] = count
    return None


def output_length(api: Api, ctx: Any, first_row: Any, row_getter: Any, width: int) -> int:
    """The length of all rows of logits or embeddings, which ends with the last row."""
    if not api.lib.llama_get_sampled_logits_ith(ctx, -1):
        last_row = api.address(row_getter(ctx, -1))
        return (last_row - (api.address(first_row) or 0)) // 4 + width if last_row else 0
    # A sampler on the back end has put its own rows elsewhere, so the rows have to be counted.
    return width * next(n for n in range(2**31) if not row_getter(ctx, -1 - n))
