"""OpenAI's `/v1/completions`, which continues prompts that have no chat template."""

import codecs
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import SkipValidation

from pyllama.core.sampling.logprobs import Token
from pyllama.generation.request import Request
from pyllama.generation.result import Result
from pyllama.protocols.exchange import MAX_REQUESTS, Event, Exchange, Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.openai_common import (
    ChoicesBody,
    ChoicesExchange,
    TopLogprobs,
    finite,
    spelling,
)
from pyllama.protocols.prompts import Echo, Parts, each_prompt, read_prompt

if TYPE_CHECKING:
    from pyllama.chat import Delta

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI
_NO_ECHO = Echo("", [], [])


class CompletionBody(ChoicesBody):
    prompt: SkipValidation[str | list[str | int] | list[str | list[str | int]]]
    suffix: str = ""
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1

    def translate(self, service: Service) -> Exchange:
        given = each_prompt(self.prompt, MAX_REQUESTS // self.n)
        # A prompt that is going to be cut may have any length.
        limit = service.engine.max_length if self.max_input_tokens is None else None
        if self.max_input_tokens is not None and (self.echo or self.suffix):
            raise ValueError('"max_input_tokens" would cut a prompt with "echo" or "suffix" apart')
        echoes = [_NO_ECHO] * len(given)
        if self.suffix:
            prompts = [self._infill_prompt(service, parts) for parts in given]
        else:
            read = [read_prompt(service.model, parts, limit) for parts in given]
            prompts = [prompt.tokens for prompt in read]
            if self.echo:
                echoes = [prompt.echo(service.model) for prompt in read]
        top = self.n_probs or self.logprobs
        first = self.request(
            service,
            prompts[0],
            _DEFAULT_MAX_TOKENS if service.max_tokens is None else service.max_tokens,
            logprobs=top,
            prompt_logprobs=top if self.echo else None,
        )
        requests = self.choices(first)
        requests += [dataclasses.replace(r, input=each) for each in prompts[1:] for r in requests]
        return _CompletionExchange(service, self, requests, echoes)

    def _infill_prompt(self, service: Service, parts: Parts) -> list[int]:
        """Both texts are the user's document, so a control token's spelling in them stays text."""
        if self.echo or len(parts) != 1 or not isinstance(prefix := parts[0], str):
            raise ValueError('"suffix" needs a prompt that is text, and no "echo"')
        for text in (prefix, self.suffix):  # this refuses a huge text before it is tokenized
            service.model.prompt_tokens(text, limit=service.engine.max_length)
        return service.model.infill_prompt(prefix, self.suffix)


class _ChoiceText:
    """How much of one choice's text has been written, which `text_offset` counts from."""

    def __init__(self, echo: Echo) -> None:
        self.echo = echo
        self._unsent_echo, self._characters = echo.text, len(echo.text)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def after_echo(self, text: str) -> str:
        """The text, with the echoed prompt before it the first time."""
        echoed, self._unsent_echo = self._unsent_echo, ""
        return echoed + text

    def offset_of_next(self, piece: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(piece))
        return offset


class _CompletionExchange(ChoicesExchange):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        service: Service,
        body: CompletionBody,
        requests: Sequence[Request],
        echoes: Sequence[Echo],
    ) -> None:
        super().__init__(service, body, requests)
        self._texts = [_ChoiceText(echo) for echo in echoes for _ in range(body.n)]
        self._scores_prompt = requests[0].sampling.prompt_logprobs is not None

    def on_event(self, index: int, event: Event) -> bytes:
        # The prompt's scores must be sent first, but they only come with the result. So a stream
        # with such scores has just one chunk for each choice.
        if self._scores_prompt and not isinstance(event, Result):
            return b""
        return super().on_event(index, event)

    def whole_choice(self, index: int, result: Result) -> Json:
        if result.prompt_logprobs is None:
            return self._choice(index, result.text, result.logprobs)
        echo = self._texts[index].echo
        # Evaluation harnesses take the last entry for the generated token, so even an
        # end-of-generation token needs an entry.
        generated = [*(result.logprobs or ()), *([result.end_token] if result.end_token else ())]
        prompt = [Token(echo.tokens[0]), *result.prompt_logprobs]  # nothing predicts the first
        return self._choice(index, result.text, generated, prompt)

    def delta_choice(self, index: int, delta: "Delta") -> Json:
        return self._choice(index, delta.content, delta.logprobs or None)

    def last_choice(self, index: int, rest: Result) -> Json:
        if self._scores_prompt:
            return self.whole_choice(index, rest)
        return self._choice(index, "", rest.logprobs)

    def _choice(
        self, index: int, text: str, generated: Sequence[Token] | None, prompt: Sequence[Token] = ()
    ) -> Json:
        written = self._texts[index]
        if generated is None:
            return {"text": written.after_echo(text), "logprobs": None}
        tokens = [*prompt, *generated]
        offsets = [written.offset_of_next(self.pieces[token.id]) for token in generated]
        logprobs = {
            "tokens": [spelling(self.model, token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [*(written.echo.offsets if prompt else ()), *offsets],
        }
        return {"text": written.after_echo(text), "logprobs": logprobs}

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        # Two tokens may be spelled alike. The least likely go in first, so that the likelier stays.
        ranked = sorted({*token.top, (token.id, token.logprob)}, key=lambda each: each[1])
        return {spelling(self.model, id_): finite(logprob) for id_, logprob in ranked}
