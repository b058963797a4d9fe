"""Requests and results as JSON, the same for `pyllama batch` and the Ray deployment."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from pyllama._support.checks import instance, known_names
from pyllama._support.no_effect import warn
from pyllama.core.model.model import Model
from pyllama.core.sampling.sampling import Sampling
from pyllama.engine.engine import Engine
from pyllama.errors import ContextFullError, GrammarError
from pyllama.generation.completion import Completion, TextStream
from pyllama.server.json_input import read_json

REFUSALS = (ValueError, TypeError, ContextFullError, GrammarError)
"""What `parse` and `submit` raise when the request is at fault."""

_SAMPLING = [field.name for field in dataclasses.fields(Sampling) if field.name != "custom"]
_SUBMIT = ["max_tokens", "stop", "max_input_tokens", "conversation"]
_CHAT = [
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "continue_final_message",
    "template_variables",
    "drop_oldest",
]
_CONSTRAINTS = {"grammar", "json_schema", "response_format"}
# JSON allows these in a string, but many programs split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def parse(text: str | bytes) -> dict[str, Any]:
    request = read_json(
        text, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_object
    )
    if not isinstance(request, dict):
        raise TypeError(f'expected one object such as {{"prompt": "Hello"}}, not {request!r:.60}')
    return request


def submit(
    engine: Engine,
    model: Model,
    request: Mapping[str, Any],
    defaults: Mapping[str, Any],
    strict: bool = False,
) -> Completion:
    """A field that is null or absent has its value in `defaults`, or else the model's default.

    Messages that `chat` cannot take are continued as plain text where they can be, unless `strict`.
    """
    known_names("a request", request, ["prompt", "messages", *_CHAT, *_SUBMIT, *_SAMPLING])
    given = {name: _whole(value) for name, value in without_nulls(request).items()}
    replaced = _CONSTRAINTS if _CONSTRAINTS & given.keys() else ()
    fields = {name: value for name, value in defaults.items() if name not in replaced}
    fields = without_nulls(fields) | given
    if isinstance(biases := fields.get("logit_bias"), dict):
        fields["logit_bias"] = [(_token_id(key), bias) for key, bias in biases.items()]
    options = {name: fields[name] for name in _SUBMIT if name in fields}
    settings = {name: fields[name] for name in _SAMPLING if name in fields}
    options["sampling"] = Sampling.from_model(model, **settings)
    if ("prompt" in given) == ("messages" in given):
        raise ValueError('a request needs "prompt" or "messages", and not both')
    if "prompt" in given:
        return engine.submit(_prompt(given), **options)
    chat = {name: fields[name] for name in _CHAT if name in fields}
    if own := instance('"template_variables"', given.get("template_variables", {}), dict):
        chat["template_variables"] = (defaults.get("template_variables") or {}) | own
    messages, others = given["messages"], [name for name in chat if name != "tools"]
    if "max_input_tokens" in options and (strict or others):
        raise ValueError('"max_input_tokens" would cut into a message; use "drop_oldest": true')
    if "max_input_tokens" in options:
        return engine.submit(model.chat_prompt(messages, chat.get("tools")), **options)
    if chat.get("tools") and not fields.keys().isdisjoint(("grammar", "json_schema")):
        chat.setdefault("tool_choice", "none")  # the request's own constraint rules the reply
    try:
        return engine.chat(messages, **chat, **options)
    except (ValueError, GrammarError, ImportError) as refusal:
        if strict or others:
            raise
        completion = engine.submit(model.chat_prompt(messages, chat.get("tools")), **options)
        warn(f'a chat is continued as plain text and gives no "message": {refusal}')
        return completion


def result_fields(completion: Completion) -> dict[str, Any]:
    """Waits for it. The text is all that the model wrote, and `message` is a reading of it."""
    result = completion.result()
    fields: dict[str, Any] = {
        "text": "".join(TextStream(completion)),
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "generated_tokens": len(result.tokens),
    }
    if result.message is not None:
        fields["message"] = result.message
    if result.dropped_messages:
        fields["dropped_messages"] = result.dropped_messages
    for name, tokens in ("logprobs", result.logprobs), ("prompt_logprobs", result.prompt_logprobs):
        if tokens is not None:
            fields[name] = [
                {"id": token.id, "logprob": token.logprob, "top": list(map(list, token.top))}
                for token in tokens
            ]
    return fields


def json_line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair, as JSON has it


def _prompt(fields: Mapping[str, Any]) -> Any:
    for name in filter(fields.__contains__, _CHAT):
        raise ValueError(f'"{name}" goes with "messages", not with "prompt"')
    prompt = fields["prompt"]
    if not isinstance(prompt, str | bytes | list | tuple):
        raise TypeError(f'"prompt" must be text or a list of token ids, not {prompt!r:.60}')
    return prompt


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and a table with gaps exports its integers as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token_id(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs:
        if value is not fields[name] and value != fields[name]:
            raise ValueError(f"the key {name!r:.60} has two different values; keep one")
    return fields


def _finite(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise ValueError(f"{spelling:.60} is not a finite number; write null for no value")
    return value
