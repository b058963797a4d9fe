"""What llama.cpp asserts about a batch, checked beforehand, and the length of its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from pyllama.checked.api import Api
from pyllama.checked.llama.contexts import architecture_of, is_recent
from pyllama.checked.structs import as_made
from pyllama.checked.views import plain

# These look each position up in a table, so one past the trained length is out of bounds.
_LEARNED_POSITIONS = b"bert", b"gpt2", b"starcoder"


def batch_problem(api: Api, ctx: Any, batch: Any, encodes: bool) -> str | None:
    """For a `llama_batch`, whose arrays the program has filled itself."""
    # Each step of a generation comes here, with the CPU's caches cold, so it gets a short way.
    struct, notes = as_made(batch), api.notes(ctx)
    if struct is not None and struct.n_tokens == 1 and notes.get("takes_one") and not encodes:
        is_from_get_one = not struct.pos
        if is_from_get_one or (
            len(batch.token) and struct.n_seq_id[0] == 1 and len(batch.seq_id[0])
        ):
            notes["n_tokens"] = 1
            return None
    count = batch.n_tokens
    lib, model = api.lib, api.lib.llama_get_model(ctx)
    size_at, batch = api.sizes_in(batch), plain(batch)

    def check(field: str, length: int, item_size: int) -> None:
        if address := api.backend.field_address(batch, field):
            api.check_length(field, address, size_at(address), length, item_size)

    if count <= 0:
        return f"the batch has {count} tokens" if count else None
    if not batch.token and not batch.embd:
        return "the batch has neither tokens nor embeddings"
    n_positions = count
    if batch.embd:
        width = (lib.llama_model_n_embd_out if batch.token else lib.llama_model_n_embd_inp)(model)
        check("embd", count * width, 4)
        sections = lib.LLAMA_ROPE_TYPE_MROPE, lib.LLAMA_ROPE_TYPE_IMROPE
        n_positions *= 4 if not batch.token and lib.llama_model_rope_type(model) in sections else 1
    arrays = ("token", count, 4), ("pos", n_positions, 4), ("n_seq_id", count, 4)
    for field, length, item_size in (*arrays, ("seq_id", count, 8), ("logits", count, 1)):
        check(field, length, item_size)
    has_sequences = batch.n_seq_id or batch.seq_id
    if has_sequences and (problem := _sequences_problem(api, ctx, batch, size_at)):
        return problem
    n_outputs = count - api.items(batch.logits, count).count(0) if batch.logits else 1
    positions = api.items(batch.pos, count)
    if batch.token and count > 1 and len(set(positions)) == 1:
        rows = api.items(batch.seq_id, count)
        if len({row[0] for row in rows}) < count:
            return f"all tokens have the position {positions[0]}; set pos for each"
    return _size_problem(api, ctx, encodes, count, n_outputs, positions)


def _sequences_problem(
    api: Api, ctx: Any, batch: Any, size_at: Callable[[int], int | None]
) -> str | None:
    count = batch.n_tokens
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


def note_entry(api: Api, batch: Any, index: int, seq_id: int) -> None:
    """Count an entry of a `llama_batch_ext`. A refused token or embedding leaves a blank one."""
    notes = api.notes(batch)
    if index >= 0 or index == -2:
        notes["count"] = notes.get("count", 0) + 1
        notes.setdefault("sequences", set()).add(seq_id)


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
    if not positions and count > len(notes.get("sequences", ())):
        return "no token has a position; call llama_batch_ext_set_pos for each"
    return _size_problem(api, ctx, encodes, count, n_outputs, [*positions.values()] or [0])


def _size_problem(
    api: Api, ctx: Any, encodes: bool, count: int, n_outputs: int, positions: Sequence[int]
) -> str | None:
    lib, notes, model = api.lib, api.notes(ctx), api.lib.llama_get_model(ctx)
    if not count:
        return None
    if not lib.llama_model_n_embd(model) or api.notes(model).get("no_alloc"):
        return "the model was loaded without its weights; leave vocab_only and no_alloc false"
    for threads, pool in (lib.llama_n_threads, "pool"), (lib.llama_n_threads_batch, "batch_pool"):
        if pool in notes and threads(ctx) > notes[pool]:
            return f"the pool has only {notes[pool]} threads; call llama_set_n_threads"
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
    # Whatever is set later, such a context decodes a single token, wherever that is.
    is_usual = architecture not in _LEARNED_POSITIONS and "pool" not in notes
    notes.update(n_tokens=count, takes_one=bool(memory) and not encodes and is_usual)
    return None


def output_length(api: Api, ctx: Any, first_row: Any, row_getter: Any, width: int) -> int:
    """The length of all rows of logits or embeddings, which ends with the last row."""
    if not api.lib.llama_get_sampled_logits_ith(ctx, -1):
        last_row = api.address(row_getter(ctx, -1))
        return (last_row - (api.address(first_row) or 0)) // 4 + width if last_row else 0
    # A sampler on the back end has put its own rows elsewhere, so the rows have to be counted.
    return width * next(n for n in range(2**31) if not row_getter(ctx, -1 - n))
