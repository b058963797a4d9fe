"""Turns pycparser's terse errors, such as "Invalid specifier list", into a cause and a way out."""

import re
from dataclasses import replace

from pyllama.bindgen import system
from pyllama.bindgen.statements import Statement

_KEYWORDS = """
    char const double enum extern float inline int long register restrict short signed static struct
    typedef union unsigned void volatile _Alignas _Atomic _Bool _Complex _Noreturn _Thread_local
"""


def explain(error: str, statements: list[Statement]) -> str:
    """`error` starts with the statement's index, which was its file's name, and perhaps a line."""
    found = re.match(r"(\d+)(?::(\d+))?[:\d]* ?(.*)", error)
    index = int(found[1]) if found else len(statements) - 1
    statement = statements[index]
    line = int(found[2]) if found and found[2] else statement.location.line
    cause = f"not C that the generator can parse ({found[3] if found else error})"
    if unknown := _unknown_word(statement, statements[:index]):
        line, cause = unknown[0], f"{unknown[1]} is not a known type"
    text = " ".join("".join(token for at, token in statement.tokens if at == line).split())
    return (
        f"{replace(statement.location, line=line)}: {cause}, in `{text[:120]}`. If another header "
        "declares what is missing, name it before this one. Define a word with -D WORD=VALUE, or "
        "remove it with -D WORD=. C++ cannot be bound."
    )


def _unknown_word(statement: Statement, earlier: list[Statement]) -> tuple[int, str] | None:
    """The first word that stands where a type would, and that nothing has mentioned before."""
    known = {token for each in earlier for _, token in each.tokens}
    known |= {*_KEYWORDS.split(), *system.TYPEDEFS}
    tokens = [(line, token) for line, token in statement.tokens if token.strip()]
    words = ["", *(token for _, token in tokens), ""]
    for (line, word), before, after in zip(tokens, words, words[2:], strict=False):
        is_tag = before in ("struct", "union", "enum")
        declares = after == "*" or after.isidentifier()
        if word.isidentifier() and word not in known and declares and not is_tag:
            return line, word
        known.add(word)
    return None
