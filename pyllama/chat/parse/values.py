"""Reading the values of arguments: JSON, or a literal as Python or Gemma writes it."""

import json
import math
import re
from collections.abc import Callable

from pyllama.constraints.json_schema.arguments import Argument
from pyllama.constraints.json_schema.validation import check_fits

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?(?![\w.])|[A-Za-z]+")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""", re.DOTALL)
_BARE_KEY = re.compile(r"[^:,{}\[\]]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00[01][0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_SPACE = re.compile(r"\s*")


def unescape(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, code)

    halves = _ESCAPE.sub(character, text)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class LiteralReader:
    """Reads one value at a position of a text. Anything else is a `ValueError`."""

    def __init__(self, text: str, spell: Callable[[str], str], quote: str = "") -> None:
        """A string may also stand between two of `quote`, with no escapes."""
        self._text, self._spell, self._quote = text, spell, quote

    def read(self, at: int) -> tuple[object, int]:
        text, at = self._text, self._skip(at)
        if self._quote and text.startswith(self._quote, at):
            end = text.index(self._quote, start := at + len(self._quote))
            return self._spell(text[start:end]), end + len(self._quote)
        if found := _QUOTED.match(text, at):
            return unescape(self._spell(found[0][1:-1])), found.end()
        if text.startswith(("[", "{"), at):
            return self._collection(at)
        if not (found := _SCALAR.match(text, at)):
            raise ValueError("no value")
        value = _WORDS[found[0]] if found[0] in _WORDS else json.loads(found[0])
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("not a finite number")
        return value, found.end()

    def _collection(self, at: int) -> tuple[object, int]:
        text = self._text
        closer = "]" if text[at] == "[" else "}"
        keys: list[str] = []
        values: list[object] = []
        at = self._skip(at + 1)
        while not text.startswith(closer, at):
            if values:
                at = self._expect(",", at)
            if closer == "}":
                key, at = self._key(at)
                keys.append(key)
            value, at = self.read(at)
            values.append(value)
            at = self._skip(at)
        return values if closer == "]" else dict(zip(keys, values, strict=True)), at + 1

    def _key(self, at: int) -> tuple[str, int]:
        text = self._text
        bare = self._quote and not text.startswith(('"', self._quote), at)
        found = _BARE_KEY.match(text, at) if bare else None
        key, at = (self._spell(found[0]), found.end()) if found else self.read(at)
        if not isinstance(key, str):
            raise ValueError("a key is not a string")
        return key, self._expect(":", self._skip(at))

    def _expect(self, character: str, at: int) -> int:
        if not self._text.startswith(character, at):
            raise ValueError(f"no {character}")
        return self._skip(at + 1)

    def _skip(self, at: int) -> int:
        return _SPACE.match(self._text, at).end()  # type: ignore[union-attr]


def typed(text: str, argument: Argument | None) -> object:
    """What a bare text means as this argument: "007" stays text if that is a string."""
    try:
        value, end = LiteralReader(text, str).read(0)
        if argument and "string" in argument.types:
            check_fits(argument.schema, value)
    except (ValueError, RecursionError):
        return text
    return text if text[end:].strip() or isinstance(value, str) else value
