"""Whether every call that a tool's grammar allows is read back as arguments that fit its schema.

Only such a call can be given out while it is still being written. The answer holds for every call
syntax at once, so it is no wherever one of them enforces less than the schema says.

There is one exception. A grammar does not count how deeply a value nests, so an open object or a
recursive schema allows hundreds of levels, which Python's stack cannot read or check.
"""

import json

from pyllama.constraints.cache import cached
from pyllama.constraints.chat_schema import ChatSchema
from pyllama.constraints.json_schema.arguments import Argument, arguments_of, of_types
from pyllama.constraints.json_schema.bare_strings import bare_string
from pyllama.constraints.json_schema.closing import listed_keys
from pyllama.constraints.json_schema.parts import ENFORCED, Schema, reachable
from pyllama.constraints.json_schema.patterns import character_sets
from pyllama.constraints.json_schema.rewrites import write_as_patterns
from pyllama.constraints.json_schema.searching import Searcher, is_regular
from pyllama.constraints.json_schema.values import Resolver
from pyllama.constraints.unordered_json import MAX_COUNT, unordered_json

# What a template that writes arguments one by one can enforce about them as a whole.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
# These leave a value to llguidance's own grammar, which allows numbers such as 1e999.
_MAY_HOLD_INFINITY = ("prefixItems", "patternProperties", "maxProperties")


def is_guaranteed(schema: ChatSchema) -> bool:
    root = json.loads(schema.closed)
    if schema.gaps or not root.keys() & ENFORCED <= _PLAIN_OBJECT:
        return False
    if not unordered_json(schema.closed).limits_digits:
        return False
    if not all(map(_is_exact, reachable(root).values())):
        return False
    arguments = arguments_of(schema.closed)
    # There must be no other keys, since MiniMax-M3 repeats a key after its value, and no grammar
    # can hold an unknown key to that. A listed key is missing here if no value fits it.
    if {each.name for each in arguments} != {*listed_keys([root])}:
        return False
    return all(map(_is_exact_alone, arguments))


def _is_exact(part: Schema) -> bool:
    """Whether the check agrees with the grammar on every value of this part."""
    return (
        part.keys().isdisjoint(_MAY_HOLD_INFINITY)
        and part.get("propertyNames", {}) in ({}, {"type": "string"})
        and part.get("contentMediaType") != "application/json"
        and part.get("format") != "regex"
        and part.get("maxItems", 0) <= MAX_COUNT
        # A long decimal is rounded when it is read, and may then no longer be a multiple. And
        # nothing but its bounds limits the digits of a multiple.
        and ("multipleOf" not in part or _is_bounded_integer(part))
    )


def _is_bounded_integer(part: Schema) -> bool:
    sides = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    return part.get("type") == "integer" and all(part.keys() & side for side in sides)


def _is_exact_alone(argument: Argument) -> bool:
    """Whether that also holds in a template that writes this argument by itself."""
    others = argument.types - {"string"}
    if others and unordered_json(of_types(argument.schema, others)).gaps:
        return False
    if "string" not in argument.types:
        return True
    # With no quotes to tell them apart, a string that begins like a list could be read as one,
    # which may then run on into the next argument.
    if not others.isdisjoint(("array", "object")):
        return False
    strings = of_types(argument.schema, frozenset(["string"]))
    if any(bare_string(strings, escapes).is_loosened for escapes in (False, True)):
        return False
    return not _has_pattern_for_backslash(json.loads(strings))


def _has_pattern_for_backslash(root: Schema) -> bool:
    r"""Whether a pattern could match an escape such as \n, and so miss what that stands for."""
    for part in Resolver(root).applicable(root):
        rules = {k: v for k, v in part.items() if k in ("pattern", "format", "contentEncoding")}
        write_as_patterns(rules)
        patterns = [rule["pattern"] for rule in reachable(rules).values() if "pattern" in rule]
        if patterns and all(map(_allows_backslash, patterns)):
            return True
    return False


@cached
def _allows_backslash(pattern: str) -> bool:
    if (sets := character_sets(pattern)) is None:
        return True
    either = "|".join(sorted(sets))
    return not is_regular(either) or Searcher().search(either, "\\")
