"""Checking messages and tools, and bringing them into OpenAI's plain shapes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pyllama.core.model.vocabulary import MAX_TEXT

Message = dict[str, Any]
Tool = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_NOT_FOR_THE_MODEL = ("annotations", "parsed")  # what the openai package adds about the content


def plain(data: Any) -> Any:
    """A copy made of text, numbers, lists and dicts alone."""
    room = MAX_TEXT

    def copy(value: Any) -> Any:
        nonlocal room
        room -= len(value) if isinstance(value, str) else 1
        if room < 0:
            raise ValueError(f"the chat is past the limit of {MAX_TEXT} characters; shorten it")
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping):
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if hasattr(value, "model_dump") and not isinstance(value, type):
            return copy(value.model_dump())
        kind = type(value).__name__
        if kind == "Image":
            raise TypeError(
                "a picture is a pyllama.Image in a message's list of parts, and it needs "
                "Model(path, mmproj=...)"
            )
        raise TypeError(f"a chat holds text, numbers, lists and dicts, not a {kind}")

    try:
        return copy(data)
    except RecursionError:
        raise ValueError("the chat is nested too deeply, or contains itself") from None


def normalize_messages(messages: Any) -> list[Message]:
    """New messages with text as content, JSON text as arguments, and no null field.

    Every call has an id, and every result the id and the name of its call.
    """
    normal = read_messages(messages)
    for index, message in enumerate(normal):
        if message["role"] not in ROLES:
            raise ValueError(
                f"message {index} has the unknown role {message['role']!r:.80}; "
                f"use one of {', '.join(ROLES)}"
            )
        if message["role"] != "assistant" and message.keys() & {"tool_calls", "reasoning_content"}:
            raise ValueError(
                f"message {index} has tool calls or reasoning; make it the assistant's"
            )
        message["content"] = text_of(message["content"], index)
        for key in REASONING_KEYS[1:]:
            if key in message and message[key] == message.get("reasoning_content"):
                del message[key]
        if "tool_calls" in message:
            message["tool_calls"] = [_normal_call(call, index) for call in message["tool_calls"]]
    link_results(normal)
    for index, message in enumerate(normal):
        if message["role"] == "tool" and "name" not in message:
            raise ValueError(
                f"message {index} is a tool's result, but no earlier call has its tool_call_id, "
                f"{message.get('tool_call_id')!r:.80}; put the assistant's call before it"
            )
    return normal


def read_messages(messages: Any) -> list[Message]:
    """Checked copies with no null field. What only some templates understand stays in them."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list like [{"role": "user", "content": "Hi"}]')
    if not messages:
        raise ValueError("messages is empty; give at least one")
    return [_read_message(each, index) for index, each in enumerate(plain(list(messages)))]


def _read_message(given: Any, index: int) -> Message:
    if not isinstance(given, dict):
        raise TypeError(f"message {index} must be a dict with a role and content")
    role = given.get("role")
    if not isinstance(role, str) or not re.fullmatch(r"[\w -]+", role):
        raise ValueError(f'message {index} needs a role such as "user", not {role!r:.80}')
    message = {
        key: value
        for key, value in given.items()
        if value is not None and key not in _NOT_FOR_THE_MODEL
    }
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    elif not isinstance(message["tool_calls"], list):
        raise TypeError(f"the tool_calls of message {index} must be a list")
    if not message.get("content") and "refusal" in message:
        message["content"] = message.pop("refusal")
    if role in ("assistant", "tool") or "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
        raise ValueError(f"message {index} needs text as its content")
    for key in REASONING_KEYS:
        if role == "assistant" and isinstance(message.get(key), str):
            message["reasoning_content"] = message.get("reasoning_content") or message[key]
    if not isinstance(message.get("reasoning_content", ""), str):
        raise TypeError(f"the reasoning_content of message {index} must be text")
    return message


def part_text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "refusal"):
        text = part.get(part["type"])
        return text if isinstance(text, str) else None
    return None


def text_of(content: Any, index: int) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"message {index} needs text as its content")
    for part in content:
        if part_text(part) is None:
            kind = part.get("type", part) if isinstance(part, dict) else part
            hint = "; a picture needs Model(path, mmproj=...)" if "image" in str(kind)[:20] else ""
            raise ValueError(
                f"message {index} has a part, {kind!r:.80}, that a prompt cannot hold; "
                'give only parts like {"type": "text", "text": "Hi"}' + hint
            )
    return "".join(part_text(part) or "" for part in content)


def function_of(call_or_tool: Any) -> dict[str, Any]:
    """The dict with its name, whether or not that is wrapped. It is empty if there is none."""
    function = call_or_tool.get("function", call_or_tool) if isinstance(call_or_tool, dict) else {}
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def arguments_object(arguments: Any) -> dict[str, Any] | None:
    """The arguments as a dict, or None if they are no JSON object."""
    if arguments is None or isinstance(arguments, str):
        try:
            arguments = json.loads((arguments or "").strip() or "{}")
        except (ValueError, RecursionError):
            return None
    return arguments if isinstance(arguments, dict) else None


def _normal_call(call: Any, index: int) -> dict[str, Any]:
    function = function_of(call)
    if not function.get("name") or not isinstance(call.get("id") or "", str):
        raise ValueError(
            f"message {index} has the tool call {call!r:.80}; write it as "
            '{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
        )
    arguments = arguments_object(function.get("arguments"))
    if arguments is None:
        raise ValueError(
            f"in message {index}, the arguments of {function['name']!r:.80} must be a JSON "
            f"object, not {function['arguments']!r:.80}"
        )
    function = {"name": function["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call.get("id"), "type": "function", "function": function}


def link_results(messages: list[Message]) -> None:
    """Give every call an id, and every result the id and name of its call if it has one."""
    names: dict[str, str] = {}
    unanswered: dict[str, str] = {}
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered = {}
            for call in filter(function_of, message["tool_calls"]):
                call["id"] = call.get("id") or f"call{len(names):05}"
                names[call["id"]] = unanswered[call["id"]] = function_of(call)["name"]
        elif message["role"] == "tool":
            fitting = (id_ for id_, name in unanswered.items() if message.get("name", name) == name)
            id_ = message.get("tool_call_id") or next(fitting, "")
            if not isinstance(id_, str):
                raise TypeError(f"the tool_call_id of message {index} must be text")
            if id_ in names:
                message.update(tool_call_id=id_, name=message.get("name") or names[id_])
                unanswered.pop(id_, None)


def normalize_tools(tools: Any) -> list[Tool]:
    """New tools, each {"type": "function", "function": {"name": ...}} with no null field."""
    if tools is None:
        return []
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise TypeError(f"tools must be a list, not a {type(tools).__name__}")
    normal: dict[str, Tool] = {}
    for index, tool in enumerate(plain(list(tools))):
        function = {key: value for key, value in function_of(tool).items() if value is not None}
        name = function.get("name")
        if not name or function.pop("type", tool.get("type", "function")) != "function":
            raise ValueError(
                f"tool {index} is {tool!r:.80}; write it as "
                '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
            )
        if name in normal:
            raise ValueError(f"two tools are named {name!r:.80}; rename one")
        for key in function.keys() & {"input_schema", "inputSchema", "arguments", "parameter"}:
            raise ValueError(f'the tool {name!r:.80} has {key!r}; call it "parameters"')
        if not isinstance(function.get("parameters", {}), dict):
            raise TypeError(f"the parameters of the tool {name!r:.80} must be a JSON schema's dict")
        if not isinstance(function.get("description", ""), str):
            raise TypeError(f"the description of the tool {name!r:.80} must be text")
        normal[name] = {"type": "function", "function": function}
    return list(normal.values())
