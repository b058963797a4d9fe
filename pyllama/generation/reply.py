r"""Reading generated text as a chat message, whose content ends at the first stop string.

The parser comes first and the stop filter second, so a stop string in the reasoning or in a tool
call does nothing. With the stop "Q:", the reply

    <think>Q: is short for question.</think>At six.\nQ: And you?

keeps all its reasoning, and has the content "At six.\n".
"""

from typing import Any

from pyllama.chat.parse.parser import Delta, EndOfTurn, ReplyParser
from pyllama.core.model.model import Model
from pyllama.generation.stops import StopFilter
from pyllama.generation.text import Detokenizer


class Reply:
    """Takes a chat's tokens, and gives the text as the model wrote it and the message's deltas."""

    def __init__(self, model: Model, parser: ReplyParser, stops: tuple[str, ...]) -> None:
        self.filter = StopFilter(stops)
        self._model, self._parser, self._has_stops = model, parser, bool(stops)
        self._pieces, self._endings = model.pieces, model.special_tokens.endings
        self._detokenizer = Detokenizer(model, ())
        self._content: list[str] = []
        self._n_withheld = 0  # characters of content that the filter has not released
        self._written = ""  # the end of the model's text, which a stop string may yet cut off

    def push(self, token: int) -> tuple[str, list[Delta]]:
        if token in self._endings or not self._pieces[token]:
            deltas = self._push_control(token)
        else:
            deltas = self._push_text(self._detokenizer.push(token))
        return self._release_written(), deltas

    def finish(self) -> tuple[str, list[Delta]]:
        if self.filter.stopped:
            return "", []
        deltas = self._push_text(self._detokenizer.finish())
        last = self._parser.finish()
        deltas += self._filtered([delta for delta in last if not delta.tool_calls])
        deltas += self._released(self.filter.push(b"", final=True))
        return self._release_written(), deltas + [delta for delta in last if delta.tool_calls]

    def message(self) -> dict[str, Any]:
        message = self._parser.message()
        message["content"] = "".join(self._content) or (None if "tool_calls" in message else "")
        return message

    def _push_text(self, text: str) -> list[Delta]:
        self._written += text
        deltas = self._filtered(self._parser.push(text))
        # The parser holds white space back until it sees what follows. A stop string that ends in
        # white space, such as "\n", must not wait for that.
        if self.filter.ends_in_space and self.filter.would_stop(self._parser.held_space()):
            deltas += self._filtered(self._parser.flush())
        return deltas

    def _push_control(self, token: int) -> list[Delta]:
        """A control token adds no text, but it can be a marker, and a stop string can spell it."""
        is_content, ends_text = self._parser.takes_as_content(token), token in self._endings
        # The parser reads what `Result.tokens` holds, and so no end-of-generation token.
        deltas = [] if ends_text else self._filtered(self._parser.push(token))
        spelling = self._model.detokenize([token], special=True)
        if is_content and self.filter.is_spelled(spelling, ends_text):
            deltas += self._filtered(self._parser.flush())
            deltas += self._released(self.filter.push_control(spelling, ends_text))
        return deltas

    def _filtered(self, deltas: list[Delta]) -> list[Delta]:
        kept = []
        for delta in deltas:
            if isinstance(delta, EndOfTurn):
                kept += self._end_turn(delta.text)
            elif delta.content:
                self._n_withheld += len(delta.content)
                kept += self._released(self.filter.push(delta.content.encode()))
            else:
                kept.append(delta)
        return kept

    def _end_turn(self, marker: str) -> list[Delta]:
        """Some models end a turn with plain text, such as "###", and need it as a stop string."""
        if not self.filter.would_stop(marker):
            return []
        n_content = self._n_withheld
        released = self.filter.push(marker.encode())
        self._n_withheld += len(marker) - len(released[n_content:])
        return self._released(released[:n_content])

    def _released(self, content: str) -> list[Delta]:
        self._n_withheld -= len(content)
        self._content.append(content)
        return [Delta(content)] if content else []

    def _release_written(self) -> str:
        undecided = self._n_withheld + self._parser.n_held if self._has_stops else 0
        safe = max(len(self._written) - undecided, 0)
        text, self._written = self._written[:safe], self._written[safe:]
        return text
