"""The streaming parser, on any split and on damaged replies."""

import json
import random
from itertools import groupby

import pytest

import pyllama
from pyllama.chat import ChatFormat
from tests.chat.replies import (
    QUESTION,
    THOUGHT,
    TOOLS,
    assistant,
    call,
    meaning,
    spelled,
    thinking,
    tokens_of,
    tool,
    written,
)
from tests.chat.templates import markers, template_source, write_model
from tests.chatting import prepare

FAMILIES = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-4-31B-it",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V4",
    "GLM-4.6",
    "openai-gpt-oss-120b",
    "LFM2.5-8B-A1B",
    "microsoft-Phi-3.5-mini-instruct",
]
BOOKING = call("book", code="007", seats=2, names=["a", "b"])
REPLIES = [assistant("It is 2 < 3.\n\nDone.", THOUGHT), assistant(None, THOUGHT, [BOOKING])]


def load(name, folder, tags=False):
    source = template_source(name)
    return pyllama.Model(write_model(folder / "model.gguf", source, markers(source, tags)))


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    with load(request.param, tmp_path_factory.mktemp("chat")) as model:
        yield model


@pytest.fixture(scope="module")
def chat(model):
    return prepare(model, QUESTION, tools=TOOLS, template_variables=thinking(model))


def pieces_of(model, reply):
    """Its characters and control tokens."""
    pieces = []
    tokens = tokens_of(model, written(model, reply, TOOLS)[0])
    for is_text, run in groupby(tokens, lambda token: bool(model.detokenize([token]))):
        ids = list(run)
        pieces += model.detokenize(ids) if is_text else ids
    return pieces


def read(chat, pieces):
    """The message without its random ids, once it is checked that the deltas join to it."""
    parser = chat.parser()
    deltas = [delta for piece in pieces for delta in parser.push(piece)] + parser.finish()
    message = parser.message()
    assert "".join(delta.content for delta in deltas) == (message["content"] or "")
    assert "".join(delta.reasoning for delta in deltas) == message.get("reasoning_content", "")
    calls = [{"index": at, **each} for at, each in enumerate(message.get("tool_calls", []))]
    assert [each for delta in deltas for each in delta.tool_calls] == calls
    json.dumps(message, ensure_ascii=False).encode()  # no stand-in for a control token is left
    for each in message.get("tool_calls", []):
        del each["id"]
    return message


def regrouped(pieces, rng):
    groups = []
    for piece in pieces:
        if groups and isinstance(piece, str) and isinstance(groups[-1], str) and rng.random() < 0.8:
            groups[-1] += piece
        else:
            groups.append(piece)
    return groups


def damaged(pieces, rng):
    for _ in range(rng.randrange(1, 4)):
        start, stop = sorted(rng.randrange(len(pieces) + 1) for _ in range(2))
        stop = min(stop, start + rng.choice([1, 5, 100]))
        middle = rng.choice([[], pieces[start:stop] * 2, [" ", "\n"], [*"\"'\\[{<"]])
        pieces = pieces[:start] + middle + pieces[stop:]
    return pieces


@pytest.mark.parametrize("reply", REPLIES)
def test_any_split_gives_the_same_message(model, chat, reply):
    rng, pieces = random.Random(0), pieces_of(model, reply)
    message = read(chat, pieces)
    assert meaning(message) == written(model, reply, TOOLS)[1]
    for _ in range(20):
        assert read(chat, regrouped(pieces, rng)) == message


@pytest.mark.parametrize("reply", REPLIES)
def test_a_damaged_reply_is_a_message_too(model, chat, reply):
    rng, whole = random.Random(0), pieces_of(model, reply)
    for _ in range(100):
        message = read(chat, pieces := damaged(whole, rng))
        assert read(chat, regrouped(pieces, rng)) == message, spelled(model, pieces)
        for name, arguments in meaning(message)[2]:
            assert name in ("book", "book_all")
            assert isinstance(arguments, dict)


def test_a_call_that_is_cut_off_is_content(model, chat):
    pieces = pieces_of(model, REPLIES[1])
    whole = meaning(read(chat, pieces))[2]
    for size in range(len(pieces)):
        content, _, calls = meaning(read(chat, pieces[:size]))
        assert calls in ([], whole)
        assert calls or ("007" in content) == ("007" in spelled(model, pieces[:size]))


def test_text_is_given_out_as_it_comes(model, chat):
    pieces, parser = pieces_of(model, REPLIES[0]), chat.parser()
    deltas = [delta for piece in pieces[: pieces.index("3") + 1] for delta in parser.push(piece)]
    assert "".join(delta.content for delta in deltas) == "It is 2 < 3"


@pytest.mark.timeout(60)  # it takes about a second, and would take hours if it were quadratic
@pytest.mark.parametrize("filler", [" ", "<", '["', "\\"])
def test_a_long_reply_is_read_in_linear_time(model, chat, filler):
    pieces = pieces_of(model, REPLIES[1])
    for at in (0, pieces.index("7")):
        message = read(chat, [*pieces[:at], *[filler * 10] * 3000, "x" + " " * 500_000, "end"])
        assert "tool_calls" not in message


def test_a_spelled_marker_is_text_where_the_real_one_is_a_control_token(tmp_path):
    text = '<think>a</think><tool_call>{"name": "book_all", "arguments": {}}</tool_call>'
    with load("Qwen-Qwen3-0.6B", tmp_path, tags=True) as model:
        parse = ChatFormat(model).parse
        assert meaning(parse(tokens_of(model, text), tools=TOOLS)) == ("", "a", [("book_all", {})])
        as_text = model.tokenize(text, add_special=False)
        assert parse(as_text, tools=TOOLS) == {"role": "assistant", "content": text}


def test_a_call_that_breaks_a_rule_no_grammar_holds_is_content(model):
    tools = [tool("tag", {"tags": {"type": "array", "uniqueItems": True}})]
    for tags, n_calls in ([1, 2], 1), ([1, 1], 0):
        text = written(model, assistant(None, THOUGHT, [call("tag", tags=tags)]), tools)[0]
        message = ChatFormat(model).parse(
            tokens_of(model, text), QUESTION, tools, template_variables=thinking(model)
        )
        assert len(message.get("tool_calls", [])) == n_calls


def test_tools_are_listed_for_a_template_that_only_writes_calls(tmp_path):
    with load("deepseek-ai-DeepSeek-V3.1", tmp_path) as model:
        tokens = prepare(model, QUESTION, tools=TOOLS).prompt
        prompt, (separator,) = model.detokenize(tokens, True), tokens_of(model, "<｜tool▁sep｜>")
    assert '"name": "book_all"' in prompt
    assert '<｜tool▁call▁begin｜>tool_name<｜tool▁sep｜>{"argument1": "value1"}' in prompt
    assert separator in tokens, "the example must show the very token that a call has"
