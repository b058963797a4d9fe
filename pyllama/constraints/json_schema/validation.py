"""Checks a finished value against its whole schema, with the `jsonschema` library.

A grammar cannot enforce every keyword token by token. It lets a model write `[1, 1]` where the
items must be unique, so chat passes each finished value to `check_fits`:

    >>> check_fits('{"type": "array", "uniqueItems": true}', [1, 1])
    Traceback (most recent call last):
    ValueError: the value does not fit its JSON schema: # breaks 'uniqueItems' (an item is repeated)

The check must agree with the grammar, and it may run on an engine's thread with a schema that a
client sent. So the schema gets the same rewrites as the grammar's, and a few of the library's
keywords are replaced by the functions at the end of this module, each of which says why.
"""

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
from pyllama.constraints.json_schema.parts import (
    COMBINE_SCHEMAS,
    CONDITIONS,
    COUNTS,
    DEPENDENCIES,
    MAP_TO_SCHEMAS,
    NUMERIC,
    Schema,
    as_dict,
    dependencies,
    escaped,
    is_number,
    reachable,
    refusal,
    resolve,
)
from pyllama.constraints.json_schema.patterns import Searcher
from pyllama.constraints.json_schema.prepare import NOT_SUPPORTED, check_keywords, parsed
from pyllama.constraints.json_schema.rewrites import rewrite, write_as_patterns
from pyllama.constraints.json_schema.values import TYPES, canonical, own_types

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_SECONDS = 10  # of the thread's CPU time, for one value
_CAUSES_SHOWN = 4
# What the library expects each keyword to hold.
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys([*NUMERIC, *COUNTS], (int, float)),
    **dict.fromkeys([*COMBINE_SCHEMAS, "enum", "prefixItems"], list),
    **dict.fromkeys([*MAP_TO_SCHEMAS, *DEPENDENCIES], dict),
    **dict.fromkeys(["not", "if", "then", "else"], (dict, bool)),
    "required": (list, bool),
    "pattern": str,
}

_Errors = Iterator["ValidationError"]


def check_fits(schema_json: str, value: object) -> None:
    """Raise a `ValueError` that says where and why, unless the value fits the schema."""
    root = parsed(schema_json)
    rewrite(root, reachable(root))
    try:
        problem = _Check(root).problem(value)
    except RecursionError:
        problem = "it is nested too deeply to check"
    except TimeoutError:
        problem = f"checking it takes more than the limit of {MAX_SECONDS} seconds"
    if problem:
        raise ValueError(f"the value does not fit its JSON schema: {problem}")


def check_can_be_checked(schema_json: str) -> None:
    """Raise a `GrammarError`, before anything is generated, if `check_fits` could not do its job.

    llguidance vets the parts that the grammar enforces, but never sees those inside conditions.
    """
    _validator_class()  # so that the slow import is on the caller's thread, and not an engine's
    root, searcher = parsed(schema_json), Searcher()
    for path, part in reachable(root, with_conditions=True).items():
        check_keywords(path, part)
        write_as_patterns(part)
    in_grammar = reachable(root)
    for path, part in reachable(root, with_conditions=True).items():
        for keyword in part.keys() & (CONDITIONS if path in in_grammar else _PYTHON_TYPES):
            if not isinstance(part[keyword], _PYTHON_TYPES[keyword]):
                raise refusal(path, f"{keyword!r} has a value of the wrong type")
        for key, needed in dependencies(part):
            if not isinstance(needed, list | dict | bool):
                raise refusal(path, f"what {key!r} depends on has the wrong type; write a list")
        if path not in in_grammar:
            own = [part["pattern"]] if "pattern" in part else []
            for pattern in (*own, *as_dict(part.get("patternProperties"))):
                searcher.search(pattern, "")


def has_conditions(schema_json: str) -> bool:
    parts = reachable(parsed(schema_json)).values()
    return any(keyword in part for part in parts for keyword in CONDITIONS)


class _Check:
    """The state of checking one value."""

    def __init__(self, root: Schema) -> None:
        parts = reachable(root, with_conditions=True).values()
        self.root = root
        self.searcher = Searcher()
        self.deadline = time.thread_time() + MAX_SECONDS
        # The first error, or None, for each pair of a `$ref` and the `id` of a value.
        self.results: dict[tuple[str, int], ValidationError | None] = {}
        # These are looked up first, because `_update_draft` moves parts that they may lead to.
        self.targets = {p["$ref"]: resolve(root, "#", p["$ref"]) for p in parts if "$ref" in p}
        for part in parts:
            write_as_patterns(part)
            _update_draft(part)

    def problem(self, value: object) -> str | None:
        token = _current.set(self)
        try:
            error = _first_error(self.root, value)
        except (TypeError, AttributeError) as cause:  # the library takes a schema to be well formed
            raise refusal("#", f"a keyword has a value of the wrong type ({cause})") from cause
        finally:
            _current.reset(token)
        if error is None:
            return None
        return " and ".join(dict.fromkeys(itertools.islice(_causes(error, "#"), _CAUSES_SHOWN)))


# The library has no way to hand state to a keyword's function, and a class of validator takes too
# long to make for each value.
_current: ContextVar[_Check] = ContextVar("check")


def _update_draft(part: Schema) -> None:
    """Rewrite, in place, the spellings of older drafts as those of draft 2020-12."""
    part.pop("$schema", None)  # it would make the library switch to a validator of its own
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    if isinstance(part.get("required"), bool):
        del part["required"]
    if "type" in part:  # no value has a type that JSON Schema does not know
        part["type"] = sorted(own_types(part) & TYPES)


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

    standard = Draft202012Validator.VALIDATORS
    keywords = {name: check for name, check in standard.items() if name not in NOT_SUPPORTED}
    keywords |= {
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "$ref": _reference,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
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
    if time.thread_time() > _current.get().deadline:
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
        check.results[key] = _error("it refers to itself", validator="$ref")
        check.results[key] = next(validator.descend(value, check.targets[reference]), None)
    if error := check.results[key]:
        yield _error("", context=[error])  # the library adds its path to the error that it is given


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


def _multiple_of(validator: Any, step: float, value: object, part: Schema) -> _Errors:
    """Divides in decimal. The library divides floats, by which 0.3 is no multiple of 0.1."""
    if not (is_number(value) and is_number(step) and step):
        return
    if abs(value) == math.inf or Fraction(repr(value)) % Fraction(repr(step)):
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
