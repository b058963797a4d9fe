"""Writing tools, calls and results into the text of messages, where a template leaves them out.

The template that comes with SmolLM3 lists the tools, but writes no past calls. Its list ends so:

    <tool_call>
    {"name": <function-name>, "arguments": <args-json-object>}
    </tool_call>

The model was trained to answer in that form, so `find_call_form` reads a `CallForm` out of them,
and `with_calls_as_text` appends each past call to its message in that form:

    <tool_call>
    {"name": "go", "arguments": {"to": "Rome"}}
    </tool_call>

The parser and the grammar learn from how past calls are written, so they follow by themselves.
How much is added depends on what the template does:

    Qwen3                  lists tools and writes calls     nothing
    SmolLM3, Granite 3.3   lists tools, and shows a call    past calls, in that form
    LFM2                   only lists tools                 past calls and an example, as JSON
    DeepSeek V3.1          only writes calls                the list, and an example in its form
    SmolLM2                knows nothing of tools           all of it, and the results

Results go between `<tool_response>` tags in a user's message. A template that knows tools writes
them itself, but if it writes them just like a user's messages, each gets a line that says whose
it is.

The `with_...` functions take normalized messages and return new ones. The tags that they add go
through `trust`, which is `Escaper.trust`, since any other tag in a message stays plain text.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pyllama._support.cancellation import cancellable
from pyllama.chat.render.escaping import TAG
from pyllama.chat.render.messages import SYSTEM_ROLES, Message, Tool, arguments_object
from pyllama.chat.render.sandbox import to_json

Trust = Callable[[str], str]

# Small models are sensitive to this wording: if it names the results' tag, they may write that.
_TOOLS = """\
Answer from your own knowledge when you can. \
For anything that one of these tools can look up or do, call the tool.

Tools:
{}

"""
_HOW_TO_CALL = """\
To call a tool, write:
{}
Otherwise, reply in plain text."""
_LABEL = "The tool returned:\n"
# After a bare result, small models repeat the call. But if they are told to answer, they never go
# on to a second tool, so the question leaves both ways open.
_RESULTS = _LABEL + "{}\nWhat does that tell us, or what is the next step?"

# An object with the two keys of a call, in either order, with any tag or bracket that opens it.
_EXAMPLE_CALL = re.compile(
    rf"""(?P<opener>(?P<tag>{TAG.pattern})\s*)?(?P<list>\[\s*)?\{{\s*"""
    r"""(?=[^\n]{0,100}?["']name["']\s*:)(?=["'](?:name|arguments|parameters)["'])"""
    r"""[^{}]{0,100}?["'](?P<key>arguments|parameters)["']\s*:"""
)
_IS_ABOUT_CALLS = re.compile("(tool|function).?call", re.IGNORECASE)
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
    is_explained: bool = False
    """The template explains this form to the model, so no instructions need be added."""

    def write(self, calls: Iterable[tuple[str, Any]], trust: Trust = str) -> str:
        """The text for these calls, each of which is a name and its arguments."""
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        values: list[Any] = [objects] if self.as_list else objects
        return "\n".join(trust(self.opener) + to_json(each) + trust(self.closer) for each in values)

    def example(self) -> str:
        return self.write([("tool_name", {"argument1": "value1"})])


def find_call_form(prompt: str, tool_name: str, markers: Iterable[str]) -> CallForm:
    """The form of call that a model was trained on, as far as its template and vocabulary tell.

    `prompt` is what the template wrote for some tools whose names all hold `tool_name`. `markers`
    are the spellings of the vocabulary's control tokens and tags.
    """
    tags = TAG.findall(prompt)
    for found in _EXAMPLE_CALL.finditer(prompt):
        if tool_name not in found[0]:  # with the name, it is a tool's definition and no example
            opener = found["opener"] if _IS_ABOUT_CALLS.search(found["tag"] or "") else ""
            closer = _closer_of(opener.strip(), tags)
            spaced = closer and re.search(rf"\s*{re.escape(closer)}", prompt[found.end() :])
            closer = spaced[0] if spaced else closer
            return CallForm(opener, closer, bool(found["list"]), found["key"], is_explained=True)
    # Granite 3.3 has it in words: "respond only with <|tool_call|> followed by a JSON list".
    for tag in _call_openers(tags):
        if words := re.search(rf"{re.escape(tag)}[^.\n]*JSON( list| array)?", prompt):
            return CallForm(tag, _closer_of(tag, tags), bool(words[1]), is_explained=True)
    # LFM2 says nothing, but its vocabulary has the tags that it was trained to write.
    for tag in _call_openers(markers := list(markers)):
        return CallForm(tag, _closer_of(tag, markers))
    return CallForm()


def _call_openers(tags: list[str]) -> list[str]:
    return [tag for tag in tags if _IS_ABOUT_CALLS.search(tag) and not _CLOSES.search(tag)]


def _closer_of(opener: str, tags: list[str]) -> str:
    """The tag that closes `opener`, such as <|tool_call_end|> for <|tool_call_start|>, or ""."""
    name = _OPENS_OR_CLOSES.sub("", opener)
    closers = (tag for tag in tags if _CLOSES.search(tag) and _OPENS_OR_CLOSES.sub("", tag) == name)
    return next(closers, "")


def with_instructions(messages: list[Message], tools: list[Tool], example: str) -> list[Message]:
    """Add to the system prompt a list of these tools, if there are any, and how to call one."""
    if messages[0]["role"] not in SYSTEM_ROLES:
        messages = [{"role": "system", "content": ""}, *messages]
    prompt = (_TOOLS.format(to_json(tools)) if tools else "") + _HOW_TO_CALL.format(example)
    content = "\n\n".join(filter(None, (messages[0]["content"], prompt)))
    return [{**messages[0], "content": content}, *messages[1:]]


def with_calls_as_text(messages: list[Message], form: CallForm, trust: Trust) -> list[Message]:
    """Move the calls of each reply to the end of its content."""
    written = [dict(message) for message in messages]
    for message in cancellable(written):
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = [(each["name"], arguments_object(each["arguments"])) for each in functions]
            texts = message["content"], form.write(calls, trust)
            message["content"] = "\n".join(filter(None, texts))
    return written


def with_results_labelled(messages: list[Message]) -> list[Message]:
    """Put a line before each result, for a template that writes results as the user's messages.

    Without it, SmolLM3 takes a result for the user's own remark, and calls the tool again.
    """
    return [
        {**message, "content": _LABEL + message["content"]}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def with_results_as_text(messages: list[Message], trust: Trust) -> list[Message]:
    """Make one user's message of the results that follow each reply."""
    opener, closer = trust("<tool_response>"), trust("</tool_response>")
    written: list[Message] = []
    for are_results, run in groupby(
        cancellable(messages), lambda message: message["role"] == "tool"
    ):
        if are_results:
            results = (f"{opener}\n{message['content']}\n{closer}" for message in run)
            written.append({"role": "user", "content": _RESULTS.format("\n".join(results))})
        else:
            written += run
    return written
