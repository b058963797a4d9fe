"""The bodies of `/v1/responses` and of `/v1/responses/input_tokens`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from pyllama.protocols.bodies import Items, Options, QueryBody
from pyllama.protocols.chat_fields import ChatFields
from pyllama.protocols.exchange import Exchange, Service
from pyllama.protocols.json_text import Json
from pyllama.protocols.openai_common import TopLogprobs
from pyllama.protocols.responses.items import messages_of, resolved
from pyllama.protocols.responses.reply import ResponsesExchange
from pyllama.protocols.responses.tools import Tools

_ADDS_TOOLS = ("additional_tools", "tool_search_output")
_SEND_ALL = 'this server stores no conversation, so send all of it as "input"'


class TextOptions(Options):
    format: Json | None = None


class ResponsesBody(ChatFields):
    REFUSED: ClassVar[Mapping[str, str]] = {
        **ChatFields.REFUSED,
        "previous_response_id": _SEND_ALL,
        "conversation": _SEND_ALL,
        "prompt": 'this server stores no prompt, so send its text as "instructions"',
        "background": "wait for the response, or stream it",
        "moderation": "nothing is moderated here",
        "image": "the model writes only text",
        "messages": 'send them as "input", or use /v1/chat/completions',
        "response_format": 'send it as "text": {"format": ...}',
    }

    input: str | Items[Json] = Field(default_factory=list[Json])
    instructions: str | None = None
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    store: bool = Field(True, description="Whether an item_reference may name its items later.")
    metadata: Json | None = None

    def chat_arguments(self, service: Service) -> dict[str, Any]:
        items = self._items()
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += messages_of(resolved(items, service.recent_items))
        if not messages:
            raise ValueError('"input" is empty; give a text or a list of items')
        tools = self._tools()
        return {
            "messages": messages,
            "tools": tools.for_chat or None,
            "tool_choice": tools.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _response_format(self.text.format),
            "drop_oldest": self.drop_oldest or self.truncation == "auto",
        }

    def translate(self, service: Service) -> Exchange:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top = self.top_logprobs if wants_logprobs else None
        request = self.request(service, self.chat(service), service.max_tokens, logprobs=top)
        echoed = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "truncation"}
        echo = self.model_dump(include={*echoed, "metadata", "top_logprobs"}) | {
            "text": {"format": self.text.format or {"type": "text"}},
            "reasoning": self.reasoning.model_dump(include={"effort", "summary"}),
            "max_output_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
        }
        return ResponsesExchange(service, request, self._tools().origins, echo, self.store)

    def _items(self) -> list[Json]:
        text_or_items = self.input
        if isinstance(text_or_items, str):
            return [{"role": "user", "content": text_or_items}]
        return text_or_items

    def _tools(self) -> Tools:
        """Those of the body, and those that an item adds in the course of the conversation."""
        lists = [item.get("tools") for item in self._items() if item.get("type") in _ADDS_TOOLS]
        added = [tool for tools in lists if isinstance(tools, list) for tool in tools]
        return Tools(self.tools, added)


class InputTokensBody(ResponsesBody, QueryBody):
    def answer(self, service: Service) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self.count_tokens(service)}


def _response_format(given: Json | None) -> Json | None:
    """A chat has the name and the schema one level further in."""
    if given and given.get("type") == "json_schema":
        inner = {key: value for key, value in given.items() if key != "type"}
        return {"type": "json_schema", "json_schema": inner}
    return given
