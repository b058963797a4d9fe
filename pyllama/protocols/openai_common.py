"""What OpenAI's endpoints have in common: sampling fields, choices, usage and the error object."""

import abc
import dataclasses
import math
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, Field, SkipValidation

from pyllama._support.checks import Prompt
from pyllama.chat.options import Chat
from pyllama.core.model.model import Model
from pyllama.generation.request import Request
from pyllama.generation.result import Result
from pyllama.protocols.bodies import Body, GenerationBody, Items
from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import MAX_REQUESTS, Event, Exchange, Service
from pyllama.protocols.json_text import Json, json_text

if TYPE_CHECKING:
    from pyllama.chat import Delta

TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=20)]

_LONGEST_LOOKBACK = 2**16
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp takes both numbers for "random"
_MAX_BIASED_TEXT = 1024
_BIAS_FORM = '"logit_bias" takes pairs of a token or a short text, and a number'
_FINISH_REASONS = {"eos": "stop", "context_full": "length", "cancelled": "length"}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON would need minus infinity


class OpenAIBody(Body):
    # These label a request, or tune the speed of another server.
    IGNORED = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"}
        | {"n_cache_reuse", "timings_per_token"}
    )

    model: str | None = Field(None, description="Any name: the model that is served answers.")


class SamplingFields(BaseModel):
    """OpenAI's and llama.cpp's fields. Each is named as in `Sampling`; an alias is llama.cpp's."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    repeat_penalty: float | None = None
    penalty_last_n: int | None = Field(None, alias="repeat_last_n")
    temperature_range: float | None = Field(None, alias="dynatemp_range")
    temperature_exponent: float | None = Field(None, alias="dynatemp_exponent")
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_last_n: int | None = Field(None, alias="dry_penalty_last_n")
    dry_breakers: Items[str] | None = Field(None, alias="dry_sequence_breakers")
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    ignore_eos: bool | None = None
    infill: bool | None = None
    grammar: str | None = None
    json_schema: Json | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(OpenAIBody, GenerationBody, SamplingFields):
    """The fields that chats and completions share. Both ask for `n` choices of each prompt."""

    SYNONYMS: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "n_predict": "max_tokens",
        "n_cmpl": "n",
        "repetition_penalty": "repeat_penalty",
        "template_variables": "chat_template_kwargs",
    }

    max_tokens: int | None = Field(None, ge=-2, description="A negative one is no limit.")
    max_input_tokens: int | None = Field(None, description="A longer prompt loses its start.")
    n: int = Field(1, ge=1, le=MAX_REQUESTS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: str | Items[str] | None = None
    logit_bias: SkipValidation[dict[str, float | bool] | list[list[int | float | bool | str]]] = {}
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = Field(None, description="The conversation's name in the store.")
    min_keep: Literal[0, 1] = 0

    def requests(
        self,
        service: Service,
        inputs: Sequence[Prompt | Chat],
        default_max_tokens: int | None,
        **logprobs: int | None,
    ) -> list[Request]:
        """`n` requests for each input. `logprobs` has the settings of `Sampling` for those."""
        limit = default_max_tokens if self.max_tokens is None else self.max_tokens
        first = service.request(
            inputs[0],
            self._sampling(service) | logprobs,
            max_tokens=None if limit is None or limit < 0 else limit,
            max_input_tokens=self.max_input_tokens,
            conversation=self.prompt_cache_key,
            **({} if self.stop is None else {"stop": self.stop or ()}),
        )
        choices = [first, *(_another_choice(first, index) for index in range(1, self.n))]
        others = [dataclasses.replace(each, input=one) for one in inputs[1:] for each in choices]
        return choices + others

    def _sampling(self, service: Service) -> dict[str, Any]:
        settings = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if settings.get("grammar") == "":
            del settings["grammar"]
        lookback = min(service.engine.max_length, _LONGEST_LOOKBACK)
        meaning_of_minus_one = {
            "top_k": 0,
            "top_n_sigma": 0,
            "adaptive_target": None,
            "penalty_last_n": lookback,
            "dry_last_n": lookback,
        }
        settings |= {k: v for k, v in meaning_of_minus_one.items() if settings.get(k) == -1}
        if self.seed is not None and self.seed not in _RANDOM_SEEDS:
            settings["seed"] = self.seed % 2**64
        if self.logit_bias not in ({}, []):
            settings["logit_bias"] = dict(_biases(self.logit_bias, service.model))
        return settings


def _another_choice(first: Request, index: int) -> Request:
    """With the same seed it would repeat the first choice, which alone goes into the store."""
    sampling = first.sampling
    if sampling.seed is not None:
        sampling = dataclasses.replace(sampling, seed=(sampling.seed + index) % 2**64)
    return dataclasses.replace(first, sampling=sampling, conversation=None)


def _biases(given: object, model: Model) -> Iterator[tuple[Any, Any]]:
    """OpenAI maps ids to numbers. llama.cpp also takes pairs, texts, and false for "never"."""
    if not isinstance(given, dict | list):
        raise TypeError(_BIAS_FORM)
    if len(given) > model.n_vocab:
        raise ValueError('"logit_bias" has more entries than the model has tokens')
    for pair in given.items() if isinstance(given, dict) else given:
        match pair:
            case [int(token), bias]:
                tokens = [token]
            case [str(key), bias] if len(key) <= _MAX_BIASED_TEXT:
                is_id = isinstance(given, dict) and key.removeprefix("-").isdecimal()
                # Whoever bans "<|im_end|>" means that token, and not "<", "|" and "im".
                tokens = [int(key)] if is_id else model.tokenize(key, False, parse_special=True)
            case _:
                raise ValueError(_BIAS_FORM)
        yield from ((token, -math.inf if bias is False else bias) for token in tokens)


class ChoicesExchange(Exchange):
    """Writes the object around the choices. A subclass writes what each choice says."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, service: Service, body: ChoicesBody, requests: Sequence[Request]) -> None:
        self.requests, self.n = requests, body.n
        self.model, self.pieces = service.model, service.model.pieces
        self._includes_usage = bool(body.stream_options.include_usage)
        self._header = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }
        self._logprobs_sent = [0] * len(requests)

    @abc.abstractmethod
    def whole_choice(self, index: int, result: Result) -> Json:
        """The choice's text or message, and its `logprobs`."""

    @abc.abstractmethod
    def delta_choice(self, index: int, delta: "Delta") -> Json:
        """The same for one chunk of a stream."""

    @abc.abstractmethod
    def last_choice(self, index: int, rest: Result) -> Json:
        """The same for the last chunk. `rest.logprobs` has only those that were not yet sent."""

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            _choice(index, self.whole_choice(index, result), result.finish_reason)
            for index, result in enumerate(results)
        ]
        fields = {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage(results)}
        return self._header | fields

    def opening(self) -> bytes:
        return b""

    def on_event(self, index: int, event: Event) -> bytes:
        if not isinstance(event, Result):
            self._logprobs_sent[index] += len(event.logprobs)
            return self.chunk(index, self.delta_choice(index, event))
        unsent = event.logprobs and event.logprobs[self._logprobs_sent[index] :]
        choice = self.last_choice(index, dataclasses.replace(event, logprobs=unsent))
        return self.chunk(index, choice, event.finish_reason)

    def closing(self, results: Sequence[Result]) -> bytes:
        usage = self._event([], self._usage(results)) if self._includes_usage else b""
        return usage + b"data: [DONE]\n\n"

    def on_error(self, error: ApiError) -> bytes:
        return error_event(error)

    def chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> bytes:
        return self._event([_choice(index, fields, finish_reason)], None)

    def spelling(self, token: int) -> str:
        """A token as `logprobs` shows it. A control token has no text, so it is spelled out."""
        text = self.pieces[token].decode(errors="replace")
        return text or self.model.detokenize([token], special=True)

    def _event(self, choices: list[Json], usage: Json | None) -> bytes:
        chunk = self._header | {"object": self.CHUNK_OBJECT, "choices": choices}
        return _server_sent(chunk | {"usage": usage} if self._includes_usage else chunk)

    def _usage(self, results: Sequence[Result]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [results[start : start + self.n] for start in range(0, len(results), self.n)]
        read = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(each.cached_tokens for each in choices) for choices in prompts)
        written = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _choice(index: int, fields: Json, reason: str | None) -> Json:
    return {"index": index, **fields, "finish_reason": _FINISH_REASONS.get(reason or "", reason)}


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def error_object(error: ApiError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def error_event(error: ApiError) -> bytes:
    """The last event of a stream that fails, when it is too late to send a status."""
    return _server_sent(error_object(error))


def _server_sent(data: Json) -> bytes:
    return f"data: {json_text(data)}\n\n".encode()


def model_object(name: str) -> Json:
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "pyllama"}


def list_object(items: Sequence[Json]) -> Json:
    return {"object": "list", "data": items}
