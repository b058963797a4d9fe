"""Checks a finished value against its whole schema, with the `jsonschema` library.

A grammar cannot enforce every keyword token by token. It lets a model write `[1, 1]` where the
items must be unique, so chat passes each finished value to `check_fits`:

    >>> check_fits('{"type": "array", "uniqueItems": true}', [1, 1])
    Traceback (most recent call last):
    ValueError: the value does not fit its JSON schema: # breaks 'uniqueItems' (an item is repeated)

The check must agree with the grammar, and it may run on an engine's thread with a schema that a
client sent. So formats and patterns mean here what they mean to the grammar, and a few of the
library's keywords are replaced by the functions at the end of this module, each of which says why.
"""

import contextlib
import functools
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from pyllama._support.extras import needs_extra
from pyllama.constraints.cache import cached
from pyllama.constraints.json_schema import searching
from pyllama.constraints.json_schema.parts import (
    COMBINE_SCHEMAS,
    Schema,
    as_dict,
    dependencies,
    escaped,
    is_number,
    reachable,
    resolve,
)
from pyllama.constraints.json_schema.reading import parsed
from pyllama.constraints.json_schema.rewrites import write_as_patterns
from pyllama.constraints.json_schema.values import Resolver, canonical

if TYPE_CHECKING:
    from jsonschema import ValidationError

_CAUSES_SHOWN = 4

_Errors = Iterator["ValidationError"]


def check_fits(schema_json: str, value: object) -> None:
    """Raise a `ValueError` that says where and why, unless the value fits the schema."""
    try:
        problem = _Check(prepare_check(schema_json)).problem(value)
    except RecursionError:
        problem = "it is nested too deeply to check"
    except TimeoutError:
        problem = f"checking it takes more than the limit of {searching.MAX_SECONDS} seconds"
    if problem:
        raise ValueError(f"the value does not fit its JSON schema: {problem}")


@cached
def prepare_check(schema_json: str) -> Schema:
    """The schema as the check reads it. An early call keeps this work off an engine's thread."""
    _validator_class()
    root = parsed(schema_json)
    for part in reachable(root, with_conditions=True).values():
        if part.get("format") != "regex":
            write_as_patterns(part)
    return root


class _Check:
    """The state of checking one value."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.searcher = searching.Searcher()
        # The first error, or None, for each pair of a `$ref` and the `id` of a value. Each holds
        # its value, so that no `id` is reused.
        self.results: dict[tuple[str, int], tuple[object, ValidationError | None]] = {}

    def problem(self, value: object) -> str | None:
        token = _current.set(self)
        try:
            error = _first_error(self.root, value)
        finally:
            _current.reset(token)
        if error is None:
            return None
        return " and ".join(dict.fromkeys(itertools.islice(_causes(error, "#"), _CAUSES_SHOWN)))


# The library has no way to hand state to a keyword's function, and a class of validator takes too
# long to make for each value.
_current: ContextVar[_Check] = ContextVar("check")


def _causes(error: "ValidationError", pointer: str) -> Iterator[str]:
    """Describe the error. That of a union or a `$ref` is described by the errors inside it."""
    pointer += "".join(f"/{escaped(str(step))}" for step in error.relative_path)
    for inner in error.context or ():
        yield from _causes(inner, pointer)
    if not error.context:
        if "propertyNames" in error.relative_schema_path:
            pointer = f"the key {error.instance!r:.80} of {pointer}"
        rule = repr(error.validator) if error.validator else "its schema"
        yield f"{pointer} breaks {rule} ({error.message:.150})"


@functools.cache
def _validator_class() -> Any:
    with needs_extra("json", "A JSON schema"):
        from jsonschema import Draft7Validator, Draft202012Validator, validators

    keywords = {
        **Draft202012Validator.VALIDATORS,
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "$ref": _reference,
        "format": _format,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "propertyNames": _property_names,
        "unevaluatedProperties": _unevaluated_properties,
        "unevaluatedItems": _unevaluated_items,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
        "contentMediaType": _content_media_type,
    }
    return validators.create({}, keywords, applicable_validators=_keywords_in_time)


def _first_error(root: Schema, value: object) -> "ValidationError | None":
    validator_class = _validator_class()
    from referencing import Registry  # it is installed with jsonschema

    # The library's default registry downloads a `$ref` that is a URL. An empty one cannot.
    return next(validator_class(root, registry=Registry()).iter_errors(value), None)


def _keywords_in_time(part: Any) -> Iterable[tuple[str, Any]]:
    """The library calls this for each part that it visits, so the time limit is kept here."""
    if time.thread_time() > _current.get().searcher.deadline:
        raise TimeoutError
    return as_dict(part).items()


def _error(message: str, **details: Any) -> "ValidationError":
    from jsonschema import ValidationError

    return ValidationError(message, **details)


def _reference(validator: Any, reference: str, value: object, part: Schema) -> _Errors:
    """Remembers each result, since unions of references would otherwise take exponential time."""
    check, key = _current.get(), (reference, id(value))
    if key not in check.results:
        # A reference that leads back to itself finds this error, and so does not recurse for ever.
        check.results[key] = value, _error("it refers to itself", validator="$ref")
        errors = validator.descend(value, resolve(check.root, reference))
        check.results[key] = value, next(errors, None)
    if error := check.results[key][1]:
        yield _error("", context=[error])  # the library adds its path to the error that it is given


def _format(validator: Any, name: str, value: object, part: Schema) -> _Errors:
    """Every other format has become a pattern. The library would compile this one with no limit."""
    if name == "regex" and isinstance(value, str) and not searching.is_well_formed(value):
        yield _error(f"{value!r:.60} is not a regular expression")


def _pattern(validator: Any, pattern: str, value: object, part: Schema) -> _Errors:
    """This and the next two search as the grammar does, where the library would use `re`."""
    if isinstance(value, str) and not _current.get().searcher.search(pattern, value):
        yield _error(f"{value!r:.60} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Schema, value: object, part: Schema) -> _Errors:
    for key, member in as_dict(value).items():
        for pattern, schema in by_pattern.items():
            if _current.get().searcher.search(pattern, key):
                yield from validator.descend(member, schema, path=key)


def _additional_properties(validator: Any, schema: object, value: object, part: Schema) -> _Errors:
    search, patterns = _current.get().searcher.search, part.get("patternProperties", ())
    for key, member in as_dict(value).items():
        if key in part.get("properties", ()) or any(search(pattern, key) for pattern in patterns):
            continue
        if schema is False:
            yield _error(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(member, schema, path=key)


def _property_names(validator: Any, names: object, value: object, part: Schema) -> _Errors:
    """Takes the key "1" for the number 1 where names are numbers, as in `dict[int, X]`."""
    for key in as_dict(value):
        if error := next(validator.descend(key, names), None):
            resolver = Resolver(_current.get().root)
            if "string" not in resolver.types_of(names) or resolver.listed_values(names):
                with contextlib.suppress(ValueError):
                    meant = json.loads(key)
                    if not isinstance(meant, str) and _fits(validator, meant, names):
                        continue
            yield error


def _unevaluated_properties(validator: Any, schema: object, value: object, part: Schema) -> _Errors:
    """This and the next avoid the library's own use of `re`, and its way of following a `$ref`."""
    if not isinstance(value, dict):
        return
    keys, search = set(value), _current.get().searcher.search
    for rule in _rules_met(validator, part, value):
        if "additionalProperties" in rule or (rule is not part and "unevaluatedProperties" in rule):
            return
        keys.difference_update(rule.get("properties", ()))
        for pattern in rule.get("patternProperties", ()):
            keys = {key for key in keys if not search(pattern, key)}
    for key in sorted(keys):
        if not _fits(validator, value[key], schema):
            yield _error(f"the key {key!r} is not allowed, or not with this value")


def _unevaluated_items(validator: Any, schema: object, value: object, part: Schema) -> _Errors:
    if not isinstance(value, list):
        return
    indexes = set(range(len(value)))
    for rule in _rules_met(validator, part, value):
        if "items" in rule or (rule is not part and "unevaluatedItems" in rule):
            return
        indexes.difference_update(range(len(rule.get("prefixItems", ()))))
        if "contains" in rule:
            indexes = {n for n in indexes if not _fits(validator, value[n], rule["contains"])}
    for index in sorted(indexes):
        if not _fits(validator, value[index], schema):
            yield _error(f"item {index} is not allowed, or not with this value")


def _rules_met(validator: Any, part: Schema, value: object) -> Iterator[Schema]:
    """The part, and each other one that applies to the same value and that the value fits."""
    todo, seen = [part], {id(part)}
    while todo:
        yield (rule := todo.pop())
        others = [inner for keyword in COMBINE_SCHEMAS for inner in rule.get(keyword, ())]
        others += (needed for key, needed in dependencies(rule) if key in as_dict(value))
        if "$ref" in rule:
            others.append(resolve(_current.get().root, rule["$ref"]))
        if "if" in rule:
            branch = "then" if _fits(validator, value, rule["if"]) else "else"
            others += (rule["if"], rule.get(branch))
        for other in others:
            if isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                todo += [other] if _fits(validator, value, other) else []


def _fits(validator: Any, value: object, schema: object) -> bool:
    return next(validator.descend(value, schema), None) is None


def _multiple_of(validator: Any, step: float, value: object, part: Schema) -> _Errors:
    """Divides in decimal. The library divides floats, by which 0.3 is no multiple of 0.1."""
    if is_number(value) and (
        abs(value) == math.inf or Fraction(repr(value)) % Fraction(repr(step))
    ):
        yield _error(f"{value} is not a multiple of {step}")


def _unique_items(validator: Any, unique: bool, value: object, part: Schema) -> _Errors:
    """Takes linear time. The library compares every pair of objects, with no way to stop it."""
    if unique and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
        yield _error("an item is repeated")


def _content_media_type(validator: Any, media_type: str, value: object, part: Schema) -> _Errors:
    """The library ignores this keyword, but whoever wrote it is going to parse the text."""
    holds_json = media_type == "application/json" and "contentEncoding" not in part
    if holds_json and isinstance(value, str):
        try:
            json.loads(value)
        except ValueError as error:
            yield _error(f"it is not JSON: {error}")
