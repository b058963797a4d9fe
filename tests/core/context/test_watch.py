import gc
import weakref

import numpy as np
import pytest

from pyllama import Abort, AbortedError, Batch, ContextFullError, WrongThreadError
from pyllama.testing import explore_interrupts
from tests.core.support import (
    N_VOCAB,
    abort_at_check,
    assert_close,
    assert_continues,
    batch_of,
    context,
    feed,
    fresh,
    holding,
    noise,
    on_thread,
)

TOKENS = noise(70)


def watched(ctx, pattern, *batches):
    with ctx.watch(pattern) as tensors:
        for batch in batches:
            ctx.decode(batch)
    return tensors


def test_it_gives_copies_and_changes_no_result(each_kind):
    ctx = context(each_kind)
    tensors = watched(ctx, ".*", batch_of(TOKENS, logits="all"))
    assert tensors["result_output"].shape == (70, N_VOCAB)
    assert (tensors["result_output"][-1] == ctx.logits()).all()
    assert_close(ctx.logits(), fresh(each_kind, TOKENS))
    assert not any("(" in name or name.startswith("node_") for name in tensors)
    assert all(np.isfinite(tensors[name]).all() for name in tensors if "mask" not in name)
    before = tensors["l_out-0"]
    assert_continues(ctx, TOKENS)
    ctx.close()
    assert (tensors["l_out-0"] == before).all()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("l_out-1", ["l_out-1"]),
        ("l_out", ["l_out-0", "l_out-1"]),
        (r"[QK]cur-0", ["Qcur-0", "Kcur-0"]),
    ],
)
def test_a_pattern_matches_a_whole_name_with_or_without_its_layer(plain, pattern, names):
    assert set(watched(context(plain), pattern, batch_of(TOKENS))) == set(names)


# 64 is the width, 32 a head's size and 2 the number of heads, so each could pass for the tokens.
@pytest.mark.parametrize("size", [1, 2, 32, 64])
def test_micro_batches_and_decodes_are_joined_by_token(plain, size):
    pattern, tokens = "l_out|Qcur|Kcur|kq_soft_max|result_norm", noise(129)
    whole = watched(context(plain, flash_attn=False), pattern, batch_of(tokens, logits="all"))
    ctx = context(plain, flash_attn=False, n_batch=size)
    batches = batch_of(tokens[:128], logits="all"), batch_of(tokens[128:])
    parts = watched(ctx, pattern, *batches)
    assert parts.keys() == whole.keys()
    for name in whole:
        assert parts[name].shape == whole[name].shape or size == 1, name
        assert_close(parts[name].reshape(whole[name].shape), whole[name])


def test_attention_is_by_head_token_and_cell_however_the_cache_widens(plain):
    ctx = context(plain, 512, flash_attn=False, n_batch=128)
    weights = watched(ctx, "kq_soft_max-0", batch_of(noise(300)))["kq_soft_max-0"]
    assert weights.shape == (2, 300, 512)
    assert np.allclose(weights.sum(axis=2), 1, atol=1e-3)
    assert not np.triu(weights, 1).any() and weights[:, range(300), range(300)].all()


def test_rows_are_in_the_batchs_order_without_the_replay(each_kind, unified):
    ctx = holding(each_kind, noise(9, 1), n_ctx=512, n_seq_max=2, kv_unified=unified)
    ctx.memory.remove(0, 0, 1)
    batch = Batch(13)
    batch.add(TOKENS[:5], seq=1)
    batch.add(TOKENS[:3], seq=0)
    batch.add(TOKENS[5:10], seq=1)
    rows = watched(ctx, "l_out-0", batch)["l_out-0"]
    first, second = (
        context(each_kind).hidden_states(tokens, [1])[0]
        for tokens in (noise(9, 1)[1:] + TOKENS[:3], TOKENS[:10])
    )
    assert_close(rows, np.concatenate([second[:5], first[-3:], second[5:]]))


def test_a_decode_that_fails_adds_nothing(plain):
    ctx, abort = context(plain, n_batch=8), Abort()
    with ctx.watch("l_out-0") as tensors:
        feed(ctx, TOKENS[:3])
        with pytest.raises(ContextFullError):
            feed(ctx, noise(300))
        _callback = abort_at_check(ctx, 200)  # in a later micro-batch
        with pytest.raises(AbortedError):
            feed(ctx, TOKENS, abort)
        feed(ctx, TOKENS[3:5])
    assert_close(tensors["l_out-0"], context(plain).hidden_states(TOKENS[:5], [1])[0])


def test_blocks_nest_and_each_ends_by_itself(plain):
    ctx = context(plain)
    with ctx.watch("l_out-0") as outer:
        feed(ctx, [1, 2])
        with ctx.watch("Vcur-0") as inner:
            feed(ctx, [3])
        feed(ctx, [4])
    feed(ctx, [5])
    assert {name: len(rows) for name, rows in {**outer, **inner}.items()} == {
        "l_out-0": 4,
        "Vcur-0": 1,
    }
    dropped = weakref.ref(outer)
    del outer
    gc.collect()
    assert dropped() is None


def test_it_sees_an_embedder_and_an_encoder(tiny_of):
    ctx = context(tiny_of("encoder"), None, embeddings=True, pooling="none")
    with ctx.watch("norm_wb-0") as tensors:
        rows = ctx.embed([TOKENS[:5], TOKENS[:9]])
    assert tensors["norm_wb-0"].shape == rows.shape
    ctx = context(tiny_of("t5"))
    with ctx.watch("ffn_out-0") as tensors:
        ctx.encode(TOKENS[:7])
    assert len(tensors["ffn_out-0"]) == 7


def test_a_pattern_that_matches_nothing_says_what_there_is(plain):
    with pytest.warns(UserWarning, match="l_out.*kq_soft_max needs flash_attn=False") as caught:
        assert not watched(context(plain), "kq_soft_max", batch_of(TOKENS))
    assert caught[0].filename == __file__


def test_misuse(plain):
    ctx = context(plain)
    for pattern, error in ("(", ValueError), (b"l_out", TypeError), (["l_out"], TypeError):
        with pytest.raises(error, match="regular expression"):
            watched(ctx, pattern)
    with pytest.raises(WrongThreadError):
        on_thread(lambda: watched(ctx, "l_out"))
    with ctx.watch("l_out") as tensors:
        feed(ctx, [1])
        ctx.close()
    assert len(tensors) == 2


def test_after_a_ctrl_c_anywhere_it_has_the_rows_of_just_what_was_decoded(plain):
    ctx = context(plain)
    with ctx.watch("l_out") as tensors:
        feed(ctx, [1])

        def decode():
            with ctx.watch("Qcur"):  # a new watcher, so that each name is asked about again
                ctx.decode(batch_of([2]))

        def check():
            length = ctx.memory.length() + len(removed)
            assert [len(tensors[f"l_out-{layer}"]) for layer in (0, 1)] == [length, length]
            removed.extend(ctx.memory.tokens()[1:])
            ctx.memory.remove(0, 1)

        removed = []
        explore_interrupts(lambda: None, lambda _: decode(), lambda _: check())
