"""Long texts: they give the tokens of llama.cpp in linear time, or are refused early."""

import random

import gguf
import pytest

from pyllama import ContextFullError
from pyllama.raw import ffi, lib
from tests.core.support import context
from tests.models import read_gguf

# They overlap themselves and each other, at equal and unequal lengths, and some can be stripped.
USER_DEFINED = ["xy", "yx", "xyx", "zz", "\t\t", " \t", "<mask>", "<|endoftext|>"]
UNITS = [*USER_DEFINED, *"xyz \t\na", "<s>", "</s>", "<|im_end|>", "<|im_", " the", "é", "猫"]


def llama_tokenize(model, text, add_special, parse_special):
    data = text.encode()
    tokens = ffi.new("llama_token[]", 4 * len(data) + 8)
    with model.pointer() as raw:
        vocab = lib.llama_model_get_vocab(raw)
        count = lib.llama_tokenize(
            vocab, data, len(data), tokens, len(tokens), add_special, parse_special
        )
    return list(tokens[0:count])


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"general.name": "phi-3", "tokenizer.ggml.add_eos_token": True},  # strips to the right
        {"tokenizer.ggml.pre": "jina-v2-de", "tokenizer.ggml.add_bos_token": False},  # to the left
        {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True},
    ],
)
def test_the_tokens_are_llama_cpps(tiny_with, sentencepiece, metadata):
    fields = read_gguf(tiny_with(sentencepiece=sentencepiece).path)[1]
    added = USER_DEFINED + ["<unk>"] * (not sentencepiece)
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    tokens[270 : 270 + len(added)] = added
    types[270 : 270 + len(added)] = [int(gguf.TokenType.USER_DEFINED)] * len(added)
    vocabulary = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    model = tiny_with(sentencepiece=sentencepiece, metadata=vocabulary | metadata)
    choose = random.Random(0)
    for _ in range(20):
        text = "".join(choose.choices(choose.sample(UNITS, 6), k=1000))
        for flags in ((False, False), (True, False), (False, True), (True, True)):
            assert model.tokenize(text, *flags) == llama_tokenize(model, text, *flags)


@pytest.mark.parametrize("unit", ["<s>\n", "猫\n"])
def test_a_long_text_of_a_million_special_tokens(tiny_with, unit):
    """llama.cpp alone would not finish."""
    model = tiny_with(sentencepiece=True)
    one, two = (llama_tokenize(model, unit * count, False, True) for count in (1, 2))
    assert model.tokenize(unit * 500_001, False, True) == one + two[len(one) :] * 500_000


def test_a_huge_text_is_refused_by_its_length(plain):
    text = "a " * 200_000
    with pytest.raises(ContextFullError, match="400000 characters, past the limit of 262144"):
        plain.prompt_tokens(text, limit=256)
    with pytest.raises(ContextFullError, match="text 1 has 400000 characters"):
        context(plain, embeddings=True).embed(["a", text])


def test_white_space_that_the_tokenizer_drops_takes_no_room(tiny_with):
    wordpiece = {"tokenizer.ggml.model": "bert", "tokenizer.ggml.token_type": None}
    model = tiny_with(sentencepiece=True, metadata=wordpiece)
    assert model.prompt_tokens("a" + " " * 5000, limit=8) == model.prompt_tokens("a")


def test_a_huge_chat_is_refused_before_it_is_rendered(plain):
    with pytest.raises(ValueError, match="chat is past the limit"):
        plain.chat_prompt([{"role": "user", "content": "a" * (65 << 20)}])
