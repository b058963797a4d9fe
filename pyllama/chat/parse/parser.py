r"""Reading a reply as it is generated: its reasoning, its content and its tool calls.

The parser is always in one `Section` of the reply, and watches for the markers that end that
section. Text is given out at once, unless it may be the start of such a marker, or is white space
that a marker may follow. With Qwen3's syntax:

    push               gives                      because
    "<think>\nHm"      Delta(reasoning="Hm")
    ".\n</thi"         Delta(reasoning=".")       "\n</thi" may be the end of the reasoning
    "nk>\n\n2 <"       Delta(content="2")         " <" may be the start of <tool_call>
    " 3\n<tool_call>"  Delta(content=" <"), Delta(content=" 3")
    the call's text    Delta(call_fragment=...)   `CallStream` follows it

`finish()` then reads the calls with `CallReader`, and gives a `Delta` for each whole one.
"""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyllama.chat.parse.call_stream import CallFragment, CallStream
from pyllama.chat.parse.calls import ARGUMENT_KEYS, Call, CallReader, ToolSchema
from pyllama.chat.parse.syntax import (
    CONTROL,
    MAX_SPACE,
    CallSyntax,
    Syntax,
    atoms,
    tags,
    without_space,
)
from pyllama.chat.tools import ToolParameters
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
    call_fragment: CallFragment | None = None
    """A piece of a call that is being written. The call comes in `tool_calls` too, at the end."""


@dataclass(frozen=True)
class EndOfTurn(Delta):
    """Reports the marker that ends the content, such as "###", which a stop string may match."""

    text: str = ""


class Section(enum.Enum):
    BETWEEN = enum.auto()
    """At the start or after a closing marker, where it is not yet known what comes next."""
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALLS = enum.auto()


class _Match(NamedTuple):
    section: Section | None
    """The section that the marker leads to. None if more text is needed to decide."""
    end: int


_UNDECIDED = _Match(None, 0)


class _Transitions:
    """The markers that end one section, each with the section that it leads to.

    White space is ignored, because models are not exact about it.
    """

    def __init__(self, markers: Mapping[Section, Iterable[str]]) -> None:
        """A marker that is listed under two sections leads to the later one."""
        self._leads_to = {
            without_space(marker): section for section in markers for marker in markers[section]
        }
        self._leads_to.pop("", None)
        self.openers = {each for each, to in self._leads_to.items() if to is not Section.BETWEEN}
        """The markers that open a section, and do not just close one."""
        self._beginnings = {each[:size] for each in self._leads_to for size in range(1, len(each))}
        firsts = "".join({re.escape(marker[0]) for marker in self._leads_to})
        self.first_character = re.compile(f"[{firsts}]" if firsts else "(?!)")

    def match(self, text: str, at: int, final: bool) -> _Match | None:
        """The longest marker that starts at this position, or None if there is none.

        If the text ends where a marker could still go on, and is not `final`, it is `_UNDECIDED`.
        """
        seen, longest, n_spaces = "", None, 0
        for position in range(at, len(text)):
            if text[position].isspace():
                if (n_spaces := n_spaces + 1) > MAX_SPACE:
                    return longest
                continue
            seen, n_spaces = seen + text[position], 0
            if seen in self._leads_to:
                longest = _Match(self._leads_to[seen], position + 1)
            if seen not in self._beginnings:
                return longest
        return longest if final else _UNDECIDED


class _CallOpeners(NamedTuple):
    between_sections: list[str]
    inside_text: list[str]
    """Only those that ordinary text is unlikely to hold."""


def _call_openers(calls: CallSyntax | None, names: Iterable[str]) -> _CallOpeners:
    """The markers by which the parser knows that a call to one of these tools begins."""
    if not calls:
        return _CallOpeners([], [])
    if calls.trigger and not calls.is_bare_json:
        openers = [*calls.prefixes, calls.trigger]
        distinct = [each for each in openers if calls.trigger in each]
        return _CallOpeners(openers, [*distinct, *calls.variant_prefixes])
    # No tag says that a call begins, so the tool's name has to be part of the marker.
    with_names = [prefix + name for prefix in calls.prefixes for name in names]
    if calls.is_bare_json:
        arguments_first = [f'{{"{key}":' for key in ARGUMENT_KEYS]
        return _CallOpeners(with_names + arguments_first, with_names)
    prefix = calls.prefix_after_content
    return _CallOpeners(with_names, [prefix + name for name in names] if prefix else [])


def _transitions(syntax: Syntax, names: Iterable[str]) -> dict[Section, _Transitions]:
    """For each section, the markers that end it. The calls run to the end of the reply."""
    call_openers, end = _call_openers(syntax.calls, names), syntax.content_end
    # Generation may stop at any tag of the end marker, so the rest of it may never come.
    content_closers = [end, *(end[: tag.end()] for tag in tags(end))]
    reasoning_openers, reasoning_closers = [], []
    if reasoning := syntax.reasoning:
        reasoning_openers = [reasoning.opener, reasoning.opener_in_prompt, reasoning.reopener]
        reasoning_closers = [reasoning.closer]
    return {
        Section.BETWEEN: _Transitions(
            {
                Section.BETWEEN: content_closers + reasoning_closers,
                Section.CONTENT: syntax.content_prefixes,
                Section.REASONING: reasoning_openers,
                Section.CALLS: call_openers.between_sections,
            }
        ),
        # A model may quote a marker while it reasons. So apart from its own closer, only a
        # control token ends the reasoning.
        Section.REASONING: _Transitions(
            {
                Section.BETWEEN: reasoning_closers,
                Section.CONTENT: filter(CONTROL.fullmatch, syntax.content_prefixes),
                Section.CALLS: filter(CONTROL.fullmatch, call_openers.inside_text),
            }
        ),
        Section.CONTENT: _Transitions(
            {Section.BETWEEN: content_closers, Section.CALLS: call_openers.inside_text}
        ),
    }


class ReplyParser:
    """Gives the same message however the reply is split, in time linear in its length."""

    def __init__(
        self, syntax: Syntax, schemas: Mapping[str, ToolParameters], start: Section
    ) -> None:
        """`schemas` has the parameters of each tool that may be called."""
        self._syntax, self._section = syntax, start
        self._tools = {name: ToolSchema.of(each, syntax.calls) for name, each in schemas.items()}
        self._transitions = _transitions(syntax, schemas)
        self._drop_controls = dict.fromkeys(map(ord, syntax.controls.tokens))  # for str.translate
        self._unread: list[str] = []  # what may be the start of a marker, or all of the calls
        self._n_unread = 0  # characters in `_unread`, without control tokens
        self._space: list[str] = []  # trailing white space, which is dropped if a marker follows
        # Whether this section has given out no text yet. A continued message has some already.
        self._at_section_start = start is not Section.CONTENT
        self._deltas: list[Delta] = []
        self._texts: dict[Section, list[str]] = {Section.REASONING: [], Section.CONTENT: []}
        self._calls: list[dict[str, Any]] = []
        self._call_stream: CallStream | None = None  # from where the calls begin

    def push(self, piece: str | int) -> list[Delta]:
        """Take text, or a control token."""
        characters = self._syntax.controls.characters
        self._unread.append(piece if isinstance(piece, str) else characters.get(piece, ""))
        self._n_unread += len(piece) if isinstance(piece, str) else 0
        if self._call_stream:
            self._add_fragments(self._call_stream.push(self._unread[-1]))
        self._read(final=False)
        return self._take_deltas()

    @property
    def section(self) -> Section:
        return self._section

    @property
    def n_held(self) -> int:
        """How many characters at the end of the text may yet turn out to be content."""
        return self._n_unread + len(self.held_space())

    def held_space(self) -> str:
        """The white space after the content so far, which is content unless a marker follows."""
        has_content = self._section is Section.CONTENT and not self._at_section_start
        return "".join(self._space) if has_content else ""

    def takes_as_content(self, token: int) -> bool:
        """Whether this control token, if it came next, would be a part of the content."""
        if self._section not in (Section.BETWEEN, Section.CONTENT):
            return False
        character = self._syntax.controls.characters.get(token)
        openers = self._transitions[self._section].openers
        return not character or not any(character in opener for opener in openers)

    def flush(self) -> list[Delta]:
        """Give out the content that is held back, without waiting for a marker to follow it."""
        self._read(final=True)
        if space := self.held_space():
            self._emit(space)
            self._space = []
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        """Read all that is left, with the calls, now that the reply has ended."""
        syntax, text = self._syntax, "".join(self._unread)
        at = self._scan(text, 0, final=True)
        while self._section is Section.CALLS:
            stream = self._call_stream = self._call_stream or self._new_call_stream()
            stream.close()
            calls, at = self._reader(text).read(at)
            if not calls:  # the call is malformed or cut off, so all the rest is content
                self._section = Section.CONTENT
                rest = syntax.controls.before_ending(text[at:]).removesuffix(syntax.content_end)
                self._add_text(syntax.controls.spell(rest))
                break
            self._enter(Section.CONTENT)
            for call in calls:
                self._add_call(stream, call)
            at = self._scan(text, at, final=True)
        # Trailing white space is content, except for any that the end marker starts with.
        start_of_end = next(iter(atoms(syntax.content_end)), "")
        self._emit(self.held_space().removesuffix(start_of_end))
        self._unread, self._space, self._n_unread = [], [], 0
        return self._take_deltas()

    def message(self) -> dict[str, Any]:
        content = "".join(self._texts[Section.CONTENT])
        message = {"role": "assistant", "content": content or (None if self._calls else "")}
        reasoning = "".join(self._texts[Section.REASONING])
        extras = {"reasoning_content": reasoning, "tool_calls": self._calls}
        return message | {name: value for name, value in extras.items() if value}

    def _read(self, final: bool) -> None:
        if self._section is not Section.CALLS:
            text = "".join(self._unread)
            rest = text[self._scan(text, 0, final) :]
            self._unread, self._n_unread = [rest], len(rest.translate(self._drop_controls))
            if self.section is Section.CALLS:
                self._call_stream = self._new_call_stream()
                self._add_fragments(self._call_stream.push(rest))

    def _reader(self, text: str) -> CallReader:
        assert self._syntax.calls
        return CallReader(self._syntax.calls, self._syntax.controls, self._tools, text)

    def _new_call_stream(self) -> CallStream:
        assert self._syntax.calls
        return CallStream(self._syntax.calls, self._reader(""))

    def _scan(self, text: str, at: int, final: bool) -> int:
        """Read on until calls begin, or until what is left may be the start of a marker.

        Returns the position at which it stopped.
        """
        while self._section is not Section.CALLS:
            transitions = self._transitions[self._section]
            is_between = self._section is Section.BETWEEN
            found = (_NOT_SPACE if is_between else transitions.first_character).search(text, at)
            start = found.start() if found else len(text)
            self._add_text(text[at:start])
            at = start
            marker = transitions.match(text, at, final) if found else _UNDECIDED
            if marker is None and is_between:  # text that no marker introduces is content
                self._section = Section.CONTENT
            elif marker is None:  # the character only looked like the start of a marker
                self._add_text(text[at])
                at += 1
            elif marker.section is None:
                break
            elif marker.section is Section.CALLS:  # `CallReader` reads this marker again
                self._section = Section.CALLS
            else:
                self._report_end_of_turn(text[at : marker.end], marker.section)
                self._enter(marker.section)
                at = marker.end
        return at

    def _report_end_of_turn(self, marker: str, following: Section) -> None:
        ends_content = following is Section.BETWEEN and self._section is not Section.REASONING
        end = self._syntax.content_end
        if ends_content and without_space(end).startswith(without_space(marker)):
            text = self.held_space() + marker.translate(self._drop_controls)
            self._deltas.append(EndOfTurn(text=text))

    def _enter(self, section: Section) -> None:
        self._section, self._space, self._at_section_start = section, [], True

    def _add_text(self, text: str) -> None:
        """Add text to the current section, but hold back the white space at its end."""
        text = text.translate(self._drop_controls)
        body = text.rstrip()
        if body:
            ready = "".join([*self._space, body])
            if self._at_section_start:
                # Line breaks or one space after a marker are the template's. The first line's
                # indentation is the model's, and stays.
                stripped = ready.lstrip()
                indent = ready[: -len(stripped)].rpartition("\n")[2]
                # A second block of the same kind becomes a new paragraph.
                paragraph = "\n\n" if self._texts[self._section] else ""
                ready = paragraph + ("" if indent == " " else indent) + stripped
            self._space, self._at_section_start = [], False
            self._emit(ready)
        self._space.append(text[len(body) :])

    def _emit(self, text: str) -> None:
        if text:
            self._texts[self._section].append(text)
            is_content = self._section is Section.CONTENT
            self._deltas.append(Delta(text) if is_content else Delta(reasoning=text))

    def _add_call(self, stream: CallStream, call: Call) -> None:
        index = len(self._calls)
        written, fragments = stream.complete(index, call)
        self._add_fragments(fragments)
        function = {"name": call.name, "arguments": written.arguments}
        self._calls.append({"id": written.id, "type": "function", "function": function})
        self._deltas.append(Delta(tool_calls=({"index": index, **self._calls[-1]},)))

    def _add_fragments(self, fragments: list[CallFragment]) -> None:
        self._deltas += [Delta(call_fragment=each) for each in fragments]

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas
