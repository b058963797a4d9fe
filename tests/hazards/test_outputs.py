"""Hazards of outputs, embeddings and encoders."""

import numpy as np
import pytest

from pyllama import ContextFullError
from tests.core.support import BOS, assert_close, context, feed, fresh, gap, holding, noise

TEXT = noise(20)


def test_logits_that_do_not_exist_are_an_index_error(each_kind):
    """llama.cpp returns NULL."""
    with pytest.raises(IndexError, match="nothing has been decoded"):
        context(each_kind).logits()
    ctx = holding(each_kind, TEXT)
    for index in (0, 18, 20, -2, -21, 2**70):
        with pytest.raises(IndexError, match=str(index)):
            ctx.logits(index)
    assert_close(ctx.logits(19), fresh(each_kind, TEXT))


def test_logits_are_a_copy(plain):
    """The next decode overwrites them, or leaves them dangling."""
    ctx = holding(plain, TEXT)
    kept = ctx.logits()
    ctx.logits()[:] = 0
    assert (ctx.logits() == kept).all()
    feed(ctx, noise(100), logits="all")
    ctx.close()
    assert_close(kept, fresh(plain, TEXT))


@pytest.mark.parametrize(
    "edit",
    [
        lambda memory: memory.remove(0, 19),
        lambda memory: memory.clear(),
        lambda memory: memory.copy(1, 0),
        lambda memory: memory.restore(memory.save(1)),
    ],
)
def test_an_edit_discards_the_logits(each_kind, edit):
    """llama.cpp still gives the logits of the last decode."""
    ctx = holding(each_kind, TEXT, n_seq_max=2)
    edit(ctx.memory)
    with pytest.raises(IndexError, match="edited"):
        ctx.logits()
    assert_close(feed(ctx, [7]), fresh(each_kind, ctx.memory.tokens()))


def test_a_pooled_text_is_never_split_between_micro_batches(each_kind):
    """Mean and CLS pooling see only one of them."""
    texts = [noise(30, seed) for seed in range(3)] + [noise(5), noise(9)]
    ctx = context(each_kind, embeddings=True, n_ubatch=32)
    with pytest.raises(ContextFullError, match="up to 32"):
        ctx.embed([noise(33)])
    by_token = context(each_kind, embeddings=True, pooling="none")
    means = [by_token.embed([text], normalize=False).mean(axis=0) for text in texts]
    assert_close(ctx.embed(texts, normalize=False), np.array(means))


def test_ranking_needs_a_classification_head(plain, tiny_with):
    """With no ranking head, llama.cpp gives a meaningless score."""
    with pytest.raises(ValueError, match="no classification head"):
        context(plain, embeddings=True, pooling="rank")
    ranker = tiny_with("encoder", metadata={"{arch}.pooling_type": 4})
    with pytest.raises(ValueError, match="ranks"):
        context(ranker, embeddings=True)
    assert context(ranker, embeddings=True, pooling="cls").embed(["a"]).shape == (1, 64)


def test_encoder_input_past_n_ubatch_is_refused(tiny_of):
    """llama.cpp returns -1; older versions abort."""
    ctx = context(tiny_of("t5"), n_ubatch=16)
    ctx.encode(noise(16))
    with pytest.raises(ContextFullError, match="takes 16"):
        ctx.encode(noise(17))
    roomy = context(ctx.model)
    roomy.encode(noise(16))
    assert_close(feed(ctx, [BOS]), feed(roomy, [BOS]))
    with pytest.raises(ContextFullError, match="up to 32"):
        context(tiny_of("encoder"), embeddings=True, n_ubatch=32).embed([noise(33)])


@pytest.mark.parametrize("embeddings", [False, True])
def test_decoding_with_an_encoder_is_refused(tiny_of, embeddings):
    """BERT encodes instead, and all logits are 0."""
    ctx = context(tiny_of("encoder"), embeddings=embeddings)
    with pytest.raises(ValueError, match="embed"):
        feed(ctx, TEXT)
    assert not ctx.can_generate
    assert ctx.memory.tokens() == []


def test_encoding_with_a_decoder_is_refused(each_kind):
    """llama.cpp crashes."""
    ctx = context(each_kind)
    with pytest.raises(ValueError, match="no encoder"):
        ctx.encode(TEXT)
    assert_close(feed(ctx, TEXT), fresh(each_kind, TEXT))


def test_an_encoder_decoder_encodes_first_and_has_one_sequence(tiny_of):
    """T5 aborts on a decode before an encode, or two sequences; a second encode spoils one."""
    t5 = tiny_of("t5")
    with pytest.raises(ValueError, match="one sequence"):
        context(t5, n_seq_max=2)
    reused, new = context(t5), context(t5)
    with pytest.raises(ValueError, match=r"encode\(\) first"):
        feed(reused, [BOS])
    reused.encode(noise(9, 1))
    first = feed(reused, [BOS, 5])
    for ctx in (reused, new):
        ctx.encode(TEXT)
    second = feed(new, [BOS, 5])
    assert_close(feed(reused, [BOS, 5]), second)
    assert gap(first, second) > 0.1
