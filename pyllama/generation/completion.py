"""The reader's handle on text being generated."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from pyllama._support.failures import copy_error
from pyllama._support.threads import deadline_after
from pyllama.core.sampling.logprobs import Token
from pyllama.generation.result import Result
from pyllama.generation.stream import Stream
from pyllama.ownership import Unique

if TYPE_CHECKING:
    from pyllama.chat.parse.parser import Delta

Item = TypeVar("Item")


def _never() -> bool:
    return False


class _Reader(Unique, Generic[Item]):
    """Iterates, synchronously or not, over something that a stream accumulates."""

    _stream: Stream

    def _ready(self) -> bool:
        """Whether `_take` has an item to give."""
        raise NotImplementedError

    def _take(self) -> Item:
        """Return the next item, or raise IndexError if there is none yet."""
        raise NotImplementedError

    def _follow(self, completion: _Reader[Any]) -> None:
        """Read the completion's stream, and keep the completion, since dropping it cancels it."""
        self._stream = completion._stream
        self._completion = completion

    def _result(self) -> Result:
        """Return the result of a stream that has ended, or raise its error."""
        stream = self._stream
        stream.open = False
        # Two readers may get here together. The other stores the parsed outcome and then clears
        # `answer_format`. Had we read the outcome before both writes and the format after them, we
        # would return a result with no `parsed`. So the format is read first.
        answer_format = stream.answer_format
        if isinstance(stream.outcome, Result):
            # Parsing runs a user's validators. It is done here so that they hold up no engine.
            if answer_format is not None:
                parsed = answer_format.parse(stream.outcome.text)
                stream.outcome = dataclasses.replace(stream.outcome, parsed=parsed)
                stream.answer_format = None
            return stream.outcome
        error = stream.outcome
        assert error is not None
        # The traceback of the raised error will hold the reader's frames, and through them this
        # stream. The stream keeps a copy and this frame forgets the error, so no cycle forms.
        stream.outcome = copy_error(error)
        try:
            raise error
        finally:
            del error

    def _poll(self, end: type[Exception]) -> Item | None:
        """Return the next item, or None if it has yet to come. Raise `end` after the last."""
        # Suppose that we first found no item, and the producer then added the last one and ended
        # the stream. Seeing the end, we would skip that item. So we look for the end first.
        ended = self._stream.outcome is not None
        try:
            return self._take()
        except IndexError:
            if not ended:
                return None
        self._result()
        raise end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while (item := self._poll(StopIteration)) is None:
            self._stream.wait(self._stream.output_waiters, self._ready, math.inf)
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while (item := self._poll(StopAsyncIteration)) is None:
            await self._stream.wait_async(self._stream.output_waiters, self._ready)
        return item


class Completion(_Reader[str]):
    """Text on its way. Iterate over it, await it, or ask for its `result()`.

    Each piece is read once. Cancelling it, leaving its `with` block, dropping it, or a Ctrl-C or a
    task's cancellation while waiting on it stops the generation.
    """

    def __init__(self, stream: Stream, source: object) -> None:
        self._stream = stream
        self._source = source  # keeps the session or engine alive for as long as this is

    def _ready(self) -> bool:
        return bool(self._stream.unread)

    def _take(self) -> str:
        return self._stream.unread.popleft()

    @property
    def done(self) -> bool:
        """Whether generation has ended, so that `result()` will not wait."""
        return self._stream.outcome is not None

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt, which is known before anything is generated."""
        return len(self._stream.prompt)

    @property
    def prompt(self) -> list[int]:
        """The tokens of the prompt, such as those that a chat's messages became."""
        return list(self._stream.prompt)

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. A `TimeoutError` cancels nothing."""
        self._stream.wait(self._stream.end_waiters, _never, deadline_after(timeout))
        return self._result()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._stream.wait_async(self._stream.end_waiters, _never).__await__()
        return self._result()

    def stream_tokens(self) -> TokenStream:
        """The sampled tokens from the first on, for `for` or `async for`."""
        return TokenStream(self)

    def stream_deltas(self) -> DeltaStream:
        """A chat's content, reasoning and tool calls from the first on, for `for` or `async for`.

        The text of a completion that is no chat comes as content.
        """
        return DeltaStream(self)

    def cancel(self) -> None:
        """Stop generating. What was generated can still be read."""
        self._stream.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_stream"):  # it is missing if a Ctrl-C cut __init__ short
            self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class _Cursor(_Reader[Item]):
    """Reads a stream from its start by position, so any number of them can read it whole."""

    def __init__(self, completion: Completion) -> None:
        self._follow(completion)
        self._position = 0

    def _at(self, position: int) -> Item:
        """Return the item at this position, or raise IndexError if it has yet to come."""
        raise NotImplementedError

    def _ready(self) -> bool:
        try:
            self._at(self._position)
        except IndexError:
            return False
        return True

    def _take(self) -> Item:
        item = self._at(position := self._position)
        self._position = position + 1
        return item


class TokenStream(_Cursor[Token]):
    def _at(self, position: int) -> Token:
        token, logprobs = self._stream.tokens[position], self._stream.logprobs
        return Token(token) if logprobs is None else logprobs[position]


class DeltaStream(_Cursor["Delta"]):
    def _at(self, position: int) -> Delta:
        stream = self._stream
        if stream.deltas is not None:
            delta = stream.deltas[position]
        else:
            from pyllama.chat import Delta  # the reply parser is slow to import

            delta = Delta(stream.text[position])
        if stream.logprobs is None:
            return delta
        start, stop = stream.logprob_bounds[position : position + 2]
        return dataclasses.replace(delta, logprobs=tuple(stream.logprobs[start:stop]))


class TextStream(_Cursor[str]):
    """The text as the model wrote it, which for a chat includes its reasoning and calls."""

    def _at(self, position: int) -> str:
        return self._stream.text[position]
