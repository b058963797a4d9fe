"""Replies as a template writes them, found with no help from the parser."""

import json
import os
import re

from tests.chat.templates import chat_template

QUESTION = [{"role": "user", "content": "Book it, please."}]
THOUGHT = "Let me think.\nYes."
_OPENED_BY_PROMPTS = {"<think>": "</think>", "reasoning steps:": "[BEGIN FINAL RESPONSE]"}


def tool(name, properties, required=()):
    described = {key: {"description": "Any", **value} for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    function = {"name": name, "description": "Does it", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "book",
        {
            "code": {"type": "string"},
            "note": {"type": "string"},
            "seats": {"type": "integer"},
            "price": {"type": "number"},
            "window": {"type": "boolean"},
            "names": {"type": "array", "items": {"type": "string"}},
            "seat": {"type": "object", "properties": {"row": {"type": "integer"}}},
        },
        ["code"],
    ),
    tool("book_all", {}),
]


def call(name, number=1, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"callid00{number}", "type": "function", "function": function}


def assistant(content=None, reasoning=None, calls=None):
    fields = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant"} | {key: value for key, value in fields.items() if value}


def meaning(message):
    """A message without what a template is free to choose: ids, and how JSON is spaced."""
    functions = [each["function"] for each in message.get("tool_calls", [])]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return message.get("content") or "", message.get("reasoning_content", ""), calls


def spelled(model, parts):
    return "".join(
        it if isinstance(it, str) else model.detokenize([it], special=True) for it in parts
    )


def thinking(model):
    """The variables that switch reasoning on."""
    source = model.metadata["tokenizer.chat_template"]
    if "reasoning_effort = 'no_think'" in source:
        return {"reasoning_effort": "high"}
    reads = re.search(r"(?<![.(\w])enable_thinking\b(?!=)", source)
    return {"enable_thinking": True} if reads else {}


def written(model, reply, tools=None):
    """The text that a model would generate, and the message that it means.

    Templates leave some parts of a message out, and some have opened reasoning in the prompt.
    """
    template = chat_template(model)
    if template.capabilities.writes_calls and not template.capabilities.shows_tools:
        tools = None

    def after_question(*replies):
        options = {"add_generation_prompt": not replies, "variables": thinking(model)}
        parts = template.render([*QUESTION, *replies], tools, **options)
        return spelled(model, parts).rpartition(QUESTION[0]["content"])[2]

    prompt = after_question()
    for message in (reply, reply | {"reasoning_content": THOUGHT}):
        if (whole := after_question(message)).startswith(prompt):
            text = whole[len(prompt) :]
            break
    else:
        message, whole = reply, after_question(reply)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        text = whole[len(re.sub(r"<[^>]*\Z", "", shared)) :]
    for opener, closer in _OPENED_BY_PROMPTS.items():
        if prompt.rstrip().endswith(opener) and not (whole.startswith(prompt) and closer in text):
            message = reply | {"reasoning_content": THOUGHT}
            text = f"{THOUGHT}\n{closer}{text.rpartition(closer)[2]}"
    content, reasoning, calls = meaning(message)
    return text, (content * (content in text), reasoning * (reasoning in text), calls)


def tokens_of(model, text):
    return model.tokenize(text, add_special=False, parse_special=True)
