"""The tools of `/v1/responses`, as the plain functions that a chat template knows.

Besides functions there are two kinds that a client runs:

- A namespace groups tools. The model sees "goals__create", and the client gets a call of "create"
  with the namespace "goals".
- A custom tool takes free text. The model sees a function with one string, "input".
"""

from typing import NamedTuple

from pyllama.protocols.chat_fields import function_tool, refuse_kind
from pyllama.protocols.json_text import Json

CUSTOM_ARGUMENT = "input"


class Origin(NamedTuple):
    """What the client calls a function that the model was shown."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(name: object, namespace: object) -> object:
    return f"{namespace}__{name}" if namespace and name else name


class Tools:
    def __init__(self, given: list[Json]) -> None:
        self.for_chat: list[Json] = []
        """Built-in tools stay in it as they are, and `chat` leaves them out."""
        self.origins: dict[object, Origin] = {}
        for tool in given:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    # A template has no place for the group's description but in a tool's.
                    for index, member in enumerate(members):
                        self._add(member, namespace, None if index else tool.get("description"))
                case _:
                    self._add(tool, None, None)

    def choice(self, given: str | Json) -> str | Json:
        """A `tool_choice` in the form that `chat` takes."""
        match given:
            case str():
                return given
            case {"type": "allowed_tools", "tools": [*allowed]}:
                named = [self.choice(each) for each in allowed if _is_named(each)]
                inner = {"mode": given.get("mode", "auto"), "tools": named}
                return {"type": "allowed_tools", "allowed_tools": inner}
            case _ if _is_named(given):
                name = flat_name(given["name"], given.get("namespace"))
                return {"type": "function", "function": {"name": name}}
        refuse_kind('"tool_choice"', given, "choose a function, since no built-in tool is run here")

    def _add(self, tool: object, namespace: str | None, introduction: object) -> None:
        match tool:
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                assert isinstance(tool, dict)
                if introduction:
                    description = f"{introduction}\n{tool.get('description') or ''}"
                    tool = tool | {"description": description}
                is_custom, shown = kind == "custom", flat_name(name, namespace)
                parameters = _custom_parameters(tool) if is_custom else tool.get("parameters")
                self.for_chat.append(function_tool(shown, tool, parameters))
                self.origins[shown] = Origin(name, namespace, is_custom)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                self.for_chat.append({"type": kind})
            case _:
                example = '{"type": "function", "name": "f", "parameters": {...}}'
                refuse_kind('"tools"', tool, f"write a tool as {example}")


def _is_named(choice: object) -> bool:
    return (
        isinstance(choice, dict)
        and choice.get("type") in ("function", "custom")
        and isinstance(choice.get("name"), str)
    )


def _custom_parameters(tool: Json) -> Json:
    """A grammar for the text is shown to the model, and not enforced."""
    text = {"type": "string"}
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            text["description"] = f"Text that matches this {syntax} grammar:\n{definition}"
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
