"""Refuses the JSON schemas that llguidance would crash on, or enforce only in part."""

import decimal
import json
import math
from collections import defaultdict
from collections.abc import Container

from pyllama.constraints.json_schema.cost import check_cost
from pyllama.constraints.json_schema.formats import write_as_patterns
from pyllama.constraints.json_schema.intent import check_ignored_keys, spell_out, unwrapped
from pyllama.constraints.json_schema.parts import (
    CONDITIONS,
    NUMERIC,
    Schema,
    as_dict,
    as_list,
    check_base,
    children,
    escaped,
    is_number,
    reachable,
    refusal,
)
from pyllama.constraints.json_schema.rewrites import rewrite
from pyllama.errors import GrammarError

MAX_LENGTH = 2_000_000
MAX_PROPERTIES = 1000  # of one object
MAX_REFERENCE_DEPTH = 1000  # llguidance follows references by recursion, on the C stack
MAX_DIGITS = 15  # it also holds every number as a double
MAX_INTEGER = 10**MAX_DIGITS - 1

# llguidance refuses these too, but only if the draft that `$schema` names has them.
_NOT_SUPPORTED = {
    *("contains", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_WHY_LEFT_OVER = {
    **dict.fromkeys(CONDITIONS, "is not supported while text is generated"),
    "uniqueItems": "is enforced only on a short list of values",
    "propertyNames": "is enforced only as a list of names, one pattern or a length",
    "minProperties": "could be met by writing one name twice",
}
_MISSING_FROM_DRAFTS = {
    "const": ("draft-04",),
    "prefixItems": ("draft-04", "draft-06", "draft-07", "2019-09"),
}


def parsed(schema_json: str) -> Schema:
    """The schema in this text, out of any wrapper and with what it plainly means spelt out."""
    if len(schema_json) > MAX_LENGTH:
        problem = f"its {len(schema_json):,} characters are past the limit of {MAX_LENGTH:,}"
        raise refusal("#", f"{problem}; remove descriptions and unused definitions")
    try:
        root = unwrapped(json.loads(schema_json))
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the JSON schema is not valid JSON: {error}") from None
    if isinstance(root, bool):
        root = {"allOf": [root]}
    if not isinstance(root, dict):
        raise GrammarError('a JSON schema must be an object, such as {"type": "string"}')
    spell_out(reachable(root))
    return root


def enforceable(schema_json: str, *, checked_later: bool = False) -> Schema:
    """Parse a schema, and return one that llguidance can enforce and that allows no more.

    With `checked_later` it may allow more, where `leftovers.check_fits` would tell.
    """
    root = parsed(schema_json)
    rewrite(root, reachable(root))
    parts = reachable(root)
    drafts = " ".join({str(part["$schema"]) for part in parts.values() if "$schema" in part})
    missing = {key for key, old in _MISSING_FROM_DRAFTS.items() if any(d in drafts for d in old)}
    for path, part in parts.items():
        check_keywords(path, part, missing)
        _check_properties(path, part)
        _drop_leftovers(path, part, checked_later)
    parts = reachable(root)
    _check_references(parts)
    check_cost(parts)
    check_ignored_keys(parts)
    for path, part in parts.items():
        _draw_in_bound(part, "maximum", "exclusiveMaximum", 1)
        _draw_in_bound(part, "minimum", "exclusiveMinimum", -1)
        _check_numbers(path, part)
        _allow_cut_bounds(part)
        write_as_patterns(part)
    return root


def _leftover_keywords(part: Schema) -> list[str]:
    """Those of a rewritten part that only a finished value can be checked for."""
    keywords: list[str] = [
        keyword for keyword in (*CONDITIONS, "uniqueItems", "propertyNames") if keyword in part
    ]
    least = part.get("minProperties")
    if is_number(least) and least > max(1, len(as_list(part.get("required")))):
        keywords.append("minProperties")
    return keywords


def _drop_leftovers(path: str, part: Schema, checked_later: bool) -> None:
    for keyword in _leftover_keywords(part):
        if not checked_later:
            way_out = "remove it, or give the schema to chat() as response_format, which checks it"
            raise refusal(path, f"{keyword!r} {_WHY_LEFT_OVER[keyword]}; {way_out} at the end")
        # Where the keys are free, llguidance still counts them.
        if keyword != "minProperties" or "properties" in part or "allOf" in part:
            del part[keyword]


def check_keywords(path: str, part: Schema, missing: Container[str] = ()) -> None:
    for keyword in part:
        if keyword in _NOT_SUPPORTED:
            way_out = "remove it, and check the result for it afterwards"
            raise refusal(path, f"{keyword!r} is not supported; {way_out}")
        if keyword in missing:
            raise refusal(path, f'the draft in "$schema" has no {keyword!r}; remove "$schema"')


def _check_properties(path: str, part: Schema) -> None:
    required = as_list(part.get("required"))
    if max(len(required), len(as_dict(part.get("properties")))) > MAX_PROPERTIES:
        problem = f"an object has more than the limit of {MAX_PROPERTIES} properties"
        raise refusal(path, f"{problem}; group them in inner objects")


def _draw_in_bound(part: Schema, inclusive: str, exclusive: str, sign: int) -> None:
    """Move a bound to where rounding to a double cannot cross it, as 0.99999999999999999 does 1."""
    # Emin makes the step from 0 be 1e-21, which llguidance still reads exactly.
    digits = decimal.Context(prec=MAX_DIGITS, Emin=-7, rounding=decimal.ROUND_FLOOR)
    if part.get(exclusive) is True and inclusive in part:  # as draft 4 writes it
        part[exclusive] = part.pop(inclusive)
    edges = []
    for keyword, inward in ((inclusive, digits.plus), (exclusive, digits.next_minus)):
        edge = part.get(keyword)
        if is_number(edge) and sign * edge >= -MAX_INTEGER:
            edge = min(sign * part.pop(keyword), MAX_INTEGER)
            edges.append(float(inward(decimal.Decimal(repr(edge)))))
    if edges:
        part.setdefault(inclusive, sign * min(edges))


def _allow_cut_bounds(part: Schema) -> None:
    """Under a maximum of 99.99 llguidance allows 99.90 but not 99.9, so list such numbers."""
    if part.get("type") != "number" or "anyOf" in part:
        return
    bounds = {key: part[key] for key in ("minimum", "maximum") if is_number(part.get(key))}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    cuts = {math.trunc(edge * 10**n) / 10**n for edge in bounds.values() for n in range(1, 7)}
    if inside := sorted(cut for cut in cuts if low < cut < high and _is_exact(cut)):
        part["anyOf"] = [{key: part.pop(key) for key in bounds}, {"enum": inside}]


def _check_numbers(path: str, part: Schema) -> None:
    values = [part.get(keyword) for keyword in (*NUMERIC, "const", "enum")]
    while values:
        value = values.pop()
        values += [*as_list(value), *as_dict(value).values()]
        if is_number(value) and not _is_exact(value):
            problem = f"{value} is past the limit of {MAX_DIGITS} digits"
            raise refusal(path, f"{problem}; round it, or use a string")
    if is_number(part.get("multipleOf")) and part["multipleOf"] <= 0:
        raise refusal(path, "'multipleOf' must be above 0")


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
        raise refusal("#", f"{problem}; use fewer definitions")
    for path, part in parts.items():
        if path != "#":
            check_base(path, part)

    if traps := depths.keys() & _endless(parts):
        problem = "every value of it must hold another, without end"
        raise refusal(min(traps), f"{problem}; make the inner one optional, or let it be null")


def _endless(parts: dict[str, Schema]) -> set[str]:
    """The parts that have no finite value."""
    unmet: dict[str, set[int]] = {}
    meets = defaultdict(list)
    for path, part in parts.items():
        unmet[path] = set()
        for index, choices in enumerate(_needs(path, part)):
            if all(choice in parts for choice in choices):
                unmet[path].add(index)
                for choice in choices:
                    meets[choice].append((path, index))
    ending = [path for path in parts if not unmet[path]]
    while ending:
        for path, index in meets.pop(ending.pop(), ()):
            unmet[path].discard(index)
            if not unmet[path]:
                ending.append(path)
    return {path for path in parts if unmet[path]}


def _needs(path: str, part: Schema) -> list[list[str]]:
    """A value of the part takes a value of one part from each of these lists."""
    steps = [step for step, _ in children(part)]
    needed = [step for step in steps if step.startswith("allOf/")]
    if part.get("type") in ("object", ["object"]):
        needed += (f"properties/{escaped(str(name))}" for name in as_list(part.get("required")))
    if part.get("type") in ("array", ["array"]) and is_number(least := part.get("minItems")):
        first = [step for step in steps if step.startswith(("prefixItems/", "items/"))]
        needed += [step for index, step in enumerate([*first, "items"]) if index < least]
    options = [[step] for step in needed]
    options += ([step for step in steps if step.startswith(kind)] for kind in ("anyOf", "oneOf"))
    needs = [[f"{path}/{step}" for step in option] for option in options if option]
    return [*needs, [part["$ref"]]] if "$ref" in part else needs
