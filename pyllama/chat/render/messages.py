"""Checking the caller's messages and tools, and bringing them into one normal form.

Callers may write the same message in several ways. `normalize_messages` turns

    {"role": "assistant", "thinking": "Hm.", "tool_calls": [{"name": "f"}]}
    {"role": "tool", "content": [{"type": "text", "text": "Sun"}]}

into

    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [
        {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": "{}"}}]}
    {"role": "tool", "content": "Sun", "tool_call_id": "call00000", "name": "f"}

The rest of the package sees only that form, and so checks nothing again.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pyllama._support.cancellation import cancellable, cancellation_point
from pyllama._support.unknown_fields import log_ignored
from pyllama.core.model.vocabulary import MAX_TEXT

Message: TypeAlias = dict[str, Any]
"""A message in normal form."""
Tool: TypeAlias = dict[str, Any]
"""A tool in normal form."""

ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
"""The keys under which callers and templates keep reasoning. The normal form has the first."""
VALUES_BETWEEN_CANCELLATION_POINTS = 2048
_NOT_FOR_THE_MODEL = ("annotations", "parsed")  # what the openai package adds about the content
# These would change the answer, so unlike other unknown fields they cannot be ignored.
_REFUSED_FIELDS = {
    "audio": "give its transcript as the content",
    "images": 'give each as a part of the content, like {"type": "image_url", ...}',
    "prefix": "pass continue_final_message to go on with the last message",
}


def without_surrogates(text: str) -> str:
    """Join each surrogate pair into its character, and make U+FFFD of half a pair."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_copy(data: Any) -> Any:
    """A copy made of text, numbers, lists and dicts alone, which is safe to hand to a template."""
    room, n_values = MAX_TEXT, 0

    def copy(value: Any) -> Any:
        nonlocal room, n_values
        if (n_values := n_values + 1) % VALUES_BETWEEN_CANCELLATION_POINTS == 0:
            cancellation_point()
        room -= len(value) if isinstance(value, str) else 1
        if room < 0:
            raise ValueError(f"the chat is past the limit of {MAX_TEXT} characters; shorten it")
        if isinstance(value, str):
            # JavaScript's `slice` leaves half of an emoji at the end of a tool's output.
            return value if value.isascii() else without_surrogates(value)
        if isinstance(value, (dict, Mapping)):  # the check for dict is much the quicker
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [copy(item) for item in value]
        if value is None or isinstance(value, (int, float)):
            return value
        if hasattr(value, "model_dump") and not isinstance(value, type):
            return copy(value.model_dump())
        kind = type(value).__name__
        if kind == "Image":
            raise TypeError(
                "a picture is a pyllama.Image in a message's list of parts, and it needs "
                "Model(path, mmproj=...)"
            )
        raise TypeError(f"a chat holds text, numbers, lists and dicts, not {kind}")

    try:
        return copy(data)
    except RecursionError:
        raise ValueError("the chat is nested too deeply, or contains itself") from None


def normalize_messages(messages: Any) -> list[Message]:
    """New messages with text as content, JSON text as arguments, and no null field.

    Every call has an id, and every result has the name of its tool.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError('messages must be a list like [{"role": "user", "content": "Hi"}]')
    if not messages:
        raise ValueError("messages is empty; give at least one")
    copies = cancellable(plain_copy(list(messages)))
    normal = [_normal_message(each, index) for index, each in enumerate(copies)]
    _link_results(normal)
    return normal


def _normal_message(given: Any, index: int) -> Message:
    if not isinstance(given, dict):
        raise TypeError(f"message {index} must be a dict with a role and content")
    role = "tool" if given.get("role") == "function" else given.get("role")
    if not isinstance(role, str):
        raise ValueError(f'message {index} needs a role such as "user", not {role!r:.80}')
    if role not in ROLES:
        raise ValueError(
            f"message {index} has the unknown role {role!r:.80}; use one of {', '.join(ROLES)}"
        )
    message = {
        key: value
        for key, value in given.items()
        if value is not None and key not in _NOT_FOR_THE_MODEL
    } | {"role": role}
    for key in filter(message.get, _REFUSED_FIELDS):
        raise ValueError(f"message {index} has {key!r}, which is not read; {_REFUSED_FIELDS[key]}")

    if older_call := message.pop("function_call", None):  # OpenAI's form from before tools
        message["tool_calls"] = message.get("tool_calls") or [older_call]
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    elif not isinstance(message["tool_calls"], list):
        raise TypeError(f"the tool_calls of message {index} must be a list")
    else:
        message["tool_calls"] = [_normal_call(c, index) for c in cancellable(message["tool_calls"])]

    if role == "assistant" and isinstance(parts := message.get("content"), list):
        thoughts = [each["thinking"] for each in parts if _is_thinking(each)]
        message["content"] = [each for each in parts if not _is_thinking(each)]
        if thoughts:
            message.setdefault("reasoning_content", "\n\n".join(thoughts))
    for key in REASONING_KEYS[1:]:
        if role == "assistant" and isinstance(message.get(key), str):
            message["reasoning_content"] = message.get("reasoning_content") or message[key]
            if message[key] == message["reasoning_content"]:
                del message[key]
    if not isinstance(message.get("reasoning_content", ""), str):
        raise TypeError(f"the reasoning_content of message {index} must be text")
    if role != "assistant" and message.keys() & {"tool_calls", "reasoning_content"}:
        raise ValueError(f"message {index} has tool calls or reasoning; make it the assistant's")

    if not message.get("content") and "refusal" in message:
        message["content"] = message.pop("refusal")
    if role in ("assistant", "tool"):
        message.setdefault("content", "")
    message["content"] = _text_of(message.get("content"), index)
    return message


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str)


def _text_of(content: Any, index: int) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"message {index} needs text as its content")
    return "".join(_text_of_part(part, index) for part in cancellable(content))


def _text_of_part(part: Any, index: int) -> str:
    kind = part.get("type", part) if isinstance(part, dict) else part
    is_text = isinstance(part, dict) and kind in ("text", "input_text", "output_text", "refusal")
    if is_text and isinstance(text := part.get("text", part.get(kind)), str):
        return text
    is_picture = "image" in str(kind)[:20]
    hint = "; a picture needs Model(path, mmproj=...), or --mmproj" if is_picture else ""
    raise ValueError(
        f"message {index} has a part, {kind!r:.80}, that a prompt cannot hold; "
        'give only parts like {"type": "text", "text": "Hi"}' + hint
    )


def _function_of(call_or_tool: Any) -> dict[str, Any]:
    """The dict that has the name, with or without OpenAI's wrapper. It is empty if none has."""
    function = call_or_tool.get("function", call_or_tool) if isinstance(call_or_tool, dict) else {}
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def _normal_call(call: Any, index: int) -> dict[str, Any]:
    function = _function_of(call)
    if not function.get("name") or not isinstance(call.get("id") or "", str):
        raise ValueError(
            f"message {index} has the tool call {call!r:.80}; write it as "
            '{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
        )
    arguments = arguments_object(function.get("arguments"))
    if arguments is None:
        # A call that was cut off stays in a client's history, so refusing it would end the chat
        # for good. Templates need an object, and this one shows the model what it wrote.
        arguments = {"invalid_arguments": function["arguments"]}
    function = {"name": function["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call.get("id"), "type": "function", "function": function}


def arguments_object(arguments: Any) -> dict[str, Any] | None:
    """A call's arguments as a dict, or None if they are no JSON object."""
    if arguments is None or isinstance(arguments, str):
        try:
            arguments = json.loads((arguments or "").strip() or "{}")
        except (ValueError, RecursionError):
            return None
    return arguments if isinstance(arguments, dict) else None


def _link_results(messages: list[Message]) -> None:
    """Give every call an id, and every result the id and the name of its call.

    A result with no id belongs to the first unanswered call of the latest reply that fits its name.
    A result that fits no call and names no tool, as after a client has trimmed its history, becomes
    a user's message.
    """
    names: dict[str, str] = {}  # of all calls so far, by id
    unanswered: dict[str, str] = {}
    for index, message in enumerate(cancellable(messages)):
        if "tool_calls" in message:
            unanswered = {}
            for call in message["tool_calls"]:
                call["id"] = call["id"] or f"call{len(names):05}"
                names[call["id"]] = unanswered[call["id"]] = call["function"]["name"]
        elif message["role"] == "tool":
            waiting = cancellable(unanswered.items())
            fitting = (id_ for id_, name in waiting if message.get("name", name) == name)
            id_ = message.get("tool_call_id") or next(fitting, "")
            if not isinstance(id_, str):
                raise TypeError(f"the tool_call_id of message {index} must be text")
            if id_ in names:
                message.update(tool_call_id=id_, name=message.get("name") or names[id_])
                unanswered.pop(id_, None)
            elif "name" not in message:
                text = f"A tool returned:\n{message['content']}"
                messages[index] = {"role": "user", "content": text}


def _is_built_in(tool: Any) -> bool:
    """Whether this is a provider's own tool, and neither a function nor a mistaken try at one."""
    return (
        isinstance(tool, dict)
        and isinstance(tool.get("type"), str)
        and tool["type"] not in ("function", "custom", "object")
        and "function" not in tool
        and ("name" not in tool or tool.keys().isdisjoint(("parameters", "input_schema")))
    )


def normalize_tools(tools: Any) -> list[Tool]:
    """New tools, each {"type": "function", "function": {"name": ...}} with no null field.

    A provider's own tool, such as {"type": "web_search"}, is left out, since nothing here runs it.
    """
    if tools is None:
        return []
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}")
    normal: dict[str, Tool] = {}
    for index, tool in enumerate(cancellable(plain_copy(list(tools)))):
        if _is_built_in(tool):
            log_ignored("the built-in tool", tool["type"])
            continue
        function = {key: value for key, value in _function_of(tool).items() if value is not None}
        name = function.get("name")
        if not name or function.pop("type", tool.get("type", "function")) != "function":
            raise ValueError(
                f"tool {index} is {tool!r:.80}; write it as "
                '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
            )
        if name in normal:
            raise ValueError(f"two tools are named {name!r:.80}; rename one")
        if misnamed := function.keys() & {"input_schema", "inputSchema", "arguments", "parameter"}:
            raise ValueError(f'the tool {name!r:.80} has {min(misnamed)!r}; call it "parameters"')
        if not isinstance(function.get("parameters", {}), dict):
            raise TypeError(f"the parameters of the tool {name!r:.80} must be a JSON schema's dict")
        if not isinstance(function.get("description", ""), str):
            raise TypeError(f"the description of the tool {name!r:.80} must be text")
        normal[name] = {"type": "function", "function": function}
    return list(normal.values())
