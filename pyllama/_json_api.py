"""Requests and results as JSON, the same for `pyllama batch` and the Ray deployment."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from pyllama._checks import known_names
from pyllama.core.model import Model
from pyllama.core.sampling import Sampling
from pyllama.engine.engine import Engine
from pyllama.errors import ContextFullError, GrammarError
from pyllama.generation.completion import Completion
from pyllama.generation.result import Result

REFUSALS = (ValueError, TypeError, ContextFullError, GrammarError)
"""What `parse` and `submit` raise when the request is at fault."""

_SAMPLING = [field.name for field in dataclasses.fields(Sampling) if field.name != "custom"]
_SUBMIT = ["max_tokens", "stop", "max_input_tokens", "conversation"]
_CONSTRAINTS = {"grammar", "json_schema"}
# JSON allows these in a string, but many programs split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def parse(text: str | bytes) -> dict[str, Any]:
    try:
        request = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {reason} at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(request, dict):
        raise TypeError(f'expected one object such as {{"prompt": "Hello"}}, not {request!r:.60}')
    return request


def submit(
    engine: Engine, model: Model, request: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Completion:
    """A field that is null or absent has its default."""
    known_names("a request", request, ["prompt", "messages", "tools", *_SUBMIT, *_SAMPLING])
    given = {name: _whole(value) for name, value in _without_nulls(request).items()}
    replaced = _CONSTRAINTS if _CONSTRAINTS & given.keys() else ()
    fields = {name: value for name, value in defaults.items() if name not in replaced}
    fields = _without_nulls(fields) | given
    if isinstance(biases := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {_token_id(key): bias for key, bias in biases.items()}
    return engine.submit(
        _prompt(model, fields),
        sampling=Sampling(**{name: fields[name] for name in _SAMPLING if name in fields}),
        **{name: fields[name] for name in _SUBMIT if name in fields},
    )


def result_fields(result: Result) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": result.text,
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "cached_tokens": result.cached_tokens,
        "generated_tokens": len(result.tokens),
    }
    if result.logprobs is not None:
        fields["logprobs"] = [
            {"id": token.id, "logprob": token.logprob, "top": list(map(list, token.top))}
            for token in result.logprobs
        ]
    return fields


def json_line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"  # half a surrogate pair, as JSON has it


def _prompt(model: Model, fields: Mapping[str, Any]) -> Any:
    if ("prompt" in fields) == ("messages" in fields):
        raise ValueError('a request needs "prompt" or "messages", and not both')
    if "messages" in fields:
        tools = fields.get("tools")
        if not isinstance(tools, list | None):
            raise TypeError(f'"tools" must be a list, not {tools!r:.60}')
        return model.chat_prompt(fields["messages"], tools)
    if "tools" in fields:
        raise ValueError('"tools" goes with "messages", not with "prompt"')
    prompt = fields["prompt"]
    if not isinstance(prompt, str | bytes | list | tuple):
        raise TypeError(f'"prompt" must be text or a list of token ids, not {prompt!r:.60}')
    return prompt


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and a table with gaps exports its integers as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _token_id(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are text


def _finite(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise ValueError(f"{spelling:.60} is not a finite number; write null for no value")
    return value
