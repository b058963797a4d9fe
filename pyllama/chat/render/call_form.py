"""How tool calls are written where the template does not write them itself.

SmolLM3's template lists the tools, and ends the list with these lines:

    <tool_call>
    {"name": <function-name>, "arguments": <args-json-object>}
    </tool_call>

The model was trained to answer in that form. So past calls are written in it, and the parser and
the grammar, which learn from how past calls are written, follow.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pyllama.chat.render.escaping import TAG
from pyllama.chat.render.sandbox import to_json

# An object with the two keys of a call, in either order, with any tag or bracket that opens it.
_EXAMPLE = re.compile(
    rf"""(?P<opener>(?P<tag>{TAG.pattern})\s*)?(?P<list>\[\s*)?\{{\s*"""
    r"""(?=[^\n]{0,100}?["']name["']\s*:)(?=["'](?:name|arguments|parameters)["'])"""
    r"""[^{}]{0,100}?["'](?P<key>arguments|parameters)["']\s*:"""
)
_NAMES_CALLS = re.compile("(tool|function).?call", re.IGNORECASE)
_OPENS_OR_CLOSES = re.compile(r"/|[_▁]?(start|begin|end)", re.IGNORECASE)
_CLOSES = re.compile("/|end", re.IGNORECASE)


@dataclass(frozen=True)
class CallForm:
    """Calls as JSON objects between two tags, either of which may be missing."""

    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    as_list: bool = True
    """All calls of a reply are one JSON list. Otherwise each has its own tags."""
    arguments_key: str = "arguments"
    is_taught: bool = False
    """The template tells the model about it, so that we need not."""

    def write(self, calls: Iterable[tuple[str, Any]], trust: Callable[[str], str] = str) -> str:
        """Calls, given as names and arguments. The tags go through `trust`."""
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        values: list[Any] = [objects] if self.as_list else objects
        return "\n".join(trust(self.opener) + to_json(it) + trust(self.closer) for it in values)

    def example(self) -> str:
        return self.write([("tool_name", {"argument1": "value1"})])


def find_call_form(prompt: str, tool_names: Iterable[str], markers: Iterable[str]) -> CallForm:
    """The form for a template that wrote this prompt about these tools, but writes no calls."""
    tags = TAG.findall(prompt)
    for found in _EXAMPLE.finditer(prompt):
        if not any(name in found[0] for name in tool_names):  # or it is a tool's definition
            opener = found["opener"] if _NAMES_CALLS.search(found["tag"] or "") else ""
            closer = _closer_of(opener.strip(), tags)
            spaced = closer and re.search(rf"\s*{re.escape(closer)}", prompt[found.end() :])
            closer = spaced[0] if spaced else closer
            return CallForm(opener, closer, bool(found["list"]), found["key"], is_taught=True)
    # Granite 3.3 has it in words: "respond only with <|tool_call|> followed by a JSON list".
    for tag in _call_openers(tags):
        if words := re.search(rf"{re.escape(tag)}[^.\n]*JSON( list| array)?", prompt):
            return CallForm(tag, _closer_of(tag, tags), bool(words[1]), is_taught=True)
    # LFM2 says nothing, but its vocabulary has the tags that it was trained to write.
    for tag in _call_openers(markers := list(markers)):
        return CallForm(tag, _closer_of(tag, markers))
    return CallForm()


def _call_openers(tags: list[str]) -> list[str]:
    return [tag for tag in tags if _NAMES_CALLS.search(tag) and not _CLOSES.search(tag)]


def _closer_of(opener: str, tags: list[str]) -> str:
    """As </tool_call> is of <tool_call>, or <|tool_call_end|> of <|tool_call_start|>."""
    name = _OPENS_OR_CLOSES.sub("", opener)
    closers = (tag for tag in tags if _CLOSES.search(tag) and _OPENS_OR_CLOSES.sub("", tag) == name)
    return next(closers, "")
