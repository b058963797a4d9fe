"""Reading whole tool calls out of a finished reply."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pyllama.chat.parse.markup import (
    ID,
    INDEX,
    KEY,
    MAX_SPACE,
    NAME,
    Markup,
    atoms,
    pattern,
    squeeze,
)
from pyllama.chat.parse.syntax import CDATA, Calls, KeyValues
from pyllama.chat.parse.values import LiteralReader, typed, unescape
from pyllama.constraints.json_schema.arguments import Argument
from pyllama.constraints.json_schema.validation import check_fits
from pyllama.core.model.markers import any_of

ARGUMENT_KEYS = "arguments", "parameters"
_NAME_IN_OBJECT = re.compile(r'\{\s*"name":\s*"\Z')
_SPACE = rf"\s{{0,{MAX_SPACE}}}"
_END = r"\Z"
_ANY_KEY = r"[\w.$-]{1,256}"


class Tool(NamedTuple):
    schema: str
    arguments: Mapping[str | None, Argument]
    """Needed only where they are written one by one."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, object]


def _any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(set(patterns), key=len, reverse=True))})"


def _space_at(text: str, index: int) -> str:
    """Beside a bare string only the template's own white space is no part of the value."""
    edge = atoms(text)[index] if text else ""
    return f"(?:{re.escape(edge)})?+" if edge.isspace() else ""


class CallReader:
    def __init__(self, syntax: Calls, markup: Markup, tools: Mapping[str, Tool], text: str) -> None:
        self._syntax, self._markup, self._tools, self._text = syntax, markup, tools, text
        names = _any_of(map(re.escape, tools))
        self._slots = {NAME: rf"(?P<name>{names})(?![\w-])", INDEX: "[0-9]+", KEY: ".{1,256}?"}
        self._slots[ID] = r"[\w:.-]{1,256}"
        quote = syntax.key_values.quote if syntax.key_values else ""
        self._literals = LiteralReader(text, markup.spell, quote)

    def read(self, at: int) -> tuple[list[Call], int]:
        """The whole calls of the section that starts here, and where they end."""
        calls: list[Call] = []
        leads, separator = self._syntax.leads, self._syntax.separator
        while leads:
            try:
                try:
                    call, end = self._call(leads, at)
                except ValueError:
                    call, end = self._call_as_object(leads, at)
            except (ValueError, RecursionError):
                break
            calls.append(call)
            at, leads = end, () if separator is None else (separator,)
        for atom in atoms(self._syntax.end) if calls else ():
            if not (found := self._match(atom, at)):
                break
            at = found.end()
        return calls, at

    def _regex(self, marker: str) -> str:
        regex = pattern(marker, self._slots)
        first, name, rest = regex.partition(self._slots[NAME])  # it may be written twice
        return first + name + rest.replace(self._slots[NAME], "(?P=name)")

    def _match(self, marker: str, at: int) -> re.Match[str] | None:
        return re.compile(_SPACE * bool(marker.strip()) + self._regex(marker)).match(self._text, at)

    def _expect(self, markers: Iterable[str], at: int) -> re.Match[str]:
        matches = [found for marker in markers if (found := self._match(marker, at))]
        if not matches:
            raise ValueError("a marker is missing")
        return max(matches, key=lambda each: each.end())

    def _call(self, leads: Iterable[str], at: int) -> tuple[Call, int]:
        syntax = self._syntax
        head = self._expect([lead + head for lead in leads for head in syntax.heads], at)
        tool = self._tools[head["name"]]
        arguments: object
        if syntax.key_values:
            arguments, at = self._key_values(syntax.key_values, tool.arguments, head.end())
        else:
            arguments, at = self._literals.read(head.end())
            at = self._expect([syntax.closer], at).end()
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        check_fits(tool.schema, arguments)
        return Call(head["name"], arguments), at

    def _call_as_object(self, leads: Iterable[str], at: int) -> tuple[Call, int]:
        """JSON with other keys than the template's, or in another order. No grammar held it."""
        openings = [lead[: it.start()] for lead in leads if (it := _NAME_IN_OBJECT.search(lead))]
        fields, at = self._literals.read(self._expect(openings, at).end())
        if not isinstance(fields, dict) or fields.pop("type", "function") != "function":
            raise ValueError("not a function's call")
        name, _ = fields.pop("name", None), fields.pop("id", None)
        key, arguments = fields.popitem() if fields else (None, None)
        if fields or key not in ARGUMENT_KEYS or not isinstance(name, str):
            raise ValueError("not a name and its arguments")
        if name not in self._tools or not isinstance(arguments, dict):
            raise ValueError("no tool takes this")
        check_fits(self._tools[name].schema, arguments)
        at = self._expect([self._syntax.closer.partition("}")[2]], at).end()
        return Call(name, arguments), at

    def _key_values(
        self, syntax: KeyValues, known: Mapping[str | None, Argument], at: int
    ) -> tuple[dict[str, object], int]:
        values: dict[str, object] = {}
        if empty := self._match(syntax.no_arguments, at):
            return values, empty.end()
        key = f"{any_of(name for name in known if name)}|{_ANY_KEY}"
        before = _any_of(pattern(it) + _space_at(it, -1) for it in syntax.before_value.values())
        argument = f"{_SPACE}(?P<key>{key}){_SPACE}(?P<before>{before})"
        found = re.compile(_SPACE + self._regex(syntax.first_key) + argument).match(self._text, at)
        while found and (name := found["key"]) is not None:
            is_string = squeeze(found["before"]) == squeeze(syntax.before_value["string"])
            ends = syntax.after_string if is_string else syntax.after_other
            more, last = (self._regex(end.replace(KEY, name)) for end in ends)
            if len(ends.call.strip()) <= 2:  # a string may hold a quote and a bracket too
                follows = [self._syntax.separator or "", *atoms(self._syntax.end.lstrip())[:1]]
                going_on = [pattern(each) for each in follows if each.strip()]
                last += f"(?={_SPACE}{_any_of([*going_on, _END])})"
            ending = f"(?:{more}{argument}|{last})"
            if is_string:
                described = known.get(name) or known.get(None)
                values[name], found = self._string(syntax, described, found.end(), ending)
            else:
                values[name], found = self._literal(found.end(), ending)
        if not found:
            raise ValueError("an argument is malformed")
        return values, found.end()

    def _literal(self, at: int, ending: str) -> tuple[object, re.Match[str] | None]:
        value, at = self._literals.read(at)
        return value, re.compile(_SPACE + ending).match(self._text, at)

    def _string(
        self, syntax: KeyValues, argument: Argument | None, at: int, ending: str
    ) -> tuple[object, re.Match[str] | None]:
        if syntax.is_untyped and argument and argument.types & {"array", "object"}:
            with contextlib.suppress(ValueError):  # a string in it may hold the ending
                value, found = self._literal(at, ending)
                if found and isinstance(value, list | dict):
                    return value, found
        body = r"(?:\\.|[^\\])*?" if syntax.escapes else ".*?"
        after = _space_at(syntax.after_string.call, 0)
        if syntax.cdata and self._text.startswith(CDATA[0], at):
            at, after = at + len(CDATA[0]), re.escape(CDATA[1])
        found = re.compile(f"(?P<value>{body}){after}{ending}", re.DOTALL).match(self._text, at)
        text = self._markup.spell(found["value"]) if found else ""
        text = unescape(text) if syntax.escapes else text
        return typed(text, argument) if syntax.is_untyped else text, found
