import dataclasses

import numpy as np
import pytest

from pyllama import Model, Sampler, Sampling

UNUSED = [
    ({"penalty_last_n": 0}, {"repeat_penalty": 2}),
    ({"presence_penalty": 3}, {"penalty_last_n": 8}),
    ({}, {"penalty_last_n": 8}),
    ({}, {"dry_base": 3, "dry_allowed_length": 1, "dry_last_n": 9, "dry_breakers": ["a"]}),
    ({"dry_last_n": 0}, {"dry_multiplier": 9}),
    ({}, {"mirostat_tau": 1, "mirostat_eta": 1}),
    ({"mirostat": 2}, {"top_k": 1, "top_p": 0.1, "min_p": 0.9, "temperature_range": 0.5}),
    ({}, {"xtc_threshold": 0.3}),
    ({}, {"temperature_exponent": 3}),
    ({}, {"adaptive_decay": 0.1}),
    ({"temperature": 0}, {"mirostat": 2, "xtc_probability": 1, "temperature_range": 2}),
]


@pytest.mark.parametrize(("base", "unused"), UNUSED)
def test_an_unused_setting_warns_once_at_the_caller_and_changes_nothing(tiny_paths, base, unused):
    with pytest.warns(UserWarning, match="has no effect") as caught:
        sampling = Sampling(seed=1, **base, **unused)
    [warning] = caught
    assert warning.filename == __file__
    assert all(name in str(warning.message) for name in unused)

    plain = Sampling(seed=1, **base)
    with Model(tiny_paths["plain"]) as model:
        row = np.random.default_rng(0).normal(0, 3, model.n_vocab)
        one, other = Sampler(model, sampling), Sampler(model, plain)
        assert all(one.sample_logits(row) == other.sample_logits(row) for _ in range(100))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "top_k": 1, "top_p": 0.5, "min_p": 0.1, "seed": 3},
        {"mirostat": 2, "mirostat_tau": 3, "top_k": 0, "top_p": 1, "min_p": 0},
        {"penalty_last_n": 0, "dry_last_n": 0, "frequency_penalty": 1},
        {"repeat_penalty": 1.1, "penalty_last_n": 8, "dry_multiplier": 1, "dry_base": 2},
        {"adaptive_target": 0, "adaptive_decay": 0.5},
        dataclasses.asdict(Sampling()),
    ],
)
def test_ordinary_settings_do_not_warn(settings):
    assert dataclasses.replace(Sampling(), **settings) == Sampling(**settings)


def test_a_repeated_bias_warns_and_the_last_counts():
    with pytest.warns(UserWarning, match="logit_bias") as caught:
        sampling = dataclasses.replace(Sampling(), logit_bias=[(7, 1), (7, 2)])
    assert sampling.logit_bias == ((7, 2),)
    assert caught[0].filename == __file__


def recommending(tiny_with, **settings):
    return tiny_with(metadata={f"general.sampling.{key}": value for key, value in settings.items()})


@pytest.mark.filterwarnings("error")
def test_unused_settings_in_a_models_file_do_not_warn(tiny_with):
    model = recommending(tiny_with, xtc_probability=0.5, mirostat_tau=3.0, penalty_last_n=2**17)
    assert Sampling.from_model(model) == Sampling(xtc_probability=0.5)
    assert Sampling.from_model(model, temperature=0) == Sampling(temperature=0)
    switched_on = {"mirostat": 2, "repeat_penalty": 1.5}
    expected = Sampling(mirostat_tau=3, penalty_last_n=2**16, **switched_on)
    assert Sampling.from_model(model, **switched_on) == expected
    with pytest.warns(UserWarning, match="setting mirostat_eta has no effect"):
        Sampling.from_model(model, mirostat_eta=1)


def test_a_bad_setting_in_a_models_file_is_named_and_left_out(tiny_with):
    model = recommending(tiny_with, temp=0.5, penalty_repeat=0.0)
    with pytest.warns(UserWarning, match="general.sampling.penalty_repeat has no effect"):
        assert Sampling.from_model(model) == Sampling(temperature=0.5)
