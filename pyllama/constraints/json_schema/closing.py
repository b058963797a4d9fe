"""Keeps a model from inventing keys, which JSON Schema allows unless it is told otherwise.

An object is closed by giving it `"additionalProperties": false`. That keyword sees only the
`properties` beside it, so where several parts describe one object, closing each would leave no
valid value. The outermost part is closed instead, and is given the keys of all:

    >>> schema = {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}
    >>> close_objects(schema)
    >>> schema["properties"], schema["additionalProperties"]
    ({'a': True, 'b': True}, False)
"""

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
from pyllama.constraints.json_schema.values import Resolver, is_combined

_ABOUT_UNLISTED_KEYS = ("additionalProperties", "propertyNames", "patternProperties")


def close_objects(root: Schema) -> None:
    """In place, forbid other keys where some are listed and `additionalProperties` is not given."""
    resolver = Resolver(root)
    parts = list(reachable(root).values())
    partial = _partial_descriptions(resolver, parts)
    for part in parts:
        if id(part) in partial or "additionalProperties" in part:
            continue
        group = resolver.applicable(part) if _count_descriptions(resolver, part) > 1 else [part]
        names = listed_keys(group)
        if any(key in other for other in group[1:] for key in _ABOUT_UNLISTED_KEYS):
            continue
        if part.get("patternProperties"):
            part["additionalProperties"] = False
        elif any(as_dict(other.get("properties")) for other in group):
            least = part.get("minProperties")
            if not (is_number(least) and least > len(names)):
                part["properties"] = dict.fromkeys(names, True) | as_dict(part.get("properties"))
                part["additionalProperties"] = False


def close_parameters(root: Schema) -> None:
    """Like `close_objects`, for a tool's parameters. If they list no key, they allow none."""
    close_objects(root)
    # An inner object that lists no keys is a free-form one, but such a tool has no parameters.
    on_other_keys = ("additionalProperties", "propertyNames", "minProperties")
    is_plain = not (is_combined(root) or may_need_more_keys(root))
    if is_plain and root.keys().isdisjoint(on_other_keys) and not root.get("properties"):
        names = dict.fromkeys(root.get("required", ()), True)
        root |= {"properties": names, "additionalProperties": False}


def listed_keys(group: list[Schema]) -> list[str]:
    """The keys that these parts list or require, including those that a dependency requires."""
    needed = [keys for part in group for _, keys in dependencies(part) if isinstance(keys, list)]
    group = [*group, *({"required": keys} for keys in needed)]
    listed = [name for part in group for name in as_dict(part.get("properties"))]
    required = [str(name) for part in group for name in as_list(part.get("required"))]
    return list(dict.fromkeys([*listed, *required]))


def may_need_more_keys(part: Schema) -> bool:
    """Whether `then`, `else` or a dependent schema might ask for keys that nothing else lists."""
    asks_for_none = ("not", "if", "contains", "unevaluatedItems")
    allows_others = part.get("unevaluatedProperties") is True
    return allows_others or any(step not in asks_for_none for step, _ in conditions(part))


def _count_descriptions(resolver: Resolver, part: Schema) -> int:
    """How many schemas describe the value's members together. A whole union counts as one."""
    own = not part.keys().isdisjoint(("properties", "patternProperties", "required", "items"))
    return own + len(resolver.conjuncts(part)) + ("anyOf" in part) + ("oneOf" in part)


def _partial_descriptions(resolver: Resolver, parts: list[Schema]) -> set[int]:
    """The `id` of each part that must stay open, as other parts may list more of its keys."""
    todo: list[object] = []  # these stay open, and so does everything inside them
    found: set[int] = set()  # these stay open, but the objects inside them may be closed
    for part in parts:
        # Closing a part that a condition uses would change which values meet the condition.
        todo += (schema for _, schema in conditions(part))
        has_several = _count_descriptions(resolver, part) > 1
        group = resolver.applicable(part) if has_several else [part]
        if any(map(may_need_more_keys, group)):
            todo.append(part)
        if has_several:
            found.update(map(id, group[1:]))
            # A property or item that two parts of the group describe is partial in each.
            members: dict[str, list[object]] = {}
            for step, child in (pair for other in group for pair in children(other)):
                if not step.startswith(("allOf/", "anyOf/", "oneOf/")):
                    members.setdefault(step, []).append(child)
            todo += (child for same in members.values() if len(same) > 1 for child in same)
    below: set[int] = set()
    while todo:
        if isinstance(inner := todo.pop(), dict) and id(inner) not in below:
            below.add(id(inner))
            todo += resolver.conjuncts(inner)
            todo += (child for _, child in (*children(inner), *conditions(inner)))
    return found | below
