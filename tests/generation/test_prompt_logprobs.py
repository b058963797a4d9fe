import numpy as np
import pytest

from pyllama import Abort, Batch, Context, Sampler, Sampling, Session
from pyllama.generation import scoring
from pyllama.generation.generation import Generation
from pyllama.generation.request import PreparedRequest, Request
from pyllama.generation.speculation.speculator import Speculator
from pyllama.generation.stream import Producer
from tests.core.support import context, noise

SCORING = Sampling(temperature=0, prompt_logprobs=3)


def rows_of(model, tokens):
    ctx, batch = context(model), Batch(len(tokens))
    batch.add(tokens, logits="all")
    ctx.decode(batch)
    return [ctx.logprobs(index) for index in range(len(tokens) - 1)]


def assert_scored(model, tokens, scores):
    assert [each.id for each in scores] == tokens[1:]
    for each, row in zip(scores, rows_of(model, tokens), strict=True):
        assert each.logprob == pytest.approx(row[each.id], abs=0.05)
        ids, logprobs = zip(*each.top, strict=True)
        assert logprobs == pytest.approx(np.sort(row)[:-4:-1], abs=0.05)
        assert logprobs == pytest.approx(row[list(ids)], abs=0.05)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_cached_prompt_is_scored_whole(any_tiny, max_tokens):
    tokens = noise(50)
    with Session(any_tiny, 256, n_threads=1, n_ubatch=16) as session:
        session.advance(tokens)
        plain = session.complete(max_tokens).result()
        session.set_context(tokens)
        result = session.complete(max_tokens, SCORING).result()
        assert session.tokens == tokens + result.tokens
    assert_scored(any_tiny, tokens, result.prompt_logprobs)
    assert (result.tokens, result.finish_reason) == (plain.tokens, plain.finish_reason)
    assert (result.cached_tokens, result.logprobs, plain.prompt_logprobs) == (0, None, None)


def test_the_shortest_and_the_longest_prompt(tiny):
    with Session(tiny, 20, n_threads=1) as session:
        session.advance([5])
        assert session.complete(0, SCORING).result().prompt_logprobs == []
        session.set_context(noise(20))
        result = session.complete(None, Sampling(prompt_logprobs=0, logit_bias={5: 99})).result()
    assert result.finish_reason == "context_full"
    expected = [
        row[token] for row, token in zip(rows_of(tiny, noise(20)), noise(20)[1:], strict=True)
    ]
    assert [each.logprob for each in result.prompt_logprobs] == pytest.approx(expected, abs=0.05)
    assert {each.top for each in result.prompt_logprobs} == {()}


def test_scoring_goes_on_after_the_cache_is_lost(tiny):
    tokens, ctx = noise(30), context(tiny)
    prepared = PreparedRequest(Request(tokens, 0, SCORING), tuple(tokens))
    generation = Generation(tiny, prepared, 256, Producer(), Speculator(False, tiny), Abort())
    generation.score(ctx, 0, 0, 12, None)
    assert (generation.reusable, generation.scorer.unscored, generation.ended) == (12, 17, False)
    ctx.memory.remove(0, 3)
    for cached, size in (3, 4), (7, 10), (17, 99):
        assert ctx.memory.tokens(0) == tokens[:cached]
        generation.score(ctx, 0, cached, size, None)
    assert (generation.reusable, generation.scorer.unscored, generation.ended) == (29, 0, True)
    generation.finish()
    assert_scored(tiny, tokens, generation.stream.outcome.prompt_logprobs)


def test_a_decode_holds_a_bounded_number_of_logits(tiny, monkeypatch):
    sizes, decode = [], Context.decode
    with Session(tiny, 256, n_threads=1) as session:
        session.advance(noise(26))
        monkeypatch.setattr(scoring, "MAX_LOGITS", 10 * tiny.n_vocab)
        monkeypatch.setattr(Context, "decode", lambda *a: (sizes.append(len(a[1])), decode(*a)))
        session.complete(0, SCORING).result()
    assert sizes == [10, 10, 5]


def test_against_transformers(f16, reference):
    with Session(f16, 256, n_threads=1) as session:
        for case in reference["continuations"]:
            session.set_context([*case["tokens"], case["top5"][1]])
            last = session.complete(0, Sampling(prompt_logprobs=5)).result().prompt_logprobs[-1]
            assert last.logprob == pytest.approx(case["top5_logprob"][1], abs=0.02)
            expected = dict(zip(case["top5"], case["top5_logprob"], strict=True))
            assert dict(last.top) == pytest.approx(expected, abs=0.02)


def test_a_lone_sampler_warns(tiny):
    with pytest.warns(UserWarning, match="prompt_logprobs has no effect"):
        Sampler(tiny, SCORING)
