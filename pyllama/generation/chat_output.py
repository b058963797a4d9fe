r"""Reading generated tokens as a chat message, whose content ends at the first stop string.

The parser comes first and the stop filter second, so a stop string in the reasoning or in a tool
call does nothing. With the stop "Q:", the reply

    <think>Q: is short for question.</think>At six.\nQ: And you?

keeps all its reasoning, and has the content "At six.\n".
"""

import codecs
import dataclasses
from collections.abc import Sequence

from pyllama.chat.format import PreparedChat
from pyllama.chat.parse.parser import Delta, EndOfTurn
from pyllama.core.model.model import Model
from pyllama.generation.reasoning_budget import ReasoningBudget
from pyllama.generation.result import Result
from pyllama.generation.stops import StopFilter


class ChatProcessor:
    """A chat's `OutputProcessor`. It gives the message's deltas, and the text as it was written.

    The written text has the reasoning, the calls and their markers in it. It ends at the same stop
    string as the content, so its end is held back for as long as the content's end is.
    """

    def __init__(self, model: Model, stops: tuple[str, ...], chat: PreparedChat) -> None:
        self.stops = StopFilter(stops)
        self.answer_format = chat.answer
        self._model, self._chat, self._has_stops = model, chat, bool(stops)
        self._pieces, self._end_tokens = model.pieces, model.special_tokens.endings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = chat.parser()
        self._reasoning = ReasoningBudget(
            self._parser, chat.reasoning_budget, chat.reasoning_closer
        )
        self._content: list[str] = []  # what the stop filter has released
        self._n_withheld = 0  # how many characters the stop filter was given and has not released
        self._written = ""  # the end of the written text, which a stop string may yet cut off

    def push(self, token: int) -> tuple[str, list[Delta]]:
        if token not in self._end_tokens:
            self._reasoning.count_token()
        if token in self._end_tokens or not self._pieces[token]:
            deltas = self._push_control(token)
        else:
            deltas = self._push_text(self._decoder.decode(self._pieces[token]))
        return self._release_written(), deltas

    def limit(self, wanted: int) -> int:
        return self._reasoning.limit(wanted)

    def due_tokens(self) -> Sequence[int]:
        return self._reasoning.due_tokens(is_mid_character=bool(self._decoder.getstate()[0]))

    def in_place_of_end(self) -> Sequence[int]:
        return self._reasoning.in_place_of_end()

    def finish(self) -> tuple[str, list[Delta]]:
        if self.stops.stopped:
            return "", []
        deltas = self._push_text(self._decoder.decode(b"", True))
        last = self._parser.finish()
        deltas += self._filter([delta for delta in last if not delta.tool_calls])
        deltas += self._release(self.stops.push(b"", final=True))
        # The calls go last, after any content that the stop filter was still holding back.
        return self._release_written(), deltas + [delta for delta in last if delta.tool_calls]

    def amend(self, result: Result) -> Result:
        message, content = self._parser.message(), "".join(self._content)
        has_calls, reason = "tool_calls" in message, result.finish_reason
        # The parser's own content runs past the stop string, so ours takes its place.
        message["content"] = content or (None if has_calls else "")
        return dataclasses.replace(
            result,
            text=content,
            finish_reason="tool_calls" if has_calls and reason in ("eos", "stop") else reason,
            message=message,
            reasoning_tokens=self._reasoning.spent,
            dropped_messages=self._chat.dropped_messages,
        )

    def _push_text(self, text: str) -> list[Delta]:
        self._written += text
        deltas = self._filter(self._parser.push(text))
        # The parser holds white space back until it sees what follows. A stop string that ends in
        # white space, such as "\n", must not wait for that.
        if self.stops.some_end_in_space and self.stops.would_stop(self._parser.held_space()):
            deltas += self._filter(self._parser.flush())
        return deltas

    def _push_control(self, token: int) -> list[Delta]:
        """A control token adds no text, but it can be a marker, and a stop string can spell it."""
        is_content, is_end = self._parser.takes_as_content(token), token in self._end_tokens
        # The parser is given exactly `Result.tokens`, which has no end-of-generation token.
        deltas = [] if is_end else self._filter(self._parser.push(token))
        spelling = self._model.detokenize([token], special=True)
        if is_content and self.stops.is_spelled(spelling, is_end):
            # The stop filter must see the content before this token first.
            deltas += self._filter(self._parser.flush())
            deltas += self._release(self.stops.push_control(spelling, is_end))
        return deltas

    def _filter(self, deltas: list[Delta]) -> list[Delta]:
        """Pass the content of the parser's deltas through the stop filter, and leave the rest."""
        kept = []
        for delta in deltas:
            if isinstance(delta, EndOfTurn):
                kept += self._end_turn(delta.text)
            elif delta.content:
                self._n_withheld += len(delta.content)
                kept += self._release(self.stops.push(delta.content.encode()))
            else:
                if delta.call_fragment and self._n_withheld:  # it must not overtake the content
                    kept += self._release(self.stops.interrupt())
                kept.append(delta)
        return kept

    def _end_turn(self, marker: str) -> list[Delta]:
        """Let a stop string match the template's end-of-turn marker, though that is no content.

        Some models end a turn with plain text, such as "###", and then write the user's next turn
        unless that text is a stop string.
        """
        if not self.stops.would_stop(marker):
            return []
        n_content = self._n_withheld
        # The filter releases all that precedes the stop string: first the content that it held,
        # and then perhaps the start of the marker, which belongs to the written text alone.
        released = self.stops.push(marker.encode())
        self._n_withheld += len(marker) - len(released[n_content:])
        return self._release(released[:n_content])

    def _release(self, content: str) -> list[Delta]:
        """Record content that the stop filter has let through, and make a delta of it."""
        self._n_withheld -= len(content)
        self._content.append(content)
        return [Delta(content)] if content else []

    def _release_written(self) -> str:
        """The written text, less what the parser and the stop filter have not yet decided on."""
        undecided = self._n_withheld + self._parser.n_held if self._has_stops else 0
        safe = max(len(self._written) - undecided, 0)
        text, self._written = self._written[:safe], self._written[safe:]
        return text
