"""The members of an argument that is a plain list or object."""

import json
import re

from pyllama.constraints.json_schema.arguments import Argument, arguments_of
from pyllama.constraints.json_schema.parts import ENFORCED, as_dict, resolve

_BARE_KEY = re.compile(r"[\w.$-]+")
_OF_A_PLAIN_OBJECT = {"properties", "required", "additionalProperties"}


def members_of(argument: Argument) -> tuple[str, list[Argument]]:
    """Its type, and an object's properties or a list's item. `ValueError` if it has more rules."""
    part = root = json.loads(argument.schema)
    if part.keys() & ENFORCED == {"anyOf"}:
        options = [each for each in part["anyOf"] if each != {"type": "null"}]
        part = as_dict(options[0]) if len(options) == 1 else part
    if part.keys() & ENFORCED == {"$ref"}:
        part = as_dict(resolve(root, "#", part["$ref"]))
    rules, kinds = (part.keys() & ENFORCED) - {"type"}, argument.types - {"null"}
    definitions = {"$defs": root.get("$defs", {})}
    if kinds == {"array"} and rules == {"items"}:
        holder = {"properties": {"item": part["items"]}, "required": ["item"]}
        return "array", arguments_of(json.dumps(holder | definitions))
    is_listed = part.get("properties") and part.get("additionalProperties", False) is False
    if kinds == {"object"} and is_listed and rules <= _OF_A_PLAIN_OBJECT:
        members = arguments_of(json.dumps(part | definitions))
        if all(_BARE_KEY.fullmatch(each.name or "") for each in members):
            return "object", members
    raise ValueError("not a plain list or object")
