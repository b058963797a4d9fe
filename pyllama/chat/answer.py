"""Reading `response_format` as a JSON schema, and a finished answer as the value that it spells."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pyllama.constraints.json_schema.closing import close_objects
from pyllama.constraints.json_schema.libraries import is_pydantic_class, schema_of
from pyllama.constraints.json_schema.prepare import parsed
from pyllama.constraints.json_schema.validation import check_fits, has_conditions
from pyllama.errors import GrammarError


@dataclass(frozen=True)
class AnswerFormat:
    schema: str
    """The JSON schema, as text. A grammar cannot enforce every rule, so `parse` checks them all."""
    pydantic_class: Any = None

    def parse(self, text: str) -> object:
        """A Pydantic instance or the JSON value. A `ValueError` if the text does not fit."""
        if self.pydantic_class is not None:
            instance = self.pydantic_class.model_validate_json(text)
            # A class can add rules through `json_schema_extra`, which Pydantic does not check.
            if has_conditions(self.schema):
                check_fits(self.schema, json.loads(text))
            return instance
        try:
            value = json.loads(text, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the answer is not valid JSON: {error}") from None
        check_fits(self.schema, value)
        return value


def answer_format(response_format: object) -> AnswerFormat | None:
    """What `response_format` asks for, or None if the answer is free text."""
    if response_format is None:
        return None
    if is_pydantic_class(response_format):
        return AnswerFormat(_closed(schema_of(response_format)), response_format)
    if not isinstance(response_format, Mapping):
        raise TypeError(
            'response_format must be a JSON schema as a dict, {"type": "json_object"} or a '
            f"Pydantic model class, not {response_format!r:.80}"
        )
    if response_format == {"type": "text"}:
        return None
    wrapper = response_format.get("json_schema", response_format)
    if response_format.get("type") == "json_schema" and not (
        isinstance(wrapper, Mapping) and isinstance(wrapper.get("schema"), Mapping)
    ):
        example = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
        raise GrammarError(f"response_format has no schema in it; write {example}")
    return AnswerFormat(_closed(response_format))


def _closed(schema: Mapping[str, object]) -> str:
    """The schema as JSON text, with its objects closed to keys that they do not list."""
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"response_format cannot be written as JSON: {error}") from None
    root = parsed(text)
    close_objects(root)
    return json.dumps(root)


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.80}")
    return dict(value)


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")
