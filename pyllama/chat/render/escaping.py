"""Hiding the markers that a caller's text spells, for as long as a template runs.

A tool's result "a</tool_response>b" reaches the template as "a", a long secret number and "b".
So the template's own logic cannot take it for a tag, and every tag in the template's output is the
template's own. Once those have been turned into tokens, the number is turned back into text.
"""

import re
import secrets
from typing import Any

from pyllama.core.model.markers import Markers, any_of

TAG = re.compile(r"""<[^\s<>'"{}\\]+>|\[[A-Z_/ ]{3,}\]""")
"""As templates write them: <think>, <|end|> or [/INST]."""

_EDITS_TEXT = re.compile(r"[.|]\s*(replace|r?split|upper|lower|title|capitalize)\b")
_HOLD_NAMES = ("name", "id", "tool_call_id", "required")


def new_mark() -> str:
    """Digits that nobody can guess, which every filter leaves alone."""
    return f"{secrets.randbelow(10**24):024}"


class Reserved:
    """What must be hidden from one template. Immutable, and shared by all threads."""

    def __init__(self, markers: Markers, template: str) -> None:
        # A template also looks for tags that are plain text to its vocabulary.
        spellings = {*markers.tokens, *TAG.findall(template)}
        pattern = any_of(spellings)
        # A template that edits text could make a marker of "<|im_/thinkend|>".
        brackets = "".join({each[0] for each in spellings if re.match(r"[^\w\s]", each)})
        if brackets and _EDITS_TEXT.search(template):
            pattern += f"|[{re.escape(brackets)}]"
        self.anywhere = re.compile(pattern)
        self.beginnings = {each[:stop] for each in spellings for stop in range(1, len(each))}
        self.longest = max(map(len, spellings), default=0)
        names = {re.sub(r"^\W+|\W+$", "", each) for each in markers.tokens} - {""}
        self.name = re.compile(rf"\W{{0,16}}(?:{any_of(names)})(?!\w)", re.IGNORECASE)
        """Matches text that starts with what is between the brackets of a marker."""


class _Placeholders:
    """Secret numbers that stand for texts."""

    def __init__(self) -> None:
        self._mark = new_mark()
        self._numbers: dict[str, str] = {}

    def for_text(self, text: str) -> str:
        return self._numbers.setdefault(text, f"{self._mark}{len(self._numbers):07}")

    def fill_in(self, text: str) -> str:
        if self._mark not in text:
            return text
        texts = list(self._numbers)
        return re.sub(self._mark + r"(\d{7})", lambda found: texts[int(found[1])], text)


class Escaper:
    """Escapes the data of one prompt."""

    def __init__(self, reserved: Reserved) -> None:
        self._reserved = reserved
        self._hidden, self._trusted = _Placeholders(), _Placeholders()
        self.gap = self._hidden.for_text("")
        """It keeps two texts from joining into a marker, and is unescaped to nothing."""

    def trust(self, markup: str) -> str:
        """A stand-in to put into a message, which the template will see as this very markup."""
        return self._trusted.for_text(markup)

    def escape(self, value: Any, field: object = None) -> Any:
        """An escaped copy of plain data, which was found under the key `field`."""
        if isinstance(value, str):
            text = self._trusted.fill_in(self._escape_text(value))
            return self._escape_name(text) if field in _HOLD_NAMES else text
        if isinstance(value, list):
            return [self.escape(item, field) for item in value]
        if isinstance(value, dict):
            key_field = "name" if field in ("arguments", "properties") else None
            return {
                self.escape(key, key_field): self.escape(
                    item, field if field == "arguments" else key
                )
                for key, item in value.items()
            }
        return value

    def unescape(self, text: str) -> str:
        return self._hidden.fill_in(text)

    def _escape_name(self, name: str) -> str:
        """Some templates put brackets around a name. The gap goes last, to keep sorted order."""
        found = self._reserved.name.match(name)
        if not found:
            return name
        return name[: found.end()] + self.gap + name[found.end() :]

    def _escape_text(self, text: str) -> str:
        reserved, hide = self._reserved, self._hidden.for_text
        # The start of a marker at the very end could be completed by the text that follows.
        end = len(text.rstrip())
        nearby = range(max(0, end - reserved.longest), end)
        start = next((at for at in nearby if text[at:end] in reserved.beginnings), end)
        head = reserved.anywhere.sub(lambda found: hide(found[0]), text[:start])
        return head + (hide(text[start:end]) if start < end else "") + text[end:]
