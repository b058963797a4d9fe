"""Reading generated tokens as a chat message."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from pyllama.generation.stops import StopFilter

if TYPE_CHECKING:
    from pyllama.chat.parser import Delta, ReplyParser


class _Waiting(NamedTuple):
    token: int
    position: int
    """How many characters of the text come before it."""
    may_be_stop: bool


class Reply:
    """Gives a parser the text that a stop filter releases, with each control token in its place."""

    def __init__(self, parser: ReplyParser, stops: StopFilter) -> None:
        self._parser, self._stops = parser, stops
        self._parsed = 0  # characters
        self._waiting: deque[_Waiting] = deque()

    def push(self, text: str, control: int | None = None) -> list[Delta]:
        """Take what the filter released for a token, and the token if it is a control token."""
        stops = self._stops
        if control is not None:
            position = self._parsed + len(text) + stops.n_held
            self._waiting.append(_Waiting(control, position, stops.holds_control))
        return self._parse(text, stops.holds_control)

    def finish(self, text: str) -> list[Delta]:
        stops = self._stops
        return self._parse(text, stops.stopped and stops.holds_control) + self._parser.finish()

    def message(self) -> dict[str, Any]:
        return self._parser.message()

    def _parse(self, text: str, holds_control: bool) -> list[Delta]:
        parts: list[str | int] = []
        start, end = self._parsed, self._parsed + len(text)
        while self._waiting:
            token, position, may_be_stop = self._waiting[0]
            if position > end or (position == end and may_be_stop and holds_control):
                break
            parts += [text[self._parsed - start : position - start], token]
            self._parsed = position
            self._waiting.popleft()
        parts.append(text[self._parsed - start :])
        self._parsed = end
        return [delta for part in parts if part != "" for delta in self._parser.push(part)]
