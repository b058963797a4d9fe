import pickle
import struct

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama import Model, State, StateError
from tests.core.support import assert_continues, context, holding, noise

TEXT = noise(3)
VERSION_AT, LENGTHS_AT, TOKENS_AT = 8, 44, 60


@pytest.fixture(scope="module")
def model(tiny_paths):
    with Model(tiny_paths["plain"]) as model:
        yield model


@pytest.fixture(scope="module")
def data(model):
    ctx = holding(model, TEXT)
    return ctx.memory.save(logits=ctx.logits()).to_bytes()


def resealed(data, at, patch):
    body = data[:at] + patch + data[at + len(patch) : -16]
    return body + xxhash.xxh3_128_digest(body)


def test_a_round_trip(model, data):
    state = pickle.loads(pickle.dumps(State.from_bytes(bytearray(data))))
    assert (state.tokens, state.size, state.to_bytes()) == (TEXT, len(data), data)
    assert (state.logits == holding(model, TEXT).logits()).all()
    ctx = context(model, 1024, 4)
    ctx.memory.restore(state, 3)
    assert ctx.memory.cached(3) == len(TEXT)
    assert_continues(ctx, TEXT, seq=3)


def test_every_flipped_missing_or_added_byte(data):
    for at, byte in enumerate(data):
        for middle in (bytes([byte ^ 1 << at % 8]), b"", bytes([byte, byte])):
            with pytest.raises(StateError):
                State.from_bytes(data[:at] + middle + data[at + 1 :])
        with pytest.raises(StateError):
            State.from_bytes(data[:at])


def test_a_later_format_and_other_types(data):
    with pytest.raises(StateError, match="upgrade"):
        State.from_bytes(resealed(data, VERSION_AT, b"\3"))
    with pytest.raises(TypeError, match="bytes"):
        State.from_bytes("text")


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    n_tokens=st.integers(0, 700) | st.integers(0, 2**32 - 1),
    n_logits=st.sampled_from([0, 287, 288, 289, 2**32 - 1]),
    slack=st.sampled_from([0, 0, 1, -1, 2**63]),
)
def test_no_length_is_trusted_even_under_a_valid_checksum(model, data, n_tokens, n_logits, slack):
    rest = len(data) - 16 - TOKENS_AT - 4 * (n_tokens + n_logits)
    lengths = struct.pack("<IIQ", n_tokens, n_logits, (rest + slack) % 2**64)
    ctx = holding(model, [9])
    try:
        state = State.from_bytes(resealed(data, LENGTHS_AT, lengths))
        ctx.memory.restore(state)
    except StateError:
        assert_continues(ctx, [9])
    else:
        assert_continues(ctx, state.tokens)
