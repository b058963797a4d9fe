r"""Drops a string's `format` where the pattern beside it rules out every text of that format.

    {"type": "string", "format": "time", "pattern": "^\d\d:\d\d$"}

The standard's time has seconds and a zone, so nothing fits both. But most validators take a format
for a mere label, and whoever wrote this meant the pattern.
"""

from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.cost import MAX_JOINT_PATTERNS
from pyllama.constraints.json_schema.formats import STANDARD
from pyllama.constraints.json_schema.parts import Schema, reachable
from pyllama.constraints.json_schema.patterns import anchored, as_lark_terminal, without_assertions
from pyllama.constraints.json_schema.rewrites import regular_patterns
from pyllama.constraints.json_schema.searching import is_regular
from pyllama.constraints.json_schema.values import Resolver
from pyllama.constraints.trial import compile_error

_LINKS = ("$ref", "allOf", "$defs")


def drop_conflicting_formats(root: Schema) -> None:
    """Change the schema in place. Following its references is a `GrammarError` past their limit."""
    parts, resolver = reachable(root).values(), Resolver(root)
    if not any(part.get("format") in STANDARD for part in parts):
        return
    for part in reversed(parts):  # inner parts first, since their own conflicts are the nearest
        rules = _joint_rules(resolver, part)
        patterns = tuple(rule["pattern"] for rule in rules if "pattern" in rule)
        names = {rule["format"] for rule in rules if "format" in rule} & STANDARD.keys()
        if dropped := {name for name in names if patterns and _rule_out(patterns, name)}:
            # The part gets copies of its rules, since others may refer to the same definitions.
            copies = [{k: v for k, v in rule.items() if k not in _LINKS} for rule in rules[1:]]
            part.pop("$ref", None)
            if copies:
                part["allOf"] = copies
            for rule in (part, *copies):
                if rule.get("format") in dropped:
                    del rule["format"]


def _joint_rules(resolver: Resolver, part: Schema) -> list[Schema]:
    """The part, and all that its `$ref` and `allOf` add to it at any depth."""
    rules, seen = [part], {id(part)}
    for rule in rules:  # the list grows while the loop runs
        for other in resolver.conjuncts(rule):
            resolver.spend(1)
            if other is False:
                rules.append({"not": {}})
            elif isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                rules.append(other)
    return rules


@cached
def _rule_out(patterns: tuple[str, ...], format_name: str) -> bool:
    """Whether it is certain that no text of the format matches all the patterns."""
    pieces = (piece for pattern in patterns for piece in regular_patterns(pattern))
    # Without its look-arounds a pattern matches more, so a conflict that remains is a real one.
    regular = list(filter(is_regular, map(without_assertions, pieces)))[:MAX_JOINT_PATTERNS]
    terminal = " & ".join(map(as_lark_terminal, [anchored(STANDARD[format_name]), *regular]))
    return compile_error(f'start: TEXT\nTEXT: ({terminal}) "."') == "NoExtensionBias"
