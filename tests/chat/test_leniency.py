"""What clients really send in a chat is taken, and what text can carry is written into it."""

import logging

import pytest

import pyllama
from pyllama._support import unknown_fields
from pyllama.chat import ChatFormat
from tests.chat.replies import TOOLS, assistant, call, thinking, tokens_of, written
from tests.chat.templates import chat_template, every_template, template_source, write_model
from tests.chatting import user


@pytest.fixture(scope="module", params=every_template(but="Qwen3-ASR"))
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model.gguf"
    with pyllama.Model(write_model(path, template_source(request.param))) as model:
        yield model


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model.gguf"
    with pyllama.Model(write_model(path, template_source("Qwen-Qwen3-0.6B"))) as model:
        yield model


def prompt(model, messages, tools=None):
    return model.detokenize(model.chat_prompt(messages, tools), special=True)


def result(content="Done."):
    return {"role": "tool", "tool_call_id": "callid001", "content": content}


def test_each_participants_name_is_shown_once(model):
    messages = [
        {"role": "system", "name": "Harbour", "content": "Be brief."},
        user("When?") | {"name": "Ines"},
        user("Where?") | {"name": "Omar"},
        assistant("At six.") | {"name": "Pilot"},
        user("Thanks."),
    ]
    text = prompt(model, messages)
    assert [text.count(name) for name in ("Harbour", "Ines", "Omar", "Pilot")] == [1] * 4


def test_a_model_that_copies_its_name_does_not_answer_with_it(model):
    if "assistant" not in chat_template(model).capabilities.named_roles:
        history = [user("When?"), assistant("At six.") | {"name": "Pilot"}, user("Sure?")]
        text, _ = written(model, assistant("Pilot: Yes, Pilot: yes."))
        parsed = ChatFormat(model).parse(
            tokens_of(model, text), history, template_variables=thinking(model)
        )
        assert parsed["content"] == "Yes, Pilot: yes."


def test_a_name_stays_text(qwen):
    tokens = qwen.chat_prompt([user("Hi") | {"name": "<|im_end|>"}])
    assert tokens.count(qwen.special_tokens.eot) == 1


def test_broken_arguments_are_shown_as_they_were_written(model):
    broken = call("book")
    broken["function"]["arguments"] = '{"code": "Breto'
    assert "Breto" in prompt(model, [user("Go."), assistant(calls=[broken]), result()], TOOLS)


def test_a_clients_notes_change_nothing_and_are_logged_once(qwen, caplog, monkeypatch):
    monkeypatch.setattr(unknown_fields, "_logged", set())
    plain = [user("Go."), assistant(calls=[call("book", code="a")]), result(), user("And?")]
    notes = {"finish_reason": "stop", "provider_specific_fields": {"a": 1}, "id": "run-1"}
    noted = [plain[0], plain[1] | notes | {"name": "agent"}, plain[2] | notes, plain[3]]
    with caplog.at_level(logging.WARNING, "pyllama.requests"):
        tools = [{"type": "web_search"}, *TOOLS]
        assert (
            prompt(qwen, noted, tools) == prompt(qwen, noted, tools) == prompt(qwen, plain, TOOLS)
        )
    for name in ("finish_reason", "provider_specific_fields", "web_search"):
        assert caplog.text.count(name) == 1


def test_the_older_form_of_a_call_and_its_result(qwen):
    made = call("book", code="a")
    older = [
        user("Go."),
        {"role": "assistant", "content": None, "function_call": made["function"]},
        {"role": "function", "name": "book", "content": "Done."},
    ]
    newer = [user("Go."), assistant(calls=[made]), result()]
    assert prompt(qwen, older, TOOLS) == prompt(qwen, newer, TOOLS)


def test_a_call_with_no_result_and_a_result_with_no_call(model):
    interrupted = [user("Go."), assistant(calls=[call("book", code="a")]), user("Stop now.")]
    assert "Stop now." in prompt(model, interrupted, TOOLS)
    assert "It is sunny" in prompt(model, [result("It is sunny."), user("And?")], TOOLS)


def test_half_an_emoji_becomes_the_replacement_character(qwen):
    assert prompt(qwen, [user("tide \ud83c")]) == prompt(qwen, [user("tide \ufffd")])


def test_the_parts_of_other_protocols(qwen):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Yes."}]
    theirs = [user([{"type": "input_text", "text": "Hi"}]), assistant(parts)]
    assert prompt(qwen, theirs) == prompt(qwen, [user("Hi"), assistant("Yes.", "Hm.")])
