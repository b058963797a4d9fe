"""tests/test_real_models.py holds the values to transformers'."""

import numpy as np
import pytest

from pyllama import Abort, AbortedError, Batch, ContextFullError, Model, Session, State, StateError
from tests.core.support import (
    abort_at_check,
    assert_close,
    assert_continues,
    context,
    feed,
    fresh,
    holding,
    noise,
)
from tests.models import read_gguf, write_gguf

TOKENS = noise(100)


def test_the_first_is_the_embeddings_and_the_last_gives_the_logits(plain):
    weights = read_gguf(plain.path)[2]
    last, first, again = context(plain).hidden_states(TOKENS, [-1, 0, plain.n_layer])
    assert (first == weights["token_embd.weight"][TOKENS]).all() and (last == again).all()
    assert_close(weights["output.weight"] @ last[-1], fresh(plain, TOKENS))


def test_they_are_the_same_past_n_batch(each_kind):
    whole = context(each_kind).hidden_states(TOKENS, range(3))
    assert whole.shape == (3, 100, each_kind.n_embd)
    for settings in {"n_batch": 16}, {"n_ubatch": 33}, {"embeddings": True, "pooling": "last"}:
        assert_close(context(each_kind, **settings).hidden_states(TOKENS, range(3)), whole)
    assert_close(context(each_kind).hidden_states(TOKENS), whole[:2])


@pytest.mark.parametrize("n_seq_max", [1, 2])
def test_the_sequences_neither_count_nor_change(each_kind, unified, n_seq_max):
    ctx = holding(each_kind, noise(20, 1), n_ctx=512, n_seq_max=n_seq_max, kv_unified=unified)
    assert_close(ctx.hidden_states(TOKENS), context(each_kind).hidden_states(TOKENS))
    assert ctx.memory.cached(0) == 20 * (n_seq_max - 1)
    with pytest.raises(IndexError, match="hidden_states"):
        ctx.logits()
    assert_continues(ctx, noise(20, 1))
    if n_seq_max == 2:
        assert_continues(ctx, [], seq=1)


def test_other_sequences_make_room(each_kind):
    ctx = holding(each_kind, noise(200, 1), n_seq_max=2)
    assert_close(ctx.hidden_states(TOKENS), context(each_kind).hidden_states(TOKENS))
    assert_continues(ctx, noise(200, 1))


def test_an_abort_leaves_the_context_whole(each_kind):
    ctx = holding(each_kind, noise(20, 1), n_batch=16)
    _callback = abort_at_check(ctx, 150)
    with pytest.raises(AbortedError):
        ctx.hidden_states(TOKENS, abort=Abort())
    assert_continues(ctx, noise(20, 1))


@pytest.mark.parametrize("settings", [{}, {"embeddings": True}])
def test_an_encoders_last_state_is_its_embeddings(tiny_of, settings):
    model, tokens = tiny_of("encoder"), TOKENS[:20]
    states = context(model, None, **settings).hidden_states(tokens, range(3))
    rows = context(model, None, embeddings=True, pooling="none").embed([tokens], normalize=False)
    assert_close(states[2], rows)
    with pytest.raises(ContextFullError, match="n_ubatch"):
        context(model, None, n_ubatch=8).hidden_states(tokens)


def test_misuse(plain, tiny_of):
    ctx = holding(plain, [1, 2, 3])
    for arguments, error in [
        (([],), ValueError),
        (([9999],), ValueError),
        (("text",), TypeError),
        ((noise(257),), ContextFullError),
        ((TOKENS, [3]), ValueError),
        ((TOKENS, 1), TypeError),
    ]:
        with pytest.raises(error):
            ctx.hidden_states(*arguments)
    assert ctx.memory.cached(0) == 3
    ctx.memory.shift(0, 5)
    with pytest.raises(StateError, match="remove one"):
        ctx.hidden_states(TOKENS)
    with pytest.raises(ValueError, match="use watch"):
        context(tiny_of("t5")).hidden_states(TOKENS[:5])


def with_rows(model, **settings):
    """A context with TOKENS, of which those from 10 to 90 were given as their embeddings."""
    ctx, batch = context(model, **settings), Batch(100)
    rows = ctx.hidden_states(TOKENS, [0])[0]
    batch.add(TOKENS[:10], logits="none")
    assert batch.add_embeddings(rows[10:90].astype(np.float64), logits="all") == 89
    rows[:] = 0  # the batch has a copy
    batch.add(TOKENS[90:])
    ctx.decode(batch)
    return ctx


@pytest.mark.parametrize("n_batch", [16, 512])
def test_embeddings_stand_for_their_tokens(each_kind, n_batch):
    ctx = with_rows(each_kind, n_batch=n_batch)
    assert_close(ctx.logits(), fresh(each_kind, TOKENS))
    assert_close(ctx.logits(49), fresh(each_kind, TOKENS[:50]))
    assert_close(ctx.hidden_states(ctx.memory.tokens()), ctx.hidden_states(TOKENS))


def test_embeddings_are_cut_replayed_and_saved_like_tokens(each_kind):
    ctx = with_rows(each_kind, n_seq_max=2)
    ctx.memory.copy(0, 1, 50)
    ctx.memory.remove(1, 5, 15)
    expected = fresh(each_kind, TOKENS[:5] + TOKENS[15:50] + [7])
    saved = ctx.memory.save(1).to_bytes()
    assert_close(feed(ctx, [7], seq=1), expected)
    del ctx
    with Session(each_kind, 256, n_threads=1) as session:
        session.restore(State.from_bytes(saved))
        session.advance([7])
        assert_close(session.logits(), expected)


def test_each_sequence_gets_its_own_embeddings(each_kind, unified):
    ctx, batch = context(each_kind, 512, 2, kv_unified=unified), Batch(12)
    rows = ctx.hidden_states(TOKENS, [0])[0]
    ends = batch.add_embeddings(rows[:5], 1), batch.add_embeddings(rows[5:12])
    ctx.decode(batch)
    assert_close(ctx.logits(ends[0]), fresh(each_kind, TOKENS[:5]))
    assert_close(ctx.logits(ends[1]), fresh(each_kind, TOKENS[5:12]))


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (np.zeros(64), ValueError, "2-D"),
        (np.zeros((0, 64)), ValueError, "no tokens"),
        (np.zeros((5, 64)), ValueError, "no room"),
        (np.zeros((1, 63)), ValueError, "of 64 numbers, and not of 63"),
        (np.zeros((1, 0)), ValueError, "not of 0"),
        (np.full((1, 64), 1e300), ValueError, "infinity"),
        ([[1], [2, 3]], ValueError, "2-D"),
        ("text", TypeError, "numbers"),
    ],
)
def test_bad_embeddings_change_nothing(plain, rows, error, message):
    ctx, batch = holding(plain, [1]), Batch(4)
    with pytest.raises(error, match=message):
        batch.add_embeddings(rows)
        ctx.decode(batch)
    assert_continues(ctx, [1])


def test_a_state_has_what_a_vision_model_adds_between_layers(plain, tmp_path):
    _, fields, weights = read_gguf(plain.path)
    fields = {key.replace("llama.", "qwen3vl."): value for key, value in fields.items()}
    fields |= {"qwen3vl.n_deepstack_layers": 1, "qwen3vl.rope.dimension_sections": [8, 4, 4, 0]}
    weights |= {f"blk.{n}.attn_{qk}_norm.weight": np.ones(32, "f") for n in (0, 1) for qk in "qk"}
    ctx = context(Model(write_gguf(tmp_path / "deep.gguf", "qwen3vl", fields, weights)))
    rows, states = np.random.default_rng(0).normal(size=(5, 128)), []
    for factor in 0, 1:
        batch = Batch(5)
        batch.add_embeddings(rows * np.repeat([1, factor], 64))
        ctx.memory.clear()
        ctx.decode(batch)
        states.append(ctx.hidden_states(ctx.memory.tokens()))
    assert_close(states[1][0], rows[:, :64])
    assert_close(states[1][1] - states[0][1], rows[:, 64:])
