"""Says in the keywords that llguidance has what Pydantic and zod say in others.

A rewrite adds to a part and moves nothing, since a `$ref` may lead to any place in the schema.
"""

import itertools
import math

from pyllama.constraints.json_schema import decimals
from pyllama.constraints.json_schema.formats import (
    INTEGER,
    whole,
    write_as_patterns,
)
from pyllama.constraints.json_schema.parts import (
    ENFORCED,
    NUMERIC,
    Schema,
    also,
    as_dict,
    as_list,
    is_number,
    refusal,
)
from pyllama.constraints.json_schema.values import (
    Listed,
    Resolver,
    in_all,
    in_any,
    is_combined,
    own_types,
)

MAX_ARRANGEMENTS = 400  # of a set's values: five of them have 326
MAX_SET_TEXT = 2000  # each value is written out in most arrangements
MAX_TAGS = 8  # the properties that are tried as the tag of a union


def rewrite(root: Schema, parts: dict[str, Schema]) -> None:
    """In place. A keyword that is now enforced in full is taken out, and any other stays."""
    resolver = Resolver(root)
    references = " ".join({part["$ref"] for part in parts.values() if "$ref" in part})
    for part in parts.values():
        if part.get("not") in ({}, True):
            del part["not"]
            also(part, False)
    for part in parts.values():
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("uniqueItems") is True:
            _list_sets(resolver, part)
        if "propertyNames" in part:
            _restrict_names(resolver, part)
        if "oneOf" in part and "anyOf" not in part and "/oneOf/" not in references:
            _tell_apart_by_tag(resolver, part)
        _choose_decimal_form(part)


def _list_sets(resolver: Resolver, part: Schema) -> None:
    most = part["maxItems"] if is_number(part.get("maxItems")) else math.inf
    if most <= 1 or "array" not in own_types(part):
        del part["uniqueItems"]
        return
    values = resolver.listed_values(part.get("items"))
    if values is None or "prefixItems" in part or sum(map(len, values)) > MAX_SET_TEXT:
        return
    lengths = range(int(min(len(values), most)) + 1)
    orders = (order for n in lengths for order in itertools.permutations(values.values(), n))
    arrays = [list(order) for order in itertools.islice(orders, MAX_ARRANGEMENTS + 1)]
    resolver.spend(len(arrays))
    if len(arrays) <= MAX_ARRANGEMENTS:
        del part["uniqueItems"]
        others = sorted(own_types(part) - {"array"})
        also(part, {"anyOf": [{"enum": arrays}, {"type": others}]} if others else {"enum": arrays})


def _restrict_names(resolver: Resolver, part: Schema) -> None:
    rules = resolver.applied(part["propertyNames"])
    said = {key for rule in rules for key in rule if key in ENFORCED or key == "not"}
    said -= {"type", "$ref", "allOf"}
    if (values := resolver.listed_values(part["propertyNames"])) is not None:
        # Pydantic gives the keys of a dict[IntEnum, ...] as numbers.
        names = [value if isinstance(value, str) else text for text, value in values.items()]
        also(part, {"properties": dict.fromkeys(names, True), "additionalProperties": False})
        enforced = said <= {"enum", "const", "anyOf"}
    elif said and (said & {"anyOf", "oneOf"} or "patternProperties" in part):
        enforced = False
    else:
        patterns = [pattern for rule in rules for pattern in _name_patterns(rule)]
        if patterns:  # llguidance takes one pattern for a name
            also(part, {"patternProperties": {patterns[0]: True}, "additionalProperties": False})
        enforced = len(patterns) <= 1 and "not" not in said
    if enforced:
        del part["propertyNames"]


def _name_patterns(rule: Schema) -> list[str]:
    if rule.get("type") in ("integer", "number") and rule.keys().isdisjoint(NUMERIC):
        return [whole(INTEGER if rule["type"] == "integer" else decimals.as_pattern())]
    rule = {
        key: rule[key] for key in ("pattern", "format", "minLength", "maxLength") if key in rule
    }
    write_as_patterns(rule)
    if "format" in rule:
        raise refusal("#", f"Unknown format {rule['format']!r} of keys; write a 'pattern'")
    patterns = [str(p["pattern"]) for p in (rule, *rule.get("allOf", ())) if "pattern" in p]
    if "minLength" in rule or "maxLength" in rule:
        patterns.append(f"^(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})$")
    return patterns


def _tell_apart_by_tag(resolver: Resolver, part: Schema) -> None:
    """llguidance does not look behind a `$ref` to see that the branches exclude each other."""
    branches = as_list(part["oneOf"])
    named = as_dict(part.get("discriminator")).get("propertyName")
    if not (named or any(is_combined(as_dict(branch)) for branch in branches)):
        return
    if not branches or any(resolver.types_of(branch) != {"object"} for branch in branches):
        return
    first = [name for p in resolver.applied(branches[0]) for name in as_list(p.get("required"))]
    for tag in map(str, [named] if named else first[:MAX_TAGS]):
        tags = [_tag_values(resolver, branch, tag, needs_required=not named) for branch in branches]
        together = in_any(tags)
        if together is not None and len(together) == sum(len(values or ()) for values in tags):
            for holder in (p for branch in branches for p in resolver.applied(branch)):
                # A tag with a default is not listed as required, but Pydantic needs it.
                required = as_list(holder.get("required"))
                if named and tag in as_dict(holder.get("properties")) and tag not in required:
                    holder["required"] = [*required, tag]
            part["anyOf"] = part.pop("oneOf")
            part.pop("discriminator", None)  # llguidance refuses any key beside a recursive union
            return


def _tag_values(resolver: Resolver, branch: object, tag: str, needs_required: bool) -> Listed:
    def own(part: Schema) -> Listed:
        if needs_required and tag not in as_list(part.get("required")):
            return None
        return resolver.listed_values(as_dict(part.get("properties")).get(tag))

    return resolver.fold(branch, own, in_all, in_any)


def _choose_decimal_form(part: Schema) -> None:
    """Pydantic puts a Decimal's bounds only on the number, and its digits only on the string."""
    options = [as_dict(option) for option in as_list(part.get("anyOf"))]
    for number, string in itertools.pairwise(options):
        limits = decimals.limits_in(string.get("pattern"))
        if number.get("type") != "number" or not (limits or string.get("format") == "fraction"):
            continue
        if not number.keys().isdisjoint(NUMERIC):
            also(string, False)
        elif limits and limits != (None, None):
            also(number, False)
        also(number, decimals.as_number(*limits or ()))
