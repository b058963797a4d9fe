"""Reading `response_format` as a JSON schema, and a finished answer as the value that it spells."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pyllama.constraints.cache import cached
from pyllama.constraints.chat_schema import ChatSchema, chat_schema
from pyllama.constraints.json_schema.intent import check_is_a_schema
from pyllama.constraints.json_schema.libraries import is_pydantic_class, schema_of
from pyllama.constraints.json_schema.reading import loaded
from pyllama.constraints.json_schema.validation import check_fits
from pyllama.errors import GrammarError


@dataclass(frozen=True)
class AnswerFormat:
    schema: ChatSchema
    """A grammar cannot enforce every rule, so `parse` checks them all."""
    pydantic_class: Any = None
    beyond_pydantic: ChatSchema | None = None
    """The class's schema without the rules of which Pydantic is the judge."""

    def parse(self, text: str) -> object:
        """A Pydantic instance or the JSON value. A `ValueError` if the text does not fit."""
        if self.pydantic_class is not None:
            instance = self.pydantic_class.model_validate_json(text)
            # A class can add rules through `json_schema_extra`, which Pydantic does not check.
            if self.beyond_pydantic and self.beyond_pydantic.gaps:
                check_fits(self.beyond_pydantic.checked, json.loads(text))
            return instance
        try:
            value = json.loads(text, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the answer is not valid JSON: {error}") from None
        check_fits(self.schema.checked, value)
        return value


def answer_format(response_format: object) -> AnswerFormat | None:
    """What `response_format` asks for, or None if the answer is free text."""
    if response_format is None:
        return None
    if is_pydantic_class(response_format):
        schema = _schema(_as_text(schema_of(response_format)), False)
        if not schema.gaps:
            return AnswerFormat(schema, response_format)
        rest = _schema(_as_text(schema_of(response_format, for_check=True)), False)
        return AnswerFormat(schema, response_format, rest)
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
    text = _as_text(response_format)
    if response_format.get("type") != "json_schema":
        check_is_a_schema(loaded(text))
    strict = isinstance(wrapper, Mapping) and "schema" in wrapper and wrapper.get("strict") is True
    return AnswerFormat(_schema(text, strict))


@cached
def _schema(schema_json: str, strict: bool) -> ChatSchema:
    return chat_schema(schema_json, is_tool=False, strict=strict)


def _as_text(schema: Mapping[str, object]) -> str:
    try:
        return json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"response_format cannot be written as JSON: {error}") from None


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.80}")
    return dict(value)


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")
