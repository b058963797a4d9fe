"""After raw calls through `pointer()`, a context gives the right answer or says why it cannot."""

import numpy as np
import pytest

from pyllama import Adapter, Sampler, StateError
from pyllama.core.model.adapter import native_adapter
from pyllama.raw import ffi, lib
from tests.core.support import assert_close, assert_continues, context, feed, fresh, holding, noise
from tests.models import write_lora

TEXT, OTHER = noise(20), noise(20, seed=1)


def raw_decode(raw, tokens, decode=lib.llama_decode):
    ids = ffi.new("llama_token[]", tokens)
    assert decode(raw, lib.llama_batch_get_one(ids, len(tokens))) == 0


def raw_state(ctx, seq=0):
    with ctx.pointer() as raw:
        state = ffi.new("uint8_t[]", lib.llama_state_seq_get_size(raw, seq))
        lib.llama_state_seq_get_data(raw, state, len(state), seq)
    return state


def replace_last(raw):
    """A recurrent cache cannot go back, so there the whole text is decoded again."""
    memory = lib.llama_get_memory(raw)
    if lib.llama_memory_seq_rm(memory, 0, len(TEXT) - 1, -1):
        raw_decode(raw, [9])
    else:
        lib.llama_memory_clear(memory, True)
        raw_decode(raw, [*TEXT[:-1], 9])


def assert_unknown(ctx, seq=0):
    for ask in (ctx.memory.tokens, ctx.memory.save):
        with pytest.raises(ValueError, match=r"raw pointer; remove the sequence"):
            ask(seq)
    with pytest.raises(IndexError, match="decode again"):
        ctx.logits()


def test_reading_changes_nothing(any_tiny):
    ctx = holding(any_tiny, TEXT, max_checkpoint_bytes=2**20)
    logits, saved = ctx.logits(), ctx.memory.save().to_bytes()
    with ctx.pointer() as raw:
        assert lib.llama_get_logits_ith(raw, -1)[3] == logits[3]
        assert lib.llama_perf_context(raw).n_p_eval > 1
        lib.llama_perf_context_reset(raw)
        raw_state(ctx)
    assert ctx.memory.save().to_bytes() == saved
    assert Sampler(any_tiny).sample(ctx) == logits.argmax()
    with ctx.pointer():
        assert_continues(ctx, TEXT)
    assert_continues(ctx, [*TEXT, 7])


def test_a_replaced_token_is_noticed_in_the_block_and_after_it(any_tiny):
    ctx = holding(any_tiny, TEXT, n_seq_max=2, max_checkpoint_bytes=2**20)
    saved = ctx.memory.save()
    with ctx.pointer() as raw:
        replace_last(raw)
        assert_unknown(ctx)
    assert_unknown(ctx)
    assert_close(feed(ctx, [7]), fresh(any_tiny, [*TEXT[:-1], 9, 7]))
    ctx.memory.restore(saved)
    assert_continues(ctx, TEXT)


def test_a_decode_that_bypasses_lib_is_noticed(plain):
    ctx = holding(plain, TEXT)
    remove = ffi.addressof(lib, "llama_memory_seq_rm")
    with ctx.pointer() as raw:
        remove(lib.llama_get_memory(raw), 0, len(TEXT) - 1, -1)
        raw_decode(raw, [9], ffi.addressof(lib, "llama_decode"))
    assert_unknown(ctx)


def test_other_sequences_stay_known(any_tiny):
    ctx = holding(any_tiny, TEXT, n_seq_max=2)
    feed(ctx, OTHER, seq=1)
    with ctx.pointer() as raw:
        raw_decode(raw, [9])
    assert_unknown(ctx)
    assert_continues(ctx, OTHER, seq=1)


def test_a_token_that_is_taken_back_leaves_the_tokens_known(plain):
    ctx = holding(plain, TEXT)
    with ctx.pointer() as raw:
        raw_decode(raw, [9])
        lib.llama_memory_seq_rm(lib.llama_get_memory(raw), 0, len(TEXT), -1)
    with pytest.raises(IndexError, match="raw pointer"):
        ctx.logits()
    assert_continues(ctx, TEXT)


@pytest.mark.parametrize(("start", "stop"), [(3, 6), (0, 19), (5, -1), (0, -1)])
def test_removing_cells(any_tiny, start, stop):
    ctx = holding(any_tiny, TEXT, swa_full=True)
    with ctx.memory.pointer() as memory:
        removed = lib.llama_memory_seq_rm(memory, 0, start, stop)
        last = lib.llama_memory_seq_pos_max(memory, 0)
    if not removed:
        assert_continues(ctx, TEXT)
    elif last < start:
        assert_continues(ctx, TEXT[:start])
    else:
        assert_unknown(ctx)


def test_a_loaded_state_is_noticed_unless_it_is_the_same(any_tiny):
    ctx = holding(any_tiny, TEXT)
    same, other = raw_state(ctx), raw_state(holding(any_tiny, OTHER))
    with ctx.pointer() as raw:
        assert lib.llama_state_seq_set_data(raw, same, len(same), 0)
        assert ctx.memory.tokens() == TEXT
        assert lib.llama_state_seq_set_data(raw, other, len(other), 0)
    assert_unknown(ctx)
    assert_close(feed(ctx, [7]), fresh(any_tiny, [*OTHER, 7]))


def test_going_back_to_a_raw_save_brings_its_tokens_back(any_tiny):
    ctx = holding(any_tiny, TEXT)
    state = raw_state(ctx)
    with ctx.pointer() as raw:
        replace_last(raw)
        assert lib.llama_state_seq_set_data(raw, state, len(state), 0)
    assert_continues(ctx, TEXT)


@pytest.mark.parametrize("unified", [True, False])
def test_a_copy_is_finished_before_its_source_is_overwritten(any_tiny, unified):
    ctx = holding(any_tiny, TEXT, n_seq_max=2, kv_unified=unified)
    feed(ctx, OTHER, seq=1)
    other = ctx.memory.save(1)
    with ctx.memory.pointer() as memory:
        lib.llama_memory_seq_rm(memory, 1, -1, -1)
        lib.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    assert_unknown(ctx, 1)
    if unified:
        with pytest.raises(ValueError, match="shared"):
            ctx.memory.shift(0, 1)
    if unified or ctx.memory.can_truncate(0, len(TEXT) - 1):
        ctx.memory.restore(other, 0)
    else:
        with pytest.raises(StateError, match="decode first"):
            ctx.memory.restore(other, 0)
    assert_close(feed(ctx, [7], seq=1), fresh(any_tiny, [*TEXT, 7]))


def test_a_shift_that_keeps_the_length_is_noticed(plain):
    ctx, twin = holding(plain, TEXT, n_seq_max=2, kv_unified=False), holding(plain, TEXT)
    with ctx.memory.pointer() as memory:
        lib.llama_memory_seq_add(memory, 0, 0, 5, 3)
    assert_unknown(ctx)
    ctx.memory.copy(0, 1)
    twin.memory.shift(0, 3, 0, 5)
    assert_close(feed(ctx, [7], seq=1), feed(twin, [7]))


def test_a_cache_made_with_raw_adapters_stays_in_its_context(plain, tmp_path):
    adapter = Adapter(plain, write_lora(tmp_path / "lora.gguf", plain.path))
    ctx, other = context(plain), holding(plain, TEXT)
    with ctx.pointer() as raw:
        lib.llama_set_adapters_lora(raw, [native_adapter(adapter).raw], 1, [1.0])
    with pytest.raises(StateError, match="set_adapters"):
        _ = ctx.adapters
    ctx.memory.restore(other.memory.save())
    assert_continues(ctx, TEXT, adapters=[adapter])
    other.memory.restore(ctx.memory.save())
    assert_continues(other, [*TEXT, 7])
    ctx.set_adapters([])
    assert ctx.adapters == {}
    assert_continues(ctx, [*TEXT, 7])


def test_a_cache_made_with_a_control_vector_stays_in_its_context(plain):
    ctx, other = context(plain), context(plain)
    with ctx.pointer() as raw, plain.pointer() as model:
        width, layers = lib.llama_model_n_embd(model), lib.llama_model_n_layer(model)
        vector = ffi.from_buffer("float[]", np.ones(width * layers, np.float32))
        assert lib.llama_set_adapter_cvec(raw, vector, len(vector), width, 1, layers) == 0
    feed(ctx, TEXT)
    other.memory.restore(ctx.memory.save())
    assert other.memory.cached() == 0
    assert_continues(other, TEXT)


def test_the_thread_count_follows(plain):
    ctx = context(plain)
    with ctx.pointer() as raw:
        lib.llama_set_n_threads(raw, 2, 2)
    assert ctx.n_threads == 2
