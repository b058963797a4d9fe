"""Putting each message's fields into the form that a template reads."""

import hashlib
from typing import Any

from pyllama.chat.render.capabilities import THINKING_PART, THOUGHTS_BLOCK, Capabilities
from pyllama.chat.render.messages import Message, Tool, arguments_object, function_of
from pyllama.chat.render.sandbox import to_json


def adapt_fields(messages: list[Message], can: Capabilities) -> list[Message]:
    adapted = [dict(message) for message in messages]
    reasons = any(message.get("reasoning_content") for message in messages)
    ids: dict[str, str] = {}
    for message in adapted:
        if message["role"] == "assistant":
            if not message["content"] and "tool_calls" not in message:
                message["content"] = can.empty_reply
            if reasons or can.needs_reasoning:
                _place_reasoning(message, can)
        if message["role"] in can.needs_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            message["tool_calls"] = [_call(call, index, can, ids) for index, call in calls]
            if can.null_beside_calls and not message["content"]:
                message["content"] = None
        elif isinstance(id_ := message.get("tool_call_id"), str):
            message["tool_call_id"] = ids.get(id_) or _id(id_, can)
    return adapted


def _place_reasoning(message: Message, can: Capabilities) -> None:
    reasoning, text = message.get("reasoning_content", ""), message["content"]
    if can.reasoning == THOUGHTS_BLOCK and isinstance(text, str):
        blocks = {"thoughts": reasoning, "response": text}.items()
        message["content"] = {"blocks": [{"type": k, "text": text} for k, text in blocks if text]}
    elif can.reasoning == THINKING_PART and isinstance(text, str) and reasoning:
        parts = {"thinking": reasoning, "text": text}.items()
        message["content"] = [{"type": kind, kind: text} for kind, text in parts if text]
    elif can.text_beside_calls == "as reasoning" and reasoning and text and "tool_calls" in message:
        message.update({can.reasoning: f"{reasoning}\n\n{text}", "content": ""})
    elif reasoning or can.needs_reasoning:
        message.setdefault(can.reasoning, reasoning)


def _call(call: Any, index: int, can: Capabilities, ids: dict[str, str]) -> Any:
    function = dict(function_of(call))
    if not function:
        return call
    given = function.get("arguments")
    arguments = arguments_object(given)
    if arguments is not None and not (can.arguments != "dict" and given and isinstance(given, str)):
        function["arguments"] = to_json(arguments) if can.arguments == "text" else arguments
    call = {**call, "function": function} if "function" in call else function
    if isinstance(id_ := call.get("id"), str):
        indexed = can.ids == "name and index" and not id_.startswith("functions.")
        call["id"] = ids[id_] = (
            f"functions.{function['name']}:{index}" if indexed else _id(id_, can)
        )
    return call


def _id(given: str, can: Capabilities) -> str:
    if can.ids != "nine characters" or len(given) == 9:
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def with_optional_fields(tools: list[Tool]) -> list[Tool]:
    """The same tools, with the fields spelled out that some templates take for granted."""
    completed = []
    for tool in tools:
        function = {**tool["function"], "description": tool["function"].get("description", "")}
        parameters = {"type": "object", **function.get("parameters", {})}
        function["parameters"] = _completed(parameters)
        completed.append({**tool, "function": function})
    return completed


def _completed(schema: Any) -> Any:
    schema = dict(schema) if isinstance(schema, dict) else {}
    schema.setdefault("description", "")
    kinds = schema.get("type")
    if kinds == "null" or (isinstance(kinds, list) and "null" in kinds):  # some recurse on it
        others = [kind for kind in kinds if kind != "null"] if isinstance(kinds, list) else []
        schema.update(type=others[0] if len(others) == 1 else others, nullable=True)
    if schema.get("type") == "object":
        schema.setdefault("required", [])
        schema.setdefault("properties", {})
        if schema.setdefault("additionalProperties", True) not in (True, False):
            schema["additionalProperties"] = _completed(schema["additionalProperties"])
    if schema.get("type") == "array":
        schema["items"] = _completed(schema.get("items"))
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _completed(each) for name, each in properties.items()}
    return schema
