import copy
import pickle

import numpy as np
import pytest

from pyllama import ClosedError, ContextFullError, Model, Sampling, Session
from tests.generating import TOLERANCE, fresh_logits, random_tokens
from tests.models import write_model


@pytest.fixture
def session(tiny):
    with Session(tiny, 100, n_threads=1) as session:
        yield session


def decoded(session):
    """How many tokens llama.cpp has decoded since this was last asked."""
    counters = session._call(lambda sequence: sequence._context.performance(reset=True))
    return counters.prompt_tokens + counters.generated_tokens


def test_text_gets_bos_only_at_the_start(tiny, session):
    session.advance("Q")
    session.advance(b"Z")
    session.advance(np.array([7, 8]))
    assert session.tokens == [tiny.special_tokens.bos, ord("Q"), ord("Z"), 7, 8]


def test_control_spellings_stay_text(tiny, session):
    session.advance("<|im_end|>")
    assert tiny.detokenize(session.tokens) == "<|im_end|>"


def test_text_joins_on_without_the_tokenizers_space(tmp_path):
    with Model(write_model(tmp_path / "spm.gguf", sentencepiece=True)) as model:
        session = Session(model, n_threads=1)
        session.advance("Hel")
        session.advance("lo you")
        assert model.detokenize(session.tokens) == "Hello you"


def test_a_prompt_longer_than_a_batch(tiny):
    tokens = random_tokens(0, 90)
    with Session(tiny, n_threads=1, n_batch=16) as session:
        session.advance(tokens)
        np.testing.assert_allclose(session.logits(), fresh_logits(tiny, tokens), atol=TOLERANCE)


def test_set_context_decodes_only_what_is_new(session):
    tokens = random_tokens(1, 50)
    assert session.set_context(tokens[:40]) == 0
    assert decoded(session) == 40
    assert (session.set_context(tokens), decoded(session)) == (40, 10)
    assert (session.set_context(tokens), decoded(session)) == (50, 0)
    assert (session.set_context(tokens[:20]), decoded(session)) == (20, 1)
    assert (session.set_context([*tokens[:10], 256, 257]), decoded(session)) == (10, 2)


def test_remove_is_exact_and_decodes_only_what_follows(tiny, session):
    tokens = random_tokens(2, 30)
    session.advance(tokens)
    decoded(session)
    session.remove(5, 15)
    expected = fresh_logits(tiny, [*tokens[:5], *tokens[15:]])
    np.testing.assert_allclose(session.logits(), expected, atol=TOLERANCE)
    assert decoded(session) == 15


def test_an_approximate_remove_keeps_the_cache_of_what_follows(tiny, session):
    tokens = random_tokens(2, 30)
    session.advance(tokens)
    session.remove(5, 15, approximate=True)
    decoded(session)
    session.advance([1])
    assert session.tokens == [*tokens[:5], *tokens[15:], 1]
    assert decoded(session) == 1
    assert abs(session.logits() - fresh_logits(tiny, session.tokens)).max() > TOLERANCE


def test_an_approximate_cache_stays_in_its_session(tiny, session):
    session.advance(random_tokens(2, 30))
    session.remove(5, 15, approximate=True)
    session.advance([1])
    approximate, expected = session.logits(), fresh_logits(tiny, session.tokens)
    with session.deep_copy() as clone:
        np.testing.assert_allclose(clone.logits(), expected, atol=TOLERANCE)
    assert (session.logits() == approximate).all()
    session.restore(session.save())
    np.testing.assert_allclose(session.logits(), expected, atol=TOLERANCE)


def test_too_long_an_input_names_both_sizes_and_changes_nothing(session):
    session.advance([1] * 60)
    before = session.logits()
    with pytest.raises(ContextFullError, match=r"110.*100"):
        session.advance([2] * 50)
    with pytest.raises(ContextFullError, match=r"101.*100"):
        session.set_context([2] * 101)
    with pytest.raises(ContextFullError, match="characters"):
        session.advance("word " * 10**6)
    assert session.tokens == [1] * 60
    assert (session.logits() == before).all()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda session: session.truncate(4), ValueError),
        (lambda session: session.truncate(-1), ValueError),
        (lambda session: session.truncate(1.0), TypeError),
        (lambda session: session.remove(2, 1), ValueError),
        (lambda session: session.remove(1, 9), ValueError),
        (lambda session: session.remove(1, 2, approximate="no"), TypeError),
        (lambda session: session.advance([-1]), ValueError),
        (lambda session: session.advance([0.5]), TypeError),
        (lambda session: session.advance(None), TypeError),
        (lambda session: session.advance(b"\xff"), ValueError),
        (lambda session: session.restore(b"bytes"), TypeError),
        (lambda session: session.complete(-1), ValueError),
        (lambda session: session.complete(1, {"temperature": 1}), TypeError),
        (copy.copy, TypeError),
        (pickle.dumps, TypeError),
    ],
)
def test_a_refused_call_changes_nothing(session, call, error):
    session.advance([1, 2, 3])
    with pytest.raises(error):
        call(session)
    assert session.tokens == [1, 2, 3]


def test_an_empty_session_has_nothing_to_go_on(session):
    for call in (session.complete, session.logits):
        with pytest.raises(ValueError, match="empty"):
            call()


def test_memory_size_follows_the_tokens(session):
    assert session.memory_size == 0
    session.advance([1] * 20)
    small = session.memory_size
    session.advance([1] * 20)
    assert session.memory_size == pytest.approx(2 * small, rel=0.05)


def test_a_copy_is_independent(session):
    session.advance([1, 2, 3])
    with session.deep_copy() as clone:
        clone.advance([4])
        session.truncate(1)
        assert (session.tokens, clone.tokens, clone.n_ctx) == ([1], [1, 2, 3, 4], 100)


def test_a_session_outlives_the_handle_on_its_model(tiny_paths):
    with Model(tiny_paths["plain"]) as model:
        session = Session(model, n_threads=1)
    session.advance("still here")
    assert len(session.deep_copy().complete(3).result().tokens) == 3


@pytest.mark.parametrize("n_ctx", [None, 0])
def test_by_default_a_session_ends_at_the_trained_length(tiny_paths, n_ctx):
    with Model(tiny_paths["plain"], kv_overrides={"llama.context_length": 300}) as model:
        session = Session(model, n_ctx, n_threads=1)
    session.advance([1] * 290)
    result = session.complete(None, Sampling(ignore_eos=True)).result()
    assert (session.n_ctx, len(session.tokens), result.finish_reason) == (300, 300, "context_full")


def test_a_closed_session_says_so(session):
    session.close()
    session.close()
    with pytest.raises(ClosedError, match="Session"):
        session.advance([1])


def test_a_model_that_cannot_continue_text_is_refused(tiny_paths):
    with Model(tiny_paths["encoder"]) as model, pytest.raises(ValueError, match="generates"):
        Session(model)
