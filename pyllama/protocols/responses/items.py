"""The input items of `/v1/responses`, as a chat's messages.

One reply of the model is several items, and they become one message again:

    {"type": "reasoning", "content": [...]}                 the assistant's reasoning_content,
    {"type": "message", "role": "assistant", ...}           its content,
    {"type": "function_call", "call_id": "a", ...}          and its tool_calls
    {"type": "function_call_output", "call_id": "a", ...}   a tool's message
"""

import json
from typing import Any

from pyllama._support.unknown_fields import check_names, log_ignored
from pyllama.protocols.chat_fields import function_call, picture_part, refuse_kind, text_part
from pyllama.protocols.json_text import Json
from pyllama.protocols.recent_items import RecentItems
from pyllama.protocols.responses.tools import CUSTOM_ARGUMENT, flat_name

REASONING_ID_PREFIX = "rs_"

_ITEM_KEYS = (
    *("type", "id", "status", "role", "content", "summary", "tool_calls", "tools"),
    *("call_id", "name", "namespace", "arguments", "input", "output"),
)
# What another provider's built-in tools left in a history, and settings for that provider. The
# text that the model wrote from them is in the messages around them.
_IGNORED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "tool_search_call", "tool_search_output", "additional_tools"),
    *("configuration_update", "reasoning_deadline", "current_time_reminder"),
)


def resolved(items: list[Json], recent: RecentItems) -> list[Json]:
    """The items, with the one that it stands for in place of each reference."""
    found = []
    for item in items:
        is_bare_id = item.keys() == {"id"}
        if item.get("type") != "item_reference" and not is_bare_id:
            found.append(item)
        elif remembered := recent.get(id_ := str(item.get("id"))):
            found.append(remembered)
        elif not id_.startswith(REASONING_ID_PREFIX):  # many templates drop past reasoning anyway
            raise ValueError(
                f'the "item_reference" {id_!r:.80} is to an item that this server does not have; '
                'send the item itself, as clients do with "store": false'
            )
    return found


def messages_of(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for index, item in enumerate(items):
        where = f"input item {index}"
        check_names(where, item, _ITEM_KEYS)
        match {"type": item.get("type") or "message"} | {k: v for k, v in item.items() if v}:
            case {"type": "message", "role": "assistant"}:
                parts = _reply(messages)["content"]
                parts += [text_part("\n\n")] if parts else []
                parts += _parts(item.get("content"), where)
                if isinstance(calls := item.get("tool_calls"), list):  # as in a chat
                    messages[-1]["tool_calls"] += calls
            case {"type": "message", "role": role}:
                messages.append({"role": role, "content": _parts(item.get("content"), where)})
            case {"type": "reasoning"}:
                _add_reasoning(messages, _parts(item.get("content") or item.get("summary"), where))
            case {"type": "function_call", "name": name}:
                _add_call(messages, item, name, item.get("arguments"))
            case {"type": "custom_tool_call", "name": name}:
                _add_call(messages, item, name, {CUSTOM_ARGUMENT: item.get("input")})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": id_}:
                content = _output_parts(item.get("output"), where)
                messages.append({"role": "tool", "tool_call_id": id_, "content": content})
            case {"type": kind} if kind in _IGNORED_ITEMS:
                log_ignored("the input item", kind)
            case _:
                refuse_kind(where, item, "send messages, reasoning, calls and their outputs")
    return messages


def _reply(messages: list[Json]) -> Json:
    """The assistant's message that is being put together, which is begun if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


def _add_reasoning(messages: list[Json], parts: list[Json]) -> None:
    if texts := [part["text"] for part in parts if part.get("text")]:
        reply = _reply(messages)
        reply["reasoning_content"] = "\n\n".join(
            filter(None, [reply.get("reasoning_content"), *texts])
        )


def _add_call(messages: list[Json], item: Json, name: object, arguments: object) -> None:
    call = function_call(item.get("call_id"), flat_name(name, item.get("namespace")), arguments)
    _reply(messages)["tool_calls"].append(call)


def _output_parts(output: Any, where: str) -> list[Json]:
    """A tool's output may also be any JSON value, which its author forgot to make text of."""
    has_parts = isinstance(output, list) and all(type(p) is dict and "type" in p for p in output)
    is_content = has_parts or isinstance(output, str | None)
    return _parts(output if is_content else json.dumps(output, ensure_ascii=False), where)


def _parts(content: Any, where: str) -> list[Json]:
    if content is None or isinstance(content, str):
        return [text_part(content or "")]
    return [_part(each, where) for each in (content if isinstance(content, list) else [content])]


def _part(part: object, where: str) -> Json:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url)}:
            return picture_part(url)
    refuse_kind(where, part, 'send "input_text", or "input_image" with a data: URL')
