"""OpenAI's batch files, as requests of `json_api`."""

import secrets
from collections.abc import Mapping
from typing import Any

from pyllama._support.checks import choice, flag, instance, known_names
from pyllama.core.model.model import Model
from pyllama.generation.result import Result
from pyllama.server.json_api import without_nulls
from pyllama.server.openai_format import Answer
from pyllama.server.prompts import each_prompt, read_prompt

_INPUTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_SYNONYMS = {"max_completion_tokens": "max_tokens", "chat_template_kwargs": "template_variables"}
_LABELS = ("model", "user", "metadata")  # they ask nothing of the answer
_FIXED = {"n": 1, "best_of": 1, "stream": False, "echo": False, "store": False}


def is_batch_line(line: Mapping[str, Any]) -> bool:
    return not line.keys().isdisjoint(("custom_id", "url", "body"))


def batch_request(line: Mapping[str, Any], model: Model, room: int) -> dict[str, Any]:
    """`room` is the most tokens that a request may have."""
    known_names("a line of an OpenAI batch", line, ["custom_id", "method", "url", "body"])
    choice('"method"', line.get("method") or "POST", ["POST"])
    url = choice('"url"', line.get("url"), _INPUTS)
    body = without_nulls(instance('"body"', line.get("body"), dict))
    if _INPUTS[url] not in body:
        raise ValueError(f'a body for {url} needs "{_INPUTS[url]}"')
    if "prompt" in body:
        [parts] = each_prompt(body["prompt"], most=1)
        is_cut = "max_input_tokens" in body  # and so it may have any length
        body["prompt"] = read_prompt(model, parts, None if is_cut else room).tokens
    return _request(body)


def batch_result(line: Mapping[str, Any], model: Model, outcome: Result | str) -> dict[str, Any]:
    """The line of output for a result, or for the reason why there is none."""
    name = secrets.token_hex(12)
    record = {"id": f"batch_req_{name}", "custom_id": line.get("custom_id")}
    if isinstance(outcome, str):
        return record | {"response": None, "error": {"code": "request_failed", "message": outcome}}
    answer = Answer(model, model.path.stem, is_chat=outcome.message is not None)
    response = {"status_code": 200, "request_id": name, "body": answer.whole([outcome])}
    return record | {"response": response, "error": None}


def _request(body: dict[str, Any]) -> dict[str, Any]:
    for name in _LABELS:
        body.pop(name, None)
    for name, only in _FIXED.items():
        if body.pop(name, only) != only:
            raise ValueError(f'"{name}" can only be {str(only).lower()} here; leave it out')
    if "prompt_logprobs" in body:
        raise ValueError(
            'an answer in OpenAI\'s form has no place for "prompt_logprobs"; '
            'give the request as a plain line, with no "body" around it'
        )
    for synonym, name in _SYNONYMS.items():
        if synonym in body and body.setdefault(name, value := body.pop(synonym)) != value:
            raise ValueError(f'"{synonym}" and "{name}" differ; keep one')
    if "reasoning_effort" in body:
        variables = instance('"template_variables"', body.get("template_variables", {}), dict)
        body["template_variables"] = variables | {"reasoning_effort": body.pop("reasoning_effort")}
    if "messages" in body:
        if flag('"logprobs"', body.pop("logprobs", False)):
            body["logprobs"] = body.pop("top_logprobs", 0)
        elif "top_logprobs" in body:
            raise ValueError('"top_logprobs" needs "logprobs": true')
    return body
