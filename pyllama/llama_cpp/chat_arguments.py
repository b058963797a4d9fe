"""The messages, tools and `response_format` of a chat, in the forms that pyllama takes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pyllama import Image
from pyllama.llama_cpp.sampling import Arguments

_FETCH_SECONDS = 60
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("ai", "bot", "gpt", "model"), "assistant"),
    **dict.fromkeys(("ipython", "observation"), "tool"),
    "human": "user",
}


class Asked(NamedTuple):
    """What a chat asks of its reply, as the options of `Engine.chat`.

    For a call of one named tool, llama-cpp-python has the model write only the arguments. That is
    a `response_format` with the tool's schema, and programs have set their `max_tokens` for it.
    """

    tools: list[Any]
    tool_choice: Any
    response_format: Any
    named_tool: str | None = None

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        tools, choice = list(arguments["tools"] or ()), arguments["tool_choice"] or "auto"
        if arguments["functions"] is not None:
            tools = [{"type": "function", "function": each} for each in arguments["functions"]]
        match arguments["function_call"] or choice:
            case "auto" | "none" | "required" as mode:
                return cls(tools, mode, _answer_format(arguments["response_format"]))
            case True | "any":  # LangChain passes these on, and a tool's bare name too
                return cls(tools, "required", None)
            case str(name) | {"name": str(name)} | {"function": {"name": str(name)}}:
                schema = _function(tools, name).get("parameters") or {"properties": {}}
                return cls(tools, "none", _held_to({"type": "object", **schema}), name)
            case other:
                return cls(tools, other, _answer_format(arguments["response_format"]))

    @property
    def is_constrained(self) -> bool:
        return self.response_format is not None or self.tool_choice not in ("auto", "none")

    @property
    def is_only_a_schema(self) -> bool:
        """Whether the reply must be a schema's JSON, and can be no call in the model's own form."""
        may_call = self.tools and self.tool_choice != "none"
        return not may_call and self.response_format not in (None, {"type": "json_object"})

    def with_named_tool_described(self, messages: list[Any]) -> list[Any]:
        """The descriptions of a tool and of its parameters often hold a program's instructions."""
        function = json.dumps(_function(self.tools, self.named_tool), ensure_ascii=False)
        text = f"Answer with the arguments for this function, as a JSON object:\n{function}"
        match messages:
            case [{"role": "system", "content": str(own)} as first, *rest]:
                return [{**first, "content": f"{own}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *messages]


def _function(tools: list[Any], name: str | None) -> Any:
    for tool in tools:
        match tool:
            case {"function": {"name": found}} if found == name:
                return tool["function"]
    raise ValueError(f"Tool choice {name!r} not found in tools.")


def _held_to(schema: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _answer_format(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object", "schema": schema} if schema:
            return _held_to(schema)
        case {"type": "json_object"}:
            return {"type": "json_object"}
    return response_format or None


def usual_message(message: Any, fetches_pictures: bool) -> Any:
    """llama-cpp-python gives its templates any role, and its handlers fetch a picture's URL."""
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        return message
    usual = {**message, "role": _ROLES.get(role.lower(), "user")}
    if role.lower() not in _ROLES:  # it is taken for the name of a participant
        usual.setdefault("name", role)
    if fetches_pictures and isinstance(usual.get("content"), list):
        usual["content"] = list(map(_fetched, usual["content"]))
    return usual


def _fetched(part: Any) -> Any:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} if re.match("(https?|file):", url):
            from urllib.request import urlopen  # it is slow to import

            with urlopen(url, timeout=_FETCH_SECONDS) as response:
                return Image(response.read())
    return part
