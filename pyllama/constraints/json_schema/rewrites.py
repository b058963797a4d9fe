"""Expresses keywords that llguidance lacks, or enforces badly, through those that it has.

For example, it has no `uniqueItems`. But a set of a few listed values has few arrangements, and
`enum` can list them all:

    >>> schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    >>> rewrite(schema)
    >>> "uniqueItems" in schema, schema["allOf"]
    (False, [{'enum': [[], [1], [2], [1, 2], [2, 1]]}])

A keyword is removed only if what was added enforces it in full. Otherwise it stays, and is later
refused or checked at the end. New rules go into `allOf`, so as not to clash with the part's own.
"""

import itertools
import math
from collections.abc import Collection, Sequence

from pyllama.constraints.json_schema import formats, libraries
from pyllama.constraints.json_schema.parts import (
    CONDITIONS,
    ENFORCED,
    NUMERIC,
    Schema,
    add_rule,
    as_dict,
    as_list,
    is_number,
    reachable,
)
from pyllama.constraints.json_schema.patterns import anchored, split_look_aheads
from pyllama.constraints.json_schema.searching import is_regular
from pyllama.constraints.json_schema.values import (
    Resolver,
    ValueSet,
    intersection,
    own_types,
    union,
)

MAX_ARRANGEMENTS = 400  # of the values of a set; five values have 326
MAX_SET_TEXT = 2000  # characters in those values, each of which most arrangements repeat
MAX_TAGS = 8  # how many required properties are tried as the tag of a union

_OTHER_FORMATS = formats.COMMON | libraries.PYDANTIC_FORMATS | dict.fromkeys(formats.NO_PATTERN)


def rewrite(root: Schema) -> None:
    """Rewrite the parts of the schema in place."""
    resolver, parts = Resolver(root), reachable(root)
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
        if "oneOf" in part and "anyOf" not in part and _branches_differ(resolver, part):
            part["anyOf"] = part.pop("oneOf")
        part.pop("discriminator", None)  # llguidance refuses any key beside a recursive union
        libraries.restrict_decimal(part)


def is_known_format(part: Schema) -> bool:
    """Whether the part's `format` has a meaning here, or has a pattern beside it that gives one."""
    return part["format"] in (*formats.STANDARD, *_OTHER_FORMATS) or _has_pattern(part)


def _has_pattern(part: Schema) -> bool:
    return any("pattern" in as_dict(rule) for rule in (part, *part.get("allOf", ())))


def regular_patterns(pattern: str) -> list[str]:
    """Patterns that together stand for this one, without the look-aheads that can be avoided."""
    return split_look_aheads(libraries.replacement_for(pattern) or pattern)


def write_as_patterns(part: Schema) -> None:
    """Turn a string's `format` and `pattern`, in place, into the patterns that stand for them."""
    if "string" not in own_types(part):
        return
    if "pattern" in part:
        part["pattern"], *others = regular_patterns(part["pattern"])
        for other in others:
            add_rule(part, {"pattern": other})
    if part.get("contentEncoding") == "base64" and "format" not in part:
        part["format"] = "base64"
    if (name := part.pop("format", None)) is None:
        return
    implied: str | None
    if name in formats.STANDARD:
        implied = formats.STANDARD[name]
    elif _has_pattern(part):
        implied = None  # the format is only a label, and the pattern beside it says what it means
    elif name == "binary" and "maxLength" in part:
        implied = r"[\x00-\x7f]*"  # the limit is on bytes, and in ASCII a character is one byte
    else:
        implied = _OTHER_FORMATS.get(name)
    if implied and name.endswith("email"):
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
    keywords = {key for rule in rules for key in rule if key in ENFORCED or key in CONDITIONS}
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
        # llguidance can hold a key to one pattern, but not to several at once.
        if first := next(filter(is_regular, patterns), None):
            by_pattern = {first: True}
            add_rule(part, {"patternProperties": by_pattern, "additionalProperties": False})
        is_enforced = patterns in ([], [first]) and keywords.isdisjoint((*CONDITIONS, *NUMERIC))
    if is_enforced:
        del part["propertyNames"]


def _key_patterns(rule: Schema) -> list[str]:
    """The patterns that a key must match to fit this part of a `propertyNames`."""
    if rule.get("type") in ("integer", "number"):
        return [anchored(formats.INTEGER if rule["type"] == "integer" else formats.NUMBER)]
    rule = {
        key: rule[key] for key in ("pattern", "format", "minLength", "maxLength") if key in rule
    }
    write_as_patterns(rule)
    patterns = [str(p["pattern"]) for p in (rule, *rule.get("allOf", ())) if "pattern" in p]
    if "minLength" in rule or "maxLength" in rule:
        patterns.append(f"^(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})$")
    return patterns


def _branches_differ(resolver: Resolver, part: Schema) -> bool:
    """Whether no value can fit two branches of the `oneOf`, which then means the same as `anyOf`.

    They differ by their types, by the values that they list, or by those of one property, the tag.
    """
    branches = part["oneOf"]
    types = [resolver.types_of(branch) for branch in branches]
    if _are_disjoint(types) or _are_disjoint(list(map(resolver.listed_values, branches))):
        return True
    if any(each != {"object"} for each in types):
        return False
    declared = as_dict(part.get("discriminator")).get("propertyName")  # OpenAPI's keyword
    first_branch = resolver.applicable(branches[0])
    candidates = [name for rule in first_branch for name in as_list(rule.get("required"))]
    for tag in map(str, [declared] if declared else candidates[:MAX_TAGS]):
        if _are_disjoint([_tag_values(resolver, branch, tag, not declared) for branch in branches]):
            for rule in (rule for branch in branches for rule in resolver.applicable(branch)):
                # A declared tag must be written even if it has a default, and so is not required.
                required = as_list(rule.get("required"))
                if declared and tag in as_dict(rule.get("properties")) and tag not in required:
                    rule["required"] = [*required, tag]
            return True
    return False


def _are_disjoint(sets: Sequence[Collection[str] | None]) -> bool:
    """Whether no two have a member in common. None stands for everything."""
    members = [member for each in sets for member in each or ()]
    return None not in sets and len(members) == len(set(members))


def _tag_values(resolver: Resolver, branch: object, tag: str, only_if_required: bool) -> ValueSet:
    """The values that the branch allows for the property `tag`."""

    def own(part: Schema) -> ValueSet:
        if only_if_required and tag not in as_list(part.get("required")):
            return None
        return resolver.listed_values(as_dict(part.get("properties")).get(tag))

    return resolver.fold(branch, own, intersection, union)
