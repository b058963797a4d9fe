"""Refuses the uses of `$ref` that llguidance would crash on, or that no value could ever finish.

    {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}

Every value of this schema holds another, so a model would open objects until its tokens ran out.
"""

from collections import defaultdict

from pyllama.constraints.json_schema.parts import (
    Schema,
    as_list,
    children,
    escaped,
    is_number,
    refusal,
)

MAX_REFERENCE_DEPTH = 1000  # llguidance follows references by recursion, on the C stack


def check_references(parts: dict[str, Schema]) -> None:
    # llguidance enters each target at most once on its way down, and goes no deeper to reach a
    # `$ref` than that `$ref` is nested. So the sum of these depths bounds its recursion.
    depths: dict[str, int] = {}
    for path, part in parts.items():
        if "$ref" in part:
            depths[part["$ref"]] = max(depths.get(part["$ref"], 0), path.count("/") // 2 + 1)
    if not depths:
        return
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        problem = f"its references could nest deeper than the limit of {MAX_REFERENCE_DEPTH}"
        raise refusal("#", f"{problem}; use fewer definitions")
    if endless := depths.keys() & endless_parts(parts):
        problem = "every value of it must hold another, without end"
        raise refusal(min(endless), f"{problem}; make the inner one optional, or let it be null")


def endless_parts(parts: dict[str, Schema]) -> set[str]:
    """The paths of the parts that have no finite value.

    A part has a finite value once each of its `_needs` is met by a part that has one. This starts
    from the parts that need nothing, and works outwards. Those that are never reached are endless.
    """
    unmet: dict[str, set[int]] = {}  # for each part, the indexes of its needs that are still open
    meets = defaultdict(list)  # for each part, the needs of others that it would meet
    for path, part in parts.items():
        unmet[path] = set()
        for index, choices in enumerate(_needs(path, part)):
            if all(choice in parts for choice in choices):
                unmet[path].add(index)
                for choice in choices:
                    meets[choice].append((path, index))
    finite = [path for path in parts if not unmet[path]]
    while finite:
        for path, index in meets.pop(finite.pop(), ()):
            unmet[path].discard(index)
            if not unmet[path]:
                finite.append(path)
    return {path for path in parts if unmet[path]}


def _needs(path: str, part: Schema) -> list[list[str]]:
    """Lists of paths. A value of the part needs a value of at least one part from each list."""
    steps = [step for step, _ in children(part)]
    needed = [step for step in steps if step.startswith("allOf/")]
    if part.get("type") in ("object", ["object"]):
        needed += (f"properties/{escaped(str(name))}" for name in as_list(part.get("required")))
    if part.get("type") in ("array", ["array"]) and is_number(least := part.get("minItems")):
        first = [step for step in steps if step.startswith("prefixItems/")]
        needed += [step for index, step in enumerate([*first, "items"]) if index < least]
    options = [[step] for step in needed]
    options += ([step for step in steps if step.startswith(kind)] for kind in ("anyOf", "oneOf"))
    needs = [[f"{path}/{step}" for step in option] for option in options if option]
    return [*needs, [part["$ref"]]] if "$ref" in part else needs
