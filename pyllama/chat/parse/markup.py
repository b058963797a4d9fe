"""A reply as one string, in which a control token is a character that no text can hold.

Those characters are lone surrogates, which decoding never gives. So a marker that is a control
token is seen, and one that the model merely spelled out is text.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

from pyllama.core.model.vocabulary import Vocabulary

CONTROL = re.compile("[\ud800-\udfef]")
# Where a template writes a function's name, a call's id, its number, and an argument's key.
NAME, ID, INDEX, KEY = "\udffc", "\udffd", "\udffe", "\udfff"
SLOT = re.compile(f"[{NAME}-{KEY}]")
MAX_SPACE = 16  # characters of white space between two atoms of a marker

_TAG = re.compile(CONTROL.pattern + r"""|<\|[^<>\s\ud800-\udfff]+\|>|<[^<>\s"=\ud800-\udfff]+>"""
    r"|\[[A-Z_/ ]{3,}\]")  # fmt: skip
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|\s+|.")


class Markup:
    """The characters of the control tokens that one template writes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.characters: dict[int, str] = {}
        self.tokens: dict[str, int] = {}

    def join(self, parts: Iterable[str | int]) -> str:
        """From now on, the control tokens among the parts have characters."""
        parts = list(parts)
        for token in (part for part in parts if isinstance(part, int)):
            if not self._vocabulary.texts[token] and token not in self.characters:
                self.characters[token] = character = chr(0xD800 + len(self.characters))
                self.tokens[character] = token
        return self.read(parts)

    def read(self, parts: Iterable[str | int]) -> str:
        """As the parser sees them: a user-defined tag is text, and an unknown token is nothing."""
        texts = self._vocabulary.texts
        return "".join(
            it if isinstance(it, str) else self.characters.get(it) or texts[it].decode()
            for it in parts
        )

    def from_spelling(self, text: str) -> str:
        parts = self._vocabulary.control_pattern.split(text)
        ids = self._vocabulary.control_by_spelling
        return self.join(ids[part] if at % 2 else part for at, part in enumerate(parts))

    def spell(self, text: str) -> str:
        spelling = self._vocabulary.spelling
        return CONTROL.sub(lambda at: spelling(self.tokens[at[0]]).decode(errors="replace"), text)

    def before_ending(self, text: str) -> str:
        """As much of the text as a model can write: a token that ends generation is its last."""
        endings = self._vocabulary.special.endings
        ends = (at.start() for at in CONTROL.finditer(text) if self.tokens[at[0]] in endings)
        return text[: next(ends, None)]


def atoms(text: str) -> list[str]:
    """Tags, words, runs of white space and other single characters."""
    return _ATOM.findall(text)


def tags(text: str) -> list[re.Match[str]]:
    return list(_TAG.finditer(text))


def common_start(*texts: str) -> str:
    columns = zip(*map(atoms, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda each: len(set(each)) == 1, columns))


def squeeze(text: str) -> str:
    return "".join(text.split())


def pattern(marker: str, slots: dict[str, str] | None = None) -> str:
    """A regex for the marker with any white space inside it, and `slots` in their places."""
    parts = [atom for atom in atoms(marker) if not atom.isspace()]
    return rf"\s{{0,{MAX_SPACE}}}".join(
        (slots or {}).get(atom) or re.escape(atom) for atom in parts
    )
