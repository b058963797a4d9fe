"""Expresses keywords that llguidance lacks, or enforces badly, through those that it has.

For example, it has no `uniqueItems`. But a set of a few listed values has few arrangements, and
`enum` can list them all:

    >>> schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    >>> rewrite(schema, reachable(schema))
    >>> "uniqueItems" in schema, schema["allOf"]
    (False, [{'enum': [[], [1], [2], [1, 2], [2, 1]]}])

A keyword is removed only if what was added enforces it in full. Otherwise it stays, and is later
refused or checked at the end. New rules go into `allOf`, so that the parts stay where they are,
since a `$ref` may point to any of them.
"""

import itertools
import math

from pyllama.constraints.json_schema import formats, libraries
from pyllama.constraints.json_schema.parts import (
    ENFORCED,
    NUMERIC,
    Schema,
    add_rule,
    as_dict,
    as_list,
    is_number,
    refusal,
)
from pyllama.constraints.json_schema.patterns import anchored, split_look_aheads
from pyllama.constraints.json_schema.values import (
    Resolver,
    ValueSet,
    intersection,
    is_combined,
    own_types,
    union,
)

MAX_ARRANGEMENTS = 400  # of the values of a set; five values have 326
MAX_SET_TEXT = 2000  # characters in those values, each of which most arrangements repeat
MAX_TAGS = 8  # how many required properties are tried as the tag of a union

_OTHER_FORMATS = formats.COMMON | libraries.PYDANTIC_FORMATS | dict.fromkeys(formats.NO_PATTERN)


def rewrite(root: Schema, parts: dict[str, Schema]) -> None:
    """Rewrite the parts of the schema in place."""
    resolver = Resolver(root)
    references = " ".join({part["$ref"] for part in parts.values() if "$ref" in part})
    # This comes first, so that the rewrites below see that such a part allows no value.
    for part in parts.values():
        if part.get("not") in ({}, True):
            del part["not"]
            add_rule(part, False)
    for part in parts.values():
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("uniqueItems") is True:
            _list_arrangements(resolver, part)
        if "propertyNames" in part:
            _restrict_keys(resolver, part)
        # Renaming a `oneOf` would break a `$ref` that points into it.
        if "oneOf" in part and "anyOf" not in part and "/oneOf/" not in references:
            _rename_tagged_union(resolver, part)
        libraries.restrict_decimal(part)


def write_as_patterns(part: Schema) -> None:
    """Turn a string's `format` and `pattern`, in place, into patterns that llguidance can run.

    An unknown format stays, and llguidance then refuses it.
    """
    if "string" not in own_types(part):
        return
    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"], *others = split_look_aheads(libraries.replacement_for(pattern) or pattern)
        for other in others:
            add_rule(part, {"pattern": other})
    if part.get("contentEncoding") == "base64" and "format" not in part:
        part["format"] = part.pop("contentEncoding")
    name = part.get("format")
    if not isinstance(name, str):
        return
    has_pattern = any("pattern" in as_dict(rule) for rule in (part, *as_list(part.get("allOf"))))
    implied: str | None
    if name in formats.STANDARD:
        implied = formats.STANDARD[name]
    elif has_pattern:
        implied = None  # the format is only a label, and the pattern beside it says what it means
    elif name == "binary" and "maxLength" in part:
        implied = r"[\x00-\x7f]*"  # the limit is on bytes, and in ASCII a character is one byte
    elif name in _OTHER_FORMATS:
        implied = _OTHER_FORMATS[name]
    else:
        return
    del part["format"]
    if implied == formats.EMAIL and has_pattern:
        implied = formats.SHORT_EMAIL
    elif implied and name.endswith("email"):
        add_rule(part, {"maxLength": formats.MAX_EMAIL_LENGTH})
    if implied and "pattern" in part:
        add_rule(part, {"pattern": anchored(implied)})
    elif implied:
        part["pattern"] = anchored(implied)


def _list_arrangements(resolver: Resolver, part: Schema) -> None:
    """Replace `uniqueItems` by an `enum` of every array that it allows, if there are few."""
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
        rule = {"enum": arrays}
        add_rule(part, {"anyOf": [rule, {"type": others}]} if others else rule)


def _restrict_keys(resolver: Resolver, part: Schema) -> None:
    """Express `propertyNames` through `properties` or `patternProperties`, as far as they can."""
    rules = resolver.applicable(part["propertyNames"])
    keywords = {key for rule in rules for key in rule if key in ENFORCED or key == "not"}
    keywords -= {"type", "$ref", "allOf"}
    if (values := resolver.listed_values(part["propertyNames"])) is not None:
        # A key is always a string, so a listed value such as 1 stands for the key "1".
        keys = [value if isinstance(value, str) else text for text, value in values.items()]
        add_rule(part, {"properties": dict.fromkeys(keys, True), "additionalProperties": False})
        is_enforced = keywords <= {"enum", "const", "anyOf"}
    elif keywords and (keywords & {"anyOf", "oneOf"} or "patternProperties" in part):
        is_enforced = False
    else:
        patterns = [pattern for rule in rules for pattern in _key_patterns(rule)]
        if patterns:  # llguidance can hold a key to one pattern, but not to several at once
            by_pattern = {patterns[0]: True}
            add_rule(part, {"patternProperties": by_pattern, "additionalProperties": False})
        is_enforced = len(patterns) <= 1 and "not" not in keywords
    if is_enforced:
        del part["propertyNames"]


def _key_patterns(rule: Schema) -> list[str]:
    """The patterns that a key must match to fit this part of a `propertyNames`."""
    if rule.get("type") in ("integer", "number") and rule.keys().isdisjoint(NUMERIC):
        return [anchored(formats.INTEGER if rule["type"] == "integer" else formats.NUMBER)]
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


def _rename_tagged_union(resolver: Resolver, part: Schema) -> None:
    """Turn `oneOf` into `anyOf` if one property, the tag, has different values in each branch.

    No value can then fit two branches, so the two keywords mean the same. llguidance does this
    itself for plain branches, but does not look behind a `$ref`, and would refuse the schema.
    """
    branches = as_list(part["oneOf"])
    declared = as_dict(part.get("discriminator")).get("propertyName")  # OpenAPI's keyword
    if not (declared or any(is_combined(as_dict(branch)) for branch in branches)):
        return
    if not branches or any(resolver.types_of(branch) != {"object"} for branch in branches):
        return
    first_branch = resolver.applicable(branches[0])
    candidates = [name for rule in first_branch for name in as_list(rule.get("required"))]
    for tag in map(str, [declared] if declared else candidates[:MAX_TAGS]):
        tags = [_tag_values(resolver, branch, tag, not declared) for branch in branches]
        together = union(tags)
        if together is not None and len(together) == sum(len(values or ()) for values in tags):
            for rule in (rule for branch in branches for rule in resolver.applicable(branch)):
                # A declared tag must be written even if it has a default, and so is not required.
                required = as_list(rule.get("required"))
                if declared and tag in as_dict(rule.get("properties")) and tag not in required:
                    rule["required"] = [*required, tag]
            part["anyOf"] = part.pop("oneOf")
            part.pop("discriminator", None)  # llguidance refuses any key beside a recursive union
            return


def _tag_values(resolver: Resolver, branch: object, tag: str, only_if_required: bool) -> ValueSet:
    """The values that the branch allows for the property `tag`."""

    def own(part: Schema) -> ValueSet:
        if only_if_required and tag not in as_list(part.get("required")):
            return None
        return resolver.listed_values(as_dict(part.get("properties")).get(tag))

    return resolver.fold(branch, own, intersection, union)
