"""A tool's parameters one by one, for the formats that write each argument by itself."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from pyllama.constraints.json_schema.checks import (
    MAX_LENGTH,
    enforceable,
    parsed,
)
from pyllama.constraints.json_schema.closing import (
    close_objects,
    may_need_more_keys,
    member_names,
)
from pyllama.constraints.json_schema.leftovers import Patterns, member_rules
from pyllama.constraints.json_schema.parts import (
    ENFORCED,
    MAP_TO_SCHEMAS,
    Schema,
    as_dict,
    as_list,
    children,
    is_number,
    quoted,
    reachable,
    refusal,
    resolve,
)
from pyllama.constraints.json_schema.rewrites import rewrite
from pyllama.constraints.json_schema.values import (
    Resolver,
    is_combined,
    own_types,
    own_values,
)

_OF_THE_ROOT = ("$defs", "definitions", "$schema", "$id")
_CHARACTERS_PER_STEP = 20
_NOTHING = r"/[^\s\S]/"
_REGEX_PIECE = re.compile(r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?|.", re.DOTALL)
_IN_LARK = {
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"},
    **{"/": r"\/", "\n": r"\n", "\r": r"\r", "\0": r"\x00"},
}


class Argument(NamedTuple):
    name: str | None
    """None stands for all the keys that the schema allows without listing them."""
    required: bool
    types: frozenset[str]
    """The JSON types that it allows. Where any number fits, "integer" is there with "number"."""
    schema: str
    """It stands alone: what it refers to comes along."""


def closed(parameters_json: str) -> str:
    """A tool's parameters, as an object without keys that nobody listed. `{}` allows none."""
    root = parsed("{}" if parameters_json.strip() in ("", "null") else parameters_json)
    types = Resolver(root).types_of(root)
    if "object" not in types:
        example = '{"type": "object", "properties": {...}}'
        raise refusal("#", f"a tool's parameters must be an object; write {example}")
    if types != {"object"}:
        root["type"] = "object"
    close_objects(root)
    on_other_keys = ("additionalProperties", "propertyNames", "minProperties")
    is_plain = not (is_combined(root) or may_need_more_keys(root))
    if is_plain and root.keys().isdisjoint(on_other_keys) and not root.get("properties"):
        names = dict.fromkeys(map(str, as_list(root.get("required"))), True)
        root |= {"properties": names, "additionalProperties": False}
    return json.dumps(root)


def arguments_of(parameters_json: str) -> list[Argument]:
    """In the schema's order, without those that no value fits."""
    root = parsed(parameters_json)
    rewrite(root, reachable(root))
    resolver = Resolver(root)
    group = resolver.applied(root)
    if any("anyOf" in part or "oneOf" in part for part in group):
        problem = "this model writes each argument by itself, and so cannot choose among objects"
        raise refusal("#", f"{problem}; move the anyOf or oneOf into one property")
    required = [str(name) for part in group for name in as_list(part.get("required"))]
    arguments, patterns = [], Patterns()
    rules_by_name: dict[str | None, list[object]] = {
        name: [rule for part in group for rule in member_rules(part, name, patterns)]
        for name in member_names(group)
    }
    rules_by_name[None] = [_rule_for_other_keys(part) for part in group]
    for name, every_rule in rules_by_name.items():
        rules = [rule for rule in every_rule if rule is not True]
        schema = rules[0] if len(rules) == 1 else {"allOf": rules or [True]}
        if types := resolver.types_of(schema):
            text = json.dumps(standing_alone(root, schema))
            resolver.spend(len(text) // _CHARACTERS_PER_STEP)
            arguments.append(Argument(name, name in required, types, text))
        elif name in required:
            raise refusal("#", f"no value fits the required {name!r}; correct its 'type' or 'enum'")
    return arguments


def _rule_for_other_keys(part: Schema) -> object:
    """Whether a key matches the pattern that its value fits is left to the check at the end."""
    by_pattern, other = (
        as_dict(part.get("patternProperties")),
        part.get("additionalProperties", True),
    )
    return {"anyOf": [*by_pattern.values(), other]} if by_pattern else other


def of_types(schema_json: str, types: Collection[str]) -> str:
    """The same schema, narrowed to these JSON types."""
    root = parsed(schema_json)
    narrowed = {"allOf": [root, {"type": sorted(types)} if types else False]}
    return json.dumps(standing_alone(root, narrowed))


def standing_alone(root: Schema, start: object) -> Schema:
    """A copy of a part, with a copy of all that it refers to."""
    names: dict[str, str] = {}
    todo: list[str] = []

    def copied(part: object) -> object:
        if not isinstance(part, dict):
            return part
        kept = {key: value for key, value in part.items() if key not in _OF_THE_ROOT}
        for keyword in {step.partition("/")[0] for step, _ in children(part)}:
            held = part[keyword]
            if keyword in MAP_TO_SCHEMAS:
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
    # At the root, a schema without keywords would be taken for a mistake.
    alone: Schema = as_dict(copy) if as_dict(copy).keys() & ENFORCED else {"allOf": [copy]}
    for reference in todo:  # it grows meanwhile
        alone.setdefault("$defs", {})[names[reference]] = copied(resolve(root, "#", reference))
    return alone


def bare_string(schema_json: str) -> str | None:
    """A Lark terminal for the strings that fit, with no quotes or escapes. None if all do."""
    root = enforceable(schema_json, checked_later=True)
    return Resolver(root).fold(root, _own_terminal, _all_terminals, _any_terminal)


def _own_terminal(part: Schema) -> str | None:
    if "string" not in own_types(part):
        return _NOTHING
    if "format" in part:
        raise refusal("#", f"Unknown format {part['format']!r}; write a 'pattern'")
    terminals: list[str | None] = []
    if (values := own_values(part)) is not None:
        terminals.append(_any_terminal([quoted(v) for v in values.values() if isinstance(v, str)]))
    if "pattern" in part:
        terminals.append(_searching(str(part["pattern"])))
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


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, and Lark's must match all of it."""
    options: list[list[str]] = [[]]
    anchors: list[set[str]] = [set()]
    groups = classes = 0
    for piece in _REGEX_PIECE.findall(pattern):
        if piece.startswith("["):
            classes += 1
        elif classes:
            classes -= piece == "]"
        elif piece == "|" and not groups:
            options.append([])
            anchors.append(set())
            continue
        else:
            groups += (piece == "(") - (piece == ")")
            anchors[-1].add({r"\A": "^", r"\z": "$"}.get(piece, piece))
        options[-1].append(_IN_LARK.get(piece, piece))
    rest = "(?s:.*)"
    searches = (
        rest * ("^" not in found) + "".join(option) + rest * ("$" not in found)
        for option, found in zip(options, anchors, strict=True)
    )
    return f"/{'|'.join(searches)}/"
