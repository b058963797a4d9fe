"""Ids, indices, enums, and the kinds and order of calls."""

import ctypes

import numpy as np
import pytest

from pyllama import NativeError
from tests.checked.support import N_VOCAB, decode, fill, new_chain, new_context


def test_a_token_is_in_the_vocabulary(api, lib, vocab):
    assert api.string(lib.llama_vocab_get_text(vocab, np.int64(97))) == b"a"
    for token in (-1, N_VOCAB):
        for misuse in (
            lambda it: lib.llama_vocab_get_text(vocab, it),
            lambda it: lib.llama_vocab_is_control(vocab, it),
            lambda it: lib.llama_token_to_piece(vocab, it, bytearray(8), 8, 0, True),
            lambda it: lib.llama_detokenize(vocab, [1, it], 2, bytearray(8), 8, False, False),
        ):
            with pytest.raises(ValueError, match=r"vocabulary.* 288 tokens"):
                misuse(token)
    assert not lib.llama_vocab_is_eog(vocab, -1)


def test_a_sequence_and_a_divisor_are_in_range(api, lib, model, own):
    ctx = own(new_context(lib, model, n_seq_max=2), "llama_free")
    decode(api, ctx, 1, 2, 3)
    memory = lib.llama_get_memory(ctx)
    for misuse, why in [
        (lambda: lib.llama_memory_seq_rm(memory, 2, 0, -1), "2 sequences"),
        (lambda: lib.llama_memory_seq_pos_max(memory, -1), "2 sequences"),
        (lambda: lib.llama_state_seq_get_size(ctx, 2), "2 sequences"),
        (lambda: lib.llama_memory_seq_div(memory, 0, 0, -1, 0), "divisor"),
        (lambda: lib.llama_memory_seq_cp(memory, 0, 1, 0, 2), "whole sequence"),
    ]:
        with pytest.raises(ValueError, match=why):
            misuse()
    lib.llama_memory_seq_cp(memory, 0, 1, -1, -1)
    assert lib.llama_memory_seq_pos_max(memory, 1) == 2
    assert lib.llama_memory_seq_rm(memory, -1, -1, -1)


def test_no_integer_wraps_around(api, lib, own):
    with pytest.raises(OverflowError):
        lib.llama_sampler_init_top_k(2**32 + 5)
    with pytest.raises(OverflowError):
        lib.llama_context_default_params().n_ctx = -1
    seed = ctypes.c_uint32(5) if api.name == "ctypes" else api.ffi.cast("uint32_t", 5)
    assert (
        lib.llama_sampler_get_seed(own(lib.llama_sampler_init_dist(seed), "llama_sampler_free"))
        == 5
    )


def test_an_enum_has_only_its_members(api, lib, model):
    with pytest.raises(ValueError, match="type is 4, which is no value of enum ggml_type"):
        lib.ggml_row_size(4, 32)
    names = [api.string(lib.ggml_type_name(it)) for it in (lib.GGML_TYPE_F16, lib.GGML_TYPE_Q8_0)]
    assert names == [b"f16", b"q8_0"]
    for settings in {"type_k": 99}, {"type_k": lib.GGML_TYPE_I32}, {"n_batch": 0}:
        with pytest.raises(ValueError, match=next(iter(settings))):
            new_context(lib, model, **settings)


@pytest.mark.parametrize("api", ["cffi"], indirect=True)
def test_a_bare_handle_waives_the_conditions_on_it(api, lib, vocab):
    for call in (
        lambda: lib.llama_vocab_get_text(api.bare(vocab), -1),
        lambda: api.bare(lib.llama_vocab_get_text)(vocab, -1),
    ):
        with pytest.raises(NativeError):
            call()


@pytest.mark.parametrize(
    ("kind", "settings", "call", "count", "why"),
    [
        ("plain", {"n_batch": 32}, "llama_decode", 33, "n_batch is 32"),
        ("plain", {}, "llama_encode", 1, "no encoder"),
        ("plain", {"n_ubatch": 4, "attention_type": 1}, "llama_decode", 5, "n_ubatch is 4"),
        ("t5", {}, "llama_decode", 1, "must encode before"),
        ("encoder", {"n_ctx": 1024, "n_ubatch": 1024}, "llama_encode", 1000, "only the positions"),
    ],
)
def test_a_batch_suits_its_context(api, lib, load, own, kind, settings, call, count, why):
    ctx = own(new_context(lib, own(load(kind), "llama_model_free"), **settings), "llama_free")
    with pytest.raises(ValueError, match=why):
        getattr(lib, call)(ctx, lib.llama_batch_get_one([5] * count, count))


def test_an_encoder_decoder_model_decodes_once_it_has_encoded(api, lib, load, own):
    ctx = own(new_context(lib, own(load("t5"), "llama_model_free")), "llama_free")
    assert lib.llama_encode(ctx, lib.llama_batch_get_one([5, 6], 2)) == decode(api, ctx, 0) == 0


def test_a_model_without_weights_tokenizes_but_does_not_decode(api, lib, load, own):
    ctx = own(new_context(lib, own(load(vocab_only=True), "llama_model_free")), "llama_free")
    with pytest.raises(ValueError, match="without its weights"):
        decode(api, ctx, 1)


def test_only_a_chain_takes_stages(lib, own):
    top_k, greedy = lib.llama_sampler_init_top_k(5), lib.llama_sampler_init_greedy()
    with pytest.raises(ValueError, match="top-k sampler is no chain"):
        lib.llama_sampler_chain_add(own(top_k, "llama_sampler_free"), greedy)
    if hasattr(lib, "llama_sampler_copy"):
        with pytest.raises(ValueError, match="not of one kind"):
            lib.llama_sampler_copy(top_k, greedy)
    lib.llama_sampler_free(greedy)


def test_sampling_needs_logits_and_a_selection(api, lib, ctx, own):
    greedy = own(lib.llama_sampler_init_greedy(), "llama_sampler_free")
    with pytest.raises(ValueError, match="no logits at index -1"):
        lib.llama_sampler_sample(greedy, ctx, -1)
    decode(api, ctx, 1, 2)
    with pytest.raises(ValueError, match="no logits at index 0"):
        lib.llama_sampler_sample(greedy, ctx, 0)
    with pytest.raises(ValueError, match="selects no token"):
        chain = own(new_chain(lib, lib.llama_sampler_init_top_k(5)), "llama_sampler_free")
        lib.llama_sampler_sample(chain, ctx, -1)


def test_a_grammar_samples_as_in_c_and_is_not_broken_by_a_mistake(api, lib, vocab, ctx, own):
    def constrained(*first):
        grammar = lib.llama_sampler_init_grammar(vocab, b"root ::= [a-h] [0-9] [x-z]", b"root")
        return own(
            new_chain(lib, *first, grammar, lib.llama_sampler_init_dist(1)), "llama_sampler_free"
        )

    lib.llama_decode(ctx, fill(own(lib.llama_batch_init(3, 0, 1), "llama_batch_free"), [1, 2, 3]))
    ours, theirs = constrained(), constrained()
    for index in range(3):
        token = lib.llama_sampler_sample(ours, ctx, index)
        assert token == api.bare(lib.llama_sampler_sample)(theirs, ctx, index)
        with pytest.raises(ValueError, match=f"forbids the token {token}"):
            lib.llama_sampler_accept(ours, token)
    lib.llama_get_logits_ith(ctx, -1)[ord("!")] = 1e9
    with pytest.raises(ValueError, match="put the grammar first"):
        lib.llama_sampler_sample(constrained(lib.llama_sampler_init_top_k(1)), ctx, -1)
