"""Checks a finished value, for the keywords that cannot be enforced token by token."""

import json
import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from pyllama._support.extras import needs_extra
from pyllama.constraints.json_schema.checks import check_keywords, parsed
from pyllama.constraints.json_schema.formats import write_as_patterns
from pyllama.constraints.json_schema.parts import (
    CONDITIONS,
    Schema,
    as_dict,
    as_list,
    dependencies,
    escaped,
    is_number,
    quoted,
    reachable,
    refusal,
)
from pyllama.constraints.json_schema.rewrites import rewrite
from pyllama.constraints.json_schema.values import (
    Resolver,
    identity,
    own_types,
    own_values,
    type_of,
)

_BOUNDS = {
    **{"minimum": operator.ge, "exclusiveMinimum": operator.gt},
    **{"maximum": operator.le, "exclusiveMaximum": operator.lt},
}
_COUNTED = {str: "Length", list: "Items", dict: "Properties"}


def check_fits(schema_json: str, value: object) -> None:
    """A `ValueError` if the value does not fit the schema, for whatever keyword."""
    root = parsed(schema_json)
    rewrite(root, reachable(root))
    try:
        problem = _Validator(root).problem(root, value, "#")
    except RecursionError:
        problem = "it is nested too deeply to check"
    if problem:
        raise ValueError(f"the value does not fit its JSON schema: {problem}")


def check_can_be_checked(schema_json: str) -> None:
    """A `GrammarError` now, for a keyword that `check_fits` would skip or stumble on later."""
    root, patterns = parsed(schema_json), Patterns()
    in_grammar = reachable(root)
    for path, part in reachable(root, with_conditions=True).items():
        check_keywords(path, part)
        if path not in in_grammar:
            write_as_patterns(part)
            own = [str(part["pattern"])] if "pattern" in part else []
            for pattern in (*own, *as_dict(part.get("patternProperties"))):
                patterns.found(pattern, "")


def has_conditions(schema_json: str) -> bool:
    parts = reachable(parsed(schema_json)).values()
    return any(keyword in part for part in parts for keyword in CONDITIONS)


def member_rules(part: Schema, name: str, patterns: "Patterns") -> list[object]:
    """The schemas that an object's part has for the value of this key."""
    by_pattern = as_dict(part.get("patternProperties")).items()
    rules = [rule for pattern, rule in by_pattern if patterns.found(pattern, name)]
    if name in as_dict(part.get("properties")):
        rules.append(part["properties"][name])
    return rules or [part.get("additionalProperties", True)]


class Patterns:
    """Searches as the constraint does. Python's `re` differs, and can take exponential time."""

    def __init__(self) -> None:
        self._matchers: dict[str, Any] = {}

    def found(self, pattern: str, text: str) -> bool:
        if pattern not in self._matchers:
            with needs_extra("json", "A JSON schema"):
                from llguidance import LLMatcher, LLTokenizer

            grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
            self._matchers[pattern] = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        matcher = self._matchers[pattern].deep_copy()
        if matcher.is_error():
            raise refusal("#", f"the pattern {pattern!r:.80} is not supported; simplify it")
        tokens = list(quoted(text).encode(errors="replace"))
        return bool(matcher.try_consume_tokens(tokens) == len(tokens))


def _holds_json(part: Schema) -> bool:
    return part.get("contentMediaType") == "application/json" and "contentEncoding" not in part


class _Validator:
    def __init__(self, root: Schema) -> None:
        self._resolver = Resolver(root)
        self._patterns = Patterns()
        self._prepared: set[int] = set()
        # Without it, nested unions take exponential time.
        self._known: dict[tuple[int, str], str | None] = {}

    def problem(self, part: object, value: object, at: str) -> str | None:
        if not isinstance(part, dict):
            return f"{at} is not allowed" if part is False else None
        if id(part) not in self._prepared:
            self._prepared.add(id(part))
            write_as_patterns(part)
        if (key := (id(part), at)) not in self._known:
            self._known[key] = f"{at} fits no branch"  # going round a circle adds no value
            self._known[key] = next(filter(None, self._problems(part, value, at)), None)
        return self._known[key]

    def _problems(self, part: Schema, value: object, at: str) -> Iterator[str | None]:
        yield from (f"{at} breaks {keyword!r}" for keyword in self._broken(part, value))
        if isinstance(value, dict):
            for name, member in value.items():
                yield self.problem(part.get("propertyNames"), name, f"the key {name!r} of {at}")
                for rule in member_rules(part, name, self._patterns):
                    yield self.problem(rule, member, f"{at}/{escaped(name)}")
        elif isinstance(value, list):
            first, rest = as_list(part.get("prefixItems")), part.get("items")
            if isinstance(rest, list):
                first, rest = rest, part.get("additionalItems")
            for index, item in enumerate(value):
                rule = first[index] if index < len(first) else rest
                yield self.problem(rule, item, f"{at}/{index}")
        yield from (self.problem(inner, value, at) for inner in self._resolver.joined(part))
        for keyword in ("anyOf", "oneOf"):
            problems = [self.problem(option, value, at) for option in as_list(part.get(keyword))]
            if problems and all(problems):
                yield " and ".join(dict.fromkeys(map(str, problems)))[:500]
            elif keyword == "oneOf" and problems.count(None) > 1:
                yield f"{at} fits several branches of 'oneOf'"
        yield from self._conditional_problems(part, value, at)

    def _conditional_problems(self, part: Schema, value: object, at: str) -> Iterator[str | None]:
        if "not" in part and not self.problem(part["not"], value, at):
            yield f"{at} breaks 'not'"
        if "if" in part:
            branch = "else" if self.problem(part["if"], value, at) else "then"
            yield self.problem(part.get(branch), value, at)
        for name, needed in dependencies(part):
            if not isinstance(value, dict) or name not in value:
                continue
            if isinstance(needed, list) and not value.keys() >= set(map(str, needed)):
                yield f"{at} has {name!r}, and so needs {needed!r:.200}"
            yield self.problem(needed, value, at)

    def _broken(self, part: Schema, value: object) -> Iterator[str]:
        if type_of(value) not in own_types(part):
            yield "type"
        if (values := own_values(part)) is not None and identity(value) not in values:
            yield "enum" if "enum" in part else "const"
        if is_number(value):
            for keyword, holds in _BOUNDS.items():
                if is_number(part.get(keyword)) and not holds(value, part[keyword]):
                    yield keyword
            step = part.get("multipleOf")
            if is_number(step) and step and Fraction(repr(value)) % Fraction(repr(step)):
                yield "multipleOf"
        if isinstance(value, str | list | dict):
            counted = _COUNTED[type(value)]
            if len(value) < part.get(f"min{counted}", 0):
                yield f"min{counted}"
            if len(value) > part.get(f"max{counted}", math.inf):
                yield f"max{counted}"
        if isinstance(value, str):
            if "pattern" in part and not self._patterns.found(part["pattern"], value):
                yield "pattern"
            if _holds_json(part) and not _is_json(value):
                yield "contentMediaType"
        if isinstance(value, dict) and not value.keys() >= set(as_list(part.get("required"))):
            yield "required"
        unique = isinstance(value, list) and part.get("uniqueItems")
        if unique and len(set(map(identity, as_list(value)))) < len(as_list(value)):
            yield "uniqueItems"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
