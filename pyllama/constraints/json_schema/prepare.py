"""Turns a user's JSON schema into one that llguidance enforces in full, or refuses it.

llguidance would crash on some schemas, and enforce others only in part. `enforceable` runs every
check and rewrite, and what it returns may be stricter than the original, but never looser:

    >>> enforceable('{"name": "age", "schema": {"type": "integer", "exclusiveMaximum": 120}}')
    {'type': 'integer', 'maximum': 119.999999999999}
"""

import decimal
import json
import math
from collections.abc import Container

from pyllama.constraints.json_schema.cost import check_cost
from pyllama.constraints.json_schema.intent import check_ignored_keys, spell_out, unwrapped
from pyllama.constraints.json_schema.parts import (
    CONDITIONS,
    NUMERIC,
    Schema,
    as_dict,
    as_list,
    is_number,
    reachable,
    refusal,
)
from pyllama.constraints.json_schema.references import check_references
from pyllama.constraints.json_schema.rewrites import rewrite, write_as_patterns
from pyllama.errors import GrammarError

MAX_LENGTH = 2_000_000
MAX_PROPERTIES = 1000  # of one object
MAX_DIGITS = 15  # llguidance holds every number as a double
MAX_INTEGER = 10**MAX_DIGITS - 1

# llguidance refuses these too, but only if the draft that `$schema` names has them.
NOT_SUPPORTED = {
    *("contains", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_WHY_NOT_ENFORCED = {
    **dict.fromkeys(CONDITIONS, "is not supported while text is generated"),
    "uniqueItems": "is enforced only on a short list of values",
    "propertyNames": "is enforced only as a list of names, one pattern or a length",
    "minProperties": "could be met by writing one name twice",
}
# llguidance ignores these, without a word, if `$schema` names a draft from before they existed.
_MISSING_FROM_DRAFTS = {
    "const": ("draft-04",),
    "prefixItems": ("draft-04", "draft-06", "draft-07", "2019-09"),
}


def parsed(schema_json: str) -> Schema:
    """Read a schema, take it out of any wrapper, and spell out what its author plainly meant."""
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

    A rule that no grammar can enforce is a `GrammarError`. With `checked_later` such a rule is left
    out instead, and the caller must give the finished value to `validation.check_fits`.
    """
    root = parsed(schema_json)
    rewrite(root, reachable(root))
    parts = reachable(root)
    drafts = " ".join({str(part["$schema"]) for part in parts.values() if "$schema" in part})
    missing = {key for key, old in _MISSING_FROM_DRAFTS.items() if any(d in drafts for d in old)}
    for path, part in parts.items():
        check_keywords(path, part, missing)
        _check_properties(path, part)
        _drop_unenforceable(path, part, checked_later)
    parts = reachable(root)
    check_references(parts)
    check_cost(parts)
    check_ignored_keys(parts)
    for path, part in parts.items():
        _tighten_bound(part, "maximum", "exclusiveMaximum", 1)
        _tighten_bound(part, "minimum", "exclusiveMinimum", -1)
        _check_numbers(path, part)
        _allow_truncated_bounds(part)
        write_as_patterns(part)
    return root


def _unenforceable_keywords(part: Schema) -> list[str]:
    """The keywords that remain after `rewrite` and can be checked only on a finished value."""
    keywords: list[str] = [
        keyword for keyword in (*CONDITIONS, "uniqueItems", "propertyNames") if keyword in part
    ]
    least = part.get("minProperties")
    if is_number(least) and least > max(1, len(as_list(part.get("required")))):
        keywords.append("minProperties")
    return keywords


def _drop_unenforceable(path: str, part: Schema, checked_later: bool) -> None:
    for keyword in _unenforceable_keywords(part):
        if not checked_later:
            remedy = "remove it, or give the schema to chat() as response_format, which checks it"
            raise refusal(path, f"{keyword!r} {_WHY_NOT_ENFORCED[keyword]}; {remedy} at the end")
        # On an object that lists no keys, llguidance can count the members, though not their names.
        if keyword != "minProperties" or "properties" in part or "allOf" in part:
            del part[keyword]


def check_keywords(path: str, part: Schema, missing: Container[str] = ()) -> None:
    """Refuse the keywords that are unsupported, and those `missing` from the schema's draft."""
    for keyword in part:
        if keyword in NOT_SUPPORTED:
            remedy = "remove it, and check the result for it afterwards"
            raise refusal(path, f"{keyword!r} is not supported; {remedy}")
        if keyword in missing:
            raise refusal(path, f'the draft in "$schema" has no {keyword!r}; remove "$schema"')


def _check_properties(path: str, part: Schema) -> None:
    required = as_list(part.get("required"))
    if max(len(required), len(as_dict(part.get("properties")))) > MAX_PROPERTIES:
        problem = f"an object has more than the limit of {MAX_PROPERTIES} properties"
        raise refusal(path, f"{problem}; group them in inner objects")


def _tighten_bound(part: Schema, inclusive: str, exclusive: str, sign: int) -> None:
    """Replace a bound by an inclusive one of at most 15 digits, which allows no more than it did.

    The text 0.99999999999999999 is below 1, but it is read as the double 1.0. So an exclusive
    maximum of 1 becomes a maximum of 0.999999999999999. `sign` is 1 for the upper bound, and -1
    for the lower, which is handled as the upper bound of the negated numbers.
    """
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


def _allow_truncated_bounds(part: Schema) -> None:
    """Work around a gap in llguidance, which forbids a bound with its last digits cut off.

    Under a maximum of 99.99 it allows 99.90, but not 99.9. So such numbers are listed in an `enum`.
    """
    if part.get("type") != "number" or "anyOf" in part:
        return
    bounds = {key: part[key] for key in ("minimum", "maximum") if is_number(part.get(key))}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    cuts = {math.trunc(edge * 10**n) / 10**n for edge in bounds.values() for n in range(1, 7)}
    if inside := sorted(cut for cut in cuts if low < cut < high and _is_exact(cut)):
        part["anyOf"] = [{key: part.pop(key) for key in bounds}, {"enum": inside}]


def _check_numbers(path: str, part: Schema) -> None:
    """Refuse the numbers that llguidance would round, at any depth of `const` and `enum` too."""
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
