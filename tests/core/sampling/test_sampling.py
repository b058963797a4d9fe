import dataclasses
import math
import pickle

import numpy as np
import pytest

from pyllama import BusyError, Sampler, Sampling
from tests.core.sampling import llama_chain
from tests.core.support import END, EOS, N_VOCAB, assert_continues, batch_of, holding, noise

# Each differs from those before it in a setting that changes the outcome.
SETTINGS = [
    {},
    {"seed": 2},
    {"temperature": 0},
    {"temperature": 1.7},
    {"top_k": 3},
    {"top_p": 0.5},
    {"min_p": 0.3},
    {"top_k": 0, "top_p": 1, "min_p": 0},
    {"top_k": 200, "top_p": 1, "min_p": 0},
    {"ignore_eos": True},
    {"logit_bias": {0: -math.inf, 1: -3, 250: 14}},
    {"logit_bias": {EOS: 50, END: 50, 1: -1}, "ignore_eos": True},
    {"logit_bias": {0: -9, 1: -9, 250: 12}, "temperature": 0},
    {"repeat_penalty": 3},
    {"repeat_penalty": 3, "penalty_last_n": 4},
    {"repeat_penalty": 3, "penalty_last_n": 4, "top_k": 2},
    {"repeat_penalty": 0.3},
    {"frequency_penalty": 2},
    {"frequency_penalty": 2, "temperature": 0},
    {"presence_penalty": 9, "top_k": 5},
    {"presence_penalty": -12, "top_k": 5},
    {"typical_p": 0.3},
    {"top_n_sigma": 0.3},
    {"temperature_range": 0.7},
    {"temperature_range": 0.7, "temperature_exponent": 5},
    {"xtc_probability": 0.5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.2},
    {"dry_multiplier": 1, "dry_allowed_length": 1},
    {"dry_multiplier": 0.3},
    {"dry_multiplier": 0.3, "dry_allowed_length": 1, "dry_base": 20},
    {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_last_n": 8},
    {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_breakers": ["\1"]},
    {"mirostat": 1},
    {"mirostat": 2},
    {"mirostat": 2, "mirostat_tau": 2},
    {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 1},
    {"adaptive_target": 0.2},
    {"adaptive_target": 0.2, "adaptive_decay": 0},
    {"infill": True},
]
PROMPT = [0, 1, 2, 200, 201]
# The same few tokens lead in every row, so that penalties matter.
ROWS = np.random.RandomState(0).randn(200, N_VOCAB) - 2 * np.log1p(np.arange(N_VOCAB)) + 4
ROWS[::5, EOS] += 10


def sampling_of(settings):
    return Sampling(**{"seed": 1} | settings)


def draws(sampler, rows=ROWS):
    return [sampler.sample_logits(row) for row in rows]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_tokens_are_those_of_llama_cpp_on_all_candidates(plain, settings):
    sampling = sampling_of(settings)
    expected = llama_chain.draw_all(plain, sampling, PROMPT, ROWS)
    assert draws(Sampler(plain, sampling, PROMPT)) == expected


def test_every_setting_is_tried_and_matters(plain):
    outcomes = [draws(Sampler(plain, sampling_of(each), PROMPT)) for each in SETTINGS]
    assert [
        each for each, got in zip(SETTINGS, outcomes, strict=True) if outcomes.count(got) > 1
    ] == []
    untried = {field.name for field in dataclasses.fields(Sampling)}.difference(*SETTINGS)
    in_python = {"logits_processors", "custom"}
    assert untried == {
        "grammar",
        "json_schema",
        "logprobs",
        "prompt_logprobs",
        *in_python,
        "penalize_prompt",
    }


@pytest.mark.parametrize("settings", [{}, {"repeat_penalty": 1.3}, {"top_k": 900}], ids=str)
def test_the_tokens_are_those_of_llama_cpp_in_a_real_vocabulary(f16, settings):
    rows = 3 * np.random.RandomState(0).randn(f16.n_vocab) + np.zeros((30, 1))
    sampling = sampling_of(settings)
    assert draws(Sampler(f16, sampling), rows) == llama_chain.draw_all(f16, sampling, [], rows)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_reset_starts_again_and_a_clone_goes_on_alike(plain, settings):
    sampler = Sampler(plain, sampling_of(settings), PROMPT)
    expected = draws(sampler, ROWS[:80])
    sampler.reset()
    assert draws(sampler, ROWS[:40]) == expected[:40]
    if "adaptive_target" in settings or (settings == {"mirostat": 1} and not llama_chain.IS_PINNED):
        with pytest.raises(ValueError, match="cannot copy"):
            sampler.clone()
        return
    clone = sampler.clone()
    assert draws(clone, ROWS[40:80]) == draws(sampler, ROWS[40:80]) == expected[40:]
    clone.reset()
    assert draws(clone, ROWS[:80]) == expected


def test_without_a_seed_samplers_differ(plain):
    assert draws(Sampler(plain, Sampling())) != draws(Sampler(plain, Sampling()))


def test_accept_counts_for_the_penalties(plain):
    sampler = Sampler(plain, Sampling(0, presence_penalty=99))
    second, best = np.argsort(ROWS[1])[-2:]
    sampler.accept(best)
    assert sampler.sample_logits(ROWS[1]) == second


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"temprature": 1}, TypeError, "did you mean 'temperature'"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer"),
        ({"top_p": 2}, ValueError, "top_p must be from 0 to 1"),
        ({"ignore_eos": "no"}, TypeError, "True or False"),
        ({"logit_bias": {1: math.inf}}, ValueError, "a bias"),
        ({"dry_breakers": "ab"}, TypeError, "list of strings"),
        ({"custom": 1}, TypeError, "function"),
        ({"grammar": "", "json_schema": {}}, ValueError, "not both"),
        ({"mirostat": 2, "adaptive_target": 0.5}, ValueError, "one of them"),
        ({"infill": True, "top_k": 0}, ValueError, "top_k from 1 to 1000"),
        ({"infill": True, "ignore_eos": True}, ValueError, "ends the text"),
    ],
)
def test_bad_settings(settings, error, words):
    with pytest.raises(error, match=words):
        Sampling(**settings)


def test_settings_are_a_frozen_value():
    biases = {1: 2.0}
    sampling = Sampling(logit_bias=biases)
    biases[2] = 1
    assert {sampling, pickle.loads(pickle.dumps(sampling))} == {Sampling(logit_bias={1: 2})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        sampling.top_k = 1


def test_a_sampler_of_another_model(plain, tiny_of):
    ctx = holding(plain, [1])
    for sampling in (None, Sampling(logprobs=0)):
        with pytest.raises(ValueError, match="another model"):
            Sampler(tiny_of(), sampling).sample(ctx)
        with pytest.raises(ValueError, match="another model"):
            ctx.step(batch_of([2]), Sampler(tiny_of(), sampling))
    assert_continues(ctx, [1])


def test_logprobs_are_the_models_own(plain):
    ctx = holding(plain, noise(5))
    sampler = Sampler(plain, Sampling(logprobs=3, logit_bias={9: 99}))
    assert sampler.sample(ctx) == sampler.logprobs.id == 9
    chances = np.exp(ctx.logits().astype(float))
    expected = np.log(chances / chances.sum())
    assert sampler.logprobs.logprob == pytest.approx(expected[9], abs=1e-5)
    best = np.argsort(-expected)[:3]
    assert sampler.logprobs.top == tuple((id_, pytest.approx(expected[id_])) for id_ in best)


def test_a_custom_sampler_edits_or_chooses(plain):
    def only_odd(candidates, _):
        candidates["logit"][::2] = -np.inf
        candidates.sort(order="logit")

    odd = Sampler(plain, Sampling(0, custom=only_odd))
    assert draws(odd, ROWS[:9]) == [1 + 2 * row[1::2].argmax() for row in ROWS[:9]]
    counting = Sampler(plain, Sampling(custom=lambda _, so_far: len(so_far)))
    assert draws(counting, ROWS[:2]) + draws(counting.clone(), ROWS[:2]) == [0, 1, 2, 3]


def test_a_custom_sampler_cannot_break_the_grammar(plain):
    def level(candidates, _):
        candidates["logit"] = 0

    assert draws(Sampler(plain, Sampling(grammar='root ::= "q"', custom=level)), ROWS[:1]) == [113]
    with pytest.raises(ValueError, match="does not allow"):
        draws(Sampler(plain, Sampling(grammar='root ::= "q"', custom=lambda *_: 5)))


@pytest.mark.parametrize(
    ("misstep", "error"),
    [
        (lambda ctx, sampler, candidates: 1 / 0, ZeroDivisionError),
        (lambda ctx, sampler, candidates: ctx.memory.clear(), BusyError),
        (lambda ctx, sampler, candidates: ctx.close(), BusyError),
        (lambda ctx, sampler, candidates: sampler.close(), BusyError),
        (lambda ctx, sampler, candidates: sampler.send(), BusyError),
        (lambda ctx, sampler, candidates: N_VOCAB, ValueError),
        (lambda ctx, sampler, candidates: candidates, TypeError),
        (lambda ctx, sampler, candidates: candidates["id"].fill(-1), ValueError),
        (lambda ctx, sampler, candidates: candidates["logit"].fill(np.nan), ValueError),
    ],
)
def test_a_custom_samplers_misstep_reaches_the_caller(plain, misstep, error):
    plan = [lambda *_: 3, misstep, misstep]
    ctx = holding(plain, [1])
    sampler = Sampler(plain, Sampling(custom=lambda found, _: plan.pop()(ctx, sampler, found)))
    with pytest.raises(error):
        sampler.sample(ctx)
    with pytest.raises(error):
        ctx.step(batch_of([2]), sampler)
    assert sampler.sample(ctx) == 3
    assert_continues(ctx, [1, 2])


@pytest.mark.parametrize(("penalize_prompt", "expected"), [(True, [2, 1]), (False, [1, 2])])
def test_the_repeat_penalty_may_leave_the_prompt_out(plain, penalize_prompt, expected):
    sampling = Sampling(0, repeat_penalty=2, penalize_prompt=penalize_prompt)
    sampler, logits = Sampler(plain, sampling, [1]), np.zeros(plain.n_vocab)
    logits[1:3] = 3, 2
    assert [sampler.sample_logits(logits) for _ in range(2)] == expected
