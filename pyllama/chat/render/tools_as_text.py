"""Writing tools, calls and results into the text of messages, where a template leaves them out.

All functions take normalized messages and return new ones. The tags that they add go through
`trust`, since a message's text cannot otherwise hold a marker.
"""

from collections.abc import Callable
from itertools import groupby

from pyllama.chat.render.call_form import CallForm
from pyllama.chat.render.messages import Message, Tool, arguments_object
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


def with_instructions(messages: list[Message], tools: list[Tool], example: str) -> list[Message]:
    """Add to the system prompt a list of these tools, if there are any, and how to call one."""
    if messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": ""}, *messages]
    prompt = (_TOOLS.format(to_json(tools)) if tools else "") + _HOW_TO_CALL.format(example)
    content = "\n\n".join(filter(None, (messages[0]["content"], prompt)))
    return [{**messages[0], "content": content}, *messages[1:]]


def with_calls_as_text(messages: list[Message], form: CallForm, trust: Trust) -> list[Message]:
    written = [dict(message) for message in messages]
    for message in written:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = [(each["name"], arguments_object(each["arguments"])) for each in functions]
            texts = message["content"], form.write(calls, trust)
            message["content"] = "\n".join(filter(None, texts))
    return written


def with_results_labelled(messages: list[Message]) -> list[Message]:
    """Otherwise SmolLM3 takes a result for the user's own remark, and calls the tool again."""
    return [
        {**message, "content": _LABEL + message["content"]}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def with_results_as_text(messages: list[Message], trust: Trust) -> list[Message]:
    """The results that follow one reply become one user's message."""
    opener, closer = trust("<tool_response>"), trust("</tool_response>")
    written: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{opener}\n{message['content']}\n{closer}" for message in run)
            written.append({"role": "user", "content": _RESULTS.format("\n".join(results))})
        else:
            written += run
    return written
