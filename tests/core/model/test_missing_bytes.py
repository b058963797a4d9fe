"""A character that the vocabulary cannot spell leaves a mark, where llama.cpp would drop it."""

import pytest

from pyllama import Model
from tests.models import read_gguf

MARK = "\N{REPLACEMENT CHARACTER}"


def test_the_default_model(f16_path):
    with Model(f16_path, vocab_only=True) as model:
        for text, expected in [("10\x1d5", f"10{MARK}5"), ("a\U00040000b", f"a{MARK}b")]:
            assert model.detokenize(model.tokenize(text)) == expected
            assert model.detokenize(model.prompt_tokens(text, first=False)) == expected
            assert expected in model.detokenize(
                model.chat_prompt([{"role": "user", "content": text}])
            )
        others = "".join(map(chr, range(0x20, 0x800))) + "猫🦙\0\x1e\n"
        assert model.detokenize(model.tokenize(others)) == others


@pytest.fixture(params=[False, True], ids=["BPE", "SentencePiece"])
def lacking(request, tiny_with):
    def lacking(data):
        pieces = read_gguf(tiny_with(sentencepiece=request.param).path)[1]["tokenizer.ggml.tokens"]
        for byte in data:
            pieces[byte] = f"<0x7A>{byte}" if request.param else f"unused{byte}"
        return tiny_with(sentencepiece=request.param, metadata={"tokenizer.ggml.tokens": pieces})

    return lacking


@pytest.mark.parametrize(
    ("missing", "expected"),
    [(b"\x1d", f"1{MARK}5猫"), (b"\x8c", f"1\x1d5{MARK}"), (b"\x1d\xef", "1?5猫")],
)
def test_a_whole_character_is_replaced(lacking, missing, expected):
    model = lacking(missing)
    assert model.detokenize(model.tokenize("1\x1d5猫")) == expected


def test_a_character_with_no_token_and_no_replacement_is_refused(lacking):
    with pytest.raises(ValueError, match=r"no token for '\\x1d'"):
        lacking(b"\x1d\xef?").tokenize("1\x1d5")
