"""Replies as real models write them, which is not always as their templates do."""

import pytest

import pyllama
from pyllama.chat import ChatFormat
from tests.chat.replies import QUESTION, meaning, tokens_of, tool
from tests.chat.templates import markers, template_source, write_model
from tests.chat.test_constrained import allowed_part, may_end
from tests.chatting import prepare

LLAMA, QWEN, CODER = "meta-llama-Llama-3.2-3B-Instruct", "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"
GEMMA, HARMONY = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
TEXT = {"type": "string"}
STOP = {
    "type": "object",
    "properties": {"at": TEXT, "see": {"type": "array", "items": TEXT}, "n": {"type": "integer"}},
    "required": ["at"],
}
TOOLS = [
    tool("go", {"to": TEXT, "by": TEXT, "fast": {"type": ["boolean", "null"]}}, ["to"]),
    tool("many", dict.fromkeys("gfedcba", TEXT), ["c"]),
    tool("plan", {"stops": {"type": "array", "items": STOP}}),
]
JSON, GO = '{"to": "Rome"}', [("go", {"to": "Rome"})]
STOPS = [{"at": "a", "n": 1, "see": ["b,", ""]}, {"at": "c", "see": []}]
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


def xml(name="go", **arguments):
    tags = "".join(f"<parameter={key}>\n{it}\n</parameter>\n" for key, it in arguments.items())
    return f"<function={name}>\n{tags}</function>\n</tool_call>"


def gemma(call):
    return "<|tool_call>call:" + call.replace("'", '<|"|>') + "<tool_call|>"


def read(name, text, folder):
    """Its meaning, and whether the grammar lets a model write it."""
    source = template_source(name)
    control = [*markers(source), "<|constrain|>", "<|python_tag|>", "<|flush|>"]
    with pyllama.Model(write_model(folder / "model.gguf", source, control)) as model:
        tokens = tokens_of(model, text)
        sampler = pyllama.Sampler(model, _lark=prepare(model, QUESTION, tools=TOOLS).lark)
        allowed = allowed_part(model, sampler, tokens) == tokens and may_end(model, sampler)
        return meaning(ChatFormat(model).parse(tokens, QUESTION, TOOLS)), allowed


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (LLAMA, f'<|python_tag|>{{"name": "go", "parameters": {JSON}}}', ("", "", GO)),
        (LLAMA, f'{{"type": "function", "name": "go", "parameters": {JSON}}}', ("", "", GO)),
        (LLAMA, f'{{"parameters": {JSON}, "name": "go"}}', ("", "", GO)),
        ("Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]go[ARGS]{JSON}", ("", "", GO)),
        (CODER, "On it.\n" + xml(to="Rome"), ("On it.", "", GO)),
        *(
            (CODER, "<tool_call>\n" + xml(**arguments), ("", "", [("go", arguments)]))
            for arguments in ({"fast": None, "by": "a", "to": "b"}, {"to": "b", "fast": True})
        ),
        (
            GEMMA,
            gemma("many{a:'1',c:'2',g:'3'}"),
            ("", "", [("many", {"a": "1", "c": "2", "g": "3"})]),
        ),
        (
            GEMMA,
            gemma("plan{stops:[{at:'a',n:1,see:['b,','']},{at:'c',see:[]}]}"),
            ("", "", [("plan", {"stops": STOPS})]),
        ),
        (HARMONY, f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", ("{}", "Hm", [])),
        (HARMONY, f"{THOUGHT * 2}<|channel|>final<|message|>Hi", ("Hi", "Hm\n\nHm", [])),
        (
            HARMONY,
            f"{THOUGHT}<|channel|>analysis to=functions.go code<|message|>{JSON}",
            ("", "Hm", GO),
        ),
    ],
)
def test_a_variant_is_allowed_and_read(name, text, expected, tmp_path):
    assert read(name, text, tmp_path) == (expected, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (LLAMA, f'{{"name": "go", "arguments": {JSON}}}'),
        (QWEN, f'<tool_call>\n{{"arguments": {JSON}, "name": "go"}}\n</tool_call>'),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            f'[TOOL_CALLS][{{"name":"go","arguments":{JSON}}}]',
        ),
    ],
)
def test_json_with_other_keys_is_read(name, text, tmp_path):
    assert read(name, text, tmp_path)[0] == ("", "", GO)


@pytest.mark.parametrize(
    "text",
    [
        '{"parameters": {"to": 1}, "name": "go"}',
        f'{{"parameters": {JSON}, "name": "stay"}}',
        f'{{"parameters": {JSON}, "name": "go", "when": 1}}',
    ],
)
def test_other_json_is_content(text, tmp_path):
    assert read(LLAMA, text, tmp_path) == ((text, "", []), True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (LLAMA, '{"type": "function", "name": "go", "parameters": {"to": 1}}'),
        (GEMMA, gemma("plan{stops:[{n:1}]}")),
        (GEMMA, gemma("plan{stops:[{at:'a',see:[1]}]}")),
        (CODER, xml(by="bus")),
        (CODER, xml(to="Rome", fast="Maybe")),
        (CODER, xml("many", g="1", a="2")),
    ],
)
def test_a_variant_is_held_to_the_schema(name, text, tmp_path):
    assert not read(name, text, tmp_path)[1]


def test_many_tools_fit_in_one_grammar(tmp_path):
    properties = {key: {"type": ["string", "integer"], "maxLength": 9} for key in "abcdef"}
    tools = [tool(f"t{number}", properties) for number in range(128)]
    with pyllama.Model(write_model(tmp_path / "model.gguf", template_source(CODER))) as model:
        sampler = pyllama.Sampler(model, _lark=prepare(model, QUESTION, tools=tools).lark)
        tokens = tokens_of(model, "<tool_call>\n" + xml("t127", a=1, f="x"))
        assert allowed_part(model, sampler, tokens) == tokens
