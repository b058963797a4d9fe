"""Refuses the JSON schemas that llguidance would crash on, or enforce only in part."""

import decimal
import json
import math
from collections.abc import Iterator
from typing import Any, TypeGuard
from urllib.parse import unquote

from pyllama.errors import GrammarError

MAX_PROPERTIES = 1000  # of one object
MAX_REFERENCE_DEPTH = 1000  # llguidance follows references by recursion, on the C stack
MAX_DIGITS = 15  # it also holds every number as a double
MAX_INTEGER = 10**MAX_DIGITS - 1

Schema = dict[str, Any]

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINE_SCHEMAS = ("allOf", "anyOf", "oneOf")
_MAP_TO_SCHEMAS = ("properties", "patternProperties")
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_OTHERS = ("type", "enum", "const", "required", "pattern", "format", "$ref")
_ENFORCED = (*_HOLD_SCHEMAS, *_COMBINE_SCHEMAS, *_MAP_TO_SCHEMAS, *_NUMERIC, *_COUNTS, *_OTHERS)
_BY_LOOSE_SPELLING = {keyword.lower(): keyword for keyword in _ENFORCED}
# llguidance refuses these too, but only if the draft that `$schema` names has them.
_NOT_ENFORCED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_MISSING_FROM_DRAFTS = {
    "const": ("draft-04",),
    "prefixItems": ("draft-04", "draft-06", "draft-07", "2019-09"),
}


def enforceable(schema_json: str) -> Schema:
    """Parse a schema, and return one that llguidance can enforce and that allows no more."""
    try:
        root = json.loads(schema_json)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the JSON schema is not valid JSON: {error}") from None
    if isinstance(root, bool):
        root = {"allOf": [root]}
    if not isinstance(root, dict):
        raise GrammarError('a JSON schema must be an object, such as {"type": "string"}')
    parts = _reachable(root)
    drafts = " ".join({str(part["$schema"]) for part in parts.values() if "$schema" in part})
    for path, part in parts.items():
        _check_keywords(path, part, drafts)
        _check_properties(path, part)
        _draw_in_bound(part, "maximum", "exclusiveMaximum", 1)
        _draw_in_bound(part, "minimum", "exclusiveMinimum", -1)
        _check_numbers(path, part)
        _allow_cut_bounds(part)
    _check_references(parts)
    return root


def _refusal(path: str, problem: str) -> GrammarError:
    return GrammarError(f"the JSON schema cannot be enforced at {path}: {problem}")


def _reachable(root: Schema) -> dict[str, Schema]:
    """Every part of the schema that can apply, by its JSON pointer."""
    parts: dict[str, Schema] = {}
    todo: list[tuple[str, object]] = [("#", root)]
    while todo:
        path, part = todo.pop()
        if isinstance(part, dict) and path not in parts:
            parts[path] = part
            todo += ((f"{path}/{step}", child) for step, child in _children(part))
            if "$ref" in part:
                todo.append((part["$ref"], _resolve(root, path, part["$ref"])))
    return parts


def _children(part: Schema) -> Iterator[tuple[str, object]]:
    for keyword, value in part.items():
        if keyword in _MAP_TO_SCHEMAS and isinstance(value, dict):
            for name, child in value.items():
                yield f"{keyword}/{name.replace('~', '~0').replace('/', '~1')}", child
        elif keyword in _HOLD_SCHEMAS + _COMBINE_SCHEMAS and isinstance(value, list):
            yield from ((f"{keyword}/{index}", child) for index, child in enumerate(value))
        elif keyword in _HOLD_SCHEMAS:
            yield keyword, value


def _resolve(root: Schema, path: str, reference: object) -> object:
    way_out = 'put the schema that it means in "$defs", and refer to "#/$defs/NAME"'
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        raise _refusal(path, f"the $ref {reference!r} is not a path in this schema; {way_out}")
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise _refusal(path, f"the $ref {reference!r} leads nowhere; {way_out}") from None
        _check_base(reference, target)
    return target


def _check_base(path: str, part: object) -> None:
    """An inner identifier would make references mean other parts than those we checked."""
    for keyword in ("$id", "id"):
        base = part.get(keyword) if isinstance(part, dict) else None
        if isinstance(base, str) and not base.startswith("#"):
            raise _refusal(path, f"an inner {keyword!r} changes what $ref means; remove it")


def _check_keywords(path: str, part: Schema, drafts: str) -> None:
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    for keyword in part:
        if keyword in _NOT_ENFORCED:
            way_out = "remove it, and check the result for it afterwards"
            raise _refusal(path, f"{keyword!r} is not supported; {way_out}")
        if any(draft in drafts for draft in _MISSING_FROM_DRAFTS.get(keyword, ())):
            raise _refusal(path, f'the draft in "$schema" has no {keyword!r}; remove "$schema"')
        meant = _BY_LOOSE_SPELLING.get(keyword.lower().replace("_", ""), keyword)
        if meant != keyword:
            raise _refusal(path, f"{keyword!r} is no keyword; write {meant!r}")


def _check_properties(path: str, part: Schema) -> None:
    required = _as_list(part.get("required"))
    if max(len(required), len(_as_dict(part.get("properties")))) > MAX_PROPERTIES:
        problem = f"an object has more than the limit of {MAX_PROPERTIES} properties"
        raise _refusal(path, f"{problem}; group them in inner objects")
    least = part.get("minProperties")
    if isinstance(least, int | float) and least > max(1, len(required)):
        problem = "'minProperties' could be met by writing one name twice"
        raise _refusal(path, f"{problem}; list the names in 'required'")


def _draw_in_bound(part: Schema, inclusive: str, exclusive: str, sign: int) -> None:
    """Move a bound to where rounding to a double cannot cross it, as 0.99999999999999999 does 1."""
    # Emin makes the step from 0 be 1e-21, which llguidance still reads exactly.
    digits = decimal.Context(prec=MAX_DIGITS, Emin=-7, rounding=decimal.ROUND_FLOOR)
    if part.get(exclusive) is True and inclusive in part:  # as draft 4 writes it
        part[exclusive] = part.pop(inclusive)
    edges = []
    for keyword, inward in ((inclusive, digits.plus), (exclusive, digits.next_minus)):
        edge = part.get(keyword)
        if _is_number(edge) and sign * edge >= -MAX_INTEGER:
            edge = min(sign * part.pop(keyword), MAX_INTEGER)
            edges.append(float(inward(decimal.Decimal(repr(edge)))))
    if edges:
        part.setdefault(inclusive, sign * min(edges))


def _allow_cut_bounds(part: Schema) -> None:
    """Under a maximum of 99.99 llguidance allows 99.90 but not 99.9, so list such numbers."""
    if part.get("type") != "number" or "anyOf" in part:
        return
    bounds = {key: part[key] for key in ("minimum", "maximum") if _is_number(part.get(key))}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    cuts = {math.trunc(edge * 10**n) / 10**n for edge in bounds.values() for n in range(1, 7)}
    if inside := sorted(cut for cut in cuts if low < cut < high and _is_exact(cut)):
        part["anyOf"] = [{key: part.pop(key) for key in bounds}, {"enum": inside}]


def _check_numbers(path: str, part: Schema) -> None:
    values = [part.get(keyword) for keyword in (*_NUMERIC, "const", "enum")]
    while values:
        value = values.pop()
        values += [*_as_list(value), *_as_dict(value).values()]
        if _is_number(value) and not _is_exact(value):
            problem = f"{value} is past the limit of {MAX_DIGITS} digits"
            raise _refusal(path, f"{problem}; round it, or use a string")
    if _is_number(part.get("multipleOf")) and part["multipleOf"] <= 0:
        raise _refusal(path, "'multipleOf' must be above 0")


def _is_exact(number: float) -> bool:
    return abs(number) <= MAX_INTEGER and float(f"{number:.{MAX_DIGITS}g}") == number


def _check_references(parts: dict[str, Schema]) -> None:
    # A chain follows no reference twice, and descends to each by no more than its path.
    depths: dict[str, int] = {}
    for path, part in parts.items():
        if "$ref" in part:
            depths[part["$ref"]] = max(depths.get(part["$ref"], 0), path.count("/") // 2 + 1)
    if not depths:
        return
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        problem = f"its references could nest deeper than the limit of {MAX_REFERENCE_DEPTH}"
        raise _refusal("#", f"{problem}; use fewer definitions")
    for path, part in parts.items():
        if path != "#":
            _check_base(path, part)

    endless = dict.fromkeys(reversed(parts))
    while ending := [path for path in endless if _can_end(path, parts[path], endless)]:
        for path in ending:
            del endless[path]
    if traps := depths.keys() & endless.keys():
        problem = "every value of it must hold another, without end"
        raise _refusal(min(traps), f"{problem}; make the inner one optional, or let it be null")


def _can_end(path: str, part: Schema, endless: dict[str, None]) -> bool:
    """Whether the part has a value that needs none of the endless parts."""
    steps = [step for step, _ in _children(part)]
    needed = [step for step in steps if step.startswith("allOf/")]
    if part.get("type") in ("object", ["object"]):
        needed += (f"properties/{name}" for name in _as_list(part.get("required")))
    if part.get("type") in ("array", ["array"]) and _is_number(least := part.get("minItems")):
        first = [step for step in steps if step.startswith(("prefixItems/", "items/"))]
        needed += [step for index, step in enumerate([*first, "items"]) if index < least]
    options = [[step] for step in needed]
    options += ([step for step in steps if step.startswith(kind)] for kind in ("anyOf", "oneOf"))
    return part.get("$ref") not in endless and all(
        any(f"{path}/{step}" not in endless for step in option) for option in options if option
    )


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_dict(value: object) -> Schema:
    return value if isinstance(value, dict) else {}
