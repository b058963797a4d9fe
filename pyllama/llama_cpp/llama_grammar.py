"""Grammars and JSON schemas that constrain a completion."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_SCHEMA_MARK = "# JSON schema: "

JSON_GBNF = r"""
root    ::= object
value   ::= object | array | string | number | "true" | "false" | "null"
object  ::= "{" gap (member (gap "," gap member)* gap)? "}"
member  ::= string gap ":" gap value
array   ::= "[" gap (value (gap "," gap value)* gap)? "]"
string  ::= "\"" ([^"\\\x00-\x1F] | "\\" escape)* "\""
escape  ::= ["\\/bfnrt] | "u" [0-9a-fA-F]{4}
number  ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]{1,16})? ([eE] [-+]? [0-9]{1,3})?
gap     ::= (" " | "\n" [ \t]{0,20})?
"""
"""Any JSON object."""


@dataclass(frozen=True)
class LlamaGrammar:
    """GBNF, or a JSON schema. It has no state, so any number of calls may share it."""

    gbnf: str | None = None
    json_schema: str | None = None

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        if not isinstance(grammar, str):
            raise TypeError(f"grammar must be GBNF text, not {type(grammar).__name__}")
        if grammar.startswith(_SCHEMA_MARK):
            return cls.from_json_schema(grammar.removeprefix(_SCHEMA_MARK))
        return cls(gbnf=grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        if not (text := Path(file).read_text("utf-8")):
            raise ValueError(f"the grammar file {file} is empty")
        return cls.from_string(text)

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        """As in llama-cpp-python, an object gets no keys but its `properties`, unless it asks."""
        schema = json.loads(json_schema)
        parts = list(_parts(schema))
        if not any(map(_adds_up_keys, parts)):
            for part in parts:
                if "properties" in part:
                    part.setdefault("additionalProperties", False)
        return cls(json_schema=json.dumps(schema))


def json_schema_to_gbnf(schema: str, prop_order: list[str] | None = None) -> str:
    """Text for `LlamaGrammar.from_string` alone. It is the schema in a comment, with no rules."""
    if prop_order:
        raise ValueError("prop_order is not supported; list the properties in that order")
    return _SCHEMA_MARK + json.dumps(json.loads(schema))


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema, or each of a list of them, and all the schemas inside."""
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))


def _adds_up_keys(part: dict[str, Any]) -> bool:
    """Whether several parts list one object's keys, so that closing one would forbid the rest."""
    sources = part.keys() & {"properties", "$ref", "anyOf", "oneOf", "allOf"}
    return len(sources) > 1 or len(part.get("allOf", ())) > 1
