"""Arrays, their lengths and their types."""

import array
import ctypes

import numpy as np
import pytest

from pyllama import checked
from tests.checked.support import N_VOCAB, churn, decode

TEXT = b"hello world"


def tokenize(lib, vocab, output, size, text=TEXT, length=11):
    return lib.llama_tokenize(vocab, text, length, output, size, False, False)


@pytest.fixture
def expected(tiny_of):
    with tiny_of() as safe:
        return safe.tokenize(TEXT.decode(), add_special=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda api: api.array("int32_t", 16),
        lambda _: np.zeros(16, np.int32),
        lambda _: np.zeros(32, np.int32)[8:24],
        lambda _: array.array("i", [0] * 16),
        lambda _: memoryview(bytearray(64)).cast("i"),
    ],
)
def test_an_output_is_filled_and_its_length_is_known(api, lib, vocab, expected, make):
    output = make(api)
    assert list(output[0 : tokenize(lib, vocab, output, 16)]) == expected
    with pytest.raises(ValueError, match=r"tokens has room for 16 items.* 17 \(n_tokens_max\)"):
        tokenize(lib, vocab, output, 17)


@pytest.mark.parametrize("text", [TEXT, bytearray(TEXT), np.frombuffer(TEXT, np.uint8)])
def test_an_input_may_be_read_only_and_its_length_is_known(api, lib, vocab, expected, text):
    assert -tokenize(lib, vocab, api.null, 0, text) == len(expected)
    for length in (len(TEXT) + 1, -1):
        with pytest.raises(ValueError, match="llama_tokenize: text "):
            tokenize(lib, vocab, api.null, 0, text, length)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda _: np.zeros(16), "float64"),
        (lambda _: np.zeros(16, np.int64), "int64"),
        (lambda _: np.zeros(16, np.float32), "float32"),
        (lambda _: np.zeros(16, ">i4"), ">i4"),
        (lambda _: np.zeros(32, np.int32)[::2], "gaps"),
        (lambda _: np.frombuffer(bytes(64), np.int32), "read-only"),
        (lambda _: bytearray(64), "4 bytes"),
        (lambda _: [0] * 16, "a list, and C writes"),
        (lambda _: "text", "must be an array"),
        (lambda api: api.array("float", 16), "needs"),
        (lambda api: api.array("char", 64), "needs"),
    ],
)
def test_an_output_of_the_wrong_kind_is_refused(api, lib, vocab, make, why):
    with pytest.raises(TypeError, match=f"llama_tokenize: tokens .*{why}"):
        tokenize(lib, vocab, make(api), 16)


def test_c_writes_neither_to_null_nor_to_bytes(api, lib, vocab):
    with pytest.raises(ValueError, match="tokens is null"):
        tokenize(lib, vocab, api.null, 8)
    frozen = bytes(8)
    wrapped = api.ffi.from_buffer(frozen) if api.name == "cffi" else ctypes.c_char_p(frozen)
    for output in (frozen, wrapped):
        with pytest.raises(TypeError, match="C writes to it"):
            lib.llama_token_to_piece(vocab, 100, output, 8, 0, True)
    piece = bytearray(8)
    assert (lib.llama_token_to_piece(vocab, 100, piece, 8, 0, True), piece[:1]) == (1, b"d")
    assert frozen == bytes(bytearray(8))


def test_a_pointer_to_one_item_has_room_for_one(api, lib, vocab):
    one = api.ffi.new("int32_t *") if api.name == "cffi" else ctypes.byref(ctypes.c_int32())
    with pytest.raises(ValueError, match="room for 1 items"):
        tokenize(lib, vocab, one, 16)


def test_a_bare_pointer_has_no_length_and_passes(api, lib, vocab, expected):
    room = np.zeros(16, np.int32)
    address = room.ctypes.data
    cast = (
        checked.ffi.cast
        if api.name == "cffi"
        else lambda _, it: ctypes.cast(it, ctypes.POINTER(ctypes.c_int32))
    )
    assert tokenize(lib, vocab, cast("int32_t *", address), 1000) == len(expected)
    assert list(room[: len(expected)]) == expected
    assert tokenize(lib, vocab, api.bare(api.array("int32_t", 16)), 1000) == len(expected)


def test_a_string_must_end(api, lib, model):
    value = bytearray(32)
    assert lib.llama_model_meta_val_str(model, bytearray(b"general.name\0"), value, 32) == 10
    with pytest.raises(ValueError, match="key has no zero byte"):
        lib.llama_model_meta_val_str(model, bytearray(b"general.name"), value, 32)
    with pytest.raises(ValueError, match="key is null"):
        lib.llama_model_meta_val_str(model, api.null, value, 32)
    assert lib.llama_model_chat_template(model, api.null)


def test_a_state_goes_through_a_bytearray(api, lib, ctx):
    decode(api, ctx, 1, 2, 3)
    state = bytearray(size := lib.llama_state_get_size(ctx))
    assert lib.llama_state_get_data(ctx, state, size) == size
    lib.llama_memory_clear(memory := lib.llama_get_memory(ctx), True)
    assert lib.llama_state_set_data(ctx, bytes(state), size) == size
    assert lib.llama_memory_seq_pos_max(memory, 0) == 2


def test_a_struct_keeps_its_strings_and_its_array_is_bounded(api, lib):
    messages, output = api.array("struct llama_chat_message", 2), bytearray(256)
    messages[0].role, messages[0].content = api.text(b"user"), api.text(b"hello %d" % 1)
    junk = churn(api)
    length = lib.llama_chat_apply_template(b"chatml", messages, 1, False, output, 256)
    assert (output[:length], len(junk)) == (b"<|im_start|>user\nhello 1<|im_end|>\n", 263)
    for count, why in (2, "role or content is null"), (3, "room for 2 items"):
        with pytest.raises(ValueError, match=why):
            lib.llama_chat_apply_template(b"chatml", messages, count, False, output, 256)


def test_an_array_in_a_struct_is_bounded(api, lib, own):
    sampler = own(lib.llama_sampler_init_greedy(), "llama_sampler_free")
    candidates = api.array("struct llama_token_data_array", 1)
    candidates[0].data, candidates[0].size = api.array("struct llama_token_data", 4), 4
    candidates[0].data[2].logit = 1
    churn(api)
    lib.llama_sampler_apply(sampler, candidates)
    assert candidates[0].selected == 2
    candidates[0].size = N_VOCAB
    with pytest.raises(ValueError, match="field data has room for 4 items"):
        lib.llama_sampler_apply(sampler, candidates)


def test_a_list_in_a_struct_must_have_its_end(api, lib, load):
    overrides = api.array("struct llama_model_kv_override", 1)
    overrides[0].key = b"general.name"
    with pytest.raises(ValueError, match="kv_overrides up to an empty item"):
        load(kv_overrides=overrides)
    lib.llama_model_free(
        loaded := load(kv_overrides=api.array("struct llama_model_kv_override", 1))
    )
    assert loaded


def test_cffis_own_readers_stay_in_bounds():
    ffi = checked.ffi
    small = ffi.new("int32_t[]", [1, 2])
    assert (ffi.unpack(small, 2), len(ffi.buffer(small))) == ([1, 2], 8)
    for misuse in (
        lambda: ffi.unpack(small, 3),
        lambda: ffi.buffer(small, 9),
        lambda: ffi.memmove(small, bytes(12), 12),
        lambda: ffi.memmove(small, b"a", 8),
        lambda: ffi.buffer(ffi.cast("float *", 0), 4),
    ):
        with pytest.raises(ValueError, match=r"^ffi\."):
            misuse()


@pytest.mark.parametrize("api", ["ctypes"], indirect=True)
def test_a_pointer_from_numpy_has_its_arrays_length_and_type(api, lib, vocab, ctx, expected):
    def pointer_to(array):
        return array.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))

    room = np.zeros(16, np.int32)
    assert tokenize(lib, vocab, pointer_to(room), 16) == len(expected)
    assert list(room[: len(expected)]) == expected
    with pytest.raises(ValueError, match="room for 16 items"):
        tokenize(lib, vocab, pointer_to(room), 17)
    with pytest.raises(TypeError, match="int64"):
        tokenize(lib, vocab, pointer_to(np.zeros(16, np.int64)), 16)
    for wrap in (pointer_to, np.asarray):
        batch = lib.llama_batch(n_tokens=2, token=wrap(np.int32([5, 6])))
        churn(api)
        assert (lib.llama_decode(ctx, batch), batch.token[:2]) == (0, [5, 6])
        batch.n_tokens = 3
        with pytest.raises(ValueError, match="room for 2"):
            lib.llama_decode(ctx, batch)
