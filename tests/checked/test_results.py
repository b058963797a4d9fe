"""Logits, embeddings and strings, which point into memory that C overwrites or frees."""

import ctypes

import numpy as np
import pytest

import pyllama
from pyllama import ClosedError, WrongThreadError, checked, raw
from tests.checked.support import N_VOCAB, churn, decode, elsewhere, fill, new_context


def as_c_programs_do(api, pointer, shape):
    """A NumPy array on the pointer, made without knowing that it is checked."""
    if api.name == "ctypes":
        return np.ctypeslib.as_array(pointer, shape)
    return np.frombuffer(api.ffi.buffer(pointer, 4 * np.prod(shape)), np.float32).reshape(shape)


@pytest.fixture
def greedy(lib, own):
    return own(lib.llama_sampler_init_greedy(), "llama_sampler_free")


def test_logits_have_their_length_and_cs_values(api, lib, ctx):
    decode(api, ctx, 1, 2)
    logits = lib.llama_get_logits_ith(ctx, -1)
    expected = list(api.bare(lib.llama_get_logits_ith)(ctx, -1)[0:N_VOCAB])
    assert list(logits) == list(logits[0:N_VOCAB]) == np.asarray(logits).tolist() == expected
    assert (len(logits), logits[5], np.asarray(logits).dtype) == (N_VOCAB, expected[5], np.float32)
    for key in (N_VOCAB, -1, slice(0, N_VOCAB + 1)):
        with pytest.raises(IndexError):
            logits[key]


def test_all_rows_are_one_array(api, lib, ctx, own):
    lib.llama_decode(ctx, fill(own(lib.llama_batch_init(4, 0, 1), "llama_batch_free"), [1, 2, 3]))
    rows = as_c_programs_do(api, logits := lib.llama_get_logits(ctx), (3, N_VOCAB))
    assert len(logits) == 3 * N_VOCAB
    assert [list(lib.llama_get_logits_ith(ctx, at)) for at in range(3)] == rows.tolist()


def test_embeddings_have_their_length(api, lib, model, own):
    settings = {"embeddings": True, "pooling_type": lib.LLAMA_POOLING_TYPE_MEAN}
    pooled = own(new_context(lib, model, **settings), "llama_free")
    each = own(new_context(lib, model, embeddings=True), "llama_free")
    assert decode(api, pooled, 1, 2) == decode(api, each, 1, 2) == 0
    rows = np.reshape(lib.llama_get_embeddings(each), (2, 64))
    assert list(lib.llama_get_embeddings_ith(each, 1)) == rows[1].tolist()
    np.testing.assert_allclose(lib.llama_get_embeddings_seq(pooled, 0), rows.mean(0), atol=1e-4)


def test_after_a_decode_the_result_raises_and_its_arrays_stay_right(api, lib, model):
    decode(api, ctx := new_context(lib, model), 1)
    logits = lib.llama_get_logits_ith(ctx, -1)
    expected, arrays = list(logits), [np.asarray(logits), as_c_programs_do(api, logits, (N_VOCAB,))]
    decode(api, ctx, 2)
    for misuse in (lambda: logits[0], lambda: logits[0:2], lambda: list(logits)):
        with pytest.raises(ClosedError, match="later call of llama_decode"):
            misuse()
    last = lib.llama_get_logits_ith(ctx, -1)
    before_the_free = list(last)
    lib.llama_free(ctx)
    logits = None
    churn(api)
    assert [each.tolist() for each in arrays] == [expected] * 2
    assert list(last) == before_the_free != expected


def test_a_null_result_is_false_and_cannot_be_read(api, lib, ctx):
    missing = lib.llama_get_logits_ith(ctx, 0)
    assert not missing and (api.name == "ctypes" or missing == api.null)
    for misuse in (
        lambda: missing[0],
        lambda: missing[0:N_VOCAB],
        lambda: as_c_programs_do(api, missing, (N_VOCAB,)),
    ):
        with pytest.raises(ValueError, match=r"(?i)null"):
            misuse()


@pytest.mark.parametrize("through", ["index", "numpy", "all rows"])
def test_a_change_to_the_logits_is_sampled(api, lib, ctx, greedy, through):
    decode(api, ctx, 1)
    token = (lib.llama_sampler_sample(greedy, ctx, -1) + 1) % N_VOCAB
    if through == "index":
        lib.llama_get_logits_ith(ctx, -1)[token] = 1e9
    elif through == "numpy":
        as_c_programs_do(api, lib.llama_get_logits_ith(ctx, -1), (N_VOCAB,))[token] = 1e9
    else:
        np.asarray(lib.llama_get_logits(ctx))[token] = 1e9
    assert lib.llama_sampler_sample(greedy, ctx, -1) == token
    assert lib.llama_get_logits_ith(ctx, -1)[token] == 1e9


def test_only_the_owner_writes_through(api, lib, ctx):
    decode(api, ctx, 1)
    with pytest.raises(WrongThreadError):
        elsewhere(lib.llama_get_logits_ith(ctx, -1).__setitem__, 0, 1.0)


def test_an_unchecked_decode_is_never_overwritten_by_an_old_copy(tiny_of):
    lib = checked.lib
    with (
        tiny_of() as model,
        pyllama.Context(model, 256, n_threads=1) as safe,
        safe.pointer() as ctx,
    ):
        tokens = raw.ffi.new("llama_token[]", [1])
        raw.lib.llama_decode(ctx, raw.lib.llama_batch_get_one(tokens, 1))
        old = lib.llama_get_logits_ith(ctx, -1)
        old[3] = 7.0
        assert raw.lib.llama_get_logits_ith(ctx, -1)[3] == 7.0
        np.asarray(old)[5] = 1e9
        raw.lib.llama_decode(ctx, raw.lib.llama_batch_get_one(tokens, 1))
        expected = list(raw.lib.llama_get_logits_ith(ctx, -1)[0:N_VOCAB])
        assert list(lib.llama_get_logits_ith(ctx, -1)) == expected
        with pytest.raises(ClosedError, match="a call that was not checked"):
            old[5]


def test_pointer_arithmetic_and_casts_work(api, lib, ctx):
    decode(api, ctx, 1)
    expected = list(lib.llama_get_logits_ith(ctx, -1))
    if api.name == "cffi":
        cast = api.ffi.cast("float *", lib.llama_get_logits_ith(ctx, -1))
        assert api.ffi.unpack(lib.llama_get_logits_ith(ctx, -1) + 2, 3) == expected[2:5]
    else:
        cast = ctypes.cast(lib.llama_get_logits_ith(ctx, -1), ctypes.POINTER(ctypes.c_float))
        assert lib.llama_get_logits_ith(ctx, -1).contents.value == expected[0]
    decode(api, ctx, 2)
    churn(api)
    assert list(cast[0:N_VOCAB]) == expected


def test_a_string_outlives_its_model(api, lib, load):
    text = lib.llama_vocab_get_text(lib.llama_model_get_vocab(model := load()), 97)
    lib.llama_model_free(model)
    churn(api)
    assert api.string(text) == b"a"


def test_a_row_and_the_whole_share_their_changes(api, lib, ctx, greedy, own):
    lib.llama_decode(ctx, fill(own(lib.llama_batch_init(3, 0, 1), "llama_batch_free"), [1, 2, 3]))
    row = np.asarray(lib.llama_get_logits_ith(ctx, 2))
    whole = as_c_programs_do(api, lib.llama_get_logits(ctx), (3, N_VOCAB))
    row[7], whole[2, 9] = 50, 99
    assert (lib.llama_sampler_sample(greedy, ctx, 2), row[9], whole[2, 7]) == (9, 99, 50)
