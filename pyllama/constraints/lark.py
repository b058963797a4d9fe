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
"""A last term for a grammar, which lets the model end the text by writing something else.

Where this term may come next, a token that the grammar forbids is not ruled out. If the sampler
draws such a token, the result is an end-of-generation token in its place.
"""


@dataclass(frozen=True, slots=True)
class Lark:
    """A grammar whose first rule is `start`.

    A control token is matched only by its id, as in `<[123]>`. Whatever a user wrote goes into the
    grammar through `literal` or a JSON term, and so can never stand for a control token.
    """

    text: str
    trigger: tuple[int, ...] = ()
    """Anything may be generated until these tokens come in a row. The grammar is what follows."""
    subject: str = "grammar"
    """What error messages call the grammar, such as "JSON schema"."""

    def __post_init__(self) -> None:
        if "\0" in self.text:  # C would read only up to there
            raise GrammarError(f"the {self.subject} holds a NUL character; write it as \\u0000")


def literal(text: str) -> str:
    """The term that matches just this text."""
    return quoted(text)


def json_value(schema_json: str) -> str:
    """The term that matches just the values of a JSON schema, or a `GrammarError` if none can."""
    from pyllama.constraints.json_schema.prepare import enforceable

    return json_term(enforceable(schema_json))


def json_term(schema: Schema) -> str:
    """The term for a schema that `prepare.finish` gave, or for a part of one."""
    from pyllama.constraints.json_schema.joint_patterns import with_joint_patterns

    schema, options = with_joint_patterns(schema)
    options = options | {"whitespace_pattern": JSON_SPACE}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def llguidance_library(subject: str) -> bytes:
    """The path of the shared library that has llguidance's C API."""
    with needs_extra("json", f"A {subject}"):
        from llguidance import _lib

    return os.fsencode(_lib.__file__)
