r"""The regular expressions of `pattern` and `patternProperties`.

All of them are run by llguidance, never by Python's `re`, whose dialect differs and which can take
exponential time. llguidance has no look-around, but a look-ahead at the start of a pattern is only
one more condition on the whole string, so it can become a pattern of its own:

    >>> split_look_aheads(r"^(?=.*\d)(?!0)\w{8}$")
    ['^\\w{8}$', '^.*\\d', '^(?:[^0](?s:.*))?$']

The three say: eight word characters, with a digit among them, and no 0 in front.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from pyllama._support.extras import needs_extra
from pyllama.constraints.json_schema.parts import Schema, as_dict, quoted, refusal

_ANY_TEXT = "(?s:.*)"
_MAX_EXCLUDED_TEXT = 30  # each character nests the pattern deeper, and llguidance limits that

# An escape, the opening of a character class, or any other character.
_TOKEN = re.compile(r"\\[pPxu]\{[^}]*\}|\\.|\[\^?\]?|.", re.DOTALL)
# A character that stands for itself, both inside and outside a character class.
_LITERAL = re.compile(r"""[\w "#%&',/:;=@~-]|\\[\\^$.*+?()\[\]{}|/-]""")
# In Lark, \d and \w would take in all of Unicode, and a pattern is one line between slashes.
_IN_LARK = {
    **{r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"},
    **{"/": r"\/", "\n": r"\n", "\r": r"\r", "\0": r"\x00"},
}


class Searcher:
    """Searches text just as the grammar does. Each pattern is compiled once."""

    def __init__(self) -> None:
        self._matchers: dict[str, Any] = {}

    def search(self, pattern: str, text: str) -> bool:
        """Whether the pattern matches anywhere in the text. A bad pattern is a `GrammarError`."""
        if pattern not in self._matchers:
            with needs_extra("json", "A JSON schema"):
                from llguidance import LLMatcher, LLTokenizer

            grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
            self._matchers[pattern] = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        matcher = self._matchers[pattern].deep_copy()
        tokens = list(quoted(text).encode(errors="replace"))
        found = not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens)
        if matcher.is_error():  # it could not compile the pattern, or gave up on this text
            raise refusal("#", f"the pattern {pattern!r:.80} is not supported; simplify it")
        return bool(found)

    def schemas_for_key(self, part: Schema, key: str) -> list[object]:
        """The schemas that the value of `key` must fit, in an object that `part` describes."""
        by_pattern = as_dict(part.get("patternProperties")).items()
        schemas = [schema for pattern, schema in by_pattern if self.search(pattern, key)]
        if key in as_dict(part.get("properties")):
            schemas.append(part["properties"][key])
        return schemas or [part.get("additionalProperties", True)]


def anchored(pattern: str) -> str:
    """The pattern, made to match only a whole string."""
    return f"^(?:{pattern})$"


def escape(text: str) -> str:
    """A pattern for just this text. `re.escape` also escapes characters that llguidance cannot."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def as_lark_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a Lark terminal must match it all."""
    options = []
    for option in _alternatives(pattern):
        tokens = {token[0] for token, _ in _outside_classes(option)}
        before = _ANY_TEXT if tokens.isdisjoint(("^", r"\A")) else ""
        after = _ANY_TEXT if tokens.isdisjoint(("$", r"\z")) else ""
        options.append(before + _TOKEN.sub(lambda t: _IN_LARK.get(t[0], t[0]), option) + after)
    return f"/{'|'.join(options)}/"


def split_look_aheads(pattern: str) -> list[str]:
    """Patterns that together mean the same as this one, without the look-aheads that begin it.

    The first is what follows the look-aheads. A pattern that cannot be split comes back whole, and
    llguidance refuses it if it does look around.
    """
    if not pattern.startswith(("^(?=", "^(?!")) or len(_alternatives(pattern)) > 1:
        return [pattern]
    conditions, start = [], 1
    for token, depth in _outside_classes(pattern):
        if token[0] == ")" and depth == 0 and pattern.startswith(("(?=", "(?!"), start):
            body = pattern[start + 3 : token.start()]
            if pattern.startswith("(?=", start):
                conditions.append("|".join(f"^{option}" for option in _alternatives(body)))
            elif opposite := _not_starting_with(body):
                conditions.append(opposite)
            else:
                return [pattern]
            start = token.end()
    has_quantifier = pattern.startswith(("?", "*", "+", "{"), start)
    return [pattern] if has_quantifier else [f"^{pattern[start:]}", *conditions]


def _not_starting_with(body: str) -> str | None:
    """A pattern that means `^(?!body)`, or None if the body has neither of two simple forms.

    They are plain text, as in `(?!www)`, and a run of one character anywhere, as in `(?!.*--)`.
    """
    text = _TOKEN.findall(body.removeprefix(".*"))
    if not 0 < len(text) <= _MAX_EXCLUDED_TEXT or not all(map(_LITERAL.fullmatch, text)):
        return None
    if not body.startswith(".*"):
        # At each character, the string may end, differ from the text, or follow it a step further.
        rest = f"(?:[^{text[-1]}]{_ANY_TEXT})?"
        for character in reversed(text[:-1]):
            rest = f"(?:[^{character}]{_ANY_TEXT}|{character}{rest})?"
        return f"^{rest}$"
    if len(set(text)) > 1:
        return None
    # `.*` stops at a line break, so the run is forbidden only in the first line.
    shorter_run = f"{text[0]}{{0,{len(text) - 1}}}"
    return rf"^{shorter_run}(?:[^\n{text[0]}]{shorter_run})*(?:\n{_ANY_TEXT})?$"


def _alternatives(pattern: str) -> list[str]:
    """Split the pattern at each `|` that is outside all groups."""
    bars = (t.start() for t, depth in _outside_classes(pattern) if t[0] == "|" and depth == 0)
    edges = itertools.pairwise([-1, *bars, len(pattern)])
    return [pattern[before + 1 : end] for before, end in edges]


def _outside_classes(pattern: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each token that is not in a character class, and the number of groups open after it."""
    groups = classes = 0
    for token in _TOKEN.finditer(pattern):
        if token[0].startswith("["):
            classes += 1
        elif classes:
            classes -= token[0] == "]"
        else:
            groups += (token[0] == "(") - (token[0] == ")")
            yield token, groups
