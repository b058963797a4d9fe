"""Groups the preprocessor's tokens into top-level statements, in the C that pycparser reads."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.model import Location

# These pragmas change a layout or a name in a way that is not followed. Others are ignored, as a
# compiler ignores those that it does not know.
_REFUSED_PRAGMAS = (
    "push_macro",
    "pop_macro",
    "redefine_extname",
    "scalar_storage_order",
    "ms_struct",
)


@dataclass
class Statement:
    """A top-level declaration, with its extensions taken out for the C parser's sake."""

    location: Location
    last_line: int = 0
    tokens: list[tuple[int, str]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    """The text inside each `__attribute__((...))`."""
    label: str = ""
    """The text inside `__asm__(...)`, which gives a function another name in the library."""
    packed: bool = False
    """Whether a `#pragma pack` is in force anywhere in it."""


def locate(token: Any) -> Location:
    return Location(token.source, token.lineno)


def split(tokens: Iterable[Any]) -> Iterator[Statement]:
    """A statement ends at a `;`, or with a function's body. The body's contents are dropped."""
    stream, packing = iter(tokens), _Packing()
    statement, depth, previous = None, 0, ""
    for token in stream:
        text = token.value
        if text == "#":
            line = takewhile(lambda each: "\n" not in each.value, stream)
            packing.follow("".join(each.value for each in line).split("pragma", 1)[-1], token)
            continue
        if text == "_Pragma":
            packing.follow(_parenthesized(stream).strip('"'), token)
            continue
        if not text.strip():
            if statement:
                statement.tokens.append((token.lineno, " "))
            continue
        if text == ";" and not statement:
            continue
        statement = statement or Statement(locate(token))
        statement.packed |= packing.is_on
        if text == "__attribute__":
            statement.attributes.append(_parenthesized(stream)[1:-1].strip())
            continue
        if text == "__asm__":
            statement.label = _parenthesized(stream)
            continue
        # A statement may go on in an included file, whose line numbers mean nothing in this one.
        line_number = token.lineno if token.source == statement.location.file else 0
        statement.last_line = line_number or statement.last_line
        is_body = text == "{" and depth == 0 and previous == ")"
        if is_body and _enclosed(stream, "{", "}") is None:
            break
        statement.tokens.append((statement.last_line, "{}" if is_body else text))
        depth += (text == "{" and not is_body) - (text == "}")
        previous = text
        if is_body or (depth == 0 and text == ";"):
            yield statement
            statement = None
    if statement and any(text.strip() for _, text in statement.tokens):
        raise BindgenError(
            f"{statement.location}: this declaration never ends. Look for a missing `;` or `}}`. "
            "If it is C++, name the library's C header."
        )


def _enclosed(stream: Iterator[Any], opening: str, closing: str) -> str | None:
    """Consume the text up to the bracket that closes the one just read. None if there is none."""
    depth = 1
    texts: list[str] = []
    for token in stream:
        depth += (token.value == opening) - (token.value == closing)
        if not depth:
            return "".join(texts).strip()
        texts.append(token.value)
    return None


def _parenthesized(stream: Iterator[Any]) -> str:
    """Consume the next `(...)`, and return the text inside it."""
    next((token for token in stream if token.value == "("), None)
    return _enclosed(stream, "(", ")") or ""


class _Packing:
    """Follows `#pragma pack`, far enough to tell which structs have their natural layout."""

    def __init__(self) -> None:
        self.is_on = False
        self._pushed: list[bool] = []

    def follow(self, pragma: str, token: Any) -> None:
        name, *arguments = re.findall(r"\w+", pragma) or [""]
        if name in _REFUSED_PRAGMAS:
            raise BindgenError(
                f"{locate(token)}: cannot honour #pragma {pragma.strip()}. If a macro turns this "
                "part of the header off, define it with -D."
            )
        if name != "pack":
            return
        if "push" in arguments:
            self._pushed.append(self.is_on)
        if "pop" in arguments and self._pushed:
            self.is_on = self._pushed.pop()
        if arguments[-1:] not in (["push"], ["pop"]):
            self.is_on = bool(arguments)
