"""What a copy keeps."""

import pytest

from pyllama import Session
from pyllama.session import sequence


@pytest.mark.parametrize(
    "settings",
    [
        {"n_ctx": 1024, "n_seq_max": 2, "kv_unified": False},
        {"n_ctx": 300, "n_seq_max": 3, "kv_unified": False},
        {"n_ctx": None},
        {"n_ctx": 0},
        {"n_ctx": 50, "n_batch": 8, "n_ubatch": 4, "rope_freq_base": 500.0, "parallel_gpu": True},
    ],
)
def test_a_copy_of_a_copy_is_made_as_the_original_was(tiny, monkeypatch, settings):
    made, context = [], sequence.GrowingContext

    def recorded(model, n_ctx, max_running, params):
        made.append({"n_ctx": n_ctx, "adapters": {}, **params})
        return context(model, n_ctx, max_running, params)

    monkeypatch.setattr(sequence, "GrowingContext", recorded)
    session = Session(tiny, n_threads=1, **settings)
    session.advance([5] * session.n_ctx)
    clone = session.deep_copy().deep_copy()
    assert made == [made[0]] * 3
    assert (clone.n_ctx, clone.tokens) == (session.n_ctx, session.tokens)


def test_a_copy_keeps_its_drafter(tiny):
    asked = []
    session = Session(tiny, 50, n_threads=1, speculate=lambda tokens, _: asked.append(1) or [])
    session.advance([1])
    session.deep_copy().complete(4).result()
    assert asked
