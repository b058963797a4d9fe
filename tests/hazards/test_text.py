"""Hazards of text."""

import pytest

from pyllama import Sampler, Sampling
from tests.core.support import END, N_VOCAB, START, on_thread
from tests.models import read_gguf

SMALL_STACK = 256 << 10


@pytest.fixture
def splitting_as(tiny_with):
    return lambda patterns: tiny_with(metadata={"tokenizer.ggml.pre": patterns})


@pytest.mark.parametrize("token", [-1, N_VOCAB, 2**31, 2**80])
def test_detokenizing_a_bad_id_is_refused(plain, token):
    """llama.cpp throws through the C API."""
    with pytest.raises(ValueError, match=str(token)):
        plain.detokenize([97, token])
    assert plain.detokenize([97]) == "a"


@pytest.mark.parametrize("token", [N_VOCAB, 2**30])
def test_prompts_and_samplers_refuse_a_bad_id(plain, token):
    """llama.cpp reads outside its table of tokens."""
    sampler = Sampler(plain)
    for use in (
        lambda: plain.prompt_tokens([token]),
        lambda: sampler.accept(token),
        lambda: Sampler(plain, prompt=[token]),
        lambda: Sampler(plain, Sampling(logit_bias={token: 1})),
    ):
        with pytest.raises(ValueError, match=str(token)):
            use()
    assert len(plain.pieces) == N_VOCAB


def test_output_larger_than_the_first_buffer_is_whole(plain, tiny_with):
    """llama.cpp returns minus the size needed."""
    assert plain.detokenize([START] * 100, special=True) == "<|im_start|>" * 100
    pieces = read_gguf(tiny_with(sentencepiece=True).path)[1]["tokenizer.ggml.tokens"]
    pieces[pieces.index("▁")] = "_"  # so each space takes the three bytes of its mark
    model = tiny_with(sentencepiece=True, metadata={"tokenizer.ggml.tokens": pieces})
    assert model.tokenize(" " * 99, add_special=False) == list("▁".encode()) * 100


def test_a_huge_text_is_refused(plain):
    """llama.cpp returns INT32_MIN, which is not a size."""
    with pytest.raises(ValueError, match="limit of 67108864 bytes"):
        plain.tokenize(bytes(2**26 + 1))


@pytest.mark.parametrize(
    ("patterns", "unit"),
    [
        ("gpt-4o", "a"),
        ("tekken", "!"),
        ("tekken", "\n/"),
        ("default", "1"),
        ("falcon", "!"),
        ("deepseek-v3", " "),
        ("deepseek-coder", "一\u2003"),
        ("exaone-moe", "a "),
    ],
)
@pytest.mark.parametrize("count", [60, 15_000])
def test_a_long_run_of_like_characters_fits_a_small_stack(splitting_as, patterns, unit, count):
    """llama.cpp's regular expressions recurse for each character, and overflow the stack."""
    model, text = splitting_as(patterns), "!" + unit * count
    assert model.detokenize(on_thread(lambda: model.tokenize(text), SMALL_STACK)) == text


@pytest.mark.parametrize(
    ("patterns", "unit", "limit"),
    [("gpt-4o", "a", 1_000_000), ("superbpe", "1", 4096), ("deepseek-llm", " ", 4096)],
)
def test_a_run_of_like_characters_past_the_limit_is_refused(splitting_as, patterns, unit, limit):
    """Some of llama.cpp's regular expressions also take quadratic time in such a run."""
    model = splitting_as(patterns)
    with pytest.raises(ValueError, match=f"limit is {limit}"):
        model.tokenize(unit * (limit + 1))
    assert model.detokenize(model.tokenize(unit)) == unit


@pytest.mark.parametrize("text", ["a , b . it 's", " x  ", "é猫🦙", "\0\1\x7f\r\n", ""])
def test_text_comes_back_as_it_was(splitting_as, tiny_with, text):
    """llama.cpp's detokenizer tidies spaces, and its tokenizer replaces bad UTF-8 or throws."""
    for model in (splitting_as("gpt-2"), tiny_with(sentencepiece=True)):
        with pytest.raises(ValueError, match="UTF-8"):
            model.tokenize(b"a\xff")
        assert model.detokenize(model.tokenize(text)) == text


def test_a_typed_end_of_turn_stays_text(plain):
    """With parse_special, a user's text can end the turn."""
    assert END not in plain.tokenize("<|im_end|>") + plain.prompt_tokens("<|im_end|>")
    assert plain.chat_prompt([{"role": "user", "content": "<|im_end|>"}]).count(END) == 1
    assert END in plain.tokenize("<|im_end|>", parse_special=True)


def test_a_template_with_a_familiar_marker_is_run_as_written(tiny_with):
    """llama.cpp guesses a built-in format from the marker, and ignores the rest of the template."""
    template = "<|im_start|>Be kind. {% for m in messages %}{{ m.content }}{% endfor %}"
    model = tiny_with(metadata={"tokenizer.chat_template": template})
    prompt = model.chat_prompt([{"role": "user", "content": "Hi"}])
    assert model.detokenize(prompt, special=True) == "<s><|im_start|>Be kind. Hi"
