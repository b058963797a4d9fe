"""Keeps a model from inventing keys, which JSON Schema allows unless it is told otherwise."""

from pyllama.core.constraints.json_schema.parts import (
    Schema,
    as_dict,
    as_list,
    children,
    dependencies,
    is_number,
    reachable,
)
from pyllama.core.constraints.json_schema.values import Resolver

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
    """The keys that these parts name, even if only under a condition."""
    conditional = [as_dict(part.get(key)) for part in group for key in ("then", "else")]
    for _, needed in (pair for part in group for pair in dependencies(part)):
        conditional.append({"required": needed} if isinstance(needed, list) else as_dict(needed))
    group = [*group, *conditional]
    listed = [name for part in group for name in as_dict(part.get("properties"))]
    required = [str(name) for part in group for name in as_list(part.get("required"))]
    return list(dict.fromkeys([*listed, *required]))


def _factors(resolver: Resolver, part: Schema) -> int:
    """How many schemas have a say on the members of the part's value."""
    own = not part.keys().isdisjoint(("properties", "patternProperties", "required", "items"))
    return own + len(resolver.joined(part)) + ("anyOf" in part) + ("oneOf" in part)


def _halves(resolver: Resolver, parts: list[Schema]) -> set[int]:
    """The parts that may list only some keys of their object, since another lists the others."""
    todo: list[object] = []
    found: set[int] = set()
    for part in parts:
        if _factors(resolver, part) > 1:
            group = resolver.applied(part)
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
            todo += [*resolver.joined(inner), *(child for _, child in children(inner))]
    return found | below
