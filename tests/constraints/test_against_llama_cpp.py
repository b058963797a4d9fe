"""On grammars that llama.cpp handles well, both matchers allow the same tokens."""

import contextlib
import random

import numpy as np
import pytest

from pyllama.raw import ffi, lib
from tests.constraints.driving import sampler_after

GRAMMARS = {
    "json": r"""
        root  ::= "{" gap (pair ("," gap pair)*)? "}"
        pair  ::= text ":" gap value gap
        value ::= root | text | "[" (value ("," gap value)*)? "]" | "-"? [0-9]{1,4} | "null"
        text  ::= "\"" ([^"\\\n] | "\\" ["\\nt]){0,12} "\""
        gap   ::= ([ \n] gap)?
    """,
    "sums": """
        root ::= term (" "? [-+*/] " "? term)*  # no precedence
        term ::= [a-z]+ | [1-9] [0-9]* | "(" root ")"
    """,
    "scripts": 'root ::= ([à-ü]+ | [α-ω]{2,} | [一-龥] | [😀-🙏] | " the"){3,9} "€"',
    "tokens": 'root ::= <|im_start|> [a-z]{1,8} (<|im_start|> | "\\n") .{1,20}',
}
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


@contextlib.contextmanager
def their_sampler(vocab, grammar):
    sampler = lib.llama_sampler_init_grammar(vocab, grammar.encode(), b"root")
    assert sampler != ffi.NULL
    try:
        yield sampler
    finally:
        lib.llama_sampler_free(sampler)


def their_mask(sampler, n_vocab):
    candidates = np.zeros(n_vocab, CANDIDATE)
    candidates["id"] = np.arange(n_vocab)
    data = ffi.from_buffer("llama_token_data[]", candidates)
    lib.llama_sampler_apply(
        sampler, ffi.new("llama_token_data_array *", [data, n_vocab, -1, False])
    )
    return candidates["logit"] == 0


def piece_of(vocab, token):
    buffer = ffi.new("char[256]")
    return ffi.unpack(buffer, lib.llama_token_to_piece(vocab, token, buffer, 256, 0, True))


def is_known_difference(vocab, token, ours, text):
    piece = piece_of(vocab, token)
    if ours:
        return piece == b"\0"  # llama.cpp takes it for the end of a C string
    if lib.llama_vocab_is_eog(vocab, token):
        return not is_utf8(text)  # llama.cpp may end in the middle of a character
    if lib.llama_vocab_is_control(vocab, token):
        return True  # llama.cpp reads its spelling as text
    # llama.cpp lets through overlong forms, surrogates and what lies past U+10FFFF.
    return not any(
        is_utf8(text + piece + fill * n) for fill in (b"\x80", b"\xbf") for n in range(4)
    )


def is_utf8(text):
    return text.decode(errors="replace").encode() == text


@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize(("fixture", "steps"), [("tiny", 300), ("real", 12)])
def test_random_walks_agree(request, fixture, steps, name):
    model = request.getfixturevalue(fixture)
    rng = random.Random(0)
    ours = sampler_after(model, grammar=GRAMMARS[name])
    text = b""
    with model.pointer() as pointer:
        vocab = lib.llama_model_get_vocab(pointer)
        with their_sampler(vocab, GRAMMARS[name]) as theirs:
            for _ in range(steps):
                mask, other = ours.allowed(), their_mask(theirs, model.n_vocab)
                for token in np.flatnonzero(mask != other).tolist():
                    assert is_known_difference(vocab, token, mask[token], text), (text, token)
                token = int(rng.choice(np.flatnonzero(mask & other)))
                if lib.llama_vocab_is_eog(vocab, token):
                    ours.reset()
                    lib.llama_sampler_reset(theirs)
                    text = b""
                else:
                    ours.accept(token)
                    lib.llama_sampler_accept(theirs, token)
                    text += piece_of(vocab, token)
