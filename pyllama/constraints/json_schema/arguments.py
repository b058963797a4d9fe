"""Splits a tool's parameters into a schema for each argument.

Some chat templates write a call's arguments not as one JSON object but one by one, as in
`<parameter=city>Oslo</parameter>`. The grammar and the parser then need each argument by itself:

    >>> [city] = arguments_of(closed('{"properties": {"city": {"type": "string"}}}'))
    >>> city.name, city.required, city.types, city.schema
    ('city', False, frozenset({'string'}), '{"type": "string"}')

Such a template also writes a string without quotes, and `bare_string` gives the terminal for that.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

from pyllama.constraints.json_schema.closing import (
    close_objects,
    listed_keys,
    may_need_more_keys,
)
from pyllama.constraints.json_schema.parts import (
    DEPENDENCIES,
    ENFORCED,
    MAP_TO_SCHEMAS,
    Schema,
    as_dict,
    as_list,
    children,
    conditions,
    is_number,
    quoted,
    reachable,
    refusal,
    resolve,
)
from pyllama.constraints.json_schema.patterns import Searcher, as_lark_terminal
from pyllama.constraints.json_schema.prepare import (
    MAX_LENGTH,
    enforceable,
    parsed,
)
from pyllama.constraints.json_schema.rewrites import rewrite
from pyllama.constraints.json_schema.values import (
    CHARACTERS_PER_STEP,
    Resolver,
    is_combined,
    own_types,
    own_values,
)

_ROOT_KEYWORDS = ("$defs", "definitions", "$schema", "$id")
_NOTHING = r"/[^\s\S]/"  # a terminal that no text matches


class Argument(NamedTuple):
    name: str | None
    """None stands for all the keys that the schema allows without listing them."""
    required: bool
    types: frozenset[str]
    """The JSON types that it allows. Where any number fits, "integer" is there with "number"."""
    schema: str
    """JSON text, which holds a copy of every definition that it refers to."""


def closed(parameters_json: str) -> str:
    """A tool's parameters as an object that allows only the listed keys. `{}` allows no key."""
    root = parsed("{}" if parameters_json.strip() in ("", "null") else parameters_json)
    types = Resolver(root).types_of(root)
    if "object" not in types:
        example = '{"type": "object", "properties": {...}}'
        raise refusal("#", f"a tool's parameters must be an object; write {example}")
    if types != {"object"}:
        root["type"] = "object"
    close_objects(root)
    # An inner object that lists no keys is a free-form one, but such a tool has no parameters.
    on_other_keys = ("additionalProperties", "propertyNames", "minProperties")
    is_plain = not (is_combined(root) or may_need_more_keys(root))
    if is_plain and root.keys().isdisjoint(on_other_keys) and not root.get("properties"):
        names = dict.fromkeys(map(str, as_list(root.get("required"))), True)
        root |= {"properties": names, "additionalProperties": False}
    return json.dumps(root)


def arguments_of(parameters_json: str) -> list[Argument]:
    """The arguments in the schema's order. An optional one that no value fits is left out."""
    root = parsed(parameters_json)
    rewrite(root, reachable(root))
    resolver = Resolver(root)
    group = resolver.applicable(root)
    if any("anyOf" in part or "oneOf" in part for part in group):
        problem = "this model writes each argument by itself, and so cannot choose among objects"
        raise refusal("#", f"{problem}; move the anyOf or oneOf into one property")
    required = [str(name) for part in group for name in as_list(part.get("required"))]
    arguments, searcher = [], Searcher()
    rules_by_name: dict[str | None, list[object]] = {
        name: [rule for part in group for rule in searcher.schemas_for_key(part, name)]
        for name in listed_keys(group)
    }
    rules_by_name[None] = [_rule_for_other_keys(part) for part in group]
    for name, every_rule in rules_by_name.items():
        rules = [rule for rule in every_rule if rule is not True]
        schema = rules[0] if len(rules) == 1 else {"allOf": rules or [True]}
        if types := resolver.types_of(schema):
            text = json.dumps(self_contained(root, schema))
            resolver.spend(len(text) // CHARACTERS_PER_STEP)
            arguments.append(Argument(name, name in required, types, text))
        elif name in required:
            raise refusal("#", f"no value fits the required {name!r}; correct its 'type' or 'enum'")
    return arguments


def _rule_for_other_keys(part: Schema) -> object:
    """The schema for the value of a key that the part does not list.

    The key is not known here, so the value may fit the schema of any of the `patternProperties`.
    The check of the finished call tells whether it fits the right one.
    """
    by_pattern = as_dict(part.get("patternProperties"))
    other = part.get("additionalProperties", True)
    return {"anyOf": [*by_pattern.values(), other]} if by_pattern else other


def of_types(schema_json: str, types: Collection[str]) -> str:
    """The same schema, narrowed to these JSON types."""
    root = parsed(schema_json)
    narrowed = {"allOf": [root, {"type": sorted(types)} if types else False]}
    return json.dumps(self_contained(root, narrowed))


def self_contained(root: Schema, start: object) -> Schema:
    """A copy of the part `start`, with a copy of all that it refers to in its own `$defs`."""
    names: dict[str, str] = {}
    todo: list[str] = []

    def copied(part: object) -> object:
        if not isinstance(part, dict):
            return part
        kept = {key: value for key, value in part.items() if key not in _ROOT_KEYWORDS}
        for keyword in {step.partition("/")[0] for step, _ in (*children(part), *conditions(part))}:
            held = part[keyword]
            if keyword in MAP_TO_SCHEMAS or keyword in DEPENDENCIES:
                kept[keyword] = {name: copied(inner) for name, inner in held.items()}
            else:
                kept[keyword] = list(map(copied, held)) if isinstance(held, list) else copied(held)
        if "$ref" in part:
            if part["$ref"] not in names:
                names[part["$ref"]] = str(len(names))
                todo.append(part["$ref"])
            kept["$ref"] = f"#/$defs/{names[part['$ref']]}"
        return kept

    copy = copied(start)
    # `intent` takes a root without keywords for a mistake, so such a copy goes inside an `allOf`.
    alone: Schema = as_dict(copy) if as_dict(copy).keys() & ENFORCED else {"allOf": [copy]}
    for reference in todo:  # `copied` adds to this list while the loop runs
        alone.setdefault("$defs", {})[names[reference]] = copied(resolve(root, "#", reference))
    return alone


def bare_string(schema_json: str) -> str | None:
    """A Lark terminal for the schema's strings, with no quotes or escapes. None if any will do."""
    root = enforceable(schema_json, checked_later=True)
    return Resolver(root).fold(root, _own_terminal, _all_terminals, _any_terminal)


def _own_terminal(part: Schema) -> str | None:
    """The terminal for one part alone. Here and below, None stands for any text."""
    if "string" not in own_types(part):
        return _NOTHING
    if "format" in part:
        raise refusal("#", f"Unknown format {part['format']!r}; write a 'pattern'")
    terminals: list[str | None] = []
    if (values := own_values(part)) is not None:
        terminals.append(_any_terminal([quoted(v) for v in values.values() if isinstance(v, str)]))
    if "pattern" in part:
        terminals.append(as_lark_terminal(str(part["pattern"])))
    least, most = part.get("minLength", 0), part.get("maxLength")
    if not all(is_number(length) and length >= 0 for length in (least, most or 0)):
        raise refusal("#", "'minLength' and 'maxLength' must be whole numbers, 0 or more")
    if least or most is not None:
        terminals.append(f"/(?s:.{{{int(least)},{'' if most is None else int(most)}}})/")
    return _all_terminals(terminals)


def _all_terminals(terminals: list[str | None]) -> str | None:
    given = [terminal for terminal in terminals if terminal is not None]
    return _NOTHING if _NOTHING in given else _joined(" & ", given) or None


def _any_terminal(terminals: list[str | None]) -> str | None:
    if None in terminals:
        return None
    return _joined(" | ", [t for t in terminals if t and t != _NOTHING]) or _NOTHING


def _joined(operator: str, terminals: list[str]) -> str:
    if sum(map(len, terminals)) > MAX_LENGTH:
        problem = f"written out, a string's rules are past the limit of {MAX_LENGTH:,} characters"
        raise refusal("#", f"{problem}; use fewer values and patterns")
    text = operator.join(dict.fromkeys(terminals))
    return f"({text})" if len(terminals) > 1 else text
