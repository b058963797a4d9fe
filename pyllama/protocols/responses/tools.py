"""The tools of `/v1/responses`, as the plain functions that a chat template knows.

Besides functions there are two kinds that a client runs:

- A namespace groups tools. The model sees "goals__create", and the client gets a call of "create"
  with the namespace "goals".
- A custom tool takes free text. The model sees a function with one string, "input".
"""

from collections.abc import Container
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
    def __init__(self, listed: list[Json], added: list[Json]) -> None:
        """A tool that is `added` in the course of a conversation may have been there already."""
        self.for_chat: list[Json] = []
        """Built-in tools stay in it as they are, and `chat` leaves them out."""
        self.origins: dict[object, Origin] = {}
        for index, tool in enumerate([*listed, *added]):
            may_repeat = index >= len(listed)
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    # A template has no place for the group's description but in a tool's.
                    introduction = tool.get("description")
                    for member in members:
                        self._add(member, may_repeat, namespace, introduction)
                        introduction = None
                case _:
                    self._add(tool, may_repeat)

    def choice(self, given: str | Json) -> str | Json:
        """A `tool_choice` in the form that `chat` takes."""
        match given:
            case str():
                return given
            case {"type": "allowed_tools", "tools": [*allowed]}:
                named = [self.choice(each) for each in allowed if _is_named(each)]
                groups = [each.get("name") for each in allowed if _is_named(each, ["namespace"])]
                members = (name for name, its in self.origins.items() if its.namespace in groups)
                named += [{"type": "function", "function": {"name": name}} for name in members]
                inner = {"mode": given.get("mode", "auto"), "tools": named}
                return {"type": "allowed_tools", "allowed_tools": inner}
            case _ if _is_named(given):
                name = flat_name(given["name"], given.get("namespace"))
                return {"type": "function", "function": {"name": name}}
        refuse_kind('"tool_choice"', given, "choose a function, since no built-in tool is run here")

    def _add(
        self,
        tool: object,
        may_repeat: bool,
        namespace: str | None = None,
        introduction: object = None,
    ) -> None:
        match tool:
            case {"type": "function", "function": dict(inner)}:  # as in a chat
                self._add({"type": "function"} | inner, may_repeat, namespace, introduction)
            case {"name": name} if may_repeat and str(flat_name(name, namespace)) in self.origins:
                pass
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                assert isinstance(tool, dict)
                if introduction:
                    description = f"{introduction}\n{tool.get('description') or ''}"
                    tool = tool | {"description": description}
                is_custom, shown = kind == "custom", flat_name(name, namespace)
                if is_custom:
                    tool = tool | {"parameters": _custom_parameters(tool)}
                self.for_chat.append(function_tool(shown, tool, "parameters"))
                self.origins[shown] = Origin(name, namespace, is_custom)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                self.for_chat.append({"type": kind})
            case _:
                example = '{"type": "function", "name": "f", "parameters": {...}}'
                refuse_kind('"tools"', tool, f"write a tool as {example}")


def _is_named(choice: object, kinds: Container[str] = ("function", "custom")) -> bool:
    return (
        isinstance(choice, dict)
        and choice.get("type") in kinds
        and isinstance(choice.get("name"), str)
    )


def _custom_parameters(tool: Json) -> Json:
    """A grammar for the text is shown to the model, and not enforced."""
    text = {"type": "string"}
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            text["description"] = f"Text that matches this {syntax} grammar:\n{definition}"
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
