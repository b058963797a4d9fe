import numpy as np
import pytest

from pyllama import Abort, AbortedError, NativeError
from tests.core.support import assert_close, context, noise


@pytest.fixture(params=["encoder", "plain", "sliding", "recurrent", "hybrid", "t5"])
def model(request, tiny_of):
    return tiny_of(request.param)


def test_any_number_of_texts_give_what_each_gives_alone(model):
    ctx = context(model, embeddings=True)
    texts = [noise(1 + seed % 40, seed) for seed in range(70)] + ["text", b"bytes"]
    rows = ctx.embed(texts)
    assert np.linalg.norm(rows, axis=1) == pytest.approx(1, abs=1e-5)
    assert rows == pytest.approx(np.concatenate([ctx.embed([text]) for text in texts]), abs=2e-3)
    assert ctx.embed([]).shape == (0, model.n_embd)


def test_poolings(model):
    def embed(pooling):
        ctx = context(model, embeddings=True, pooling=pooling)
        return ctx.embed([noise(9, 1), noise(12)], normalize=False)

    by_token = embed("none")[9:]
    assert len(by_token) == 12
    assert_close(embed("mean")[1], by_token.mean(axis=0))
    assert_close(embed("cls")[1], by_token[0])
    assert_close(embed("last")[1], by_token[-1])


def test_refusals_leave_the_context_usable(plain):
    ctx, abort = context(plain, embeddings=True), Abort()
    before = ctx.embed(["a"])
    abort.set()
    with pytest.raises(AbortedError):
        ctx.embed(["a"], abort=abort)
    with pytest.raises(TypeError, match="in a list"):
        ctx.embed("a")
    with pytest.raises(ValueError, match="text 1 is empty"):
        ctx.embed(["a", []])
    with pytest.raises(ValueError, match="token id 999"):
        ctx.embed([[999]])
    with pytest.raises(ValueError, match="embeddings=True"):
        context(plain).embed(["a"])
    with pytest.raises(ValueError, match="embeddings=True"):
        context(plain, pooling="mean")
    assert (ctx.embed(["a"]) == before).all()


@pytest.mark.parametrize("kind", ["encoder", "plain", "recurrent"])
def test_damaged_weights_spoil_only_the_texts_that_meet_them(tiny_with, kind):
    ctx = context(tiny_with(kind, nan=200), embeddings=True, flash_attn=False)
    before = ctx.embed([[1]])
    with pytest.raises(NativeError, match="NaN"):
        ctx.embed([[1, 200]])
    assert (ctx.embed([[1]]) == before).all()


@pytest.mark.parametrize("settings", [{"n_seq_max": 3}, {"n_ubatch": 100}])
def test_mean_pooling_takes_sequences_that_do_not_divide_a_micro_batch(plain, settings):
    texts = [noise(9, 1), noise(12)]
    expected = context(plain, embeddings=True, pooling="mean").embed(texts)
    assert_close(context(plain, embeddings=True, pooling="mean", **settings).embed(texts), expected)
