"""Hazards of sampling."""

import numpy as np
import pytest

from pyllama import GrammarError, Sampler, Sampling
from tests.core.support import N_VOCAB, holding, noise

EVERYTHING = {"top_k": 0, "top_p": 1, "min_p": 0}
LOGITS = np.linspace(3, -3, N_VOCAB)


def test_a_sampler_always_has_a_selector_and_needs_logits(plain):
    """llama.cpp aborts."""
    ctx, sampler = holding(plain, noise(5)), Sampler(plain, Sampling(1, **EVERYTHING))
    with pytest.raises(IndexError, match="no logits"):
        sampler.sample(ctx, 0)
    assert 0 <= sampler.sample(ctx) < N_VOCAB


@pytest.mark.parametrize("sampling", [None, Sampling(), Sampling(**EVERYTHING)])
def test_logits_that_are_not_finite_are_refused(plain, sampling):
    """Greedy sampling gives the first token, and a random draw the last."""
    sampler, logits = Sampler(plain, sampling), np.full(N_VOCAB, -np.inf)
    with pytest.raises(GrammarError, match="no token is left"):
        sampler.sample_logits(logits)
    for bad in (np.nan, np.inf, 1e300):
        with pytest.raises(ValueError, match="NaN or"):
            sampler.sample_logits([bad, *LOGITS[1:]])
    logits[9] = -5
    assert sampler.sample_logits(logits) == 9


@pytest.mark.parametrize(
    "setting", [{"temperature": np.nan}, {"repeat_penalty": 0}, {"penalty_last_n": -1}]
)
def test_settings_out_of_range_are_refused(setting):
    """The draw sticks on the last token, or the penalties are switched off."""
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be from"):
        Sampling(**setting)


def test_a_temperature_near_zero_does_not_overflow(plain):
    peaked = np.array([14, *np.zeros(N_VOCAB - 1)])
    cooling = Sampling(1, temperature_range=1, temperature_exponent=10, **EVERYTHING)
    for sampling in (Sampling(1e-40), cooling):
        assert Sampler(plain, sampling).sample_logits(peaked) == 0
    with pytest.raises(ValueError, match="too large"):
        Sampler(plain, Sampling(1e-5, **EVERYTHING)).sample_logits(peaked * 1e35)


@pytest.mark.parametrize("setting", [{"typical_p": 0.9}, {"mirostat": 1}])
def test_a_probability_of_zero_does_not_spoil_the_draw(plain, setting):
    """The logarithm of zero makes NaN of every score."""

    def draws(floor):
        sampler = Sampler(plain, Sampling(1, seed=1, **EVERYTHING, **setting))
        return [sampler.sample_logits([*LOGITS[:50], *[floor] * (N_VOCAB - 50)]) for _ in range(30)]

    assert draws(-500) == draws(-np.inf)
