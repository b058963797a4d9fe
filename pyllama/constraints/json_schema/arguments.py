"""Splits a tool's parameters into a schema for each argument.

Some chat templates write a call's arguments not as one JSON object but one by one, as in
`<parameter=city>Oslo</parameter>`. The grammar and the parser then need each argument by itself:

    >>> [city] = arguments_of('{"properties": {"city": {"type": "string"}},'
    ...                       ' "additionalProperties": false}')
    >>> city.name, city.required, city.types, city.schema
    ('city', False, frozenset({'string'}), '{"type": "string"}')
"""

import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema.closing import listed_keys
from pyllama.constraints.json_schema.cost import MAX_SIZE, check_cost
from pyllama.constraints.json_schema.parts import (
    DEPENDENCIES,
    MAP_TO_SCHEMAS,
    Schema,
    as_dict,
    children,
    conditions,
    reachable,
    refusal,
    resolve,
)
from pyllama.constraints.json_schema.prepare import MAX_PROPERTIES
from pyllama.constraints.json_schema.reading import parsed
from pyllama.constraints.json_schema.rewrites import rewrite
from pyllama.constraints.json_schema.searching import Searcher
from pyllama.constraints.json_schema.values import CHARACTERS_PER_STEP, TYPES, Resolver
from pyllama.errors import GrammarError

_MAX_BRANCHES = 16  # each branch repeats the rules of the arguments that all of them share


class Argument(NamedTuple):
    name: str | None
    """None stands for all the keys that the schema allows without listing them."""
    required: bool
    types: frozenset[str]
    """The JSON types that it allows. Where any number fits, "integer" is there with "number"."""
    schema: str
    """JSON text, which holds a copy of every definition that it refers to."""


_ANY_ARGUMENTS = (Argument(None, False, TYPES, "{}"),)


@cached
def arguments_of(parameters_json: str) -> tuple[Argument, ...]:
    """The arguments in the schema's order, without those that no value fits.

    Where the schema is a union, they allow what any of its branches does. If it is too large to be
    split, they allow anything. Either way the finished call is checked against the whole schema.
    """
    try:
        return tuple(_arguments(parsed(parameters_json)))
    except (GrammarError, TimeoutError):
        return _ANY_ARGUMENTS


def _arguments(root: Schema) -> Iterator[Argument]:
    rewrite(root)
    resolver, searcher = Resolver(root), Searcher()
    required = resolver.fold(
        root,
        lambda part: set(part.get("required", ())),
        lambda sets: set().union(*sets),
        lambda sets: set.intersection(*sets) if sets else set(),
    )
    if len(names := listed_keys(resolver.applicable(root))) > MAX_PROPERTIES:
        raise refusal("#", "it has too many arguments")
    for name in (*names, None):
        schema = resolver.fold(root, partial(_rule_for_key, searcher, name), _all_of, _any_of)
        if types := resolver.types_of(schema):
            alone = self_contained(root, schema, resolver)
            text = json.dumps(alone)
            # Each argument is compiled by itself, with its own copy of what it shares with others.
            resolver.spend(max(len(text) // CHARACTERS_PER_STEP, _size(alone)))
            yield Argument(name, name in required, types, text)


def _size(schema: Schema) -> int:
    try:
        return check_cost(reachable(schema))
    except GrammarError:  # it will be loosened until it is within the limit
        return MAX_SIZE


@cached
def branches_of(parameters_json: str) -> tuple[str, ...]:
    """The parameters of each branch, if they are a union of a few objects. Else just themselves."""
    root = parsed(parameters_json)
    keyword = "anyOf" if "anyOf" in root else "oneOf"
    if not 0 < len(root.get(keyword, ())) <= _MAX_BRANCHES:
        return (parameters_json,)
    rest = {key: value for key, value in root.items() if key != keyword}
    both = ({"allOf": [rest, branch]} for branch in root[keyword])
    return tuple(json.dumps(self_contained(root, each)) for each in both)


def _all_of(schemas: list[object]) -> object:
    schemas = [schema for schema in schemas if schema is not True]
    if any(schema is False for schema in schemas):
        return False
    return {"allOf": schemas} if len(schemas) > 1 else next(iter(schemas), True)


def _any_of(schemas: list[object]) -> object:
    schemas = [schema for schema in schemas if schema is not False]
    if any(schema is True for schema in schemas):
        return True
    return {"anyOf": schemas} if len(schemas) > 1 else next(iter(schemas), False)


def _rule_for_key(searcher: Searcher, name: str | None, part: Schema) -> object:
    """The schema that one part has for the value of a key.

    A key that is not listed has no name here, so its value may fit the schema of any of the
    `patternProperties`. The check of the finished call tells whether it fits the right one.
    """
    if name is not None:
        return _all_of(searcher.schemas_for_key(part, name))
    by_pattern = as_dict(part.get("patternProperties"))
    return _any_of([*by_pattern.values(), part.get("additionalProperties", True)])


@cached
def of_types(schema_json: str, types: frozenset[str]) -> str:
    """The same schema, narrowed to these JSON types."""
    root = parsed(schema_json)
    narrowed = {"allOf": [root, {"type": sorted(types)} if types else False]}
    return json.dumps(self_contained(root, narrowed))


def self_contained(root: Schema, start: object, resolver: Resolver | None = None) -> Schema:
    """A copy of the part `start`, with a copy of all that it refers to in its own `$defs`.

    The work counts against the limit of the `resolver`, if there is one.
    """
    names: dict[str, str] = {}
    todo: list[str] = []

    def copied(part: object) -> object:
        if not isinstance(part, dict):
            return part
        if resolver:
            resolver.spend(1)
        kept = {key: value for key, value in part.items() if key != "$defs"}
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
    alone: Schema = copy if isinstance(copy, dict) else {"allOf": [copy]}
    for reference in todo:  # `copied` adds to this list while the loop runs
        alone.setdefault("$defs", {})[names[reference]] = copied(resolve(root, reference))
    return alone
