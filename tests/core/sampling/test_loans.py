"""A sampler follows the raw calls made through its `pointer()`."""

import numpy as np
import pytest

from pyllama import Sampler, Sampling, StateError
from pyllama.raw import lib
from tests.core.support import N_VOCAB, holding

PENALIZING = Sampling(temperature=0, repeat_penalty=2)
LOGITS = 1 - np.arange(N_VOCAB, dtype=np.float32) / 100


def test_a_clone_knows_what_was_accepted(plain):
    sampler = Sampler(plain, PENALIZING, prompt=[0])
    with sampler.pointer() as chain:
        lib.llama_sampler_accept(chain, 1)
    assert sampler.clone().sample_logits(LOGITS) == sampler.sample_logits(LOGITS) == 2


def test_a_raw_reset_forgets_the_prompt_and_a_safe_one_recalls_it(plain):
    sampler = Sampler(plain, PENALIZING, prompt=[0])
    with sampler.pointer() as chain:
        lib.llama_sampler_reset(chain)
    assert sampler.clone().sample_logits(LOGITS) == sampler.sample_logits(LOGITS) == 0
    sampler.reset()
    assert sampler.sample_logits(LOGITS) == 1


def test_custom_is_shown_what_was_sampled(plain):
    seen, ctx = [], holding(plain, [1, 2])
    sampler = Sampler(plain, Sampling(custom=lambda _, tokens: seen.append(list(tokens))))
    sampler.accept(5)
    with sampler.pointer() as chain, ctx.pointer() as raw:
        token = lib.llama_sampler_sample(chain, raw, -1)
    sampler.clone().sample(ctx)
    sampler.sample(ctx)
    assert seen == [[5, token]] * 2


def test_stages_may_be_removed(plain):
    sampling = Sampling(temperature=0, repeat_penalty=2, grammar='root ::= "z"')
    sampler = Sampler(plain, sampling, prompt=[0])
    with sampler.pointer() as chain:
        lib.llama_sampler_free(lib.llama_sampler_chain_remove(chain, 0))
    assert sampler.allowed().all()
    assert sampler.clone().sample_logits(LOGITS) == sampler.sample_logits(LOGITS) == 1


def test_a_stage_that_was_changed_alone_is_not_cloned(plain):
    sampler = Sampler(plain, PENALIZING)
    with sampler.pointer() as chain:
        lib.llama_sampler_accept(lib.llama_sampler_chain_get(chain, 0), 0)
    with pytest.raises(StateError, match="reset"):
        sampler.clone()
    sampler.reset()
    assert sampler.clone().sample_logits(LOGITS) == 0
