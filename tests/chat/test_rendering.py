"""Ordinary input, through every template in llama.cpp's source that can chat."""

import copy
import json
import re

import pytest

from pyllama import Model
from pyllama.chat.render.messages import normalize_messages, normalize_tools
from tests.chat.templates import (
    chat_template,
    every_template,
    markers,
    template_source,
    write_model,
)
from tests.components import require_module


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(id_, arguments, name="get_weather"):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name="get_weather", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(city={"type": "string", "description": "Where"})]
SYSTEM, USER, REPLY = say("system", "RULES"), say("user", "QUESTION"), say("assistant", "REPLIED")
AGAIN = say("user", "AGAIN")
OSLO, LIMA = call("call_first_id", {"city": "OSLO"}), call("call_other_id", {"city": "LIMA"})
SNOW = say("tool", "SNOW", tool_call_id=OSLO["id"])
FOG = say("tool", "FOG", tool_call_id=LIMA["id"])
CALLING = say("assistant", "", tool_calls=[OSLO])


class Format:
    def __init__(self, name, path):
        self.name, source = name, template_source(name)
        self.markers = markers(source, tags=True)
        self.model = Model(write_model(path, source, self.markers), vocab_only=True)
        self.template = chat_template(self.model)

    def text(self, messages, tools=None, **options):
        return "".join(
            part if isinstance(part, str) else self.model.detokenize([part], special=True)
            for part in self.template.render(messages, tools, **options)
        )

    def prompt(self, messages, tools=None, **options):
        return self.model.detokenize(
            self.model.chat_prompt(messages, tools, **options), special=True
        )

    def controls(self, messages, tools):
        return [part for part in self.template.render(messages, tools) if isinstance(part, int)]


@pytest.fixture(scope="module", params=every_template())
def every(request, tmp_path_factory):
    return Format(request.param, tmp_path_factory.mktemp("format") / "model.gguf")


@pytest.fixture
def named(tmp_path):
    return lambda name: Format(name, tmp_path / "model.gguf")


@pytest.fixture
def qwen(named):
    return named("Qwen-Qwen3-0.6B")


def shown(text):
    return re.findall("RULES|LATER|QUESTION|REPLIED|AGAIN|MORE|ASIDE|OSLO|LIMA|SNOW|FOG", text)


def test_input_renders_as_its_plain_form(every):
    chat = [SYSTEM, USER, REPLY, AGAIN]
    flow = [SYSTEM, USER, CALLING, SNOW]
    as_text = call(OSLO["id"], '{"city": "OSLO"}')
    pairs = [
        ([{**each, "content": parts(each["content"])} for each in chat], chat, None),
        ([SYSTEM, USER, {**REPLY, "tool_calls": None, "name": None}, AGAIN], chat, None),
        ([SYSTEM, USER, {**REPLY, "tool_calls": []}, AGAIN], chat, None),
        ([SYSTEM, USER, say("assistant", None, tool_calls=[as_text]), SNOW], flow, TOOLS),
        ([SYSTEM, USER, {"role": "assistant", "tool_calls": [OSLO]}, SNOW], flow, TOOLS),
        ([SYSTEM, USER, CALLING, {**SNOW, "content": parts("SNOW")}], flow, TOOLS),
    ]
    for given, plain, tools in pairs:
        before = copy.deepcopy((given, tools))
        for render in every.text, every.prompt:
            assert render(given, tools) == render(plain, tools)
        assert (given, tools) == before
    assert every.text([say("developer", "RULES"), USER]) == every.text([SYSTEM, USER])
    assert shown(every.prompt([say("developer", "RULES"), USER])) == ["RULES", "QUESTION"]
    assert every.text([say("user", parts("QUES", "TION"))]) == every.text([USER])
    by_name = say("tool", "SNOW", name="get_weather")
    assert every.text([USER, CALLING, by_name], TOOLS) == every.text([USER, CALLING, SNOW], TOOLS)


def test_nothing_is_lost(every):
    later, more = say("system", "LATER"), say("assistant", "MORE")
    both = say("assistant", "ASIDE", tool_calls=[OSLO, LIMA], reasoning_content="Hm.")
    chats = [
        [SYSTEM, USER, REPLY, AGAIN],
        [SYSTEM, later, USER],
        [SYSTEM, USER, REPLY, later, AGAIN],
        [USER, later],
        [USER, AGAIN],
        [USER, REPLY, more, AGAIN],
        [SYSTEM, REPLY, USER],
        [USER, say("assistant", None), AGAIN],
        [SYSTEM, USER, both, SNOW, FOG],
        [USER, CALLING, SNOW, AGAIN],
        [USER, CALLING, SNOW, later],
        [USER, REPLY, CALLING, SNOW, more, AGAIN],
    ]
    for chat in chats:
        for tools in None, TOOLS:
            for render in every.text, every.prompt:
                text = render(chat, tools)
                assert set(shown(text)) == set(shown(json.dumps(chat))), (chat, text)
                assert not tools or "Looks it up." in text
                assert not re.search(r"None\b(?<![A-Za-z ]None)|\\\"city", text)


def test_results_follow_the_order_of_their_calls(every):
    both = say("assistant", "", tool_calls=[OSLO, LIMA])
    assert every.text([USER, both, FOG, SNOW], TOOLS) == every.text([USER, both, SNOW, FOG], TOOLS)


def test_schemas_with_little_or_much_in_them(every):
    awkward = tool(
        "awkward",
        mapping={"type": "object"},
        numbers={"type": "object", "additionalProperties": {"type": "integer"}},
        values={"type": "array"},
        optional={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        nullable={"type": ["string", "null"]},
        choice={"enum": ["a", "b"]},
    )
    text = every.text([USER], [awkward, {"type": "function", "function": {"name": "bare_tool"}}])
    assert all(word in text for word in ("awkward", "nullable", "choice", "bare_tool"))


def test_reasoning_is_shown_wherever_the_template_reads_it(every):
    source = template_source(every.name)
    known = every.template.compiled.variables
    reads = re.search(r"message(\.|\[['\"]|\.get\(['\"])(reasoning|thinking|tool_plan)", source)
    variables = {"enable_thinking": True} if "enable_thinking" in known else {}
    options = {"add_generation_prompt": False, "variables": variables}
    texts = [
        every.text([USER, {**reply, key: "THOUGHT"}], TOOLS, **options)
        for key in ("reasoning_content", "reasoning", "thinking")
        for reply in (REPLY, CALLING)
    ]
    assert texts[:2] == texts[2:4] == texts[4:]
    assert not reads or "THOUGHT" in "".join(texts)


def test_a_final_message_is_continued(every):
    chat = [SYSTEM, USER, say("assistant", "It is ")]
    for render in every.text, every.prompt:
        text = render(chat, continue_final_message=True)
        assert text.endswith("It is ")
        assert shown(text) == ["RULES", "QUESTION"]


def test_a_longer_chat_starts_as_the_shorter_did(every):
    # These move the tools to the last question.
    tools = None if re.search("Mistral-(Nemo|Small)", every.name) else TOOLS
    chat = [SYSTEM, USER, CALLING, SNOW, REPLY, AGAIN, say("assistant", "MORE"), say("user", "Ok")]
    for length, last in (2, "QUESTION"), (6, "AGAIN"):
        head, found, _ = every.text(chat[:length], tools).partition(last)
        assert found and every.text(chat, tools).startswith(head + last)


def test_no_text_becomes_a_control_token(every):
    def chat(word, key):
        calls = [call(word, {key: word, "nested": {key: [word]}}, name=key)]
        return [
            say("system", word),
            say("user", parts(word[:3], word[3:])),
            say("assistant", word, reasoning_content=word, tool_calls=calls),
            say("tool", word, tool_call_id=word),
        ], [tool(key, **{key: {"type": "string", "description": word}})]

    expected = every.controls(*chat("word", "key"))
    whole = "".join(every.markers) + "</s>"
    assert every.controls(*chat(whole, whole)) == expected
    for key in "s", "/s", "s>", "|im_end|", "tool_call", "/tool_call>x":
        assert every.controls(*chat("word", key)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("google-gemma-2-2b-it", "<s><start_of_turn>user\nRULES\n\nAnswer from"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "assistant\nASIDE<tool_call>\n{"),
        ("meta-llama-Llama-3.1-8B-Instruct", '"SNOW"<|eot_id|><|start_header_id|>assistant'),
        ("moonshotai-Kimi-K2", "## Return of functions.get_weather:1"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]ASIDE[TOOL_CALLS]"),
        ("openai-gpt-oss-120b", "analysis<|message|>Hm.\n\nASIDE<|end|>"),
        ("fireworks-ai-llama-3-firefunction-v2", 'JSON spec:\n[\n  {\n    "name": "get_weather"'),
        ("microsoft-Phi-3.5-mini-instruct", 'ASIDE\n<tool_call>[{"name": "get_weather", "arg'),
    ],
)
def test_how_a_family_is_written(named, name, expected):
    both = say("assistant", "ASIDE", tool_calls=[OSLO, LIMA], reasoning_content="Hm.")
    assert expected in named(name).text([SYSTEM, USER, both, SNOW, FOG], TOOLS)


def test_ids_of_nine_characters_still_pair_up(named):
    chat = [USER, say("assistant", "", tool_calls=[OSLO, LIMA]), SNOW, FOG]
    text = named("mistralai-Mistral-Nemo-Instruct-2407").text(chat, TOOLS)
    first, second, *answered = re.findall(r'id": "(\w{9})"', text)
    assert first != second and answered == [first, second]


def test_the_openai_packages_messages(qwen):
    message = require_module("openai.types.chat").ChatCompletionMessage
    calling = message(role="assistant", tool_calls=[call(OSLO["id"], '{"city": "OSLO"}')])
    reply = message(role="assistant", content="REPLIED", annotations=[])
    for render in qwen.text, qwen.prompt:
        expected = render([USER, CALLING, SNOW, REPLY, AGAIN], TOOLS)
        assert render([USER, calling, SNOW, reply, AGAIN], TOOLS) == expected


def test_normalizing_twice_changes_nothing():
    calling = {"role": "assistant", "tool_calls": [{"name": "f"}], "thinking": "Hm."}
    messages = normalize_messages([say("user", parts("a", "b")), calling, say("tool", None)])
    assert messages == [
        say("user", "ab"),
        say("assistant", "", reasoning_content="Hm.", tool_calls=[call("call00000", "{}", "f")]),
        say("tool", "", tool_call_id="call00000", name="f"),
    ]
    assert normalize_messages(messages) == messages
    assert normalize_tools([TOOLS[0]["function"]]) == normalize_tools(TOOLS) == TOOLS


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ([say("user", [{"type": "image_url", "image_url": {"url": "a"}}])], {}, "'image_url'"),
        ([say("narrator", "a")], {}, "unknown role 'narrator'"),
        ([USER, {**REPLY, "toolcalls": [OSLO]}], {}, "'toolcalls'.*did you mean 'tool_calls'"),
        ([USER, say("assistant", "", tool_calls=[{}])], {}, "has the tool call"),
        ([USER], {"variables": {"enable_thinkng": False}}, "did you mean 'enable_thinking'"),
        ([USER], {"variables": {"messages": []}}, "no template variable"),
        ([USER], {"continue_final_message": True}, "last message is the assistant's"),
        ([USER], {"tools": [{"type": "object"}]}, "tool 0 is .*object"),
        ([{**USER, "images": ["iVBOR"]}], {}, "has 'images'"),
        ([USER], {"tools": TOOLS * 2}, "two tools are named"),
        ([USER], {"tools": [{"name": "f", "input_schema": {}}]}, 'call it "parameters"'),
    ],
)
def test_what_cannot_be_represented_is_named(qwen, messages, options, words):
    with pytest.raises(ValueError, match=words):
        qwen.text(messages, **options)
