"""pyllama's own JSON, for `pyllama batch` and Ray's handles (docs/cli.md).

A request is one flat object. Its fields are "prompt" or "messages", and the Python arguments of
`Chat`, `Request` and `Sampling` under their own names:

    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pyllama._support.checks import instance, known_names
from pyllama.chat.options import Chat
from pyllama.core.sampling.sampling import Sampling
from pyllama.generation.completion import Completion, TextStream
from pyllama.generation.request import Request
from pyllama.protocols.exchange import Service
from pyllama.protocols.json_text import Json, integer_if_whole


def _field_names(kind: Any, *but: str) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in but]


_CHAT = _field_names(Chat, "template")  # a template is a program, and so is the operator's to give
_REQUEST = _field_names(Request, "input", "sampling", "adapters")
_SAMPLING = _field_names(Sampling, "custom", "logits_processors")


def read_request(fields: Mapping[str, Any], service: Service) -> Request:
    """A field that is null counts as left out."""
    known_names("a request", fields, ["prompt", *_CHAT, *_REQUEST, *_SAMPLING])
    given = {name: integer_if_whole(value) for name, value in fields.items() if value is not None}
    if isinstance(biases := given.get("logit_bias"), dict):
        given["logit_bias"] = [(_token_id(key), bias) for key, bias in biases.items()]
    if ("prompt" in given) == ("messages" in given):
        raise ValueError('a request needs "prompt" or "messages", and not both')
    instance('"template_variables"', given.get("template_variables", {}), dict)
    chat = _only(_CHAT, given)
    input = (
        _prompt(given["prompt"], chat) if "prompt" in given else service.chat_defaults.chat(**chat)
    )
    return service.request(input, _only(_SAMPLING, given), **_only(_REQUEST, given))


def result_fields(completion: Completion) -> Json:
    """Wait for the completion. "text" is all that the model wrote, and "message" is that parsed."""
    result = completion.result()
    fields: Json = {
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


def _only(names: Sequence[str], fields: Json) -> Json:
    return {name: fields[name] for name in names if name in fields}


def _prompt(prompt: object, chat_options: Json) -> Any:
    if chat_options:
        raise ValueError(f'"{next(iter(chat_options))}" goes with "messages", not with "prompt"')
    if not isinstance(prompt, str | bytes | list | tuple):
        raise TypeError(f'"prompt" must be text or a list of token ids, not {prompt!r:.60}')
    return prompt


def _token_id(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() else key  # JSON's keys are text
