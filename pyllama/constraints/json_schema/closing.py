"""Keeps a model from inventing keys, which JSON Schema allows unless it is told otherwise."""

from pyllama.constraints.json_schema.parts import (
    Schema,
    as_dict,
    as_list,
    children,
    conditions,
    dependencies,
    is_number,
    reachable,
)
from pyllama.constraints.json_schema.values import Resolver

_ON_OTHER_KEYS = ("additionalProperties", "propertyNames")


def close_objects(root: Schema) -> None:
    """In place, forbid other keys where some are listed and `additionalProperties` is not given."""
    resolver = Resolver(root)
    parts = list(reachable(root).values())
    halves = _halves(resolver, parts)
    for part in parts:
        if id(part) in halves or "additionalProperties" in part:
            continue
        group = resolver.applied(part) if _factors(resolver, part) > 1 else [part]
        names = member_names(group)
        if any(key in other for other in group[1:] for key in _ON_OTHER_KEYS):
            continue
        if any("patternProperties" in other for other in group[1:]):
            continue
        if part.get("patternProperties"):
            part["additionalProperties"] = False
        elif any(as_dict(other.get("properties")) for other in group):
            least = part.get("minProperties")
            if not (is_number(least) and least > len(names)):
                part["properties"] = dict.fromkeys(names, True) | as_dict(part.get("properties"))
                part["additionalProperties"] = False


def member_names(group: list[Schema]) -> list[str]:
    """The keys that these parts list or require, even if only beside another key."""
    needed = [keys for part in group for _, keys in dependencies(part) if isinstance(keys, list)]
    group = [*group, *({"required": keys} for keys in needed)]
    listed = [name for part in group for name in as_dict(part.get("properties"))]
    required = [str(name) for part in group for name in as_list(part.get("required"))]
    return list(dict.fromkeys([*listed, *required]))


def may_need_more_keys(part: Schema) -> bool:
    """Whether a condition can ask for keys that the part does not list, at any depth."""
    return any(step not in ("not", "if") for step, _ in conditions(part))


def _factors(resolver: Resolver, part: Schema) -> int:
    """How many schemas have a say on the members of the part's value."""
    own = not part.keys().isdisjoint(("properties", "patternProperties", "required", "items"))
    return own + len(resolver.joined(part)) + ("anyOf" in part) + ("oneOf" in part)


def _halves(resolver: Resolver, parts: list[Schema]) -> set[int]:
    """The parts that may list only some keys of their object, since another lists the others."""
    todo: list[object] = []
    found: set[int] = set()
    for part in parts:
        # Closing what a condition refers to would change when it holds.
        todo += (schema for _, schema in conditions(part))
        is_combined = _factors(resolver, part) > 1
        group = resolver.applied(part) if is_combined else [part]
        if any(map(may_need_more_keys, group)):
            todo.append(part)
        if is_combined:
            found.update(map(id, group[1:]))
            members: dict[str, list[object]] = {}
            for step, child in (pair for other in group for pair in children(other)):
                if not step.startswith(("allOf/", "anyOf/", "oneOf/")):
                    members.setdefault(step, []).append(child)
            todo += (child for same in members.values() if len(same) > 1 for child in same)
    below: set[int] = set()
    while todo:
        if isinstance(inner := todo.pop(), dict) and id(inner) not in below:
            below.add(id(inner))
            todo += resolver.joined(inner)
            todo += (child for _, child in (*children(inner), *conditions(inner)))
    return found | below
