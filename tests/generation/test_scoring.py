import asyncio

import pytest

from pyllama import Batch, ContextFullError, Engine, Sampling, Session
from tests.core.support import context, noise
from tests.generating import PATIENCE
from tests.generation.test_prompt_logprobs import SCORING, assert_scored


def logprob(model, prompt, continuation):
    ctx, batch = context(model), Batch(256)
    batch.add(prompt + continuation, logits="all")
    ctx.decode(batch)
    return sum(ctx.logprobs(len(prompt) - 1 + at)[token] for at, token in enumerate(continuation))


def test_continuations_are_scored_and_the_session_stays_as_it_was(any_tiny):
    prompt, continuations = noise(90), [noise(30, 1), [4], [], noise(2, 2), noise(30, 1)]
    with Session(any_tiny, 256, n_threads=1, n_ubatch=16) as session:
        session.advance(prompt)
        wanted = session.deep_copy().complete(5).result().tokens
        expected = [logprob(any_tiny, prompt, each) for each in continuations]
        assert session.score(continuations) == pytest.approx(expected, abs=0.05)
        assert asyncio.run(session.score_async([[4]])) == pytest.approx(expected[1:2], abs=0.05)
        assert session.tokens == prompt
        assert session.complete(5).result().tokens == wanted


def test_the_prompt_is_decoded_once(tiny, monkeypatch):
    session, decoded, add = Session(tiny, 256, n_threads=1), [], Batch.add
    session.advance(noise(100))
    monkeypatch.setattr(Batch, "add", lambda s, t, **k: decoded.append(len(t)) or add(s, t, **k))
    session.score([noise(5, seed) for seed in range(4)])
    assert decoded == [4] * 4


def test_scores_equal_transformers(f16, reference):
    case = reference["continuations"][0]
    with Session(f16, 512) as session:
        session.advance(case["tokens"])
        scores = session.score([[token] for token in case["top5"]])
    assert scores == pytest.approx(case["top5_logprob"], abs=0.02)


def test_what_cannot_be_scored_is_refused(tiny):
    session = Session(tiny, 20, n_threads=1)
    with pytest.raises(ValueError, match="empty"):
        session.score(["a"])
    session.advance(noise(10))
    with pytest.raises(TypeError, match="list"):
        session.score("a")
    with pytest.raises(ContextFullError):
        session.score([[1], noise(12)])
    assert len(session.score([noise(11)])) == 1


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_engine_scores_cached_prompts_whole_beside_other_work(any_tiny, max_tokens):
    prompts = [noise(150), noise(150)[:100] + noise(20, 1), [5]]
    with Engine(any_tiny, 512, 2, n_threads=1, n_ubatch=16) as engine:
        plain = engine.submit(prompts[0], max_tokens or 1).result(PATIENCE)
        stream = engine.submit(prompts[0], 60, Sampling(temperature=0, ignore_eos=True))
        completions = [engine.submit(each, max_tokens, SCORING) for each in prompts]
        results = [each.result(PATIENCE) for each in completions]
        assert len(stream.result(PATIENCE).tokens) == 60
    for tokens, result in zip(prompts, results, strict=True):
        assert_scored(any_tiny, tokens, result.prompt_logprobs)
    assert results[0].tokens == plain.tokens[:max_tokens]
