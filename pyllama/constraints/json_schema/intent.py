"""Deals with the JSON schemas that, by the standard, ask for less than their authors meant.

JSON Schema ignores what it does not know, so a slip gives no error, only a looser constraint:

    {"name": "person", "schema": {...}}     allows anything; `unwrapped` takes the inner schema
    {"properties": {"age": ...}}            allows any string; `infer_types` adds "type": "object"
    {"type": "string", "max_length": 3}     allows any length; `check_unknown_keys` refuses it

Where the meaning is clear the schema is mended. Where it is not, `Sampling` refuses the schema,
and a chat follows the standard.
"""

import difflib
from collections.abc import Iterator

from pyllama._support.no_effect import warn_no_effect
from pyllama.constraints.json_schema.formats import NO_PATTERN
from pyllama.constraints.json_schema.parts import (
    COMBINE_SCHEMAS,
    CONDITIONS,
    ENFORCED,
    NUMERIC,
    Schema,
    as_dict,
    as_list,
    children,
    reachable,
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
_KEYWORDS = {*ENFORCED, *CONDITIONS, "uniqueItems", "additionalItems"}
_PYTHON_TYPE_NAMES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean"},
    **{"list": "array", "tuple": "array", "dict": "object", "none": "null"},
}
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


def meant_type(name: object) -> str | None:
    """The JSON type that a name such as "STRING" or "int" stands for, if any."""
    if not isinstance(name, str):
        return None
    return name.lower() if name.lower() in TYPES else _PYTHON_TYPE_NAMES.get(name.lower())


def with_fields_as_properties(root: Schema) -> Schema:
    """Mend a root such as {"city": {"type": "string"}}, which lacks the `properties` around it."""
    if root.keys() & _KEYWORDS - {"type", "required"} or root.get("type", "object") != "object":
        return root
    fields = {
        key: value
        for key, value in root.items()
        if (_is_unknown(key) and (meant_type(value) or _describes_a_value(value)))
        or (key in (*_LABELS, "id") and isinstance(value, dict))
    }
    return root | {"properties": fields} if fields else root


def infer_types(root: Schema) -> None:
    """In place, give a part with no `type` the one that its keywords are about.

    A part that is combined with others is left alone, as they may allow more types on purpose, and
    so is the target of a `$ref`.
    """
    is_target = any(part.get("$ref") == "#" for part in reachable(root).values())
    todo = [] if is_target else [root]
    while todo:
        part = todo.pop()
        if part.keys() & _SETS_TYPE <= {"type"}:
            kinds = {_TYPE_OF[keyword] for keyword in part if keyword in _TYPE_OF}
            if len(kinds) == 1:
                part.setdefault("type", kinds.pop())
            todo += (child for _, child in children(part) if isinstance(child, dict))


def check_unknown_keys(originals: dict[str, Schema]) -> None:
    """Refuse the unknown keys that were plainly meant to constrain."""
    seen: set[str] = set()
    for path, unknown in _unknown_keys(originals).items():
        _check_not_vacuous(path, originals[path], unknown)
        for key in unknown:
            if key not in seen:
                _check_spelling(path, key, thoroughly=len(seen) < _MAX_KEYS_SPELLCHECKED)
                seen.add(key)


def check_is_a_schema(root: Schema) -> None:
    """Refuse a dict that has no keyword at all, such as an example of the answer that is wanted."""
    if root and all(_is_unknown(key) or key in _LABELS for key in root):
        _check_not_vacuous("#", root, list(filter(_is_unknown, root)))


def warn_of_ignored_keys(originals: dict[str, Schema]) -> None:
    ignored: dict[str, str] = {}
    for path, unknown in _unknown_keys(originals).items():
        part = originals[path]
        for key in (*unknown, *inapplicable_keywords(part)):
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


def _unknown_keys(originals: dict[str, Schema]) -> dict[str, list[str]]:
    """The keys of each part that JSON Schema does not define."""
    # A key that a `$ref` passes through, such as OpenAPI's "components", holds definitions.
    steps = {step for part in originals.values() for step in str(part.get("$ref", "")).split("/")}
    return {
        path: [key for key in part if _is_unknown(key) and key not in steps]
        for path, part in originals.items()
    }


def _is_unknown(key: str) -> bool:
    return key not in _KEYWORDS and key not in _ANNOTATIONS and not key.startswith(("$", "x-"))


def _check_not_vacuous(path: str, part: Schema, unknown: list[str]) -> None:
    """Refuse fields with no `properties` around them, and a root that has only definitions."""
    keywords = part.keys() & {*_KEYWORDS, "$dynamicRef", "$recursiveRef"}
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


def inapplicable_keywords(part: Schema) -> Iterator[str]:
    """The real keywords that have no effect in this part, such as `maxLength` on an array."""
    types = as_list(part.get("type")) or [part.get("type")]
    if all(kind in _TYPE_NAMES for kind in types):
        kinds = {"number" if kind == "integer" else kind for kind in types}
        # A "required" that is a boolean is about the object around the part.
        own = [key for key in part if key != "required" or not isinstance(part[key], bool)]
        yield from (key for key in own if key in _TYPE_OF and _TYPE_OF[key] not in kinds)
    if "additionalItems" in part and not isinstance(
        part.get("items", part.get("prefixItems")), list
    ):
        yield "additionalItems"
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if part.get(exclusive) is True and bound not in part:
            yield exclusive
