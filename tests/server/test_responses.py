"""`/v1/responses`. Every object and event is checked against the openai package's types."""

import json

import pytest

from pyllama import Engine, Model, Sampling
from pyllama.protocols import recent_items
from tests.chatting import user
from tests.components import require_module
from tests.pictures import data_url, picture
from tests.scripted_model import reply, write_scripted_model
from tests.server.serving import named_events, on_a_thread, openai
from tests.server.tide_model import (
    ANSWER,
    ARGUMENTS,
    JSON_ANSWER,
    PARAMETERS,
    SCHEMA,
    THOUGHT,
    VALUE,
)

create_app = require_module("pyllama.server.app").create_app
types = require_module("openai.types.responses")
EVENT = require_module("pydantic").TypeAdapter(types.ResponseStreamEvent)

PATH = "/v1/responses"
TIDE = {"type": "function", "name": "tide", "parameters": PARAMETERS, "strict": True}
ASK = {"model": "any", "input": "When is high tide?"}
_GROWN = {
    "output_text": lambda item: item["content"][0]["text"],
    "reasoning_text": lambda item: item["content"][0]["text"],
    "reasoning_summary_text": lambda item: item["summary"][0]["text"],
    "function_call_arguments": lambda item: item["arguments"],
    "custom_tool_call_input": lambda item: item["input"],
}


def whole(server, **fields):
    response = server.http.post(PATH, json=ASK | fields)
    assert response.status_code == 200, response.text
    types.Response.model_validate_json(response.text, strict=True)
    return response.json()


def streamed(server, **fields):
    """The last event's response, once all events are seen to be valid and to add up to it."""
    events = named_events(server.http.post(PATH, json=ASK | fields | {"stream": True}))
    for number, event in enumerate(events):
        assert EVENT.validate_json(json.dumps(event), strict=True).sequence_number == number
    assert [each["type"] for each in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    indices = [each["output_index"] for each in events[2:-1]]
    assert indices == sorted(indices)
    for index, item in enumerate(response["output"]):
        added, *own, done = (each for each in events if each.get("output_index") == index)
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        assert {each["item_id"] for each in own} == {item["id"]}
        for kind, text_of in _GROWN.items():
            if any(each["type"] == f"response.{kind}.done" for each in own):
                deltas = [each["delta"] for each in own if each["type"] == f"response.{kind}.delta"]
                assert "".join(deltas) == text_of(item)
    return response | {"events": events}


both_ways = pytest.mark.parametrize("respond", [whole, streamed])


def text_of(response):
    return types.Response.model_validate(response).output_text


def count(server, **fields):
    return server.openai.responses.input_tokens.count(**ASK | fields).input_tokens


@both_ways
def test_a_tool_loop(tides, respond):
    first = respond(tides, tools=[TIDE], instructions="Be brief.")
    thought, _, call = first["output"]
    assert (thought["content"][0]["text"], text_of(first)) == (THOUGHT, "I will look.")
    assert (call["name"], json.loads(call["arguments"])) == ("tide", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "At six."}
    history = {"input": [user(ASK["input"]), *first["output"], result], "instructions": "Be brief."}
    second = respond(tides, tools=[TIDE], **history)
    assert (text_of(second), second["status"]) == (ANSWER, "completed")
    usage = second["usage"]
    assert usage["input_tokens"] == count(tides, tools=[TIDE], **history)
    assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]

    function = {"name": "tide", "arguments": call["arguments"]}
    same = [
        {"role": "system", "content": "Be brief."},
        user(ASK["input"]),
        {"role": "assistant", "content": "I will look.", "reasoning_content": THOUGHT}
        | {"tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "At six."},
    ]
    as_chat = tides.http.post("/v1/chat/completions", json={"messages": same, "tools": [TIDE]})
    assert as_chat.json()["usage"]["prompt_tokens"] == usage["input_tokens"]


def test_arguments_come_in_pieces(tides):
    kinds = [each["type"] for each in streamed(tides, tools=[TIDE])["events"]]
    assert kinds.count("response.function_call_arguments.delta") > 5


def test_the_sdk_puts_a_stream_together_and_parses(tides):
    with tides.openai.responses.stream(**ASK, tools=[TIDE]) as stream:
        assert stream.get_final_response().output[-1].parsed_arguments == ARGUMENTS
    tide = require_module("pydantic").create_model("Tide", hour=int, place=str)
    assert tides.openai.responses.parse(**ASK, text_format=tide).output_parsed == tide(**VALUE)


@both_ways
def test_a_format_is_enforced(tides, respond):
    format = {"type": "json_schema", "name": "a", "schema": SCHEMA, "strict": True}
    assert text_of(respond(tides, text={"format": format})) == JSON_ANSWER
    format |= {"schema": {"const": "ebb"}}
    assert text_of(respond(tides, text={"format": format})) == '"ebb"'


@both_ways
def test_reasoning_off_and_as_a_summary(tides, respond):
    [only] = respond(tides, reasoning={"effort": "none"})["output"]
    assert only["type"] == "message"
    thought, _ = respond(tides, reasoning={"summary": "auto"})["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": "Let me see."}]


@both_ways
def test_logprobs(tides, respond):
    [item] = respond(tides, top_logprobs=2, reasoning={"effort": "none"})["output"]
    entries = item["content"][0]["logprobs"]
    assert "".join(each["token"] for each in entries) == JSON_ANSWER
    assert {len(each["top_logprobs"]) for each in entries} == {2}


@both_ways
def test_reasoning_that_is_cut_off_is_the_last_item(tides, respond):
    [thought] = respond(tides, max_output_tokens=2)["output"]
    assert (thought["type"], thought["status"]) == ("reasoning", "incomplete")


def test_the_forms_of_a_chat_and_an_output_that_is_no_text(tides):
    function = {"name": "tide", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a"}
    usual = [{"type": "function_call", "call_id": "a", **function}, output | {"output": '{"a": 1}'}]
    calls = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    other = [{"type": "additional_tools", "tools": [TIDE]}, calls, output | {"output": {"a": 1}}]
    wanted = count(tides, input=[user("a"), *usual], tools=[TIDE])
    wrapped = [{"type": "function", "function": TIDE}]
    assert count(tides, input=[user("a"), *other], tools=wrapped) == wanted


def test_a_call_that_is_cut_off_is_incomplete(tides):
    limit = whole(tides, tools=[TIDE])["usage"]["output_tokens"] - 5
    response = streamed(tides, tools=[TIDE], max_output_tokens=limit)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [each["status"] for each in response["output"]] == [*["completed"] * 2, "incomplete"]
    assert text_of(response) == "I will look."


@both_ways
def test_namespaces_and_custom_tools(tmp_path, respond):
    calls = ("sea__tide", ARGUMENTS), ("patch", {"input": "*** Begin\n"})
    path = write_scripted_model(tmp_path / "m.gguf", reply("", *calls), reply(ANSWER))
    tools = [
        {"type": "namespace", "name": "sea", "description": "The sea.", "tools": [TIDE]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search", "external_web_access": False},
    ]
    with Engine(Model(path), n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        _, tide, patch = output = respond(server, tools=tools)["output"]
        assert (tide["namespace"], tide["name"]) == ("sea", "tide")
        assert (patch["type"], patch["input"]) == ("custom_tool_call", "*** Begin\n")
        allowed = {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "namespace", "name": "sea"}],
        }
        assert (
            respond(server, tools=tools, tool_choice=allowed, parallel_tool_calls=False)["output"][
                1
            ]["name"]
            == "tide"
        )
        results = [
            {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "Done."}
            for each in (tide, patch)
        ]
        assert text_of(respond(server, tools=tools, input=[user("a"), *output, *results])) == ANSWER


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "other"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "other"}],
        },
    ],
)
def test_a_tool_choice(tides, choice):
    tools = [TIDE, {"type": "function", "name": "other"}]
    response = whole(tides, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert response["output"][-1]["name"] == "other"


def test_a_reference_stands_for_a_recent_item(tides):
    def history(output, as_references):
        items = [{"type": "item_reference", "id": each["id"]} for each in output]
        return [user("a"), *(items if as_references else output), user("b")]

    output = streamed(tides)["output"]
    assert count(tides, input=history(output, True)) == count(tides, input=history(output, False))
    with pytest.raises(openai.BadRequestError, match="store"):
        count(tides, input=history(whole(tides, store=False)["output"], True))


def test_recent_items_are_bounded(monkeypatch):
    monkeypatch.setattr(recent_items, "MAX_BYTES", 25)
    recent = recent_items.RecentItems()
    for id_ in "aba":
        recent.add({"id": id_})
    assert recent.get("a") == {"id": "a"}
    recent.add({"id": "c"})
    assert [id_ for id_ in "abc" if recent.get(id_)] == ["a", "c"]


def test_a_picture_is_seen_in_a_message_and_in_a_tools_output(vision_paths):
    path, projector = vision_paths["idefics3"]
    url = data_url(picture(1))
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    with Engine(Model(path, mmproj=projector), n_threads=1) as engine:
        as_chat = [user([{"type": "image_url", "image_url": {"url": url}}])]
        wanted = engine.chat(as_chat, max_tokens=8).result().text
        with on_a_thread(create_app(engine)) as server:
            found = whole(server, input=[user(parts)], temperature=0, max_output_tokens=8)
            outputs = [
                {"type": "function_call_output", "call_id": "a", "output": p} for p in (parts, "")
            ]
            seen, unseen = (count(server, input=[user("a"), call, each]) for each in outputs)
    assert text_of(found) == wanted
    assert seen > unseen


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": []}, "empty"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input_file"),
        ({"input": [user([{"type": "input_audio"}])]}, "input_audio"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"tools": [{"type": "function"}]}, "write a tool as"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "built-in"),
        (
            {"tools": [{"type": "function", "name": "f", "input_schema": {}}]},
            'call it "parameters"',
        ),
        ({"input": [{"role": "user", "contnet": "a"}]}, "did you mean 'content'"),
        ({"text": {"formats": {}}}, "did you mean 'format'"),
        ({"instruction": "a"}, "did you mean 'instructions'"),
        ({"reasoning": {"effort": "huge"}}, "huge"),
    ],
)
def test_what_cannot_be_honoured_is_named(tides, fields, words):
    response = tides.http.post(PATH, json=ASK | fields | {"stream": True})
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_a_failure_in_mid_stream(tiny):
    app_sampling = Sampling(custom=lambda _, so_far: 1 // (3 - len(so_far)) + 65)
    with (
        Engine(tiny, n_threads=1) as engine,
        on_a_thread(create_app(engine, sampling=app_sampling)) as server,
    ):
        last = named_events(server.http.post(PATH, json=ASK | {"stream": True}))[-1]
    assert "ZeroDivisionError" in EVENT.validate_python(last).response.error.message
