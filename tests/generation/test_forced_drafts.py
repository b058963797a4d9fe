import dataclasses
import json

import pytest

from pyllama import Context, Engine, Feed, Model, Sampler, Sampling, Session
from pyllama.constraints.lark import Lark
from pyllama.core.sampling.drafts import forced_tokens
from tests.components import require_module

require_module("llguidance")
models = require_module("tests.models")

FIELDS = {
    "customer_satisfaction_level": {"enum": ["very_satisfied", "not_satisfied_at_all"]},
    "recommended_follow_up_action": {"enum": ["escalate_to_manager", "offer_a_full_refund"]},
}
SCHEMA = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
PROMPT = f"A ticket, as JSON with the schema {json.dumps(SCHEMA)}:\n"


@pytest.fixture(scope="module")
def real(f16_path):
    with Model(f16_path) as model:
        yield model


def one_by_one(sampling):
    return dataclasses.replace(sampling, custom=lambda candidates, tokens: None)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"customer_satisfaction_level":"very', '_satisfied","recommended_follow_up_action":"'),
        ('{"customer_satisfaction_level": "very', '_satisfied", "recommended_follow_up_action": "'),
        (
            '{\n  "customer_satisfaction_level": "very',
            '_satisfied",\n  "recommended_follow_up_action": "',
        ),
        ("{", ""),
    ],
)
def test_the_draft_follows_the_answers_own_white_space(real, written, expected):
    sampler = Sampler(real, Sampling(json_schema=SCHEMA))
    for token in real.tokenize(written, False):
        sampler.accept(token)
    before = sampler.allowed()
    assert forced_tokens(sampler, 30) == real.tokenize(expected, False)
    assert (sampler.allowed() == before).all()


def test_sentencepiece_adds_no_space_to_a_draft(tmp_path):
    with Model(models.write_model(tmp_path / "model.gguf", sentencepiece=True)) as model:
        sampler = Sampler(model, Sampling(grammar='root ::= "abcdefgh:" [0-9]'))
        draft = forced_tokens(sampler, 30)
        for token in draft:
            sampler.accept(token)
        assert model.detokenize(draft) == "abcdefgh:"


def test_an_idle_constraint_drafts_nothing(tiny):
    sampler = Sampler(tiny, _lark=Lark('start: "0123456789"', trigger=(1,)))
    assert forced_tokens(sampler, 5) == []
    sampler.accept(1)
    assert forced_tokens(sampler, 5) == list(b"01234")


def test_drafts_change_neither_tokens_nor_logprobs(real, drafts):
    sampling = Sampling(json_schema=SCHEMA, temperature=0, logprobs=2)
    with Engine(real, n_ctx=256, n_threads=1, speculate=False) as engine:
        plain = engine.submit(PROMPT, 60, one_by_one(sampling)).result()
        assert not drafts.drafted
        drafted = engine.submit(PROMPT, 60, sampling).result()
    assert drafts.drafted > len(drafted.tokens) / 2
    assert drafted.tokens == plain.tokens == [each.id for each in drafted.logprobs]
    for ours, theirs in zip(drafted.logprobs, plain.logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=0.05)
        assert ours.top[0][1] == pytest.approx(theirs.top[0][1], abs=0.05)


@pytest.mark.parametrize(("n_ctx", "n_batch"), [(200, 200), (200, 4), (20, 20)])
def test_every_kind_of_model_gives_the_same_tokens(any_tiny, drafts, n_ctx, n_batch):
    sampling = Sampling(json_schema=SCHEMA, seed=1)
    results = []
    for each in (one_by_one(sampling), sampling):
        with Session(any_tiny, n_ctx, n_batch=n_batch, n_threads=1, speculate=False) as session:
            session.advance([1, 2, 3])
            results.append(session.complete(sampling=each).result())
            assert session.tokens == [1, 2, 3, *results[-1].tokens]
    assert results[0] == results[1]
    assert drafts.accepted or n_batch == 4  # a draft of three need not pay


def test_a_step_draws_through_a_draft_with_a_schema_and_logprobs(tiny):
    sampler = Sampler(tiny, Sampling(json_schema={"const": 12345}, logprobs=0))
    with Context(tiny, n_ctx=32, n_threads=1) as ctx:
        [drawn] = ctx.generate([Feed([1], 0, sampler, 4, list(b"123"))])
    assert drawn.tokens == list(b"1234")
    assert sampler.logprobs.id == ord("4")
