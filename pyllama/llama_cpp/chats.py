"""Messages to the dicts that `create_chat_completion` returns or yields.

A plain chat is a completion of the rendered prompt, so its content is all that the model wrote,
reasoning included, as in llama-cpp-python. A chat with tools or a `response_format` goes to
`Engine.chat`, which constrains the reply and finds the calls in it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from pyllama import ContextFullError
from pyllama.llama_cpp.chat_arguments import Asked, usual_message
from pyllama.llama_cpp.completions import (
    Reply,
    finish_reason,
    request_for,
    stop_strings,
    usage,
    without_broken_characters,
)
from pyllama.llama_cpp.llama_types import Json
from pyllama.llama_cpp.runtime import runtime_of
from pyllama.llama_cpp.sampling import Arguments
from pyllama.llama_cpp.sequence import too_long
from pyllama.llama_cpp.templates import Format

_CHAT_ONLY = (
    *("llama", "messages", "functions", "function_call", "tools", "tool_choice"),
    *("response_format", "top_logprobs"),
)


def chat(llama: Any, chosen: Format, arguments: Arguments) -> Json | Iterator[Json]:
    runtime = runtime_of(llama)
    model, asked = runtime.model, Asked.of(arguments)
    messages = [usual_message(message, model.has_vision) for message in arguments["messages"]]
    if not asked.tools and not asked.is_constrained:
        prompt = model.chat_prompt(messages, template=chosen.template)
        return chat_by_completion(llama, prompt, chosen.stop, arguments)

    arguments = {**arguments, "stop": stop_strings(arguments["stop"], chosen.stop)}
    if asked.is_constrained:  # in llama-cpp-python that replaces any grammar
        arguments["grammar"] = None
    elif arguments["grammar"]:  # it covers the whole reply, so the tools are only shown
        asked = asked._replace(tool_choice="none")
    if asked.named_tool and chosen.describes_named_tool:
        messages = asked.with_named_tool_described(messages)
    tools = asked.tools or None
    engine = runtime.engine()
    try:
        completion = engine.chat(
            messages,
            template=chosen.template,
            tools=tools,
            tool_choice=asked.tool_choice,
            response_format=asked.response_format,
            # In llama-cpp-python a constraint covers the whole reply, so there is no reasoning.
            reasoning_effort="none" if asked.is_constrained else None,
            **request_for(llama, arguments, _top_logprobs(arguments), asked.is_only_a_schema),
        )
    except ContextFullError as error:
        count = len(model.chat_prompt(messages, tools, template=chosen.template))
        if count < engine.max_length:
            raise
        raise too_long(count, engine.max_length) from error
    reply = Reply(llama, completion, arguments["model"])
    with_logprobs = _top_logprobs(arguments) is not None
    answer = _chunks(reply, with_logprobs) if arguments["stream"] else _whole(reply, with_logprobs)
    return as_call(asked.named_tool, answer)


def chat_by_completion(
    llama: Any, prompt: list[int], stop: Sequence[str], arguments: Arguments
) -> Json | Iterator[Json]:
    options = {name: value for name, value in arguments.items() if name not in _CHAT_ONLY}
    options["stop"] = stop_strings(arguments["stop"], stop)
    options["logprobs"] = _top_logprobs(arguments)
    answer = llama.create_completion(prompt, **options)
    if arguments["stream"]:
        return _converted_chunks(answer)
    [choice] = answer["choices"]
    return _as_chat(answer, message={"role": "assistant", "content": choice["text"]})


def as_call(name: str | None, answer: Json | Iterator[Json]) -> Json | Iterator[Json]:
    """With the name of a tool, the answer's content becomes the arguments of a call of it."""
    if name is None:
        return answer
    if not isinstance(answer, dict):
        return _chunks_as_call(name, answer)
    return _content_as_call(name, answer, "message")


def _chunks_as_call(name: str, chunks: Iterator[Json]) -> Iterator[Json]:
    """Only the first piece has the name and the id, since readers join the pieces' fields."""
    for chunk in chunks:
        has_content = "content" in chunk["choices"][0]["delta"]
        yield _content_as_call(name, chunk, "delta")
        name = "" if has_content else name


def _content_as_call(name: str, answer: Json, key: str) -> Json:
    [choice] = answer["choices"]
    if "content" in choice[key]:
        function = {"name": name, "arguments": choice[key]["content"] or ""}
        call_id = f"call_{answer['id']}" if name else None
        call = {"id": call_id, "type": "function", "function": function}
        calls = [call | {"index": 0} if key == "delta" else call]
        choice[key] |= {"content": None, "function_call": dict(function), "tool_calls": calls}
    if choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"
    return answer


def _top_logprobs(arguments: Arguments) -> int | None:
    return (arguments["top_logprobs"] or 0) if arguments["logprobs"] else None


def _as_chat(completion: Json, **fields: Any) -> Json:
    """A completion's dict as a chat's, with a `message` or a `delta` in place of its text."""
    [choice] = completion["choices"]
    logprobs = choice["logprobs"] and {"content": _entries(choice["logprobs"]), "refusal": None}
    choice = {"index": 0, "logprobs": logprobs, "finish_reason": choice["finish_reason"], **fields}
    kind = "chat.completion.chunk" if "delta" in fields else "chat.completion"
    return completion | {"id": "chat" + completion["id"], "object": kind, "choices": [choice]}


def _entries(table: Json) -> list[Json]:
    def entry(token: str, logprob: float) -> Json:
        return {"token": token, "logprob": logprob, "bytes": None}

    rows = zip(table["tokens"], table["token_logprobs"], table["top_logprobs"], strict=True)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in rows
    ]


def _converted_chunks(chunks: Any) -> Iterator[Json]:
    with closing(chunks):
        for index, chunk in enumerate(chunks):
            [choice] = chunk["choices"]
            if index == 0:
                yield _as_chat(
                    chunk, delta={"role": "assistant"}, logprobs=None, finish_reason=None
                )
            delta = {} if choice["finish_reason"] else {"content": choice["text"]}
            yield _as_chat(chunk, delta=delta)


def _whole(reply: Reply, with_logprobs: bool) -> Json:
    with reply.completion:
        result = reply.result()
    message = dict(result.message or {})
    if message.get("content"):
        message["content"] = without_broken_characters(message["content"])
    if len(calls := message.get("tool_calls", ())) == 1:
        message["function_call"] = dict(calls[0]["function"])
    logprobs = reply.logprobs(result.logprobs or (), 0) if with_logprobs else None
    whole = reply.with_choice(logprobs=logprobs, finish_reason=finish_reason(result))
    return _as_chat(whole | {"usage": usage(result)}, message=message)


def _chunks(reply: Reply, with_logprobs: bool) -> Iterator[Json]:
    """A call that the model chose comes whole, in one chunk.

    llama-cpp-python repeats a call's name in each of its chunks, and OpenAI sends it once. Readers
    of either kind understand a single chunk.
    """

    def chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return _as_chat(reply.with_choice(logprobs=logprobs, finish_reason=reason), delta=delta)

    with reply.completion:
        yield chunk({"role": "assistant"})
        for piece in reply.completion.stream_deltas():
            calls = list(piece.tool_calls)
            fields = {"content": piece.content, "reasoning_content": piece.reasoning}
            fields = {name: without_broken_characters(text) for name, text in fields.items()}
            delta: Json = {name: text for name, text in fields.items() if text}
            if calls:
                delta["tool_calls"] = calls
            if [call["index"] for call in calls] == [0]:
                delta["function_call"] = dict(calls[0]["function"])
            if delta or piece.logprobs:
                yield chunk(delta, reply.logprobs(piece.logprobs, 0) if with_logprobs else None)
        reason = finish_reason(reply.result())
    yield chunk({}, reason=reason)
