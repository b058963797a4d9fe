"""Messages to the dicts that `create_chat_completion` returns or yields.

A plain chat is a completion of the rendered prompt, so its content is all that the model wrote,
reasoning included, as in llama-cpp-python. A chat with tools or a `response_format` goes to
`Engine.chat`, which constrains the reply and finds the calls in it.
"""

import re
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from pyllama import ContextFullError, Image
from pyllama.llama_cpp.completions import Reply, finish_reason, request_for, usage
from pyllama.llama_cpp.llama_types import Json
from pyllama.llama_cpp.runtime import runtime_of
from pyllama.llama_cpp.sampling import Arguments
from pyllama.llama_cpp.sequence import too_long
from pyllama.llama_cpp.templates import Format

_CHAT_ONLY = (
    *("llama", "messages", "functions", "function_call", "tools", "tool_choice"),
    *("response_format", "top_logprobs"),
)
_FETCH_SECONDS = 60


def chat(llama: Any, chosen: Format, arguments: Arguments) -> Json | Iterator[Json]:
    runtime = runtime_of(llama)
    model, messages = runtime.model, arguments["messages"]
    if model.has_vision:
        messages = [_with_pictures(message) for message in messages]
    tools, choice = tools_of(arguments)
    answer = answer_format(arguments)
    if not tools and not answer and choice in ("auto", "none"):
        prompt = model.chat_prompt(messages, template=chosen.template)
        return chat_by_completion(llama, prompt, chosen.stop, arguments)

    must_call = choice not in ("auto", "none")
    arguments = {**arguments, "stop": stop_strings(arguments["stop"], chosen.stop)}
    if must_call or answer:  # in llama-cpp-python these replace any grammar
        arguments["grammar"] = None
    engine = runtime.engine()
    try:
        completion = engine.chat(
            messages,
            template=chosen.template,
            tools=tools or None,
            tool_choice=choice,
            response_format=answer,
            # There they also constrain the whole reply, which leaves no place for reasoning.
            reasoning_effort="none" if must_call or answer else None,
            **request_for(runtime, arguments, _top_logprobs(arguments)),
        )
    except ContextFullError as error:
        count = len(model.chat_prompt(messages, tools or None, template=chosen.template))
        if count < engine.max_length:
            raise
        raise too_long(count, engine.max_length) from error
    reply = Reply(llama, completion, arguments["model"])
    with_logprobs = _top_logprobs(arguments) is not None
    return _chunks(reply, with_logprobs) if arguments["stream"] else _whole(reply, with_logprobs)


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


def tools_of(arguments: Arguments) -> tuple[list[Any], Any]:
    """The tools and the choice among them, also from the older `functions` and `function_call`."""
    tools, choice = arguments["tools"], arguments["tool_choice"]
    if arguments["functions"] is not None:
        tools = [{"type": "function", "function": each} for each in arguments["functions"]]
    if (call := arguments["function_call"]) is not None:
        choice = call if isinstance(call, str) else {"type": "function", "function": call}
    if choice in (True, "any"):  # LangChain passes these on, and a tool's bare name too
        choice = "required"
    elif choice and isinstance(choice, str) and choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    return list(tools or ()), choice or "auto"


def answer_format(arguments: Arguments) -> Any:
    """`response_format` as `Engine.chat` takes it, or None for free text."""
    match arguments["response_format"]:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": schema} if schema:
            return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case other:
            return other or None


def stop_strings(*stops: str | Sequence[str] | None) -> list[str]:
    return [each for stop in stops for each in ([stop] if isinstance(stop, str) else stop or ())]


def _top_logprobs(arguments: Arguments) -> int | None:
    return (arguments["top_logprobs"] or 0) if arguments["logprobs"] else None


def _with_pictures(message: Any) -> Any:
    """Fetch the pictures that are given by URL, as llama-cpp-python's handlers do."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    return {**message, "content": [_fetched(part) for part in message["content"]]}


def _fetched(part: Any) -> Any:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} if re.match("(https?|file):", url):
            with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
                return Image(response.read())
    return part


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
    if len(calls := message.get("tool_calls", ())) == 1:
        message["function_call"] = dict(calls[0]["function"])
    logprobs = reply.logprobs(result.logprobs or (), 0) if with_logprobs else None
    whole = reply.with_choice(logprobs=logprobs, finish_reason=finish_reason(result))
    return _as_chat(whole | {"usage": usage(result)}, message=message)


def _chunks(reply: Reply, with_logprobs: bool) -> Iterator[Json]:
    """A call comes whole, in one chunk.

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
            delta: Json = {name: text for name, text in fields.items() if text}
            if calls:
                delta["tool_calls"] = calls
            if [call["index"] for call in calls] == [0]:
                delta["function_call"] = dict(calls[0]["function"])
            if delta or piece.logprobs:
                yield chunk(delta, reply.logprobs(piece.logprobs, 0) if with_logprobs else None)
        reason = finish_reason(reply.result())
    yield chunk({}, reason=reason)
