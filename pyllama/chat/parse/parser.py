"""Reading a reply as it is generated: its reasoning, its content and its tool calls."""

import enum
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyllama.chat.parse.calls import ARGUMENT_KEYS, Call, CallReader, Tool
from pyllama.chat.parse.markup import CONTROL, MAX_SPACE, atoms, squeeze, tags
from pyllama.chat.parse.syntax import Syntax
from pyllama.core.sampling.logprobs import Token

_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Delta:
    """A piece of a reply. The pieces of each field join to that field of the message."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """Whole calls, as in the message, each with its `index` there."""
    logprobs: tuple[Token, ...] = ()
    """The tokens that were sampled since the last piece, if `Sampling(logprobs=...)` was given."""


@dataclass(frozen=True)
class EndOfTurn(Delta):
    """The template's closing marker, which is no content, but which a stop string may spell."""

    text: str = ""


class Part(enum.Enum):
    BETWEEN = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALLS = enum.auto()


class _Markers:
    """The markers that end one part of a reply, without their white space, and where they lead."""

    def __init__(self, *groups: tuple[Iterable[str], Part]) -> None:
        self._next = {squeeze(marker): part for markers, part in groups for marker in markers}
        self._next.pop("", None)
        self.opening = {marker for marker, part in self._next.items() if part is not Part.BETWEEN}
        """Those that open a part, and do not just close one."""
        self._starts = {marker[:size] for marker in self._next for size in range(1, len(marker))}
        firsts = "".join({re.escape(marker[0]) for marker in self._next})
        self.first_character = re.compile(f"[{firsts}]" if firsts else "(?!)")

    def match(self, text: str, at: int, final: bool) -> tuple[Part, int] | bool:
        """The longest marker here and its end; or else whether more text could still make one."""
        seen, found, space = "", None, 0
        for position in range(at, len(text)):
            if text[position].isspace():
                if (space := space + 1) > MAX_SPACE:
                    return found or False
                continue
            seen, space = seen + text[position], 0
            if seen in self._next:
                found = self._next[seen], position + 1
            if seen not in self._starts:
                return found or False
        return not final or found or False


def _markers(syntax: Syntax, names: Iterable[str]) -> dict[Part, _Markers]:
    reasoning, calls, end = syntax.reasoning, syntax.calls, syntax.content_end
    first: list[str] = []  # what starts a call where nothing has come before it
    later: list[str] = []
    if calls and calls.is_bare:
        later = [lead + name for lead in calls.leads for name in names]
        first = [*later, *(f'{{"{key}":' for key in ARGUMENT_KEYS)]
    elif calls and calls.commit:
        first = [*calls.leads, calls.commit]
        later = [each for each in first if calls.commit in each or each in calls.other_leads]
    elif calls:
        first = [lead + name for lead in calls.leads for name in names]
        later = [calls.after_content + name for name in names] if calls.after_content else []
    closers = [end, *(end[: tag.end()] for tag in tags(end))]
    openers = [reasoning.opener, reasoning.open_prompt, reasoning.again] if reasoning else []
    reasoned = [reasoning.closer] if reasoning else []
    return {
        Part.BETWEEN: _Markers(
            (closers + reasoned, Part.BETWEEN),
            (syntax.content_leads, Part.CONTENT),
            (openers, Part.REASONING),
            (first, Part.CALLS),
        ),
        Part.REASONING: _Markers(
            (reasoned, Part.BETWEEN),
            (filter(CONTROL.fullmatch, syntax.content_leads), Part.CONTENT),
            (filter(CONTROL.fullmatch, later), Part.CALLS),
        ),
        Part.CONTENT: _Markers((closers, Part.BETWEEN), (later, Part.CALLS)),
    }


class ReplyParser:
    """Gives the same message however the reply is split, in time linear in its length.

    Calls are held back until the reply ends, since only then is it known that they are whole.
    """

    def __init__(self, syntax: Syntax, tools: Mapping[str, Tool], start: Part) -> None:
        self._syntax, self._tools, self._part = syntax, tools, start
        self._markers = _markers(syntax, tools)
        self._control_tokens = dict.fromkeys(map(ord, syntax.markup.tokens))
        self._unread: list[str] = []
        self._n_unread = 0  # characters in `_unread`, without control tokens
        self._space: list[str] = []  # held back, as white space beside a marker is not text
        self._fresh = start is not Part.CONTENT  # no text of this part has been given out
        self._deltas: list[Delta] = []
        self._texts: dict[Part, list[str]] = {Part.REASONING: [], Part.CONTENT: []}
        self._calls: list[dict[str, Any]] = []

    def push(self, piece: str | int) -> list[Delta]:
        """Take text, or a control token."""
        characters = self._syntax.markup.characters
        self._unread.append(piece if isinstance(piece, str) else characters.get(piece, ""))
        self._n_unread += len(piece) if isinstance(piece, str) else 0
        self._read(final=False)
        return self._take_deltas()

    @property
    def n_held(self) -> int:
        """How many characters at the end of the text may yet turn out to be content."""
        return self._n_unread + len(self.held_space())

    def held_space(self) -> str:
        """The white space after the content so far, which is content unless a marker follows."""
        return "".join(self._space) if self._part is Part.CONTENT and not self._fresh else ""

    def takes_as_content(self, token: int) -> bool:
        """Whether this control token, if it came next, would be a part of the content."""
        if self._part not in (Part.BETWEEN, Part.CONTENT):
            return False
        character = self._syntax.markup.characters.get(token)
        return not character or not any(character in it for it in self._markers[self._part].opening)

    def flush(self) -> list[Delta]:
        """Give out the content that is held back, without waiting for a marker to follow it."""
        self._read(final=True)
        if space := self.held_space():
            self._emit(space)
            self._space = []
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        syntax, text = self._syntax, "".join(self._unread)
        reader = syntax.calls and CallReader(syntax.calls, syntax.markup, self._tools, text)
        at = self._scan(text, 0, final=True)
        while reader and self._part is Part.CALLS:
            calls, at = reader.read(at)
            if not calls:  # malformed or cut off
                self._part = Part.CONTENT
                rest = syntax.markup.before_ending(text[at:]).removesuffix(syntax.content_end)
                self._give(syntax.markup.spell(rest))
                break
            self._enter(Part.CONTENT)
            for call in calls:
                self._add(call)
            at = self._scan(text, at, final=True)
        if self._part is Part.CONTENT and not self._fresh:
            own = next(iter(atoms(syntax.content_end)), "")
            self._emit("".join(self._space).removesuffix(own))
        self._unread, self._space, self._n_unread = [], [], 0
        return self._take_deltas()

    def message(self) -> dict[str, Any]:
        content = "".join(self._texts[Part.CONTENT])
        message = {"role": "assistant", "content": content or (None if self._calls else "")}
        reasoning = "".join(self._texts[Part.REASONING])
        extras = {"reasoning_content": reasoning, "tool_calls": self._calls}
        return message | {name: value for name, value in extras.items() if value}

    def _read(self, final: bool) -> None:
        if self._part is not Part.CALLS:
            text = "".join(self._unread)
            rest = text[self._scan(text, 0, final) :]
            self._unread, self._n_unread = [rest], len(rest.translate(self._control_tokens))

    def _scan(self, text: str, at: int, final: bool) -> int:
        """Read on until calls begin, or until what is left may be the start of a marker."""
        while self._part is not Part.CALLS:
            markers, between = self._markers[self._part], self._part is Part.BETWEEN
            found = (_NOT_SPACE if between else markers.first_character).search(text, at)
            start = found.start() if found else len(text)
            self._give(text[at:start])
            if not found or (outcome := markers.match(text, start, final)) is True:
                return start
            at = start
            if outcome and outcome[0] is Part.CALLS:
                self._part = Part.CALLS
            elif outcome:
                self._note_end_of_turn(text[at : outcome[1]], outcome[0])
                self._enter(outcome[0])
                at = outcome[1]
            elif between:
                self._part = Part.CONTENT
            else:
                self._give(text[at : (at := at + 1)])
        return at

    def _note_end_of_turn(self, marker: str, following: Part) -> None:
        ends_content = following is Part.BETWEEN and self._part is not Part.REASONING
        if ends_content and squeeze(self._syntax.content_end).startswith(squeeze(marker)):
            text = self.held_space() + marker.translate(self._control_tokens)
            self._deltas.append(EndOfTurn(text=text))

    def _enter(self, part: Part) -> None:
        self._part, self._space, self._fresh = part, [], True

    def _give(self, text: str) -> None:
        text = text.translate(self._control_tokens)
        body = text.rstrip()
        if body:
            spaced = "".join([*self._space, body])
            if self._fresh:  # the template's own line breaks or space go, and indentation stays
                stripped = spaced.lstrip()
                indent = spaced[: -len(stripped)].rpartition("\n")[2]
                follows = "\n\n" if self._texts[self._part] else ""
                spaced = follows + ("" if indent == " " else indent) + stripped
            self._space, self._fresh = [], False
            self._emit(spaced)
        self._space.append(text[len(body) :])

    def _emit(self, text: str) -> None:
        if text:
            self._texts[self._part].append(text)
            self._deltas.append(Delta(text) if self._part is Part.CONTENT else Delta("", text))

    def _add(self, call: Call) -> None:
        index, arguments = len(self._calls), json.dumps(call.arguments, ensure_ascii=False)
        self._calls.append(
            {
                # Clients key results by id, so not even the same reply may repeat one.
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": arguments},
            }
        )
        self._deltas.append(Delta(tool_calls=({"index": index, **self._calls[-1]},)))

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas
