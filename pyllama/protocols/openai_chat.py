"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from pyllama.chat.parse.call_stream import CallFragment
from pyllama.chat.parse.parser import Delta
from pyllama.core.sampling.logprobs import Token
from pyllama.generation.request import Request
from pyllama.generation.result import Result
from pyllama.protocols.bodies import Items
from pyllama.protocols.chat_fields import ChatFields
from pyllama.protocols.exchange import Exchange, Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.openai_common import (
    ChoicesBody,
    ChoicesExchange,
    TopLogprobs,
    logprob_entries,
)


class ChatBody(ChatFields, ChoicesBody):
    SYNONYMS: ClassVar[Mapping[str, str]] = {**ChatFields.SYNONYMS, **ChoicesBody.SYNONYMS}
    REFUSED: ClassVar[Mapping[str, str]] = {
        **ChatFields.REFUSED,
        "audio": "the model writes only text",
        "moderation": "nothing is moderated here",
        "documents": "put their text into a message",
        **dict.fromkeys(["system", "instructions"], 'send a message with the role "system"'),
    }

    messages: Items[Json] = Field(min_length=1)
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    functions: Items[Json] = Field(default_factory=list, description="The older form of tools.")
    function_call: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Items[Literal["text"]] | None = None

    def chat_arguments(self, service: Service) -> dict[str, Any]:
        if self.functions and self.tools:
            raise ValueError('"functions" is the older form of "tools"; send only one of them')
        choice = self.tool_choice
        if self.functions:
            older = self.function_call
            choice = older if isinstance(older, str) else {"function": older}
        return {
            "messages": self.messages,
            "tools": self.tools or [{"function": each} for each in self.functions] or None,
            "tool_choice": choice,
            # The older form of a reply has a place for only one call.
            "parallel_tool_calls": self.parallel_tool_calls and not self.functions,
            "response_format": self.response_format,
            "continue_final_message": self.continue_final_message,
        }

    def translate(self, service: Service) -> Exchange:
        if self.top_logprobs and not self.logprobs:
            raise ValueError('"top_logprobs" needs "logprobs": true')
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                '"add_generation_prompt" must be the opposite of "continue_final_message"'
            )
        top = self.top_logprobs or self.n_probs if self.logprobs or self.n_probs else None
        first = self.request(service, self.chat(service), service.max_tokens, logprobs=top)
        exchange = _FunctionsExchange if self.functions else _ChatExchange
        return exchange(service, self, self.choices(first))


class _ChatExchange(ChoicesExchange):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChoicesBody, requests: Sequence[Request]) -> None:
        super().__init__(service, body, requests)
        self._call_ids: list[list[str]] = [[] for _ in requests]  # those begun in each stream

    def whole_choice(self, index: int, result: Result) -> Json:
        assert result.message
        message = self._with_calls_in_form(result.message)
        return {"message": message, "logprobs": self._logprobs(result.logprobs)}

    def opening(self, prompt_tokens: Sequence[int]) -> bytes:
        """The role comes in a chunk of its own, as from OpenAI, since some clients skip that."""
        role = {"delta": {"role": "assistant"}, "logprobs": None}
        return b"".join(self.chunk(index, role) for index in range(self.n))

    def delta_choice(self, index: int, delta: Delta) -> Json | None:
        parts = {
            "content": delta.content,
            "reasoning_content": delta.reasoning,
            "tool_calls": delta.call_fragment and [self._call(index, delta.call_fragment)],
        }
        given = self._with_calls_in_form({name: value for name, value in parts.items() if value})
        if not given and not delta.logprobs:
            return None
        return {"delta": given, "logprobs": self._logprobs(delta.logprobs or None)}

    def last_choice(self, index: int, rest: Result) -> Json:
        return {"delta": {}, "logprobs": self._logprobs(rest.logprobs)}

    def _call(self, index: int, fragment: CallFragment) -> Json:
        """Only a call's first chunk has its id and name, since clients join those like text."""
        ids, function = self._call_ids[index], {"arguments": fragment.arguments}
        if ids[-1:] == [fragment.id]:
            return {"index": len(ids) - 1, "function": function}
        ids.append(fragment.id)
        function = {"name": fragment.name} | function
        return {"index": len(ids) - 1, "id": fragment.id, "type": "function", "function": function}

    def _with_calls_in_form(self, message: Json) -> Json:
        """A message or a delta, with its calls in the form that the request used."""
        return message

    def _logprobs(self, tokens: Sequence[Token] | None) -> Json | None:
        return None if tokens is None else {"content": logprob_entries(self.model, tokens)}


class _FunctionsExchange(_ChatExchange):
    """Answers a request that had "functions"."""

    FINISH_REASONS: ClassVar[Mapping[str, str]] = {
        **ChoicesExchange.FINISH_REASONS,
        "tool_calls": "function_call",
    }

    def _with_calls_in_form(self, message: Json) -> Json:
        older = dict(message)
        for call in older.pop("tool_calls", ()):
            older["function_call"] = call["function"]
        return older
