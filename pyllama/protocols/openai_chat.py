"""OpenAI's `/v1/chat/completions`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from pyllama.chat.options import Chat
from pyllama.core.sampling.logprobs import Token
from pyllama.generation.result import Result
from pyllama.protocols.bodies import Items
from pyllama.protocols.exchange import Exchange, Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.openai_common import ChoicesBody, ChoicesExchange, TopLogprobs, finite

if TYPE_CHECKING:
    from pyllama.chat import Delta

_REASONING_OFF = [("enable_thinking", False), ("reasoning_effort", "none")]


class ChatBody(ChoicesBody):
    messages: Items[Json] = Field(min_length=1)
    tools: Items[Json] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    drop_oldest: bool = False
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"

    def translate(self, service: Service) -> Exchange:
        if self.top_logprobs and not self.logprobs:
            raise ValueError('"top_logprobs" needs "logprobs": true')
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                '"add_generation_prompt" must be the opposite of "continue_final_message"'
            )
        chat = Chat(
            self.messages,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            continue_final_message=self.continue_final_message,
            template_variables=self._template_variables(service),
            drop_oldest=self.drop_oldest,
        )
        top = (self.top_logprobs or 0) if self.logprobs else None
        requests = self.requests(service, [chat], service.max_tokens, logprobs=top)
        return _ChatExchange(service, self, requests)

    def _template_variables(self, service: Service) -> Json:
        variables = dict(self.chat_template_kwargs)
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        if variables and not re.search("think|thought|reason", service.model.chat_template or ""):
            # A variable that the template never reads is refused. But a model that cannot reason
            # already does what a request to turn reasoning off asks for.
            return dict(each for each in variables.items() if each not in _REASONING_OFF)
        return variables


class _ChatExchange(ChoicesExchange):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, index: int, result: Result) -> Json:
        return {"message": result.message, "logprobs": self._logprobs(result.logprobs)}

    def opening(self) -> bytes:
        """The role comes in a chunk of its own, as from OpenAI, since some clients skip that."""
        role = {"delta": {"role": "assistant"}, "logprobs": None}
        return b"".join(self.chunk(index, role) for index in range(self.n))

    def delta_choice(self, index: int, delta: "Delta") -> Json:
        parts = {
            "content": delta.content,
            "reasoning_content": delta.reasoning,
            "tool_calls": delta.tool_calls,
        }
        given = {name: value for name, value in parts.items() if value}
        return {"delta": given, "logprobs": self._logprobs(delta.logprobs or None)}

    def last_choice(self, index: int, rest: Result) -> Json:
        return {"delta": {}, "logprobs": self._logprobs(rest.logprobs)}

    def _logprobs(self, tokens: Sequence[Token] | None) -> Json | None:
        if tokens is None:
            return None
        return {"content": [self._entry_with_top(token) for token in tokens]}

    def _entry_with_top(self, token: Token) -> Json:
        top = [self._entry(*each) for each in token.top]
        return self._entry(token.id, token.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = list(self.pieces[token]) or None
        return {"token": self.spelling(token), "logprob": finite(logprob), "bytes": data}
