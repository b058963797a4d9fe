"""What a part of a JSON schema allows, seen through `$ref`, `allOf`, `anyOf` and `oneOf`."""

import json
from collections.abc import Callable
from typing import TypeVar

from pyllama.constraints.json_schema.parts import (
    COMBINE_SCHEMAS,
    Schema,
    as_list,
    refusal,
    resolve,
)

TYPES = frozenset(("object", "array", "string", "number", "integer", "boolean", "null"))
MAX_DEPTH = 100
MAX_STEPS = 300_000  # parts visited and values listed

_T = TypeVar("_T")
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def is_combined(part: Schema) -> bool:
    return not part.keys().isdisjoint(("$ref", *COMBINE_SCHEMAS))


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES.get(type(value), "integer")


def own_types(part: Schema) -> frozenset[str]:
    """The types that `type` allows. "number" brings "integer" with it."""
    types = frozenset(map(str, as_list(part.get("type")) or [part.get("type")]))
    if "type" not in part:
        return TYPES
    return types | {"integer"} if "number" in types else types


def identity(value: object) -> str:
    """Equal for the values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, str):
        return json.dumps(value)
    plain = json.loads(json.dumps(value), parse_float=_whole_if_possible)
    return json.dumps(plain, sort_keys=True)


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


Listed = dict[str, object] | None
"""Values by their `identity`, or None if they are not listed."""


def own_values(part: Schema) -> Listed:
    lists = [as_list(part["enum"])] if "enum" in part else []
    lists += [[part["const"]]] if "const" in part else []
    return in_all([{identity(value): value for value in values} for values in lists])


def in_all(lists: list[Listed]) -> Listed:
    if not (given := [values for values in lists if values is not None]):
        return None
    if len(given) == 1:
        return given[0]
    return {key: value for key, value in given[0].items() if all(key in other for other in given)}


def in_any(lists: list[Listed]) -> Listed:
    if None in lists:
        return None
    return {key: value for values in lists for key, value in (values or {}).items()}


class Resolver:
    """Answers for the parts of one schema, and counts its work, since many may share one target."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            problem = f"following its references takes more than the limit of {MAX_STEPS:,} steps"
            raise refusal("#", f"{problem}; use fewer values, sets and unions")

    def joined(self, part: Schema) -> list[object]:
        """The parts that a value of this one must also fit."""
        target = [resolve(self._root, "#", part["$ref"])] if "$ref" in part else []
        return [*target, *as_list(part.get("allOf"))]

    def fold(
        self,
        start: object,
        own: Callable[[Schema], _T],
        all_of: Callable[[list[_T]], _T],
        any_of: Callable[[list[_T]], _T],
    ) -> _T:
        """Combine what `own` says of each part that applies to the same value."""
        known: dict[int, _T] = {}

        def visit(part: object, depth: int) -> _T:
            self.spend(1)
            if not isinstance(part, dict):
                return any_of([]) if part is False else all_of([])
            if depth > MAX_DEPTH:
                problem = f"its $ref, allOf and anyOf nest deeper than the limit of {MAX_DEPTH}"
                raise refusal("#", f"{problem}; use fewer definitions")
            if id(part) not in known:
                self.spend(len(as_list(part.get("enum"))))
                known[id(part)] = any_of([])  # going round a circle adds no value
                factors = [own(part), *(visit(inner, depth + 1) for inner in self.joined(part))]
                for options in (part[key] for key in ("anyOf", "oneOf") if key in part):
                    factors.append(any_of([visit(o, depth + 1) for o in as_list(options)]))
                known[id(part)] = all_of(factors)
            return known[id(part)]

        return visit(start, 0)

    def applied(self, start: object) -> list[Schema]:
        """The part, and all that may apply to the same value."""
        found: list[Schema] = []
        self.fold(start, found.append, lambda _: None, lambda _: None)
        return found

    def types_of(self, start: object) -> frozenset[str]:
        def own(part: Schema) -> frozenset[str]:
            values = own_values(part)
            return own_types(part) & (TYPES if values is None else {*map(type_of, values.values())})

        return self.fold(
            start, own, lambda sets: TYPES.intersection(*sets), lambda s: frozenset().union(*s)
        )

    def listed_values(self, start: object) -> Listed:
        """The only values that can fit. Other keywords may rule out some of them."""

        def own(part: Schema) -> Listed:
            types, values = own_types(part), own_values(part)
            if values is None and types <= {"boolean", "null"}:
                return {identity(v): v for v in (True, False, None) if type_of(v) in types}
            return values

        return self.fold(start, own, in_all, in_any)
