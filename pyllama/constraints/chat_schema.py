"""What a chat makes of the schema of a tool or of an answer.

Someone who runs an agent cannot edit its schemas, so a chat takes any that is within the limits of
size. The grammar enforces what it can, and the finished value is checked against the whole. Only a
schema that is marked `strict` is refused for what the grammar leaves out.
"""

import contextlib
import json
from typing import NamedTuple

from pyllama._support.logs import logger
from pyllama.constraints.json_schema.closing import close_objects, close_parameters
from pyllama.constraints.json_schema.conflicts import drop_conflicting_formats
from pyllama.constraints.json_schema.intent import check_is_a_schema, with_fields_as_properties
from pyllama.constraints.json_schema.parts import Gap, Schema, reachable, refusal
from pyllama.constraints.json_schema.reading import loaded, read
from pyllama.constraints.json_schema.validation import prepare_check
from pyllama.constraints.json_schema.values import Resolver
from pyllama.constraints.unordered_json import check_satisfiable, unordered_json
from pyllama.errors import GrammarError

# SDKs mark every schema as strict, and ordinary types bring these: a set, a dict, a union. So they
# are left to the check at the end even then.
_CHECKED_EVEN_IF_STRICT = {
    *("uniqueItems", "propertyNames", "patternProperties", "minProperties", "maxProperties"),
    *("oneOf", "not", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
# Closing an object changes which branches a value fits, and which of its keys count as evaluated.
_CHANGED_BY_CLOSING = ("oneOf", "unevaluatedProperties")
_NOT_AN_OBJECT = (
    """a tool's parameters must be an object; write {"type": "object", "properties": {...}}"""
)

_log = logger.getChild("chat")


class ChatSchema(NamedTuple):
    checked: str
    """The JSON schema, as text, that a finished value must fit."""
    closed: str
    """The one that the grammar is made from. Its objects have only the keys that they list."""
    gaps: tuple[Gap, ...]
    """The rules that only the check enforces."""


def chat_schema(schema_json: str, *, is_tool: bool, strict: bool) -> ChatSchema:
    """Prepare a schema's grammar and its check, so that later uses of either find them cached."""
    given = with_fields_as_properties(loaded(schema_json))
    root, faults, _ = read(json.dumps(given, ensure_ascii=False))
    if is_tool and not _may_be_object(root):
        root = {"additionalProperties": True}
        faults.append(Gap("#", "type", _NOT_AN_OBJECT))
    if is_tool:
        root["type"] = "object"
    if strict:
        _refuse_any(faults)
        check_is_a_schema(given)
    elif faults:
        _log.info("part of a schema is ignored, since %s", faults[0].refusal())
    with contextlib.suppress(GrammarError):  # past its limit, the remaining formats stay
        drop_conflicting_formats(root)

    as_given = json.dumps(root, ensure_ascii=False)
    parts = reachable(root, with_conditions=True).values()
    is_changed_by_closing = any(key in part for part in parts for key in _CHANGED_BY_CLOSING)
    with contextlib.suppress(GrammarError):  # past its limit, the remaining objects stay open
        (close_parameters if is_tool else close_objects)(root)
    closed = json.dumps(root, ensure_ascii=False)
    checked = as_given if is_changed_by_closing else closed

    # These are spelled as the grammar's own calls are, which then find them in the cache.
    gaps = (
        unordered_json(closed) if is_tool else unordered_json(closed, required_in_order=True)
    ).gaps
    if strict:
        _refuse_any([gap for gap in gaps if gap.keyword not in _CHECKED_EVEN_IF_STRICT])
    if gaps and not is_tool:  # other tools may still be called, but there is no other answer
        check_satisfiable(closed)
    prepare_check(checked)
    return ChatSchema(checked, closed, gaps)


def _may_be_object(root: Schema) -> bool:
    with contextlib.suppress(GrammarError):
        return "object" in Resolver(root).types_of(root)
    return True


def _refuse_any(gaps: list[Gap]) -> None:
    if gaps:
        problem = gaps[0].problem.rstrip(".")
        raise refusal(gaps[0].path, f'{problem}. It is refused only because "strict" is true')
