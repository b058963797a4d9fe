"""Tools as plain text, for a template that has no place for them."""

from itertools import groupby

from pyllama.core.model.chat.messages import Message, Tool, arguments_object
from pyllama.core.model.chat.sandbox import to_json

# Small models are sensitive to this wording: if it names the results' tag, they may write that.
_INSTRUCTIONS = """\
Answer from your own knowledge when you can. \
For anything that one of these tools can look up or do, call the tool.

Tools:
{tools}

To call a tool, write:
{example}
Otherwise, reply in plain text."""
_EXAMPLE = '<tool_call>[{"name": "tool_name", "arguments": {"argument1": "value1"}}]</tool_call>'
# Without it, they repeat the call.
_AFTER_RESULTS = "Use this result to answer my question in plain text."


def with_generic_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Normalized messages with the tools in the system prompt, and calls and results as text."""
    written: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            written.append(
                {"role": "user", "content": "\n".join([*map(_result, run), _AFTER_RESULTS])}
            )
        else:
            written += map(_with_calls_as_text, run)
    return with_tool_prompt(written, tools, _EXAMPLE) if tools else written


def with_tool_prompt(messages: list[Message], tools: list[Tool], example: str) -> list[Message]:
    """Normalized messages whose system prompt lists the tools, and shows this example of a call."""
    if messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": ""}, *messages]
    prompt = _INSTRUCTIONS.format(tools=to_json(tools), example=example)
    content = "\n\n".join(filter(None, (messages[0]["content"], prompt)))
    return [{**messages[0], "content": content}, *messages[1:]]


def _result(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    functions = [call["function"] for call in message.pop("tool_calls", ())]
    if calls := [{**each, "arguments": arguments_object(each["arguments"])} for each in functions]:
        texts = message["content"], f"<tool_call>{to_json(calls)}</tool_call>"
        message["content"] = "\n".join(filter(None, texts))
    return message
