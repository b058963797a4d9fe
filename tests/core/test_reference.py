"""The real models against what transformers computes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama import Feed, Model, Sampler
from tests.core.support import context, holding

NEAR_TIE = 0.02


def greedy(model, prompt, count):
    ctx, sampler, tokens = context(model), Sampler(model), []
    while len(tokens) < count:
        feed = Feed(tokens[-1:] or prompt, sampler=sampler, limit=count - len(tokens))
        tokens += ctx.generate([feed])[0].tokens
    return tokens


def decided(case):
    """The greedy tokens up to the first near-tie, where either choice is right."""
    ties = [at for at, margin in enumerate(case["greedy_margin"]) if margin < NEAR_TIE]
    return case["greedy"][: min(ties, default=None)]


def test_tokens_and_round_trips(f16, reference):
    for case in reference["tokenizations"]:
        assert f16.tokenize(case["text"]) == case["tokens"]
        assert f16.detokenize(case["tokens"]) == case["text"]


def test_chats(f16, reference):
    for case in reference["chats"]:
        assert f16.chat_prompt(case["messages"]) == case["tokens"]
        assert f16.detokenize(case["tokens"], special=True) == case["text"]


def test_log_probabilities(f16, reference):
    for case in reference["continuations"]:
        logprobs = holding(f16, f16.tokenize(case["prompt"])).logprobs()
        assert logprobs[case["top5"]] == pytest.approx(case["top5_logprob"], abs=0.02)


@pytest.mark.slow
def test_greedy_continuations_on_four_threads_at_once(f16, reference):
    def run(case):
        return greedy(f16, case["tokens"], len(decided(case)))

    cases = reference["continuations"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, cases)) == list(map(decided, cases))
    assert f16.detokenize(cases[0]["greedy"]) == cases[0]["greedy_text"]


def test_embeddings(minilm_path, minilm_reference):
    model, cases = Model(minilm_path), minilm_reference["embeddings"]
    assert [model.tokenize(case["text"]) for case in cases] == [case["tokens"] for case in cases]
    ctx = context(model, None, embeddings=True)
    rows = ctx.embed([case["text"] for case in cases] * 12)
    assert ((rows * np.array([case["vector"] for case in cases] * 12)).sum(axis=1) > 0.999).all()
    assert ctx.max_length == 512
