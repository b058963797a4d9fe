"""Constraints in llguidance's Lark notation, which the native sampler enforces."""

import json
import os
from dataclasses import dataclass

from pyllama._support.extras import needs_extra
from pyllama.constraints.json_schema.parts import Schema, quoted
from pyllama.errors import GrammarError

MAX_INDENT = 16

JSON_SPACE = rf" |\n[ \t]{{0,{MAX_INDENT}}}"
"""The white space that may stand between two parts of a JSON value."""

OTHERWISE_END = "<otherwise_end>?"
"""The last term of a grammar: here, any token that the grammar forbids is drawn as an ending."""


@dataclass(frozen=True, slots=True)
class Lark:
    """A grammar whose first rule is `start`. Only its id, as in `<[123]>`, matches a control token.

    Whatever a user wrote goes in through `literal` or a JSON term, and so stays text.
    """

    text: str
    trigger: tuple[int, ...] = ()
    """Anything may be generated until these tokens come in a row. The grammar is what follows."""
    subject: str = "grammar"
    """What errors call it."""

    def __post_init__(self) -> None:
        if "\0" in self.text:  # C would read only up to there
            raise GrammarError(f"the {self.subject} holds a NUL character; write it as \\u0000")


def literal(text: str) -> str:
    """The term that matches just this text."""
    return quoted(text)


def json_value(schema_json: str) -> str:
    """The term that matches just the values of a JSON schema, or a `GrammarError` if none can."""
    from pyllama.constraints.json_schema.checks import enforceable

    return json_term(enforceable(schema_json))


def json_term(schema: Schema) -> str:
    """The term for a schema that `enforceable` gave, or for a part of one."""
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": JSON_SPACE}})


def llguidance_library(subject: str) -> bytes:
    """The file that has llguidance's C API."""
    with needs_extra("json", f"A {subject}"):
        from llguidance import _lib

    return os.fsencode(_lib.__file__)
