"""A call's arguments come while they are written, and join to those of the message."""

import json
import time
from dataclasses import replace

import pytest

import pyllama
from tests.chat.replies import QUESTION, TOOLS, assistant, call, thinking, tokens_of, written
from tests.chat.templates import (
    chat_template,
    every_template,
    markers,
    template_source,
    write_model,
)
from tests.chat.test_round_trip import NESTED, NOTE
from tests.chatting import prepare

LONG = "High tide is at six.\n    Bring a <b>coat</b> & boots 🌊. " * 8 + "That is all."


@pytest.fixture(scope="module", params=every_template(but="Qwen3-ASR"))
def model(request, tmp_path_factory):
    source, path = template_source(request.param), tmp_path_factory.mktemp("chat") / "model.gguf"
    with pyllama.Model(write_model(path, source, markers(source))) as model:
        yield model


def pieces_of(model, *calls):
    """What the model would generate: each control token, and each character between them."""
    text, _ = written(model, assistant(calls=list(calls)), TOOLS)
    pieces, data = [], b""
    for token in [*tokens_of(model, text), model.special_tokens.eos]:
        data += model.pieces[token]
        if not model.pieces[token]:
            pieces, data = [*pieces, *data.decode(), token], b""
    return pieces[:-1]


def read(model, pieces, is_guaranteed=True):
    """The fragments that came before the end, all fragments, and the message."""
    chat = prepare(model, QUESTION, tools=TOOLS, template_variables=thinking(model))
    schemas = {k: replace(v, is_guaranteed=is_guaranteed) for k, v in chat.schemas.items()}
    parser = replace(chat, schemas=schemas).parser()
    early = [d.call_fragment for piece in pieces for d in parser.push(piece) if d.call_fragment]
    late = [delta.call_fragment for delta in parser.finish() if delta.call_fragment]
    return early, early + late, parser.message()


def joined(fragments):
    calls = {}
    for each in fragments:
        function = calls.setdefault(each.id, {"name": each.name, "arguments": ""})
        function["arguments"] += each.arguments
    return [{"id": id_, "type": "function", "function": each} for id_, each in calls.items()]


def test_the_fragments_join_to_the_message(model):
    scalars = call("book", code="007", note=NOTE, seats=2, price=-1.5, window=False)
    cases = [[scalars], [call("book", code="", **NESTED)], [call("book_all")]]
    capabilities = chat_template(model).capabilities
    if capabilities.parallel_calls or not capabilities.writes_calls:
        cases.append([scalars, call("book_all", 2), call("book", 3, code="true")])
    for calls in cases:
        _, fragments, message = read(model, pieces_of(model, *calls))
        if "tool_calls" in message:  # test_round_trip.py lists the one case where there are none
            assert joined(fragments) == message["tool_calls"]
            assert sum(each.is_last for each in fragments) == len(message["tool_calls"])
    assert "tool_calls" in message


def test_a_long_text_comes_as_it_is_written(model):
    early, _, message = read(model, pieces_of(model, call("book", code=LONG)))
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"code": LONG}
    assert len(early) > len(LONG) // 2
    assert max(len(each.arguments) for each in early) < 80


def test_a_call_that_needs_the_check_is_held_back(model):
    pieces = pieces_of(model, call("book", code=LONG))
    _, [fragment], message = read(model, pieces, is_guaranteed=False)
    assert fragment.is_last and joined([fragment]) == message["tool_calls"]
    _, fragments, message = read(model, pieces_of(model, call("book", note=LONG)), False)
    assert (fragments, message.get("tool_calls")) == ([], None)  # it lacks the required code


def test_a_call_that_is_cut_off_is_never_valid_json(model):
    pieces = pieces_of(model, call("book", code="a long enough code", seats=12, **NESTED))
    for stop in range(0, len(pieces), 3):
        _, fragments, message = read(model, pieces[:stop])
        if fragments and "tool_calls" not in message:
            assert not any(each.is_last for each in fragments)
            with pytest.raises(ValueError, match=r"Expecting|Unterminated"):
                json.loads(joined(fragments)[0]["function"]["arguments"])


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"])
def test_a_huge_call_is_not_read_again_for_each_piece(name, tmp_path):
    source = template_source(name)
    with pyllama.Model(write_model(tmp_path / "model.gguf", source)) as model:
        pieces = pieces_of(model, call("book", code="x" * 30_000, names=["a"] * 3000))
        started = time.thread_time()
        _, fragments, message = read(model, pieces)
    assert joined(fragments) == message["tool_calls"]
    assert time.thread_time() - started < 20  # reading it again each time takes minutes
