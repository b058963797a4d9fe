"""Keeping the caller's text from becoming a control token while a template runs."""

import functools
import re
import secrets
from typing import Any

from pyllama.core.model.vocabulary import Vocabulary

_EDITS_TEXT = re.compile(r"[.|]\s*(replace|r?split|upper|lower|title|capitalize)\b")
_TAG = re.compile(r"""['"]([<\[][^\s'"]+[>\]])['"]""")
_HOLD_NAMES = ("name", "id", "tool_call_id", "required")
_NO_CHARACTER = "9999999"


def new_mark() -> str:
    """Digits that nobody can guess, which every filter leaves alone."""
    return f"{secrets.randbelow(10**24):024}"


class Escaper:
    """Replaces the first character of each control token's spelling with a mark."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        self._openers = _openers(template, vocabulary)
        self._tag_names = _tag_names(vocabulary)
        self._mark = new_mark()
        self.gap = self._mark + _NO_CHARACTER
        """It keeps two texts from joining into a spelling, and is unescaped to nothing."""

    def escape(self, value: Any, field: object = None) -> Any:
        """An escaped copy of plain data, which was found under the key `field`."""
        if isinstance(value, str):
            text = self._escape_text(value)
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
        text = text.replace(self.gap, "")
        return re.sub(self._mark + r"(\d{7})", lambda found: chr(int(found[1])), text)

    def _escape_name(self, name: str) -> str:
        """Some templates put brackets around a name. The mark goes last, to keep sorted order."""
        found = self._tag_names.match(name)
        if not found:
            return name
        return name[: found.end()] + self.gap + name[found.end() :]

    def _escape_text(self, text: str) -> str:
        pattern = self._vocabulary.control_pattern
        starts = {opener.start() for opener in self._openers.finditer(text)}
        found = pattern.search(text)
        while found:  # overlapping ones too
            starts.add(found.start())
            found = pattern.search(text, found.start() + 1)
        # The start of a spelling at the very end could be completed by the text that follows.
        end = len(text.rstrip())
        beginnings = self._vocabulary.control_beginnings
        nearby = range(max(0, end - self._vocabulary.longest_piece), end)
        starts.update(start for start in nearby if text[start:end] in beginnings)
        if not starts:
            return text
        characters = list(text)
        for start in starts:
            characters[start] = f"{self._mark}{ord(text[start]):07}"
        return "".join(characters)


@functools.lru_cache(maxsize=16)
def _openers(template: str, vocabulary: Vocabulary) -> re.Pattern[str]:
    """What to escape besides from a template that edits text, and so could make a spelling of it.

    That is every character that opens one, except in a tag that the template looks for.
    """
    firsts = {spelling[0] for spelling in vocabulary.control_by_spelling}
    openers = re.escape("".join(first for first in firsts if re.match(r"[^\w\s]", first)))
    if not openers or not _EDITS_TEXT.search(template):
        return re.compile("(?!)")
    tags = set(_TAG.findall(template)) - vocabulary.control_beginnings
    return re.compile(f"(?!{'|'.join(map(re.escape, tags)) or '(?!)'})[{openers}]")


@functools.lru_cache(maxsize=16)
def _tag_names(vocabulary: Vocabulary) -> re.Pattern[str]:
    """Matches text that starts with what is between the brackets of a control token."""
    names = {re.sub(r"^\W+|\W+$", "", each) for each in vocabulary.control_by_spelling} - {""}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"\W{{0,16}}(?:{longest_first or '(?!)'})(?!\w)")
