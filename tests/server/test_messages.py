"""`/v1/messages`. Every object and event is checked against the anthropic package's types."""

import json

import pytest

from pyllama import Engine, Model, Sampling
from tests.chatting import user
from tests.components import require_module
from tests.pictures import data_url, picture
from tests.server.serving import named_events, on_a_thread
from tests.server.tide_model import ANSWER, ARGUMENTS, JSON_ANSWER, PARAMETERS, THOUGHT, VALUE

create_app = require_module("pyllama.server.app").create_app
anthropic = require_module("anthropic")
pydantic = require_module("pydantic")
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)

PATH = "/v1/messages"
TIDE = {"name": "tide", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}
ASK = {"model": "any", "messages": [user("When is high tide?")]}
THINKS = {"thinking": {"type": "adaptive"}}


def client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def whole(server, **fields):
    response = server.http.post(PATH, json=ASK | {"max_tokens": 500} | fields)
    assert response.status_code == 200, response.text
    return anthropic.types.Message.model_validate_json(response.text, strict=True)


def events_of(server, **fields):
    body = ASK | {"max_tokens": 500, "stream": True} | fields
    events = named_events(server.http.post(PATH, json=body))
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    return events


def streamed(server, **fields):
    """What the SDK puts together, once the events are seen to be valid and in order."""
    events = events_of(server, **fields)
    kinds = [each["type"] for each in events if each["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * (events[-3]["index"] + 1)
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
    with client(server).messages.stream(**ASK, max_tokens=500, extra_body=fields) as stream:
        message = stream.get_final_message()
    assert events[0]["message"]["usage"]["input_tokens"] == prompt_length(message)
    return message


both_ways = pytest.mark.parametrize("respond", [whole, streamed])


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def count(server, **fields):
    return client(server).messages.count_tokens(**ASK | fields).input_tokens


@both_ways
def test_a_tool_loop(tides, respond):
    first = respond(tides, tools=[TIDE], system="Be brief.", **THINKS)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == (THOUGHT, "I will look.") and thought.signature
    assert (call.name, call.input, first.stop_reason) == ("tide", ARGUMENTS, "tool_use")

    blocks = [each.model_dump(exclude_none=True) for each in first.content]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "At six."}
    messages = [*ASK["messages"], {"role": "assistant", "content": blocks}, user([result])]
    history = {"messages": messages, "tools": [TIDE], "system": "Be brief.", **THINKS}
    second = respond(tides, **history)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    assert prompt_length(second) == count(tides, **history)
    assert second.usage.cache_read_input_tokens >= prompt_length(first)


def test_arguments_come_in_pieces(tides):
    assert (
        sum("partial_json" in each.get("delta", ()) for each in events_of(tides, tools=[TIDE])) > 5
    )


@both_ways
def test_it_thinks_only_when_asked_and_within_the_budget(tides, respond):
    for off in ({}, {"thinking": {"type": "disabled"}}):
        assert [each.text for each in respond(tides, **off).content] == [JSON_ANSWER]
    budget = {"type": "enabled", "budget_tokens": 1}
    thought, *_ = respond(tides, tools=[TIDE], thinking=budget).content
    assert THOUGHT.startswith(thought.thinking) and 0 < len(thought.thinking) < len(THOUGHT)


@both_ways
def test_each_way_to_stop(tides, respond):
    stopped = respond(tides, stop_sequences=["zzz", "place"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "place")
    assert stopped.content[0].text == JSON_ANSWER.partition("place")[0]
    assert respond(tides, max_tokens=2).stop_reason == "max_tokens"


@both_ways
def test_text_that_may_begin_a_stop_sequence_stays_before_the_call(tides, respond):
    text, call = respond(tides, tools=[TIDE], stop_sequences=[".\n\n"]).content
    assert (text.text, call.input) == ("I will look.", ARGUMENTS)


def test_parse_gives_the_class(tides):
    tide = pydantic.create_model("Tide", hour=int, place=str)
    parsed = client(tides).messages.parse(**ASK, max_tokens=99, output_format=tide).parsed_output
    assert parsed == tide(**VALUE)
    format = {"type": "json_schema", "schema": {"const": "ebb"}}
    assert whole(tides, output_config={"format": format}).content[0].text == '"ebb"'


def test_a_tool_choice(tides):
    tools = [TIDE, {"name": "other", "input_schema": {"type": "object"}}]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    chosen = whole(tides, tools=tools, tool_choice={"type": "tool", "name": "other"})
    assert (chosen.content[-1].name, chosen.stop_reason) == ("other", "tool_use")
    assert whole(tides, tools=tools, tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_the_billing_line_does_not_defeat_the_cache(tides):
    def system(stamp):
        line = (
            f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        )
        return [{"type": "text", "text": line}, {"type": "text", "text": "You are an agent."}]

    whole(tides, system=system("a5145"))
    again = whole(tides, system=system("77e02"))
    assert again.usage.input_tokens == 1
    glued = "".join(each["text"] for each in system("1"))
    assert count(tides, system=glued) == count(tides, system="You are an agent.")
    assert prompt_length(again) == count(tides, system=glued)


def test_a_last_message_of_the_assistant_is_continued(tiny):
    messages = [user("Hi"), {"role": "assistant", "content": "Well,"}]
    with Engine(tiny, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        found = whole(server, messages=messages, temperature=0, max_tokens=8)
        wanted = engine.chat(messages, continue_final_message=True, max_tokens=8).result()
    assert (found.content[0].text, prompt_length(found)) == (wanted.text, wanted.prompt_tokens)


def test_a_picture_is_seen(vision_paths):
    path, projector = vision_paths["idefics3"]
    url = data_url(picture(1))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    with Engine(Model(path, mmproj=projector), n_threads=1) as engine:
        as_chat = [user([{"type": "image_url", "image_url": {"url": url}}])]
        wanted = engine.chat(as_chat, max_tokens=8).result().text
        with on_a_thread(create_app(engine)) as server:
            messages = [user([{"type": "image", "source": source}])]
            found = whole(server, messages=messages, temperature=0, max_tokens=8)
    assert found.content[0].text == wanted


def test_a_plain_document_is_text(tides):
    source = {"type": "text", "media_type": "text/plain", "data": "At six."}
    blocks = [{"type": "document", "source": source, "title": "Tides"}]
    assert count(tides, messages=[user(blocks)]) == count(tides, messages=[user("Tides\nAt six.")])


def error_of(response):
    return anthropic.types.ErrorResponse.model_validate_json(response.text, strict=True).error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "document"),
        ({"messages": [user([{"text": "a"}])]}, "write a block as"),
        ({"messages": [user("a" * 200_000)]}, "prompt is too long"),
        ({"tools": [{"description": "a"}]}, "input_schema"),
        ({"tools": [{"name": "f", "inputSchema": PARAMETERS}]}, 'call it "input_schema"'),
        ({"thinking": {"type": "enabled", "budgetTokens": 1}}, "did you mean 'budget_tokens'"),
        ({"thinking": {"budget_tokens": 1}}, "thinking.type"),
        ({"stop_sequence": ["a"]}, "did you mean"),
    ],
)
def test_a_bad_request_has_anthropics_shape(tides, fields, words):
    response = tides.http.post(PATH, json=ASK | fields | {"stream": True})
    assert (response.status_code, error_of(response).type) == (400, "invalid_request_error")
    assert words in error_of(response).message


def test_the_other_errors_have_that_shape_too_where_the_application_is_mounted(tiny):
    failing = Sampling(custom=lambda _, so_far: 1 // (3 - len(so_far)) + 65)
    outer = require_module("fastapi").FastAPI()
    with Engine(tiny, n_threads=1) as engine:
        outer.mount("/llm", create_app(engine, sampling=failing, api_key="k"))
        with on_a_thread(outer, "k", "/llm") as server:
            with pytest.raises(anthropic.AuthenticationError) as caught:
                client(server, "wrong").messages.create(**ASK, max_tokens=9)
            assert error_of(caught.value.response).type == "authentication_error"
            assert error_of(server.http.get(f"{PATH}/batches")).type == "not_found_error"
            assert error_of(server.http.post(PATH, json=ASK)).type == "api_error"
            with pytest.raises(anthropic.APIStatusError, match="ZeroDivisionError"):
                list(client(server, "k").messages.create(**ASK, max_tokens=9, stream=True))
