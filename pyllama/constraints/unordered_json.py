"""A grammar for a JSON schema in which an object's keys need not come in the schema's order.

llguidance's own JSON grammar fixes the order. So objects, and the lists and unions that hold them,
are written here as Lark rules, and most values inside them are left to llguidance. For
{"days": integer, "start": integer} that is, in short:

    value_0: "{" (days | start, in any order) "}"
    days: "\\"days\\"" ":" value_1
    value_1: /-?(0|[1-9][0-9]{0,99})/
"""

import contextlib
import json
from functools import partial
from typing import NamedTuple

from pyllama.constraints.any_order import Member, Spelling, any_order
from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.arguments import self_contained
from pyllama.constraints.json_schema.closing import listed_keys
from pyllama.constraints.json_schema.loosening import loosened
from pyllama.constraints.json_schema.parts import (
    ENFORCED,
    Gap,
    Schema,
    as_dict,
    as_list,
    quoted,
    reachable,
    refusal,
)
from pyllama.constraints.json_schema.prepare import (
    MAX_DIGITS,
    MAX_INTEGER,
    finish,
    without_known_gaps,
)
from pyllama.constraints.json_schema.references import check_references, endless_parts
from pyllama.constraints.json_schema.values import CHARACTERS_PER_STEP, Resolver
from pyllama.constraints.lark import JSON_SPACE, json_term, literal
from pyllama.constraints.trial import compile_error
from pyllama.errors import GrammarError

# The keywords that the rules written here enforce, for each type.
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "minProperties"},
    "array": {"items", "minItems", "maxItems"},
    "number": set(),
    "integer": set(),
}
# A part with one of these is left to llguidance as a whole, and so keeps its order of keys.
_LEFT_TO_LLGUIDANCE = {"patternProperties", "maxProperties", "prefixItems", "enum", "const"}
_COMBINING = {"$ref", "allOf", "anyOf"}
_WRITTEN_HERE = ("object", "array", "number", "integer")
# llguidance's own numbers have any exponent, but 1e999 is read as infinity, which JSON cannot hold.
_FINITE_NUMBER = (
    r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE](-[0-9]+|\+?[01]?[0-9]{1,2}))?"
    r"|-?[1-9](\.[0-9]+)?[eE]\+?(2[0-9][0-9]|30[0-7])/"
)
# Its integers have any length, but Python refuses to read one of thousands of digits.
_READABLE_INTEGER = "/-?(0|[1-9][0-9]{0,99})/"
_PAST_ANY_BOUND = f"[1-9][0-9]{{{MAX_DIGITS},99}}"
# Each key has only the spelling that `quoted` gives it, so a listed key cannot pass for another.
_ANY_KEY = r"/\x22([^\x22\\\x00-\x1f\x7f]|\\[\x22\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*\x22/"
_MAX_RULES = 3000  # a grammar holds 65,000 symbols, and unions beside unions multiply
MAX_COUNT = 100_000  # a larger maxItems is left to the check at the end


class JsonGrammar(NamedTuple):
    term: str
    """The Lark term for the schema's values. A finished value must still go to `check_fits`."""
    gaps: tuple[Gap, ...]
    """The rules that the term does not enforce."""

    @property
    def limits_digits(self) -> bool:
        """False if the whole schema is left to llguidance, whose numbers have any size."""
        return self.term.startswith("%lark")


@cached
def unordered_json(schema_json: str, *, required_in_order: bool = False) -> JsonGrammar:
    """A grammar that enforces as much of the schema as llguidance can compile.

    With `required_in_order`, required keys keep the schema's order, and only an optional key that
    the model has passed over may come later.
    """
    root, gaps = without_known_gaps(schema_json)
    term, left_out = loosened(root, partial(_compiled_term, required_in_order))
    return JsonGrammar(term, (*gaps, *left_out))


def check_satisfiable(schema_json: str) -> None:
    """Raise a `GrammarError` if it is plain that no value fits the schema."""
    root, _ = without_known_gaps(schema_json)
    if "#" in endless_parts(parts := reachable(root)):
        check_references(parts)
    try:
        cause = compile_error(f"start: {json_term(finish(root))}")
    except GrammarError:
        return
    if cause and cause.startswith("Unsatisfiable") and "while processing" not in cause:
        raise refusal("#", f"{cause}; correct that rule")


def _compiled_term(required_in_order: bool, root: Schema) -> str:
    finish(root)
    term = None
    if not required_in_order or any(map(_has_optional_keys, reachable(root).values())):
        # A schema may be too large for these rules, and still compile with its keys in order.
        with contextlib.suppress(GrammarError):
            term = _Grammar(root, required_in_order).term()
    term = term or json_term(root)
    if cause := compile_error(f"start: {term}"):
        raise refusal("#", cause)
    return term


def _has_optional_keys(part: Schema) -> bool:
    return not set(part.get("required", ())).issuperset(part.get("properties", ()))


class _Grammar:
    """Writes the rules for one schema.

    Through `$ref` and `allOf`, a value may have to fit several parts at once. So a rule stands for
    a list of parts, and each different list gets one rule.
    """

    def __init__(self, root: Schema, required_in_order: bool) -> None:
        self._root, self._resolver = root, Resolver(root)
        self._required_in_order = required_in_order
        self._rules: list[str] = []
        # A rule's name, by the `id`s of its parts or, if it is left to llguidance, its JSON text.
        self._names: dict[object, str] = {}
        self._todo: list[tuple[str, list[Schema]]] = []  # rules with a name, but no body yet
        # The results of `_own_parts`, by `id`. Each holds its schema, so that no `id` is reused.
        self._split: dict[int, tuple[Schema, list[Schema]]] = {}

    def term(self) -> str:
        start = self._value([self._root])
        while self._todo:  # not by recursion, since references may nest a thousand deep
            name, parts = self._todo.pop()
            self._rules.append(f"{name}: {self._body(name, parts)}")
            if len(self._rules) > _MAX_RULES:
                raise refusal("#", "it needs too many rules")
        # With the same white space as `%json` has, llguidance reads both with one lexer.
        head = ['%llguidance {"ignore_once": true}', f"%ignore /{JSON_SPACE}/", f"start: {start}"]
        return "\n".join(["%lark {", *head, *self._rules, "}"])

    def _value(self, schemas: list[object]) -> str:
        """The name of the rule for the values that fit all of these."""
        types = self._types(schemas)
        if not types:
            raise refusal("#", "no value fits it")
        parts = self._flattened(schemas)
        if types.isdisjoint(_WRITTEN_HERE):
            return self._left_to_llguidance(parts)
        if (key := tuple(map(id, parts))) not in self._names:
            self._names[key] = f"value_{len(self._names)}"
            self._todo.append((self._names[key], parts))
        return self._names[key]

    def _body(self, name: str, parts: list[Schema]) -> str:
        """The right-hand side of the rule `name`."""
        # A union becomes one alternative for each branch, which must fit the other parts too.
        if union := next((part for part in parts if "anyOf" in part), None):
            others = [part for part in parts if part is not union]
            branches = ([*others, branch] for branch in union["anyOf"])
            possible = [each for each in branches if self._types(each)]
            if not possible:
                raise refusal("#", "no value fits it")
            return " | ".join(map(self._value, possible))
        types, keywords = self._types([*parts]), {key for part in parts for key in part}
        own: dict[str, str | None] = {}
        if keywords.isdisjoint(_LEFT_TO_LLGUIDANCE):
            if "object" in types:
                own["object"] = self._object(name, parts)
            if "array" in types:
                own["array"] = self._array(parts)
            if "integer" in types and "multipleOf" not in keywords:
                own["number"] = own["integer"] = self._number(parts, "number" in types)
        written = {kind: term for kind, term in own.items() if term}
        if not written:
            return self._left_to_llguidance(parts)
        options = list(dict.fromkeys(written.values()))
        if other_types := sorted(types - written.keys()):
            done = {key for kind in written for key in _KEYWORDS[kind]}
            rest = [{k: v for k, v in part.items() if k not in done} for part in parts]
            options.append(self._left_to_llguidance([*rest, {"type": other_types}]))
        return " | ".join(options)

    def _object(self, name: str, parts: list[Schema]) -> str | None:
        """The term for the objects that fit, or None to leave them to llguidance."""
        required = {key for part in parts for key in as_list(part.get("required"))}
        least = max((part.get("minProperties", 0) for part in parts), default=0)
        others = [part.get("additionalProperties", True) for part in parts]
        keys, members = listed_keys(parts), []
        for key in keys:
            pairs = zip(parts, others, strict=True)
            schemas = [as_dict(part.get("properties")).get(key, other) for part, other in pairs]
            if key in required or self._types(schemas):
                members.append(self._member(literal(quoted(key)), schemas, key in required))
        if self._types(others):  # keys that the schema does not list are allowed too
            listed = " | ".join(literal(quoted(key)) for key in keys)
            self._rules.append(f"{name.upper()}_KEY: {_ANY_KEY}" + f" & ~({listed})" * bool(keys))
            members.append(self._member(f"{name.upper()}_KEY", others)._replace(repeats=True))
        if not members or least > max(len(required), 1):
            return None
        term, rules = any_order(
            f"{name}_members", members, required_in_order=self._required_in_order
        )
        self._rules += rules
        return f'"{{" {term}' + ' | "{" "}"' * (not required and not least)

    def _member(self, key: str, schemas: list[object], required: bool = False) -> Member:
        return Member([Spelling(f'{key} ":" {self._value(schemas)}', '","', '"}"')], required)

    def _array(self, parts: list[Schema]) -> str | None:
        """The term for the arrays that fit, or None to leave them to llguidance."""
        items = [part["items"] for part in parts if "items" in part]
        if self._types(items).isdisjoint(_WRITTEN_HERE):
            return None
        least = max((part.get("minItems", 0) for part in parts), default=0)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        if least > MAX_COUNT or (most is not None and most < max(least, 1)):
            return None
        item = self._value(items)
        at_most = "" if most is None or most > MAX_COUNT else most - 1
        further = f'("," {item}){{{max(least - 1, 0)},{at_most}}}' if most != 1 else ""
        return f'"[" {item} {further} "]"' + ' | "[" "]"' * (not least)

    def _number(self, parts: list[Schema], has_fraction: bool) -> str | None:
        """The term for numbers of up to 100 digits, or None if bounds limit them on both sides."""
        low = max((part["minimum"] for part in parts if "minimum" in part), default=None)
        high = min((part["maximum"] for part in parts if "maximum" in part), default=None)
        if low is None and high is None:
            return _FINITE_NUMBER if has_fraction else _READABLE_INTEGER
        if low is not None and high is not None:
            return None
        # llguidance takes the numbers that are as short as a bound, and a pattern the longer ones.
        short = {
            "type": "number" if has_fraction else "integer",
            "minimum": -MAX_INTEGER if low is None else low,
            "maximum": MAX_INTEGER if high is None else high,
        }
        sign, fraction = "-" * (low is None), r"(\.[0-9]+)?" * has_fraction
        return f"{self._left_to_llguidance([short])} | /{sign}{_PAST_ANY_BOUND}{fraction}/"

    def _left_to_llguidance(self, parts: list[Schema]) -> str:
        schema = self_contained(self._root, parts[0] if len(parts) == 1 else {"allOf": parts})
        text = json.dumps(schema) if parts else "{}"
        if text not in self._names:
            self._resolver.spend(len(text) // CHARACTERS_PER_STEP)
            self._names[text] = f"value_{len(self._names)}"
            self._rules.append(f"{self._names[text]}: {json_term(json.loads(text))}")
        return self._names[text]

    def _types(self, schemas: list[object]) -> frozenset[str]:
        """The types of the values that fit all of these. It is empty if there is no such value."""
        both = {"allOf": schemas}
        has_no_value = self._resolver.listed_values(both) == {}
        return frozenset() if has_no_value else self._resolver.types_of(both)

    def _flattened(self, schemas: list[object]) -> list[Schema]:
        """Parts that together mean the same as the schemas, but have no `$ref` or `allOf`."""
        parts: list[Schema] = []
        todo, seen = schemas[::-1], set()
        while todo:
            if isinstance(schema := todo.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                parts += self._own_parts(schema)
                todo += self._resolver.conjuncts(schema)[::-1]
        return list({id(part): part for part in parts}.values())

    def _own_parts(self, schema: Schema) -> list[Schema]:
        """Split a schema into a part with its plain keywords, and one with its `anyOf`.

        The result is remembered, because a rule is found by the `id`s of its parts.
        """
        if id(schema) not in self._split:
            own = {k: v for k, v in schema.items() if k in ENFORCED and k not in _COMBINING}
            unions = [{"anyOf": schema["anyOf"]}] if "anyOf" in schema else []
            parts = [own, *unions] if own else unions
            self._split[id(schema)] = schema, parts
            self._split |= {id(part): (part, [part]) for part in parts}
        return self._split[id(schema)][1]
