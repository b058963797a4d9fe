"""Turning sampled tokens into what the reader sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from pyllama.core.model.model import Model
from pyllama.generation.result import Result
from pyllama.generation.stops import StopFilter

if TYPE_CHECKING:
    from pyllama.chat.answer import AnswerFormat
    from pyllama.chat.parse.parser import Delta


class OutputProcessor(Protocol):
    """What a `Generation` needs from `TextProcessor`, or from a chat's `ChatProcessor`."""

    stops: StopFilter
    """Its `stopped` says that the output has reached a stop string."""
    answer_format: AnswerFormat | None
    """How to make `Result.parsed` from the text, if the request asked for that."""

    def push(self, token: int) -> tuple[str, Sequence[Delta]]:
        """Take the next token. Return the text, and a chat's deltas, that can now be shown."""

    def limit(self, wanted: int) -> int:
        """How many of the `wanted` tokens may be sampled before `due_tokens` is asked again."""

    def due_tokens(self) -> Sequence[int]:
        """Tokens to write now in the model's place, as when its reasoning has to end."""

    def in_place_of_end(self) -> Sequence[int]:
        """Tokens to go on with, if the end-of-generation token that was sampled comes too early."""

    def finish(self) -> tuple[str, Sequence[Delta]]:
        """Like `push`, when no more tokens will come: it releases what was held back."""

    def amend(self, result: Result) -> Result:
        """Add what only this processor knows to a result that was made from the text as written."""


class TextProcessor:
    """Gives a plain completion's text in whole characters, up to the first stop string.

    A word's token may begin with a space. With `starts_text`, the first such space is dropped.
    """

    answer_format: AnswerFormat | None = None

    def __init__(self, model: Model, stops: tuple[str, ...], starts_text: bool) -> None:
        self.stops = StopFilter(stops)
        self._model, self._pieces = model, model.pieces
        self._end_tokens = model.special_tokens.endings
        self._starts_text = starts_text

    def push(self, token: int) -> tuple[str, Sequence[Delta]]:
        is_end = token in self._end_tokens
        if not is_end and (piece := self._pieces[token]):
            if self._starts_text:
                piece, self._starts_text = piece.removeprefix(b" "), False
            return self.stops.push(piece), ()
        # A control token adds no text, but a stop string may spell it out, as "<|im_start|>" does.
        if self.stops.last_bytes and (spelling := self._model.detokenize([token], special=True)):
            return self.stops.push_control(spelling, is_end), ()
        return "", ()

    def limit(self, wanted: int) -> int:
        return wanted

    def due_tokens(self) -> Sequence[int]:
        return ()

    def in_place_of_end(self) -> Sequence[int]:
        return ()

    def finish(self) -> tuple[str, Sequence[Delta]]:
        return self.stops.push(b"", final=True), ()

    def amend(self, result: Result) -> Result:
        return result
