"""Anthropic's messages and their content blocks, as a chat's messages.

An assistant's blocks become its reasoning, content and calls. A user's message also holds the
results of tools, each of which becomes a message of its own:

    {"role": "user", "content": [{"type": "tool_result", ...}, {"type": "text", ...}]}

gives a tool's message, and then a user's.
"""

import re
from collections.abc import Iterator

from pyllama._support.unknown_fields import check_names, log_ignored
from pyllama.protocols.chat_fields import function_call, picture_part, refuse_kind, text_part
from pyllama.protocols.json_text import Json

# Claude Code begins its system prompt with this, for Anthropic's accounts. Its values change from
# one request to the next, so no prompt that kept it would find its start in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*\w+=[^;\n]*;?)*\s*")

# What Anthropic's own models and built-in tools left in a history.
_IGNORED_BLOCKS = re.compile(r"redacted_thinking|server_tool_use|(?!mcp_)\w+_tool_result|fallback")


def system_messages(system: str | list[Json] | None) -> list[Json]:
    parts = _parts(_blocks(system or [], '"system"'), '"system"')
    if parts and "text" in parts[0]:
        parts[0] = text_part(_BILLING_LINE.sub("", parts[0]["text"]))
    parts = _on_separate_lines(parts)
    return [{"role": "system", "content": parts}] if parts else []


def messages_of(given: list[Json]) -> Iterator[Json]:
    for index, message in enumerate(given):
        where, role = f"message {index}", message.get("role")
        check_names(where, message, ("role", "content"))
        if message.get("tool_calls"):
            raise ValueError(f'{where} has "tool_calls"; write each as a "tool_use" block')
        blocks = _blocks(message.get("content"), where)
        if role == "assistant":
            yield _reply(blocks, where)
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        yield from (_result(block, where) for block in results)
        others = [block for block in blocks if block["type"] != "tool_result"]
        if (parts := _on_separate_lines(_parts(others, where))) or not results:
            yield {"role": role, "content": parts}


def _blocks(content: object, where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise ValueError(f"{where} needs a text or a list of blocks as its content")
    kept = []
    for block in content:
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            refuse_kind(where, block, 'write a block as {"type": "text", "text": "Hi"}')
        if _IGNORED_BLOCKS.fullmatch(block["type"]):
            log_ignored("the content block", block["type"])
        else:
            kept.append(block)
    return kept


def _reply(blocks: list[Json], where: str) -> Json:
    thoughts, calls, others = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "name": name}:
                calls.append(function_call(block.get("id"), name, block.get("input")))
            case _:
                others.append(block)
    return {
        "role": "assistant",
        "content": _parts(others, where),
        "reasoning_content": "\n\n".join(filter(None, thoughts)) or None,
        "tool_calls": calls,
    }


def _result(block: Json, where: str) -> Json:
    parts = _on_separate_lines(_parts(_blocks(block.get("content") or "", where), where))
    label = [text_part("Error: ")] if block.get("is_error") else []
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": label + parts}


def _parts(blocks: list[Json], where: str) -> list[Json]:
    return [part for block in blocks for part in _parts_of_block(block, where)]


def _parts_of_block(block: Json, where: str) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return [picture_part(f"data:{kind};base64,{data}")]
        case {"type": "image", "source": {"url": str(url)}}:
            return [picture_part(url)]
        case (
            {"type": "document", "source": {"type": "text", "data": content}}
            | {"type": "document", "source": {"type": "content", "content": content}}
            | {"type": "search_result", "content": content}
        ):
            labels = (block.get(key) for key in ("title", "source", "context"))
            heading = [text_part(label) for label in labels if isinstance(label, str)]
            return heading + _parts(_blocks(content, where), where)
        case (
            {"type": "tool_reference", "tool_name": str(name)}
            | {"type": "tool_addition", "tool": {"name": str(name)}}
            | {"type": "tool_addition", "tool": {"definition": {"name": str(name)}}}
        ):
            return [text_part(f"The tool {name} is available.")]
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            return [text_part(f"The tool {name} is no longer available.")]
    refuse_kind(where, block, "send text, a document as plain text, or an image as base64")


def _on_separate_lines(parts: list[Json]) -> list[Json]:
    """Clients send separate remarks as separate blocks, which would otherwise run together."""
    spaced: list[Json] = []
    for part in parts:
        if part.get("text") == "":
            continue
        before, text = spaced[-1].get("text") if spaced else None, part.get("text")
        if before and text and not before[-1].isspace() and not text[0].isspace():
            spaced.append(text_part("\n"))
        spaced.append(part)
    return spaced
