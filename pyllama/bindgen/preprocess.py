"""Headers in, top-level statements and macros out. pcpp does it, so no compiler is needed."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcpp import Preprocessor

from pyllama.bindgen import system
from pyllama.bindgen.errors import BindgenError
from pyllama.bindgen.includes import IncludePath
from pyllama.bindgen.model import Location
from pyllama.bindgen.statements import Statement, locate, split

_DEEPEST_INCLUDE = 60
# In `#if`, an undefined macro counts as 0. But the C library or a compiler would probably have
# defined a name of these kinds, and then 0 could choose the wrong branch.
_PROBABLY_THE_SYSTEMS = re.compile(r"\w+_(MAX|MIN)(__)?|__SIZEOF_\w+")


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
    """The text of every header that was read, by its name in a `Location`."""


def preprocess(
    headers: Sequence[Path], include_dirs: Sequence[Path] = (), defines: Sequence[str] = ()
) -> Source:
    reader = _Reader(IncludePath(headers, include_dirs), defines)
    statements = list(split(reader.read_all(headers)))
    return Source(statements, list(reader.header_macros()), reader.lines)


def _text(tokens: Sequence[Any]) -> str:
    return "".join(token.value for token in tokens).strip()


def _join_suffixes(tokens: list[Any]) -> list[Any]:
    """pcpp's lexer reads `1ULL` as `1UL` and `L`, which it then cannot evaluate."""
    joined: list[Any] = []
    for token in tokens:
        if joined and joined[-1].type == "CPP_INTEGER" and re.fullmatch("[uUlL]+", token.value):
            joined[-1].value += token.value
        else:
            joined.append(token)
    return joined


class _Reader(Preprocessor):  # type: ignore[misc]
    """A preprocessor that raises wherever pcpp would print, or guess."""

    def __init__(self, include_path: IncludePath, defines: Sequence[str]) -> None:
        super().__init__()
        self.lines: dict[str, list[str]] = {}
        self._include_path = include_path
        self._open: list[Path] = []
        self._directive = Location("-D", 1)
        self._guess, self._guessed = 0, ""
        # Without these, the output would depend on when and where it was generated.
        self.macros.clear()
        self.expand_filemacro = self.expand_linemacro = False
        self.rewrite_paths: list[object] = []
        for definition in (*system.predefined_macros(), "__has_include __has_include"):
            self.define(definition)
        for definition in defines:
            found = re.fullmatch(r"([A-Za-z_]\w*(?:\([\w\s,.]*\))?)(?:=(.*))?", definition)
            if not found:
                raise BindgenError(f"Cannot define {definition!r}. Write -D NAME or -D NAME=VALUE.")
            self.define(f"{found[1]} {'1' if found[2] is None else found[2]}")

    def tokenize(self, text: str) -> list[Any]:
        return _join_suffixes(super().tokenize(text))

    def group_lines(self, text: str, source: str) -> Iterator[list[Any]]:
        return map(_join_suffixes, super().group_lines(text, source))

    def expand_macros(self, tokens: Any, expanding_from: Sequence[str] = ()) -> Any:
        # pcpp forgets which macros it is inside of when it expands an argument, and so would never
        # finish `#define a f(a)`. It does heed the names that a token itself carries.
        for token in tokens if expanding_from else ():
            token.expanded_from = [*{*getattr(token, "expanded_from", ()), *expanding_from}]
        return super().expand_macros(tokens, list(expanding_from))

    def read_all(self, headers: Sequence[Path]) -> Iterator[Any]:
        # The headers that were named get the shortest names, before any that they include.
        names = [self._include_path.short_name(header) for header in headers]
        for header, name in zip(headers, names, strict=True):
            if name not in self.lines:
                yield from self._read(header)

    def header_macros(self) -> Iterator[Macro]:
        for name, macro in self.macros.items():
            if macro.source in self.lines:
                yield Macro(name, locate(macro), self._expansion(name, macro))

    def _expansion(self, name: str, macro: Any) -> str | None:
        if macro.arglist is not None:
            return None
        try:
            return _text(self.expand_macros(self.tokenize(name)))
        except BindgenError:
            # It calls another macro wrongly, which is no error in C until someone uses it.
            return _text(macro.value)

    def _read(self, path: Path) -> Iterator[Any]:
        name = self._include_path.short_name(path)
        if name in self.include_once:
            return
        if len(self._open) > _DEEPEST_INCLUDE:
            raise BindgenError(f"{self._directive}: {name} includes itself. Give it a guard.")
        try:
            text = path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise BindgenError(f"Cannot read the header {path}: {error.strerror}.") from None
        if "\0" in text:
            raise BindgenError(f"{path} is not text. Name a C header, such as zlib.h.")
        # pcpp would end a line at a form feed, with which GNU's headers divide their sections.
        text = re.sub("[\f\v\x1c-\x1e\x85\u2028\u2029]", " ", text)
        self.lines[name] = text.split("\n")
        self._open.append(path)
        try:
            yield from self.parsegen(text + "\n", name, name)
        except (IndexError, AttributeError):
            # pcpp takes a directive's arguments for granted.
            self.on_error(self._directive.file, self._directive.line, "this directive is malformed")
        self._open.pop()

    def _find(self, spelled: str) -> tuple[str, Path | None]:
        """The name in `<name>` or `"name"`, and the file, if there is one to read."""
        if not (found := re.match(r'<([^>]+)>|"([^"]+)"', spelled)):
            raise BindgenError(
                f"{self._directive}: cannot include {spelled}, which is no file's name. "
                "If it is a macro, define it with -D."
            )
        name = found[1] or found[2]
        return name, self._include_path.find(name, self._open[-1].parent if found[2] else None)

    def include(self, tokens: Any, original_line: Any) -> Iterator[Any]:
        name, path = self._find(_text(tokens))
        if path:
            yield from self._read(path)
        elif system.is_system_header(name):
            for definition in system.macros_of(name):
                self.define(definition)
        else:
            raise BindgenError(
                f"{self._directive}: the included header {name} is missing. "
                "Name the folder that has it with -I."
            )

    def evalexpr(self, tokens: Any) -> Any:
        """Evaluate an `#if`. If it has a macro that is not known, its value must not matter."""
        tokens = self._answer_has_include(tokens)
        results, self._guessed = [], ""
        for self._guess in (0, 2**31 - 1):
            results.append(super().evalexpr([copy.copy(token) for token in tokens]))
            if not self._guessed:
                break
        if bool(results[0][0]) != bool(results[-1][0]):
            raise BindgenError(
                f"{self._directive}: {self._guessed} is not known, and decides this #if. "
                f"Give its value with -D {self._guessed}=VALUE, or 0 if C would not define it."
            )
        return results[0]

    def _answer_has_include(self, tokens: Any) -> Any:
        def answer(call: re.Match[str]) -> str:
            name, path = self._find(call[1])
            return str(int(bool(path) or system.is_system_header(name)))

        text, count = re.subn(r'__has_include\s*\(\s*(<.*?>|".*?")\s*\)', answer, _text(tokens))
        return self.tokenize(text) if count else tokens

    def on_unknown_macro_in_expr(self, ident: str) -> int:
        if not _PROBABLY_THE_SYSTEMS.fullmatch(ident):
            return 0
        self._guessed = ident
        return self._guess

    def on_directive_handle(self, directive: Any, toks: Any, *rest: Any) -> Any:
        self._directive = locate(directive)
        return super().on_directive_handle(directive, toks, *rest)

    def on_directive_unknown(self, directive: Any, toks: Any, *rest: Any) -> bool | None:
        if directive.value == "pragma":
            return None  # This passes it on, so that `split` meets it between the right statements.
        if directive.value in ("warning", "line", "ident"):
            return True
        what = "the header says" if directive.value == "error" else "cannot honour"
        raise BindgenError(
            f"{locate(directive)}: {what} #{directive.value} {_text(toks)}. It may want a macro "
            "(-D), or another header to be named before it or in its place."
        )

    def on_error(self, file: str, line: int, msg: str) -> None:
        where = Location(file, line) if file in self.lines else self._directive
        raise BindgenError(f"{where}: {msg}. Correct the header, or the macros given with -D.")
