r"""Giving out a call's arguments as JSON text while the model is still writing them.

Whatever syntax the template has, the fragments of a call join to the `arguments` of the finished
message. With Qwen3.5's, and leaving out that each step waits to see a little of what follows it:

    the model writes                                the fragment's arguments
    <tool_call>\n<function=save>\n                  {
    <parameter=text>\nHigh "ti                      "text": "High \"ti
    de"\n</parameter>\n<parameter=copies>\n         de\"", "copies":
    2\n</parameter>\n</function>\n</tool_call>      2}

A fragment cannot be taken back, so this is done only for a tool whose schema the grammar enforces
in full. A call of any other tool comes in one piece, once it has been checked. The closing brace
always waits until `CallReader` has read the whole call, so that a call that is cut off is never
valid JSON.

The methods that follow the text are generators, which yield when they need more of it. Where the
text is not what they expect they just wait for ever. That is safe, because `ReplyParser.finish`
reads all calls again, and `complete` gives out whatever is still missing.
"""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from pyllama.chat.parse.calls import Call, CallReader, marker_regex, unescape
from pyllama.chat.parse.syntax import (
    CDATA_CLOSER,
    CDATA_OPENER,
    CONTROL,
    KEY,
    MAX_SPACE,
    CallSyntax,
    KeyValueSyntax,
    atoms,
    common_start,
)
from pyllama.constraints.json_schema.arguments import Argument

Found = TypeVar("Found")
_Waiting: TypeAlias = Generator[None, None, Found]

# A match counts once this many characters follow it. Until then "book" may become "book_all", and
# Gemma 4's ":" may become ':<|"|>'.
_LOOKAHEAD = 12
# A failed match is tried again when its text has grown by this fraction, which keeps time linear.
_RETRY_GROWTH = 1 / 32

_JSON_TOKEN = re.compile(r'\s*(?:([][{},:"])|([-+.\w]+)(?=[],}\s]))')
_SPACED = {",": ", ", ":": ": "}  # as `json.dumps` writes them
# Whole characters of a quoted string. Half of a surrogate pair is none.
_ESCAPE = r"\\(?:u[dD][89abAB]..\\u....|u(?![dD][89abAB])....|[^uUx])"
_IN_JSON_STRING = re.compile(rf'(?:[^"\\\ud800-\udfff]|{_ESCAPE})*+')
_IN_ANY_QUOTES = re.compile(rf"""(?:[^'"\\\ud800-\udfff]|{_ESCAPE})*+""")


@dataclass(frozen=True)
class CallFragment:
    """A piece of a tool call. One call's fragments come in a row, and have the same `id`."""

    id: str
    name: str
    arguments: str
    """The next piece of the arguments' JSON text."""
    is_last: bool = False
    """Whether the call is now whole and valid. One that is cut off has no such fragment."""


@dataclass
class BegunCall:
    name: str
    # Clients match results to calls by id, so even two equal replies need their own.
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def arguments(self) -> str:
        """What has been given out so far."""
        return "".join(self.pieces)

    def rest_of(self, call: Call) -> str | None:
        """What the pieces lack to be this call's arguments. None if they are no start of them."""
        given, whole = self.arguments, _json(call.arguments)
        if call.name != self.name:
            return None
        if whole.startswith(given):
            return whole[len(given) :]
        rest = "" if self.is_whole else "}"
        with contextlib.suppress(ValueError):  # they may differ only by a key that came twice
            return rest if json.loads(given + rest) == call.arguments else None
        return None


class CallStream:
    """Follows the calls of one reply, from the first one's prefix on."""

    def __init__(self, syntax: CallSyntax, reader: CallReader) -> None:
        self._syntax, self._reader = syntax, reader
        self._begun: list[BegunCall] = []
        self._fragments: list[CallFragment] = []
        self._follower = self._follow_calls()

    def push(self, text: str) -> list[CallFragment]:
        self._reader.text += text
        next(self._follower, None)
        return self._take_fragments()

    def close(self) -> None:
        """Stop following the text. The generator refers to this object, which would be a cycle."""
        self._follower.close()

    def complete(self, index: int, call: Call) -> tuple[BegunCall, list[CallFragment]]:
        """Finish the reply's call number `index`, and give the fragments that it still lacked."""
        if index >= len(self._begun) or not self._end(begun := self._begun[index], call):
            self._end(begun := BegunCall(call.name), call)
        return begun, self._take_fragments()

    def _follow_calls(self) -> _Waiting[None]:
        syntax, at = self._syntax, 0
        # Only the trigger starts the grammar, so nothing guarantees a call with another prefix.
        prefixes = [each for each in syntax.prefixes if (syntax.trigger or "") in each]
        while prefixes and (end := (yield from self._follow_call(prefixes, at))):
            prefixes, at = [] if syntax.separator is None else [syntax.separator], end

    def _follow_call(self, prefixes: Iterable[str], at: int) -> _Waiting[int | None]:
        """Returns where the call ends, or None if it was not what had been given out."""
        reader = self._reader
        header = yield from self._match(at, lambda: reader.header(prefixes, at))
        self._begun.append(begun := BegunCall(header["name"]))
        tool = reader.tools[begun.name]
        if tool.is_guaranteed and self._syntax.key_values:
            yield from self._follow_key_values(self._syntax.key_values, begun, header.end())
        elif tool.is_guaranteed:
            yield from self._follow_json(begun, header.end())
        call, end = yield from self._wait(at, lambda: reader.call(prefixes, at), lambda it: it[1])
        return end if self._end(begun, call) else None

    def _follow_json(self, begun: BegunCall, at: int) -> _Waiting[None]:
        """Give out a JSON object or list, up to but without its closing bracket."""
        depth = 0
        while True:
            while not (token := _JSON_TOKEN.match(self._reader.text, at)):
                yield
            at, (mark, scalar) = token.end(), token.groups()
            depth += (mark in ("{", "[")) - (mark in ("}", "]"))
            if depth <= 0:
                return
            if scalar:
                try:
                    self._give(begun, _json(json.loads(scalar)))
                except ValueError:
                    return
            elif mark == '"':
                at = 1 + (yield from self._follow_quoted(begun, at, _IN_JSON_STRING, '"'))
                self._give(begun, '"')
            else:
                self._give(begun, _SPACED.get(mark, mark))

    def _follow_quoted(
        self, begun: BegunCall, at: int, inside: re.Pattern[str], quotes: str
    ) -> _Waiting[int]:
        """Give out a string with backslash escapes. Returns the position of its closing quote."""
        self._give(begun, '"')
        while True:
            found = inside.match(self._reader.text, at)
            assert found
            self._give(begun, _json(unescape(found[0]))[1:-1])
            at = found.end()
            if self._reader.text.startswith(tuple(quotes), at):
                return at
            yield

    def _follow_key_values(
        self, syntax: KeyValueSyntax, begun: BegunCall, at: int
    ) -> _Waiting[None]:
        reader, known = self._reader, self._reader.tools[begun.name].arguments
        self._give(begun, "{")
        found = yield from self._match(at, lambda: reader.first_key(syntax, known, at))
        separator = ""
        while (key := found.groupdict().get("key")) is not None:
            self._give(begun, f"{separator}{_json(key)}: ")
            n_before, argument = len(begun.pieces), known.get(key) or known.get(None)
            yield from self._follow_value(syntax, begun, argument, found)
            read = functools.partial(reader.value, syntax, known, found)
            value, found = yield from self._wait(found.end(), read, lambda it: it[1].end())
            given, whole = "".join(begun.pieces[n_before:]), _json(value)
            if not whole.startswith(given):
                return
            self._give(begun, whole[len(given) :])
            separator = ", "

    def _follow_value(
        self,
        syntax: KeyValueSyntax,
        begun: BegunCall,
        argument: Argument | None,
        key: re.Match[str],
    ) -> _Waiting[None]:
        """Give out as much of a value as is certain before its end has been read."""
        text, at = self._reader.text, key.end()
        types = argument.types if argument else frozenset({"string", "array"})
        is_quoted = not syntax.is_untyped and syntax.opens_string(key["before"])
        if not is_quoted and not syntax.quote and text.startswith(("[", "{"), at):
            if "string" not in types:
                yield from self._follow_json(begun, at)
                return
            while types & {"array", "object"}:  # only the whole reply tells if it is text or JSON
                yield
        is_text = is_quoted or (syntax.is_untyped and types == {"string"})
        if is_text and syntax.escapes:
            yield from self._follow_quoted(begun, at, _IN_ANY_QUOTES, "'\"")
        elif is_text and syntax.cdata and text.startswith(CDATA_OPENER, at):
            yield from self._follow_text(begun, at + len(CDATA_OPENER), CDATA_CLOSER)
        elif is_text:
            closer = common_start(*syntax.after_string).replace(KEY, key["key"])
            yield from self._follow_text(begun, at, closer)

    def _follow_text(self, begun: BegunCall, at: int, closer: str) -> _Waiting[None]:
        """Give out a string that stands just as it is, up to the white space before `closer`."""
        end = re.compile(f"{marker_regex(closer)}|{CONTROL.pattern}")
        n_atoms = sum(not atom.isspace() for atom in atoms(closer))
        longest = len(closer) + MAX_SPACE * (n_atoms - 1)
        self._give(begun, '"')
        searched = at
        while True:
            text = self._reader.text
            found = end.search(text, searched)
            stop = found.start() if found else max(len(text) - longest, searched)
            if more := text[searched:stop].rstrip():
                self._give(begun, _json(text[at : searched + len(more)])[1:-1])
                at = searched + len(more)
            if found:
                return
            searched = stop
            yield

    def _match(self, at: int, attempt: Callable[[], re.Match[str]]) -> _Waiting[re.Match[str]]:
        return self._wait(at, attempt, re.Match.end)

    def _wait(
        self, at: int, attempt: Callable[[], Found], end_of: Callable[[Found], int]
    ) -> _Waiting[Found]:
        """Wait until an attempt to read from `at` succeeds, and enough text follows its end."""
        while True:
            length = len(self._reader.text)
            try:
                found = attempt()
            except (ValueError, RecursionError):
                wanted = length + int((length - at) * _RETRY_GROWTH) + 1
            else:
                if length >= (wanted := end_of(found) + _LOOKAHEAD):
                    return found
            while len(self._reader.text) < wanted:
                yield

    def _end(self, begun: BegunCall, call: Call) -> bool:
        """Give out the rest of the call. False if what was given out is no start of it."""
        rest = begun.rest_of(call)
        if rest:
            self._give(begun, rest, is_last=True)
        return rest is not None

    def _give(self, begun: BegunCall, text: str, is_last: bool = False) -> None:
        if not text:
            return
        begun.pieces.append(text)
        begun.is_whole = is_last
        if self._fragments and self._fragments[-1].id == begun.id:
            text = self._fragments.pop().arguments + text
        self._fragments.append(CallFragment(begun.id, begun.name, text, is_last))

    def _take_fragments(self) -> list[CallFragment]:
        fragments, self._fragments = self._fragments, []
        return fragments


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
