"""What OpenAI's endpoints have in common: choices, usage, log-probabilities and errors."""

import abc
import dataclasses
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeAlias

from pydantic import BaseModel, Field

from pyllama.core.model.model import Model
from pyllama.core.sampling.logprobs import Token
from pyllama.generation.request import Request
from pyllama.generation.result import Result
from pyllama.protocols.completion_fields import CompletionFields
from pyllama.protocols.errors import ApiError
from pyllama.protocols.exchange import MAX_REQUESTS, Event, Exchange, Service, server_sent
from pyllama.protocols.json_text import Json
from pyllama.protocols.usage import Usage

if TYPE_CHECKING:
    from pyllama.chat import Delta

TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=20)]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability where JSON would need minus infinity


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(CompletionFields):
    """The fields that chats and completions share. Both ask for `n` choices of each prompt."""

    SYNONYMS: ClassVar[Mapping[str, str]] = {**CompletionFields.SYNONYMS, "n_cmpl": "n"}

    n: int = Field(1, ge=1, le=MAX_REQUESTS)
    n_probs: TopLogprobs = Field(0, description="llama.cpp's way to ask for log-probabilities.")
    stream_options: StreamOptions = StreamOptions()

    def choices(self, first: Request) -> list[Request]:
        return [first, *(_another_choice(first, index) for index in range(1, self.n))]


def _another_choice(first: Request, index: int) -> Request:
    """With the same seed it would repeat the first choice."""
    sampling = first.sampling
    if sampling.seed is not None:
        sampling = dataclasses.replace(sampling, seed=(sampling.seed + index) % 2**64)
    return dataclasses.replace(first, sampling=sampling)


class ChoicesExchange(Exchange):
    """Writes the object around the choices. A subclass writes what each choice says."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    FINISH_REASONS: ClassVar[Mapping[str, str]] = {
        "eos": "stop",
        "context_full": "length",
        "cancelled": "length",
    }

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
        self._results: dict[int, Result] = {}  # of a stream's choices that have ended

    @abc.abstractmethod
    def whole_choice(self, index: int, result: Result) -> Json:
        """The choice's text or message, and its `logprobs`."""

    @abc.abstractmethod
    def delta_choice(self, index: int, delta: "Delta") -> Json | None:
        """The same for one chunk of a stream. None if the delta has nothing for the client."""

    @abc.abstractmethod
    def last_choice(self, index: int, rest: Result) -> Json:
        """The same for the last chunk. `rest.logprobs` has only those that were not yet sent."""

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            self._choice_object(index, self.whole_choice(index, result), result.finish_reason)
            for index, result in enumerate(results)
        ]
        fields = {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage(results)}
        return self._header | fields | self._timings(results)

    def opening(self, prompt_tokens: Sequence[int]) -> bytes:
        return b""

    def on_event(self, index: int, event: Event) -> bytes:
        if not isinstance(event, Result):
            self._logprobs_sent[index] += len(event.logprobs)
            fields = self.delta_choice(index, event)
            return self.chunk(index, fields) if fields else b""
        unsent = event.logprobs and event.logprobs[self._logprobs_sent[index] :]
        choice = self.last_choice(index, dataclasses.replace(event, logprobs=unsent))
        self._results[index] = event
        # The timings go in the stream's last chunk, which is that of the usage if there is one.
        timings = {}
        if len(self._results) == len(self.requests) and not self._includes_usage:
            timings = self._timings([self._results[each] for each in sorted(self._results)])
        return self._event([self._choice_object(index, choice, event.finish_reason)], **timings)

    def closing(self, results: Sequence[Result]) -> bytes:
        usage = b""
        if self._includes_usage:
            usage = self._event([], usage=self._usage(results), **self._timings(results))
        return usage + b"data: [DONE]\n\n"

    def on_error(self, error: ApiError) -> bytes:
        return error_event(error)

    def chunk(self, index: int, fields: Json) -> bytes:
        return self._event([self._choice_object(index, fields, None)])

    def _choice_object(self, index: int, fields: Json, reason: str | None) -> Json:
        reason = self.FINISH_REASONS.get(reason or "", reason)
        return {"index": index, **fields, "finish_reason": reason}

    def _event(self, choices: list[Json], **fields: Json) -> bytes:
        chunk = self._header | {"object": self.CHUNK_OBJECT, "choices": choices}
        return server_sent(chunk | ({"usage": None} if self._includes_usage else {}) | fields)

    def _usage(self, results: Sequence[Result]) -> Json:
        usage = Usage.of(results, self.n)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _timings(self, results: Sequence[Result]) -> Json:
        return {"timings": Usage.of(results, self.n).timings()}


def spelling(model: Model, token: int) -> str:
    """A token as `logprobs` shows it. A control token has no text, so it is spelled out."""
    return model.pieces[token].decode(errors="replace") or model.detokenize([token], special=True)


def logprob_entries(model: Model, tokens: Sequence[Token]) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        text = spelling(model, token)
        data = list(model.pieces[token] or text.encode())
        return {"token": text, "logprob": finite(logprob), "bytes": data}

    return [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.top]}
        for token in tokens
    ]


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def error_object(error: ApiError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def error_event(error: ApiError) -> bytes:
    """The last event of a stream that fails, when it is too late to send a status."""
    return server_sent(error_object(error))
