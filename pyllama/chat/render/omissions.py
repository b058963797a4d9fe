"""Finding what a template would leave out of a prompt."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pyllama.chat.render.messages import (
    REASONING_KEYS,
    Message,
    function_of,
    part_text,
    plain,
)
from pyllama.chat.render.sandbox import Program

_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS)
_OPTIONS = ("tools", "add_generation_prompt", "continue_final_message", "template")
_SUPPLIED = {"messages", "bos_token", "eos_token", *_OPTIONS}
_MEDIA = re.compile("image|audio|video|file")
_TRACER = "73910468{:07}5"


class Omission(NamedTuple):
    what: str
    advice: str = "leave it out, or use another template"


def unread_variables(names: Iterable[str], program: Program, options: bool) -> Iterator[Omission]:
    """With `options`, a name may also be a misspelt option of chat_prompt."""
    known = sorted(program.variables - _SUPPLIED)
    for name in names:
        if name not in program.variables:
            hint = _hint(name, [*known, *(_OPTIONS if options else ())])
            yield Omission(f"the variable {name!r:.80}", hint or "leave it out")


def unread_fields(messages: list[Message], program: Program) -> Iterator[Omission]:
    for index, message in enumerate(messages):
        for key, value in message.items():
            if value and key not in _FIELDS and key not in program.words:
                hint = _hint(str(key), _FIELDS)
                yield Omission(f"the field {key!r:.80} of message {index}", hint or "leave it out")
        for part in message["content"] if isinstance(message["content"], list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            unknown = isinstance(kind, str) and (kind not in program.words or _MEDIA.search(kind))
            if unknown and part_text(part) is None:
                yield Omission(f"the {kind!r:.80} part of message {index}", "give only text")


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:80], list(known), n=1)
    return f"did you mean {close[0]!r}?" if close else ""


def unshown(
    messages: list[Message], tools: Any, render: Callable[[list[Message], Any], str]
) -> list[Omission]:
    """Render the same chat with a number for each of its texts, and see which are missing.

    The texts themselves would not do: they repeat, and templates edit them.
    """
    messages, tools = plain([messages, tools])
    traced: dict[str, Omission] = {}

    def trace(what: str) -> str:
        tracer = _TRACER.format(len(traced))
        traced[tracer] = Omission(what)
        return tracer

    for message in messages:
        role, content = message["role"], message["content"]
        what = f"the {role} message {content!r:.40}"
        if content and isinstance(content, str):
            message["content"] = trace(what)
        for part in filter(part_text, content) if isinstance(content, list) else ():
            part["text"] = trace(what)
        if message.get("name") and role != "tool" and "tool_calls" not in message:
            message["name"] = trace(f"the name {message['name']!r:.80} on a {role} message")
        for function in filter(None, map(function_of, message.get("tool_calls", ()))):
            function["arguments"] = {"key": trace(f"the call of {function['name']!r:.80}")}
    for function in filter(None, map(function_of, tools if isinstance(tools, list) else ())):
        function["name"] = trace(f"the tool {function['name']!r:.80}")
    shown = set(re.findall(r"73910468\d{7}5", render(messages, tools)))
    return [omission for tracer, omission in traced.items() if tracer not in shown]
