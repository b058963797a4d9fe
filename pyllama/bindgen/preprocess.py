"""Headers in, top-level statements and macros out. pcpp does it, so no compiler is needed."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

from pcpp import Action, OutputDirective, Preprocessor

from pyllama._support.system.machine import OS_MACRO
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.model import Location
from pyllama.bindgen.scalars import POINTER_SIZE

_PREDEFINED = (
    "__GNUC__ 4",  # makes the headers spell out their deprecations
    "__STDC_VERSION__ 201112",
    f"UINTPTR_MAX {256**POINTER_SIZE - 1:#x}u",
    f"SIZE_MAX {256**POINTER_SIZE - 1:#x}u",
    *(f"INT{bits}_MAX {2 ** (bits - 1) - 1}" for bits in (8, 16, 32, 64)),
    *(f"INT{bits}_MIN (-INT{bits}_MAX - 1)" for bits in (8, 16, 32, 64)),
    *(f"UINT{bits}_MAX {2**bits - 1}{'u' * (bits > 16)}" for bits in (8, 16, 32, 64)),
    "true 1",
    "false 0",
    "__restrict restrict",
    "__restrict__ restrict",
    f"{OS_MACRO} 1",
    f"__{platform.machine().replace('arm64', 'aarch64')}__ 1",
)


@dataclass
class Statement:
    """A top-level declaration, with its `__attribute__`s taken out for the C parser's sake."""

    location: Location
    last_line: int = 0
    tokens: list[tuple[int, str]] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Macro:
    name: str
    location: Location
    expansion: str | None
    """`None` for a macro that takes arguments."""


@dataclass(frozen=True)
class Source:
    statements: list[Statement]
    macros: list[Macro]
    lines: dict[str, list[str]]
    """The text of every header that was read, by file name."""


def preprocess(headers: Sequence[Path]) -> Source:
    reader = _Reader(headers)
    statements = list(_split(iter(reader.token, None)))
    return Source(statements, list(reader.header_macros()), reader.lines)


def _locate(token: Any) -> Location:
    return Location(Path(token.source).name, token.lineno)


class _Reader(Preprocessor):  # type: ignore[misc]
    """A preprocessor that raises wherever pcpp would print, or guess."""

    def __init__(self, headers: Sequence[Path]) -> None:
        super().__init__()
        self.lines: dict[str, list[str]] = {}
        self._directive = Location(headers[0].name, 1)
        for definition in _PREDEFINED:
            self.define(definition)
        for header in headers:
            self.add_path(str(header.parent))
        self.parse("".join(f"#include <{header.name}>\n" for header in headers), "<pyllama>")

    def header_macros(self) -> Iterator[Macro]:
        for name, macro in self.macros.items():
            if macro.source and _locate(macro).file in self.lines:
                expansion = None
                if macro.arglist is None:
                    expanded = self.expand_macros(self.tokenize(name))
                    expansion = "".join(token.value for token in expanded).strip()
                yield Macro(name, _locate(macro), expansion)

    def on_file_open(self, is_system_include: bool, includepath: str) -> TextIO:
        path = Path(includepath)
        self.lines[path.name] = path.read_text("utf-8", "replace").split("\n")
        return path.open(encoding="utf-8-sig", errors="replace")

    def on_directive_handle(self, directive: Any, toks: Any, *rest: Any) -> Any:
        self._directive = _locate(directive)
        return super().on_directive_handle(directive, toks, *rest)

    def on_include_not_found(self, malformed: bool, system: bool, folder: str, name: str) -> None:
        if system:
            raise OutputDirective(Action.IgnoreAndRemove)
        raise BindgenError(f"{self._directive}: the included header {name} is missing")

    def on_directive_unknown(self, directive: Any, toks: Any, *rest: Any) -> bool:
        text = "".join(token.value for token in toks).strip()
        about_warnings = directive.value == "warning" or text.startswith(("GCC ", "clang "))
        if not about_warnings:
            raise BindgenError(f"{_locate(directive)}: cannot honour #{directive.value} {text}")
        return True

    def on_unknown_macro_in_expr(self, ident: str) -> int:
        # In `#if`, an undefined macro counts as 0. But a compiler or a system header would probably
        # have defined a name of these kinds, and then 0 could choose the wrong branch.
        if ident.startswith("_") or ident.endswith(("_MAX", "_MIN")):
            self.on_error(self._directive.file, self._directive.line, f"{ident} is not known")
        return 0

    def on_error(self, file: str, line: int, msg: str) -> None:
        raise BindgenError(f"{Path(file).name}:{line}: {msg}")


def _split(tokens: Iterable[Any]) -> Iterator[Statement]:
    """Group tokens into top-level statements, which end at a `;` or with a function's body."""
    stream = iter(tokens)
    statement, depth, is_body, previous = None, 0, False, ""
    for token in stream:
        text = token.value
        if not text.strip():
            if statement:
                statement.tokens.append((token.lineno, " "))
            continue
        statement = statement or Statement(_locate(token))
        if text == "__attribute__":
            statement.attributes.append(_take_attribute(stream))
            continue
        statement.tokens.append((token.lineno, text))
        if text == "{" and depth == 0:
            is_body = previous == ")"
        depth += (text == "{") - (text == "}")
        previous = text
        if depth == 0 and (text == ";" or (text == "}" and is_body)):
            statement.last_line = token.lineno
            yield statement
            statement, is_body = None, False
    if statement:
        raise BindgenError(f"{statement.location}: this declaration never ends")


def _take_attribute(stream: Iterator[Any]) -> str:
    """Consume the `((...))` after `__attribute__`, and return the text inside the parentheses."""
    depth = 0

    def is_inside(token: Any) -> bool:
        nonlocal depth
        depth += (token.value == "(") - (token.value == ")")
        return depth > 0 or str(token.value) != ")"

    text = "".join(token.value for token in takewhile(is_inside, stream))
    return text.strip()[1:].strip()[1:-1].strip()
