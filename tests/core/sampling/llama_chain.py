"""llama.cpp's own samplers, chained as its programs do and given every candidate."""

import functools
import math

import numpy as np

from pyllama.raw import ffi, lib

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
IS_PINNED = hasattr(lib, "llama_process")
LONGER_THAN_ANY_TEST = 1000
OUTPUT_PENALTIES = 2  # their place in the chain


def draw_all(model, sampling, prompt, rows):
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    with model.pointer() as raw:
        for stage in _stages(model, lib.llama_model_get_vocab(raw), sampling):
            lib.llama_sampler_chain_add(chain, stage)
        for token in prompt:
            lib.llama_sampler_accept(chain, token)
        lib.llama_sampler_reset(lib.llama_sampler_chain_get(chain, OUTPUT_PENALTIES))
        tokens = [_draw(chain, row) for row in rows]
        lib.llama_sampler_free(chain)
    return tokens


def _draw(chain, logits):
    candidates = np.zeros(len(logits), CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    data = ffi.from_buffer("llama_token_data[]", candidates)
    listed = ffi.new("llama_token_data_array *", [data, len(logits), -1, False])
    lib.llama_sampler_apply(chain, listed)
    token = listed.data[listed.selected].id
    lib.llama_sampler_accept(chain, token)
    return token


def _stages(model, vocab, s):
    size, endings = model.n_vocab, model.special_tokens.endings
    biases = [*s.logit_bias, *((token, -math.inf) for token in endings if s.ignore_eos)]
    yield lib.llama_sampler_init_logit_bias(size, len(biases), biases)
    penalties = functools.partial(lib.llama_sampler_init_penalties, *[size] * IS_PINNED)
    yield penalties(s.penalty_last_n, s.repeat_penalty, 0, 0)
    yield penalties(LONGER_THAN_ANY_TEST, 1, s.frequency_penalty, s.presence_penalty)
    breakers = [ffi.new("char[]", text.encode()) for text in s.dry_breakers]
    dry = s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_last_n, breakers, len(breakers)
    yield lib.llama_sampler_init_dry(vocab, *[model.n_ctx_train] * (not IS_PINNED), *dry)
    if s.temperature == 0:
        yield lib.llama_sampler_init_greedy()
    elif s.mirostat == 1:
        yield lib.llama_sampler_init_temp(s.temperature)
        yield lib.llama_sampler_init_mirostat(size, s.seed, s.mirostat_tau, s.mirostat_eta, 100)
    elif s.mirostat == 2:
        yield lib.llama_sampler_init_temp(s.temperature)
        yield lib.llama_sampler_init_mirostat_v2(s.seed, s.mirostat_tau, s.mirostat_eta)
    else:
        yield lib.llama_sampler_init_top_n_sigma(s.top_n_sigma)
        yield lib.llama_sampler_init_top_k(s.top_k)
        yield lib.llama_sampler_init_typical(s.typical_p, 1)
        yield lib.llama_sampler_init_top_p(s.top_p, 1)
        yield lib.llama_sampler_init_min_p(s.min_p, 1)
        yield lib.llama_sampler_init_xtc(s.xtc_probability, s.xtc_threshold, 1, s.seed)
        if s.infill:
            yield lib.llama_sampler_init_infill(vocab)
        yield lib.llama_sampler_init_temp_ext(
            s.temperature, s.temperature_range, s.temperature_exponent
        )
        if s.adaptive_target is None:
            yield lib.llama_sampler_init_dist(s.seed)
        else:
            yield lib.llama_sampler_init_adaptive_p(s.adaptive_target, s.adaptive_decay, s.seed)
