r"""Reading whole tool calls out of a reply.

`CallReader` turns each marker of a `CallSyntax` into a regex, and matches one after the other.
Qwen3.5 writes its arguments one by one, with no quotes:

    <tool_call>\n<function=                     a prefix
    book                                        the header: one of the tools' names
    >\n<parameter=code>\n                       the first key, between its markers
    007                                         its value, which runs up to the next marker
    \n</parameter>\n<parameter=seats>\n         the next key
    2
    \n</parameter>\n</function>\n</tool_call>   the end of the call

The tool's schema says that "code" is a string and "seats" an integer, so the result is
`Call("book", {"code": "007", "seats": 2})`.

Inside this module a `ValueError` means that the text is no call. It never reaches the caller: the
parser gives such text as content.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from pyllama.chat.parse.syntax import (
    CDATA_CLOSER,
    CDATA_OPENER,
    ID,
    INDEX,
    KEY,
    MAX_SPACE,
    NAME,
    CallSyntax,
    ControlTokens,
    KeyValueSyntax,
    atoms,
)
from pyllama.chat.render.messages import without_surrogates
from pyllama.chat.tools import ToolParameters
from pyllama.constraints.json_schema.arguments import Argument, arguments_of
from pyllama.constraints.json_schema.validation import check_fits
from pyllama.core.model.markers import any_of

ARGUMENT_KEYS = "arguments", "parameters"
"""The keys under which a call that is a JSON object may have its arguments."""

_OBJECT_UP_TO_NAME = re.compile(r'\{\s*"name":\s*"\Z')
_SPACE = rf"\s{{0,{MAX_SPACE}}}"
_END_OF_TEXT = r"\Z"
_ANY_KEY = r"[\w.$-]{1,256}"

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?(?![\w.])|[A-Za-z]+")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""", re.DOTALL)
_UNQUOTED_KEY = re.compile(r"[^:,{}\[\]]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00[01][0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_ANY_SPACE = re.compile(r"\s*")


Known: TypeAlias = Mapping[str | None, Argument]
"""A tool's arguments by their names. None stands for any other name."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, object]


class ToolSchema(NamedTuple):
    """What the arguments of one tool must fit."""

    schema: str
    arguments: Known
    """Each argument's own schema, to give a type to a value that is written without quotes."""
    is_guaranteed: bool

    @classmethod
    def of(cls, parameters: ToolParameters, syntax: CallSyntax | None) -> "ToolSchema":
        arguments = arguments_of(parameters.closed) if syntax and syntax.key_values else ()
        known = {each.name: each for each in arguments}
        return cls(parameters.schema, known, parameters.is_guaranteed)


class CallReader:
    """Reads the calls in `text`. Its methods take a position, and return where they stopped."""

    def __init__(
        self,
        syntax: CallSyntax,
        controls: ControlTokens,
        tools: Mapping[str, ToolSchema],
        text: str,
    ) -> None:
        self._syntax, self._controls, self.tools, self.text = syntax, controls, tools, text
        names = _any_regex(map(re.escape, tools))
        self._placeholders = {
            NAME: rf"(?P<name>{names})(?![\w-])",
            ID: r"[\w:.-]{1,256}",
            INDEX: "[0-9]+",
            KEY: ".{1,256}?",
        }
        self._regexes: dict[str, str] = {}

    def read(self, at: int) -> tuple[list[Call], int]:
        """The whole, valid calls that follow each other from here, and where they end."""
        calls: list[Call] = []
        prefixes, separator = self._syntax.prefixes, self._syntax.separator
        while prefixes:
            try:
                try:
                    call, at = self.call(prefixes, at)
                except ValueError:
                    call, at = self._call_as_object(prefixes, at)
            except (ValueError, RecursionError):
                break
            calls.append(call)
            prefixes = () if separator is None else (separator,)
        # Pass over as much of the end marker as the model wrote before it stopped.
        for atom in atoms(self._syntax.end) if calls else ():
            if not (found := self._match(atom, at)):
                break
            at = found.end()
        return calls, at

    def _regex(self, marker: str) -> str:
        """A regex for a marker that may hold placeholders. A repeated name must be the same."""
        if marker not in self._regexes:
            name_group = self._placeholders[NAME]
            before, name, rest = marker_regex(marker, self._placeholders).partition(name_group)
            self._regexes[marker] = before + name + rest.replace(name_group, "(?P=name)")
        return self._regexes[marker]

    def _read_literal(self, at: int) -> tuple[object, int]:
        quote = self._syntax.key_values.quote if self._syntax.key_values else ""
        return _LiteralReader(self.text, self._controls.spell, quote).read(at)

    def _match(self, marker: str, at: int) -> re.Match[str] | None:
        space = _SPACE if marker.strip() else ""
        return re.compile(space + self._regex(marker)).match(self.text, at)

    def _expect(self, markers: Iterable[str], at: int) -> re.Match[str]:
        """The longest match of any of the markers."""
        matches = [found for marker in markers if (found := self._match(marker, at))]
        if not matches:
            raise ValueError("a marker is missing")
        return max(matches, key=lambda each: each.end())

    def header(self, prefixes: Iterable[str], at: int) -> re.Match[str]:
        """The start of a call, up to its arguments. The group "name" is the tool's."""
        headers = self._syntax.headers
        return self._expect([prefix + each for prefix in prefixes for each in headers], at)

    def call(self, prefixes: Iterable[str], at: int) -> tuple[Call, int]:
        """One whole and valid call in the template's own form."""
        syntax, header = self._syntax, self.header(prefixes, at)
        tool = self.tools[header["name"]]
        arguments: object
        if syntax.key_values:
            arguments, at = self._key_values(syntax.key_values, tool.arguments, header.end())
        else:
            arguments, at = self._read_literal(header.end())
            at = self._expect([syntax.closer], at).end()
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        check_fits(tool.schema, arguments)
        return Call(header["name"], arguments), at

    def _call_as_object(self, prefixes: Iterable[str], at: int) -> tuple[Call, int]:
        """Read a call that is a JSON object, with other keys or another order than the template's.

        A model that no grammar holds may write {"parameters": {...}, "name": "go"}.
        """
        before_object = [
            prefix[: found.start()]
            for prefix in prefixes
            if (found := _OBJECT_UP_TO_NAME.search(prefix))
        ]
        fields, at = self._read_literal(self._expect(before_object, at).end())
        if not isinstance(fields, dict) or fields.pop("type", "function") != "function":
            raise ValueError("not a function's call")
        name, _ = fields.pop("name", None), fields.pop("id", None)
        key, arguments = fields.popitem() if fields else (None, None)
        if fields or key not in ARGUMENT_KEYS or not isinstance(name, str):
            raise ValueError("not a name and its arguments")
        if name not in self.tools or not isinstance(arguments, dict):
            raise ValueError("no tool takes this")
        check_fits(self.tools[name].schema, arguments)
        after_object = self._syntax.closer.partition("}")[2]
        return Call(name, arguments), self._expect([after_object], at).end()

    def _key_values(
        self, syntax: KeyValueSyntax, known: Known, at: int
    ) -> tuple[dict[str, object], int]:
        """Read arguments that are written one by one, up to the end of their call."""
        values: dict[str, object] = {}
        found = self.first_key(syntax, known, at)
        while (name := found.groupdict().get("key")) is not None:
            values[name], found = self.value(syntax, known, found)
        return values, found.end()

    def first_key(self, syntax: KeyValueSyntax, known: Known, at: int) -> re.Match[str]:
        """All up to the first value, or up to the end of a call that has no group "key"."""
        first = _SPACE + self._regex(syntax.before_first_key) + _up_to_value(syntax, known)
        found = self._match(syntax.no_arguments, at) or re.compile(first).match(self.text, at)
        if not found:
            raise ValueError("an argument is malformed")
        return found

    def value(
        self, syntax: KeyValueSyntax, known: Known, key: re.Match[str]
    ) -> tuple[object, re.Match[str]]:
        """The value after a key, and a match of what follows it, which is like `first_key`'s.

        Only the marker after a value shows where an unquoted string ends. So a value is matched
        together with what follows it: either the next key, or the end of the call.
        """
        name, is_string = key["key"], syntax.opens_string(key["before"])
        suffixes = syntax.after_string if is_string else syntax.after_other
        to_next_key = self._regex(suffixes.to_next_key.replace(KEY, name))
        to_call_end = self._call_end(suffixes.to_call_end, name)
        ending = f"(?:{to_next_key}{_up_to_value(syntax, known)}|{to_call_end})"
        if is_string:
            argument = known.get(name) or known.get(None)
            value, found = self._string(syntax, argument, key.end(), ending)
        else:
            value, found = self._literal(key.end(), ending)
        if not found:
            raise ValueError("an argument is malformed")
        return value, found

    def _call_end(self, marker: str, key: str) -> str:
        """A regex for the marker that follows a call's last value, whose key is `key`."""
        regex = self._regex(marker.replace(KEY, key))
        if len(marker.strip()) > 2:
            return regex
        # A string may well hold so short a marker, such as LFM2.5's `')`. So the marker counts
        # only before the next call, the end of the calls, or the end of the text.
        following = [self._syntax.separator or "", *atoms(self._syntax.end.lstrip())[:1]]
        regexes = [marker_regex(each) for each in following if each.strip()]
        return f"{regex}(?={_SPACE}{_any_regex([*regexes, _END_OF_TEXT])})"

    def _literal(self, at: int, ending: str) -> tuple[object, re.Match[str] | None]:
        """A JSON or Python value, and the match of the regex `ending` after it."""
        value, at = self._read_literal(at)
        return value, re.compile(_SPACE + ending).match(self.text, at)

    def _string(
        self, syntax: KeyValueSyntax, argument: Argument | None, at: int, ending: str
    ) -> tuple[object, re.Match[str] | None]:
        """A value that is written as a string is, and the match of the regex `ending` after it."""
        if syntax.is_untyped and argument and argument.types & {"array", "object"}:
            # Try it as JSON first, because a string inside the JSON may hold the ending.
            with contextlib.suppress(ValueError):
                value, found = self._literal(at, ending)
                if found and isinstance(value, list | dict):
                    if "string" in argument.types:  # if it does not fit, it is meant as text
                        check_fits(argument.schema, value)
                    return value, found
        body = r"(?:\\.|[^\\])*?" if syntax.escapes else ".*?"
        after = _edge_space(syntax.after_string.to_call_end, 0)
        if syntax.cdata and self.text.startswith(CDATA_OPENER, at):
            at, after = at + len(CDATA_OPENER), re.escape(CDATA_CLOSER)
        found = re.compile(f"(?P<value>{body}){after}{ending}", re.DOTALL).match(self.text, at)
        text = self._controls.spell(found["value"]) if found else ""
        text = unescape(text) if syntax.escapes else text
        return _typed(text, argument) if syntax.is_untyped else text, found


def _up_to_value(syntax: KeyValueSyntax, known: Known) -> str:
    """A regex for a key and the marker after it, which are its groups "key" and "before"."""
    key = f"{any_of(name for name in known if name)}|{_ANY_KEY}"
    markers = set(syntax.before_value.values())
    before = _any_regex(marker_regex(marker) + _edge_space(marker, -1) for marker in markers)
    return f"{_SPACE}(?P<key>{key}){_SPACE}(?P<before>{before})"


def marker_regex(marker: str, placeholders: Mapping[str, str] | None = None) -> str:
    """A regex for the marker with any white space between its atoms, and none at its edges."""
    visible = [atom for atom in atoms(marker) if not atom.isspace()]
    return _SPACE.join((placeholders or {}).get(atom) or re.escape(atom) for atom in visible)


def _edge_space(marker: str, index: int) -> str:
    """A regex for the white space, if any, that the marker starts with (0) or ends with (-1).

    Next to an unquoted string, only this much is the template's. Any more belongs to the string.
    """
    edge = atoms(marker)[index] if marker else ""
    return f"(?:{re.escape(edge)})?+" if edge.isspace() else ""


def _any_regex(regexes: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(set(regexes), key=len, reverse=True))})"


class _LiteralReader:
    """Reads a value as JSON, Python or Gemma 4 writes it: {"a": true}, {'a': True} or {a:true}."""

    def __init__(self, text: str, spell: Callable[[str], str], quote: str = "") -> None:
        """With a `quote`, a string may stand between two of those, and keys need no quotes.

        `spell` spells out the control tokens that a string holds.
        """
        self._text, self._spell, self._quote = text, spell, quote

    def read(self, at: int) -> tuple[object, int]:
        """The value at this position, and where it ends."""
        text, at = self._text, self._skip_space(at)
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
        at = self._skip_space(at + 1)
        while not text.startswith(closer, at):
            if values:
                at = self._expect(",", at)
            if closer == "}":
                key, at = self._key(at)
                keys.append(key)
            value, at = self.read(at)
            values.append(value)
            at = self._skip_space(at)
        return values if closer == "]" else dict(zip(keys, values, strict=True)), at + 1

    def _key(self, at: int) -> tuple[str, int]:
        text = self._text
        is_unquoted = self._quote and not text.startswith(('"', self._quote), at)
        found = _UNQUOTED_KEY.match(text, at) if is_unquoted else None
        key, at = (self._spell(found[0]), found.end()) if found else self.read(at)
        if not isinstance(key, str):
            raise ValueError("a key is not a string")
        return key, self._expect(":", self._skip_space(at))

    def _expect(self, character: str, at: int) -> int:
        if not self._text.startswith(character, at):
            raise ValueError(f"no {character}")
        return self._skip_space(at + 1)

    def _skip_space(self, at: int) -> int:
        return _ANY_SPACE.match(self._text, at).end()  # type: ignore[union-attr]


def unescape(text: str) -> str:
    """Undo the backslash escapes of JSON and of Python."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, code)

    # JSON writes a character past U+FFFF as two surrogates.
    return without_surrogates(_ESCAPE.sub(character, text))


def _typed(text: str, argument: Argument | None) -> object:
    """The value of an unquoted text: "12" is 12, unless the argument takes only the string."""
    try:
        value, end = _LiteralReader(text, str).read(0)
        if argument and "string" in argument.types:
            check_fits(argument.schema, value)
    except (ValueError, RecursionError):
        return text
    return text if text[end:].strip() or isinstance(value, str) else value
