"""Grammars and JSON schemas that constrain a completion."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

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
            raise TypeError(f"grammar must be GBNF text, not a {type(grammar).__name__}")
        return cls(gbnf=grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        if not (text := Path(file).read_text("utf-8")):
            raise ValueError(f"the grammar file {file} is empty")
        return cls(gbnf=text)

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        json.loads(json_schema)  # so that text which is not JSON raises here
        return cls(json_schema=json_schema)
