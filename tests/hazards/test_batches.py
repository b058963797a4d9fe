"""Hazards of batches and decoding."""

import pytest

from pyllama import Abort, AbortedError, Batch, ContextFullError
from pyllama.raw import ffi, lib
from tests.core.sampling.llama_chain import IS_PINNED
from tests.core.support import (
    N_VOCAB,
    abort_at_check,
    assert_close,
    assert_continues,
    batch_of,
    context,
    feed,
    fresh,
    gap,
    holding,
    noise,
    window_only,
)
from tests.models import ENCODER_LENGTH

TEXT = noise(20)


def test_bad_ids_and_an_empty_batch_are_refused(each_kind, unified):
    """llama.cpp returns -1 with no reason; older versions take a sequence past n_seq_max."""
    ctx = holding(each_kind, TEXT, n_seq_max=2, kv_unified=unified)
    for batch, cause in [
        (batch_of([1, N_VOCAB]), f"token id {N_VOCAB}"),
        (batch_of([-1]), "token id -1"),
        (batch_of([1], seq=2), "sequence 2"),
        (Batch(1), "empty"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ctx.decode(batch)
    assert_continues(ctx, TEXT)


@pytest.mark.parametrize("positions", [[21], [5], [21, 20], [-1]])
def test_positions_that_do_not_continue_the_sequence_are_refused(each_kind, positions):
    """llama.cpp returns -1; older versions take a reversed batch and answer wrongly."""
    ctx, batch = holding(each_kind, TEXT), Batch(2)
    with pytest.raises(ValueError, match=f"not {positions[0]}"):
        for position in positions:
            batch.add([1], pos=position)
        ctx.decode(batch)
    assert_continues(ctx, TEXT)


def test_a_repeated_position_is_refused(each_kind):
    """Positions 0, 1, 1, 2 give wrong logits."""
    ctx, batch = context(each_kind), Batch(4)
    batch.add([1, 2], pos=0)
    batch.add([3, 4], pos=1)
    with pytest.raises(ValueError, match="continues at position 2, not 1"):
        ctx.decode(batch)
    assert_continues(ctx, [])


def test_a_batch_larger_than_n_batch_is_split(each_kind):
    """llama.cpp aborts."""
    ctx = context(each_kind, n_batch=8)
    feed(ctx, TEXT, logits="all")
    for index in (0, 7, 8, 15, 19):
        assert_close(ctx.logits(index), fresh(each_kind, TEXT[: index + 1]))


def test_a_batch_cannot_be_overfilled(plain):
    """llama.cpp writes past its arrays, and crashes on a token with no sequence."""
    ctx, batch = context(plain), Batch(3)
    batch.add([1, 2])
    with pytest.raises(ValueError, match="capacity 3"):
        batch.add([3, 4])
    with pytest.raises(TypeError, match="seq"):
        batch.add([3], seq=None)
    ctx.decode(batch)
    assert_continues(ctx, [1, 2])


def test_a_refused_token_leaves_nothing_behind(each_kind):
    """A refused token leaves a blank entry, which fails the whole batch."""
    ctx, batch = context(each_kind), Batch(4)
    with pytest.raises(ValueError, match="vocabulary"):
        feed(ctx, [1, N_VOCAB])
    with pytest.raises(ValueError, match="vocabulary"):
        batch.add([1, 2**40])
    assert batch.add([5, 6]) == 1
    ctx.decode(batch)
    assert_continues(ctx, [5, 6])


def test_positions_that_are_left_out_continue_the_sequence(each_kind):
    """On an empty sequence, all tokens land at position 0."""
    stepwise = context(each_kind)
    for position, token in enumerate(TEXT):
        logits = feed(stepwise, [token], pos=position)
    assert_close(feed(context(each_kind), TEXT), logits)


def test_a_batch_goes_to_any_context(plain):
    """A batch is checked against the context that made it, and crashes once that is freed."""
    batch = batch_of(TEXT, seq=1)
    with context(plain, n_seq_max=2) as first:
        first.decode(batch)
    with pytest.raises(ValueError, match="sequence 1"):
        context(plain).decode(batch)
    second = context(plain, n_seq_max=2)
    second.decode(batch)
    assert_continues(second, TEXT, seq=1)


def test_a_full_sequence_raises_and_is_unchanged(each_kind):
    """llama.cpp returns 1, which is easily taken for success."""
    ctx = holding(each_kind, TEXT)
    with pytest.raises(ContextFullError, match=r"257 tokens.*room for 256"):
        feed(ctx, noise(237))
    assert_close(ctx.logits(), fresh(each_kind, TEXT))
    assert_continues(ctx, TEXT)


@pytest.mark.parametrize("kind", ["plain", "sliding", "hybrid"])
def test_a_cache_that_fills_halfway_through_a_batch_is_unchanged(tiny_of, kind):
    ctx = holding(tiny_of(kind), noise(200), n_seq_max=2, n_batch=16)
    feed(ctx, TEXT, seq=1)
    with pytest.raises(ContextFullError, match="256 cells"):
        feed(ctx, noise(100), seq=1)
    assert_continues(ctx, TEXT, seq=1)
    assert_continues(ctx, noise(200))


def abort_midway(model, check):
    ctx = holding(model, TEXT, n_seq_max=2, n_batch=16, n_ubatch=8, **window_only(model))
    feed(ctx, noise(9, 1), seq=1)
    callback = abort_at_check(ctx, check)
    with pytest.raises(AbortedError):
        feed(ctx, noise(100, 2))
    with pytest.raises(IndexError, match="no logits"):
        ctx.logits()
    assert_continues(ctx, TEXT)
    assert_continues(ctx, noise(9, 1), seq=1)
    del callback


@pytest.mark.parametrize("check", [3, 50, 200])
@pytest.mark.parametrize("kind", ["plain", "sliding"])
def test_an_abort_leaves_an_attention_model_as_it_was(tiny_of, kind, check):
    """The finished micro-batches stay in the cache."""
    abort_midway(tiny_of(kind), check)


@pytest.mark.parametrize("check", [3, 50, 200])
@pytest.mark.parametrize("kind", ["recurrent", "hybrid"])
def test_an_abort_leaves_a_recurrent_model_as_it_was(tiny_of, kind, check):
    """The unfinished micro-batch is counted as done, so going on is wrong."""
    abort_midway(tiny_of(kind), check)


def test_a_shift_survives_an_abort(plain):
    """The shift is put off until the next decode, and is lost if that is aborted."""
    calm, aborted = holding(plain, TEXT), holding(plain, TEXT)
    for ctx in (calm, aborted):
        ctx.memory.remove(0, 2, 9, approximate=True)
    abort = Abort()
    abort.set()
    with pytest.raises(AbortedError):
        feed(aborted, [7], abort)
    callback = abort_at_check(aborted, 1)
    with pytest.raises(AbortedError):
        feed(aborted, [7])
    assert_close(feed(aborted, [7]), feed(calm, [7]))
    del callback


def test_a_text_past_the_table_of_positions_is_refused(tiny_of):
    """BERT aborts on a compute thread, where nothing can catch it."""
    ctx = context(tiny_of("encoder"), 512, n_threads=2, embeddings=True)
    with pytest.raises(ContextFullError, match=f"up to {ENCODER_LENGTH}"):
        ctx.embed([noise(ENCODER_LENGTH + 1)])
    assert len(ctx.embed([noise(ENCODER_LENGTH)])) == 1


@pytest.mark.parametrize("guarded", [False, True], ids=["raw", "safe"])
def test_a_sliding_window_survives_several_micro_batches_in_one_call(tiny_of, guarded):
    """llama.cpp's dry run purges the window that the first micro-batch needs, for good."""
    model, text = tiny_of("sliding"), noise(600)
    ctx = context(model, 1024, swa_full=False, n_ubatch=7)
    for part in (text[:50], text[50:300]):
        feed(ctx, part)
        ctx.memory.restore(ctx.memory.save())  # which leaves the cells out of ring order
    if guarded:
        feed(ctx, text[300:], logits="all")
        assert_close(ctx.logits(0), fresh(model, text[:301]))
        return
    if not IS_PINNED:
        pytest.skip("an older llama.cpp does not have this fault")
    tokens, outputs = ffi.new("llama_token[]", text[300:]), ffi.new("int8_t[]", [1] * 300)
    batch = lib.llama_batch_get_one(tokens, len(tokens))
    batch.logits = outputs
    with ctx.pointer() as raw:
        assert lib.llama_decode(raw, batch) == 0
        first = ffi.unpack(lib.llama_get_logits_ith(raw, 0), model.n_vocab)
    assert gap(first, fresh(model, text[:301])) > 0.1, "llama.cpp has mended this"
