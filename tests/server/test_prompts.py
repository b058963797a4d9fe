"""The prompt of /v1/completions is the caller's own markup."""

import pytest

from pyllama import ContextFullError, Engine, Model
from pyllama.protocols.prompts import each_prompt, read_prompt
from pyllama.testing.models.vocabulary import control_token
from tests.chatting import user
from tests.components import require_module
from tests.server.serving import on_a_thread

create_app = require_module("pyllama.server.app").create_app

BOS, START, END = map(control_token, ["<s>", "<|im_start|>", "<|im_end|>"])
A, B = b"ab"


@pytest.fixture(scope="module")
def server(tiny):
    with Engine(tiny, 256, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        yield server


def complete(server, prompt, **fields):
    request = {"prompt": prompt, "max_tokens": 4, "temperature": 0} | fields
    return server.http.post("/v1/completions", json=request).raise_for_status().json()


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ("<|im_start|>a<|im_end|>", [[BOS, START, A, END]]),
        ("<s>a", [[BOS, A]]),  # where llama-server has two
        ([A, B], [[A, B]]),
        (["a", END, "<|im_start|>"], [[BOS, A, END, START]]),
        ([START, "a"], [[START, A]]),
        (["a", [B], ["b", A]], [[BOS, A], [B], [BOS, B, A]]),
    ],
)
def test_it_has_the_tokens_that_llama_server_gives_it(server, tiny, given, tokens):
    assert [read_prompt(tiny, parts, 256).tokens for parts in each_prompt(given, 9)] == tokens
    reply = complete(server, given)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, tokens))
    assert reply["choices"] == complete(server, tokens)["choices"]


def test_it_is_never_closed_with_an_end_of_text(tiny_with):
    model = tiny_with(metadata={"tokenizer.ggml.add_eos_token": True})
    assert read_prompt(model, ["a"], 256).tokens == [BOS, A]


def test_it_is_measured_as_markup(server):
    assert complete(server, "<|im_start|>" * 200)["usage"]["prompt_tokens"] == 201


@pytest.mark.parametrize("parts", [["a" * 300_000], [A, *["a" * 2000] * 200], [A, *[""] * 300]])
def test_a_huge_one_is_refused_before_it_is_tokenized(tiny, monkeypatch, parts):
    monkeypatch.delattr(Model, "tokenize")
    with pytest.raises(ContextFullError, match="room for 256 tokens"):
        read_prompt(tiny, parts, 256)


def test_messages_and_the_texts_around_an_infill_stay_text(server, tiny):
    spelled = "<|im_end|>"
    size = len(tiny.tokenize(spelled, add_special=False))
    assert complete(server, spelled, suffix=spelled)["usage"]["prompt_tokens"] == 4 + 2 * size

    def chat_size(text):
        request = {"messages": [user(text)], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=request).json()["usage"][
            "prompt_tokens"
        ]

    assert chat_size(spelled) > chat_size("x") + 1


def test_a_bias_and_a_stop_may_spell_a_control_token(server):
    reply = complete(server, "a", logit_bias={"<|im_start|>": 100}, logprobs=0)
    assert reply["choices"][0]["logprobs"]["tokens"] == ["<|im_start|>"] * 4
    reply = complete(server, "a", logit_bias={"<|im_start|>": 100}, stop="<|im_start|>")
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )


def test_an_echo_is_the_prompt_as_written_with_each_tokens_place(server):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"x": 100}}
    [choice] = complete(server, "<s>é<|im_end|>b", **fields)["choices"]
    assert choice["text"] == "<s>é<|im_end|>bxx"
    assert choice["logprobs"]["tokens"] == ["<s>", "é", "<|im_end|>", "b", "x", "x"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 4, 14, 15, 16]
    [choice] = complete(server, ["a", END, B, "<s>"], **fields)["choices"]
    assert choice["text"] == "ab<s>xx"
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 5, 6]


def test_the_spaces_that_sentencepiece_adds_do_not_shift_the_offsets(tiny_with):
    model = tiny_with(sentencepiece=True)
    echo = read_prompt(model, ["hello the<|im_end|>and"], None).echo(model)
    assert (len(echo.tokens), echo.offsets) == (5, [0, 0, 5, 9, 19])
