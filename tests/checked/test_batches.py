"""`llama_batch`, which is a struct that owns its arrays."""

import numpy as np
import pytest

from pyllama import ClosedError, MovedError, raw
from pyllama.testing import assert_no_leaks
from tests.checked.support import churn, decode, elsewhere, fill, new_context


@pytest.fixture
def batch(lib, own):
    return own(lib.llama_batch_init(4, 0, 1), "llama_batch_free")


def as_numpy(api, array, dtype):
    return np.frombuffer(api.ffi.buffer(array) if api.name == "cffi" else array, dtype)


def last_logits(lib, ctx):
    return np.array(lib.llama_get_logits_ith(ctx, -1))


def test_it_decodes_as_a_plain_array_does(api, lib, model, ctx, batch, own):
    other = own(new_context(lib, model), "llama_free")
    assert (
        lib.llama_decode(ctx, elsewhere(fill, batch, [1, 2, 3])) == decode(api, other, 1, 2, 3) == 0
    )
    np.testing.assert_allclose(last_logits(lib, ctx), last_logits(lib, other), atol=1e-3)
    assert (len(batch.token), list(batch.pos), bool(batch.embd)) == (4, [0, 1, 2, 0], False)


def test_its_arrays_end_at_its_capacity(lib, ctx, batch):
    for array, index in (
        (batch.token, 4),
        (batch.logits, -1),
        (batch.seq_id, 5),
        (batch.seq_id[0], 1),
    ):
        with pytest.raises(IndexError):
            array[index] = array[0]
    with pytest.raises(OverflowError):
        batch.token[0] = 2**32 + 5
    with pytest.raises(AttributeError):
        batch.n_token = 1
    fill(batch, [1, 2, 3, 4]).n_tokens = 5
    with pytest.raises(ValueError, match="room for 4 items, and C would use 5"):
        lib.llama_decode(ctx, batch)


@pytest.mark.parametrize(
    ("count", "why"), [(0, r"n_seq_id\[1\] is 0"), (2, r"seq_id\[1\] has room")]
)
def test_each_token_needs_sequences_that_fit(lib, ctx, batch, count, why):
    fill(batch, [1, 2]).n_seq_id[1] = count
    with pytest.raises(ValueError, match=why):
        lib.llama_decode(ctx, batch)


def test_cs_own_error_codes_stay(api, lib, ctx, batch):
    assert lib.llama_decode(ctx, batch) == decode(api, ctx, 288) == -1
    assert lib.llama_decode(ctx, fill(batch, [1], sequence=300)) == -1


def test_a_freed_batch_and_its_arrays_are_refused(api, lib, ctx):
    batch = fill(lib.llama_batch_init(4, 0, 1), [1, 2])
    rows, tokens = batch.seq_id, batch.token
    lib.llama_batch_free(batch)
    for misuse in (
        lambda: lib.llama_batch_free(batch),
        lambda: lib.llama_decode(ctx, batch),
        lambda: batch.n_tokens,
        lambda: batch.token,
        lambda: rows[0],
    ):
        with pytest.raises(ClosedError):
            misuse()
    batch, rows, tokens = None, None, as_numpy(api, tokens, np.int32)
    churn(api)
    assert list(tokens) == [1, 2, 0, 0]


def test_freeing_gives_the_memory_back(api, lib):
    def first_address():
        batch = lib.llama_batch_init(1000, 0, 1)
        address = as_numpy(api, batch.token, np.int32).ctypes.data
        lib.llama_batch_free(batch)
        return address

    assert len({first_address() for _ in range(200)}) < 100


def test_one_that_is_never_freed_is_a_leak(lib):
    with pytest.raises(AssertionError, match="llama_batch"), assert_no_leaks():
        batch = lib.llama_batch_init(4, 0, 1)
    lib.llama_batch_free(batch)


def test_a_field_may_point_elsewhere_even_when_it_is_freed(api, lib, ctx, batch):
    fill(batch, [288, 288]).token = api.tokens(1, 2)
    batch.logits = api.null
    churn(api)
    assert lib.llama_decode(ctx, batch) == 0
    batch.n_tokens = 3
    with pytest.raises(ValueError, match="token has room for 2"):
        lib.llama_decode(ctx, batch)


def test_text_is_tokenized_straight_into_it(lib, vocab, batch):
    assert lib.llama_tokenize(vocab, b"ab", 2, batch.token, 4, False, False) == 2
    assert list(batch.token[0:2]) == [97, 98]


@pytest.mark.parametrize(
    "make", [lambda api: api.tokens(5, 6), lambda _: np.int32([5, 6]), lambda _: [5, 6]]
)
def test_get_one_keeps_its_array_and_owns_nothing(api, lib, ctx, make):
    batch = lib.llama_batch_get_one(make(api), 2)
    churn(api)
    assert (lib.llama_decode(ctx, batch), list(batch.token[0:2])) == (0, [5, 6])
    with pytest.raises(MovedError, match="needs no freeing"):
        lib.llama_batch_free(batch)
    batch.n_tokens = 3
    with pytest.raises(ValueError, match="token has room for 2"):
        lib.llama_decode(ctx, batch)
    with pytest.raises(ValueError, match="room for 2"):
        lib.llama_batch_get_one(make(api), 3)


def test_embeddings_are_bounded_by_the_models_width(api, lib, ctx, own):
    for width in (64, 32):
        batch = own(lib.llama_batch_init(1, width, 1), "llama_batch_free")
        as_numpy(api, batch.embd, np.float32)[:] = 0.5
        batch.n_tokens = batch.n_seq_id[0] = 1
        if width == 64:
            assert lib.llama_decode(ctx, batch) == 0
    with pytest.raises(ValueError, match="embd has room for 32 items, and C would use 64"):
        lib.llama_decode(ctx, batch)


def test_rows_of_ones_own_are_kept_and_bounded_and_not_freed_by_c(api, lib, ctx):
    batch = fill(lib.llama_batch_init(4, 0, 1), [1, 2], sequence=300)
    batch.seq_id[0] = batch.seq_id[1] = api.tokens(0)
    batch.seq_id[3] = batch.seq_id[2]
    churn(api)
    assert (lib.llama_decode(ctx, batch), bool(batch.seq_id[4])) == (0, False)
    batch.n_seq_id[1] = 2
    with pytest.raises(ValueError, match=r"seq_id\[1\] has room for 1"):
        lib.llama_decode(ctx, batch)
    lib.llama_batch_free(batch)
    batch = None
    churn(api)  # C frees the arrays here, and would crash on a row that is not its own.


def test_a_copy_is_the_same_batch(api, lib, ctx):
    copies = api.array("struct llama_batch", 1)
    copies[0] = fill(lib.llama_batch_init(4, 0, 1), [1, 2])
    assert lib.llama_decode(ctx, copies[0]) == 0
    lib.llama_batch_free(copies[0])
    churn(api)
    for misuse in (
        lambda: lib.llama_decode(ctx, copies[0]),
        lambda: lib.llama_batch_free(copies[0]),
    ):
        with pytest.raises(ClosedError):
            misuse()


@pytest.mark.parametrize("api", ["cffi"], indirect=True)
def test_it_is_split_as_in_c_and_the_raw_api_takes_it(api, lib, ctx, batch):
    fill(batch, [1, 2, 3, 4]).n_tokens = 2
    assert raw.lib.llama_decode(ctx, batch) == 0
    rest = api.struct("llama_batch")
    for field in ("token", "pos", "n_seq_id", "seq_id", "logits"):
        setattr(rest, field, getattr(batch, field) + 2)
    rest.n_tokens = 2
    assert lib.llama_decode(ctx, rest) == 0
    assert lib.llama_memory_seq_pos_max(lib.llama_get_memory(ctx), 0) == 3


def test_get_ones_fields_are_bounded_too(api, lib):
    batch = lib.llama_batch_get_one(api.tokens(5, 6), 2)
    assert not batch.pos
    for misuse in (lambda: batch.token[2], lambda: list(batch.pos[0:1])):
        with pytest.raises((IndexError, ValueError)):
            misuse()


def test_positions_that_were_never_set_are_refused(lib, ctx, batch):
    fill(batch, [1, 2]).pos[1] = 0
    with pytest.raises(ValueError, match="set pos for each"):
        lib.llama_decode(ctx, batch)
