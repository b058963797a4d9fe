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


def test_a_cache_with_one_stream_takes_any_sequence(api, lib, ctx):
    decode(api, ctx, 1, 2)
    lib.llama_memory_seq_cp(memory := lib.llama_get_memory(ctx), 0, 9, -1, -1)
    assert lib.llama_memory_seq_pos_max(memory, 9) == 1


def test_a_chain_for_the_back_end_is_new_and_its_stages_suit_it(api, lib, vocab, model, ctx, own):
    def grammar():
        return lib.llama_sampler_init_grammar(vocab, b'root ::= "a"', b"root")

    bias = api.array("struct llama_logit_bias", 1)
    bias[0].token = N_VOCAB
    for stages, why in [
        ((lib.llama_sampler_init_top_k(1), grammar()), "grammar must come first"),
        ((lib.llama_sampler_init_logit_bias(N_VOCAB, 1, bias),), "outside the vocabulary"),
    ]:
        with pytest.raises(ValueError, match=why):
            lib.llama_set_sampler(ctx, 0, own(new_chain(lib, *stages), "llama_sampler_free"))
    samplers = api.array("struct llama_sampler_seq_config", 1)
    samplers[0].sampler = chain = new_chain(lib, lib.llama_sampler_init_greedy())
    lib.llama_sampler_free(chain)
    with pytest.raises(ValueError, match="is freed"):
        new_context(lib, model, samplers=samplers, n_samplers=1)


def test_a_grammar_is_seen_wherever_it_is_added(lib, vocab, own):
    inner = new_chain(lib)
    outer = own(new_chain(lib, inner), "llama_sampler_free")
    lib.llama_sampler_accept(outer, 98)
    lib.llama_sampler_chain_add(
        inner, lib.llama_sampler_init_grammar(vocab, b'root ::= "a"', b"root")
    )
    with pytest.raises(ValueError, match="forbids the token 98"):
        lib.llama_sampler_accept(outer, 98)


@pytest.mark.parametrize("pattern", [b"(", b"(?<=a)b", b"*"])
def test_a_trigger_is_a_regular_expression(api, lib, vocab, own, pattern):
    def lazy(text):
        patterns = api.array("const char *", [api.text(text)])
        make = lib.llama_sampler_init_grammar_lazy_patterns
        return make(vocab, b'root ::= "a"', b"root", patterns, 1, api.null, 0)

    assert own(lazy(rb"[\s\S]*?(?:<\|a\|>|\(?x)[^]*"), "llama_sampler_free")
    with pytest.raises(ValueError, match="the trigger"):
        lazy(pattern)


def test_a_models_file_is_not_written_over(lib, model, tiny_paths):
    path = bytes(tiny_paths["plain"])
    params = lib.llama_model_quantize_default_params()
    with pytest.raises(ValueError, match="overwrite the input"):
        lib.llama_model_quantize(path, path, [params])
    with pytest.raises(ValueError, match="mapped from that file"):
        lib.llama_model_save_to_file(model, path)
