"""Deals with the JSON schemas that, by the standard, ask for less than their authors meant.

JSON Schema ignores what it does not know, so a slip gives no error, only a looser constraint:

    {"name": "person", "schema": {...}}     allows anything; `unwrapped` takes the inner schema
    {"properties": {"age": ...}}            allows any string; `spell_out` adds "type": "object"
    {"type": "string", "max_length": 3}     allows any length; `check_ignored_keys` refuses it

Where the meaning is clear the schema is mended, and where it is not the schema is refused.
"""

import difflib
from collections.abc import Iterator

from pyllama._support.no_effect import warn_no_effect
from pyllama.constraints.json_schema.formats import NO_PATTERN
from pyllama.constraints.json_schema.parts import (
    COMBINE_SCHEMAS,
    ENFORCED,
    NUMERIC,
    Schema,
    as_dict,
    as_list,
    children,
    refusal,
)
from pyllama.constraints.json_schema.values import TYPES

_WRAPPED_IN = (
    *("response_format", "json_schema", "schema"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "custom")
_TYPE_NAMES = tuple(TYPES)  # unlike a set, a tuple can be searched for a list or a dict
_KEYWORDS_OF = {
    "object": (
        *("properties", "patternProperties", "additionalProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": NUMERIC,
}
_TYPE_OF = {keyword: kind for kind, keywords in _KEYWORDS_OF.items() for keyword in keywords}
_SETS_TYPE = {"type", "enum", "const", "$ref", *COMBINE_SCHEMAS}
_LABELS = ("title", "description")
_ANNOTATIONS = {
    *_LABELS,
    *("id", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("definitions", "discriminator", "contentEncoding", "contentMediaType", "contentSchema"),
}
_BY_LOOSE_SPELLING = {keyword.lower(): keyword for keyword in ENFORCED}
_MAX_KEYS_SHOWN = 5
_MAX_KEYS_SPELLCHECKED = 200  # the search for a near miss is slow


def unwrapped(value: object) -> object:
    """The schema inside a response format or a tool definition. Anything else is unchanged."""
    while isinstance(value, dict) and value.get("type") in _WRAPPER_TYPES:
        if any(key in ENFORCED and key != "type" for key in value):
            break
        held = [key for key, inner in value.items() if isinstance(inner, dict)]
        wrapped = [key for key in held if key in _WRAPPED_IN]
        # A wrapper's "name" is text. If it is an object, these keys are more likely fields.
        if len(wrapped) == 1 and "name" not in held and (len(held) == 1 or "name" in value):
            value = value[wrapped[0]]
        elif value.get("type") and (named := [key for key in _WRAPPED_IN if value.get(key)]):
            keys = " and ".join(map(repr, named))
            raise refusal("#", f"look at {keys}: there must be one schema, given as an object")
        elif value.get("type") == "json_object":
            return value | {"type": "object"}
        else:
            break
    return value


def spell_out(parts: dict[str, Schema]) -> None:
    """Rewrite, in place, the keywords whose meaning is clear but which would be ignored."""
    for part in parts.values():
        if "prefixItems" in part and "additionalItems" in part and "items" not in part:
            part["items"] = part.pop("additionalItems")
        # Draft 3 marks each required property, in place of listing them.
        marked = [
            name
            for name, inner in as_dict(part.get("properties")).items()
            if isinstance(as_dict(inner).get("required"), bool) and inner.pop("required")
        ]
        if marked and isinstance(listed := part.get("required", []), list):
            part["required"] = list(dict.fromkeys([*map(str, listed), *marked]))

    # Infer a missing type from the keywords. A part that is combined with others is left alone, as
    # they may allow more types on purpose, and so is the target of a `$ref`.
    targets = {id(parts.get(part["$ref"])) for part in parts.values() if "$ref" in part}
    todo = [parts["#"]]
    while todo:
        part = todo.pop()
        if id(part) not in targets and part.keys() & _SETS_TYPE <= {"type"}:
            kinds = {_TYPE_OF[keyword] for keyword in part if keyword in _TYPE_OF}
            if len(kinds) == 1:
                part.setdefault("type", kinds.pop())
            todo += (child for _, child in children(part) if isinstance(child, dict))


def check_ignored_keys(parts: dict[str, Schema]) -> None:
    """Refuse the unknown keys that were plainly meant to constrain, and warn of the others."""
    # A key that a `$ref` passes through, such as OpenAPI's "components", holds definitions.
    in_references = {step for part in parts.values() for step in part.get("$ref", "").split("/")}
    ignored: dict[str, str] = {}
    for path, part in parts.items():
        unknown = [key for key in part if _is_unknown(key) and key not in in_references]
        _check_not_vacuous(path, part, unknown)
        for key in unknown:
            if key not in ignored:
                _check_spelling(path, key, thoroughly=len(ignored) < _MAX_KEYS_SPELLCHECKED)
                ignored[key] = path
        for key in _inapplicable(part):
            ignored.setdefault(key, path)
        if part.get("format") in NO_PATTERN:
            warn_no_effect(f"the format {part['format']!r}", "because no pattern can enforce it")
    if ignored:
        shown = list(ignored.items())[:_MAX_KEYS_SHOWN]
        places = [f"{key!r:.60} at {path:.200}" for key, path in shown]
        warn_no_effect(
            f"in json_schema, {' and '.join(places)}",
            "because JSON Schema has no such keyword, or none for that type",
        )


def _is_unknown(key: str) -> bool:
    return key not in ENFORCED and key not in _ANNOTATIONS and not key.startswith(("$", "x-"))


def _check_not_vacuous(path: str, part: Schema, unknown: list[str]) -> None:
    """Refuse fields with no `properties` around them, and a root that has only definitions."""
    keywords = part.keys() & ENFORCED
    if keywords - {"required"} <= {"type"} and part.get("type", "object") == "object":
        fields = [key for key in (*unknown, *_LABELS) if _describes_a_value(part.get(key))]
        if path == "#" and not keywords:
            fields += unknown
        else:  # "title": "string" may be a real title, so only a schema there is suspect
            fields = [key for key in fields if key in unknown or not isinstance(part[key], str)]
        if fields:
            _check_spelling(path, fields[0], thoroughly=True)
            example = f'{{"type": "object", "properties": {{"{fields[0]:.60}": {{"type": ...}}}}}}'
            raise refusal(path, f"{fields[0]!r:.60} is no keyword; for a field, write {example}")
    if path == "#" and not keywords and part.keys() & {"$defs", "definitions"}:
        raise refusal(path, 'it has only definitions; choose one, as in "$ref": "#/$defs/NAME"')


def _describes_a_value(value: object) -> bool:
    """Whether it looks like what a field would have: the name of a type, or a schema."""
    return value in _TYPE_NAMES or not as_dict(value).keys().isdisjoint(ENFORCED)


def _check_spelling(path: str, key: str, thoroughly: bool) -> None:
    """Refuse a keyword in another case or with underscores and, if `thoroughly`, a near miss."""
    loose = key[:60].lower().replace("_", "")
    if thoroughly:
        loose = next(iter(difflib.get_close_matches(loose, _BY_LOOSE_SPELLING, 1, 0.85)), loose)
    if meant := _BY_LOOSE_SPELLING.get(loose):
        raise refusal(path, f"{key!r} is no keyword; write {meant!r}")


def _inapplicable(part: Schema) -> Iterator[str]:
    """The real keywords that have no effect in this part, such as `maxLength` on an array."""
    types = as_list(part.get("type")) or [part.get("type")]
    if all(kind in _TYPE_NAMES for kind in types):
        kinds = {"number" if kind == "integer" else kind for kind in types}
        yield from (key for key in part if key in _TYPE_OF and _TYPE_OF[key] not in kinds)
    if "additionalItems" in part and not isinstance(part.get("items"), list):
        yield "additionalItems"
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if part.get(exclusive) is True and bound not in part:
            yield exclusive
