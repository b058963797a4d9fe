"""Hazards of editing, saving and restoring sequences."""

import contextlib
import dataclasses

import pytest

from pyllama import ContextFullError, State, StateError
from pyllama.raw import ffi, lib
from tests.core.support import (
    assert_close,
    assert_continues,
    context,
    feed,
    fresh,
    gap,
    holding,
    noise,
)

TEXT, OTHER = noise(40), noise(15, 1)


@pytest.fixture
def pair(each_kind, unified):
    """Sequence 0 holds TEXT, and 1 holds OTHER."""
    ctx = holding(each_kind, TEXT, n_seq_max=2, kv_unified=unified)
    feed(ctx, OTHER, seq=1)
    return ctx


def test_saving_and_restoring_see_an_earlier_copy(pair):
    """Between separate caches the data moves only at the next decode, so it is the wrong data."""
    other = pair.memory.save(1)
    pair.memory.copy(0, 1)
    copied = pair.memory.save(1)
    pair.memory.restore(other, 0)
    assert_continues(pair, TEXT, seq=1)
    assert_continues(pair, OTHER)
    pair.memory.restore(copied, 0)
    assert pair.memory.cached(0) == len(TEXT)
    assert_continues(pair, TEXT)


@pytest.mark.parametrize("length", [40, 256])
def test_saving_sees_an_earlier_shift(plain, length):
    """llama.cpp saves the new positions with keys that are not yet shifted."""
    ctx = holding(plain, noise(length), n_ctx=512, n_seq_max=2, kv_unified=False)
    ctx.memory.remove(0, 2, 12, approximate=True)
    ctx.memory.copy(0, 1)  # between separate caches, it saves one and loads the other
    assert_close(feed(ctx, [7], seq=1), feed(ctx, [7]))


def test_a_copy_replaces_its_target(pair):
    """A unified cache merges the two."""
    pair.memory.copy(1, 0)
    assert_continues(pair, OTHER)


def test_a_part_of_a_sequence_can_be_copied(pair):
    """Separate caches abort, and a recurrent one copies everything."""
    pair.memory.copy(0, 1, 12)
    assert_continues(pair, TEXT[:12], seq=1)
    assert_continues(pair, TEXT)


def test_shared_cells_are_never_shifted(each_kind):
    """They move for the other sequence too."""
    ctx = holding(each_kind, TEXT, n_seq_max=2)
    ctx.memory.copy(0, 1)
    with pytest.raises(ValueError, match="shared"):
        ctx.memory.shift(0, 5)
    ctx.memory.remove(1, 2, 12, approximate=True)
    assert_continues(ctx, TEXT)
    assert_continues(ctx, TEXT[:2] + TEXT[12:], seq=1)


def test_removing_from_the_middle_is_exact(pair):
    """What follows still remembers what was removed."""
    pair.memory.remove(0, 2, 12)
    assert_continues(pair, TEXT[:2] + TEXT[12:])


def test_an_approximate_remove_keeps_the_later_cache(plain):
    ctx = holding(plain, TEXT)
    ctx.memory.remove(0, 2, 30, approximate=True)
    assert ctx.memory.cached() == 12
    assert gap(feed(ctx, [7]), fresh(plain, ctx.memory.tokens())) > 0.05


@pytest.mark.parametrize(("length", "cached"), [(12, 0), (3, 0), (2, 2)])
def test_an_approximate_cache_is_not_saved(plain, length, cached):
    ctx = holding(plain, TEXT, n_seq_max=2)
    ctx.memory.remove(0, 2, 30, approximate=True)
    ctx.memory.copy(0, 1, length)
    ctx.memory.restore(ctx.memory.save(1))
    assert ctx.memory.cached() == cached
    assert_continues(ctx, (TEXT[:2] + TEXT[30:])[:length])


def test_an_approximate_cache_is_not_saved_after_a_raw_save_and_load(plain):
    ctx = holding(plain, TEXT)
    ctx.memory.remove(0, 2, 30, approximate=True)
    with ctx.pointer() as raw:
        saved = ffi.new("uint8_t[]", lib.llama_state_seq_get_size(raw, 0))
        lib.llama_state_seq_get_data(raw, saved, len(saved), 0)
        ctx.memory.clear()
        lib.llama_state_seq_set_data(raw, saved, len(saved), 0)
    ctx.memory.restore(ctx.memory.save())
    assert_continues(ctx, TEXT[:2] + TEXT[30:])


@pytest.mark.parametrize("length", [5, 100, *range(340, 400, 7), 399])
def test_truncating_past_a_sliding_window_is_exact(tiny_of, length):
    """llama.cpp reports success, though the window that the new end needs is gone."""
    text = noise(400)
    ctx = holding(tiny_of("sliding"), text, n_ctx=512, n_ubatch=8, swa_full=False)
    kept = ctx.memory.can_truncate(0, length)
    ctx.memory.remove(0, length)
    assert ctx.memory.cached() == (length if kept else 0)
    assert_continues(ctx, text[:length])


@pytest.mark.parametrize("length", [5, 30, 38, 39])
def test_truncating_a_restored_sliding_window_is_exact(tiny_of, length):
    """Only the last window was saved, even from a full cache."""
    model = tiny_of("sliding")
    ctx = context(model, swa_full=True)
    ctx.memory.restore(holding(model, TEXT, swa_full=True).memory.save())
    ctx.memory.remove(0, length)
    assert_continues(ctx, TEXT[:length])


@pytest.mark.parametrize("span", [(5, 9), (30, 40), (39, 40), (0, 40)])
@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_removing_part_of_a_recurrent_sequence_is_exact(tiny_of, kind, span):
    """For a middle range llama.cpp reports success and does nothing."""
    ctx = holding(tiny_of(kind), TEXT)
    ctx.memory.remove(0, *span, approximate=True)
    assert_continues(ctx, TEXT[: span[0]] + TEXT[span[1] :])


@pytest.mark.parametrize("seq", [-1, 2, 2**31])
def test_a_bad_sequence_id_is_refused(pair, seq):
    """llama.cpp aborts, or a unified cache takes it."""
    memory = pair.memory
    calls = [memory.length, memory.cached, memory.tokens, memory.size, memory.remove]
    calls += [memory.keep, memory.save, lambda seq: memory.restore(memory.save(), seq)]
    calls += [lambda seq: memory.copy(0, seq), lambda seq: memory.copy(seq, 0)]
    calls += [lambda seq: memory.shift(seq, 1), lambda seq: memory.divide(seq, 2)]
    for call in [*calls, lambda seq: memory.can_truncate(seq, 1)]:
        with pytest.raises(ValueError, match=str(seq)):
            call(seq)
    assert_continues(pair, TEXT)


def test_dividing_positions_by_zero_is_refused(plain):
    """llama.cpp ends the process with SIGFPE."""
    ctx = holding(plain, TEXT)
    with pytest.raises(ValueError, match="divisor"):
        ctx.memory.divide(0, 0)
    assert_continues(ctx, TEXT)


def test_a_damaged_state_is_refused(pair):
    """Damage to the cached data is accepted."""
    data = bytearray(pair.memory.save(1).to_bytes())
    data[len(data) // 2] ^= 0x40
    with pytest.raises(StateError, match="checksum"):
        pair.memory.restore(State.from_bytes(data))
    assert_continues(pair, TEXT)


def test_the_cache_of_other_weights_or_another_rope_base_is_not_used(plain, tiny_with):
    """Both are accepted, and give wrong logits."""
    state = holding(plain, TEXT).memory.save()
    ctx = holding(tiny_with(seed=1), OTHER)
    with pytest.raises(StateError, match="another model"):
        ctx.memory.restore(state)
    assert_continues(ctx, OTHER)
    ctx = context(plain, rope_freq_base=50.0)
    ctx.memory.restore(state)
    assert_continues(ctx, TEXT, rope_freq_base=50.0)


@pytest.mark.parametrize(
    "layout",
    [
        {"type_k": "f32"},
        {"flash_attn": False},
        {"n_seq_max": 3, "kv_unified": False},
        {"n_ctx": 999},
    ],
)
def test_a_state_of_another_cache_layout_is_restored(each_kind, layout):
    """llama.cpp returns 0 with no reason."""
    caches_no_keys = "type_k" in layout and each_kind.metadata["general.architecture"] == "mamba"
    with pytest.warns(UserWarning, match="type_k") if caches_no_keys else contextlib.nullcontext():
        ctx = context(each_kind, **layout)
    ctx.memory.restore(holding(each_kind, TEXT).memory.save())
    assert_continues(ctx, TEXT)


def test_a_state_that_is_too_long_is_refused(each_kind):
    ctx = holding(each_kind, TEXT)
    with pytest.raises(ContextFullError, match="300 tokens"):
        ctx.memory.restore(holding(each_kind, noise(300), n_ctx=512).memory.save())
    assert_continues(ctx, TEXT)


def test_a_state_that_is_cut_off_does_no_harm(pair):
    """The target is wiped; older versions leave it filled and wrong."""
    state = pair.memory.save(1)
    with pytest.raises(StateError, match="cut off"):
        State.from_bytes(state.to_bytes()[:-100])
    pair.memory.restore(dataclasses.replace(state, _cache=state._cache[:-100]))
    assert_continues(pair, OTHER)
