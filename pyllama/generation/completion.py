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
        raise NotImplementedError

    def _take(self) -> Item:
        """The next item, or IndexError."""
        raise NotImplementedError

    def _follow(self, completion: _Reader[Any]) -> None:
        self._stream = completion._stream
        self._completion = completion  # dropping it would cancel

    def _result(self) -> Result:
        stream = self._stream
        stream.open = False
        answer = stream.unparsed  # read first: another reader clears it after it sets the outcome
        if isinstance(stream.outcome, Result):
            if answer is not None:  # here, so that a user's validators never hold up an engine
                parsed = answer.parse(stream.outcome.text)
                stream.outcome = dataclasses.replace(stream.outcome, parsed=parsed)
                stream.unparsed = None
            return stream.outcome
        error = stream.outcome
        assert error is not None
        stream.outcome = copy_error(error)  # the one that is raised will hold the reader's frames
        try:
            raise error
        finally:
            del error

    def _poll(self, end: type[Exception]) -> Item | None:
        ended = self._stream.outcome is not None  # read first: every item comes before the end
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
            self._stream.wait(self._stream.readers, self._ready, math.inf)
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while (item := self._poll(StopAsyncIteration)) is None:
            await self._stream.wait_async(self._stream.readers, self._ready)
        return item


class Completion(_Reader[str]):
    """Text on its way. Iterate over it, await it, or ask for its `result()`.

    Each piece is read once. Cancelling it, leaving its `with` block, dropping it, or a Ctrl-C or a
    task's cancellation while waiting on it stops the generation.
    """

    def __init__(self, stream: Stream, source: object) -> None:
        self._stream = stream
        self._source = source  # the session or engine, which must outlive it

    def _ready(self) -> bool:
        return bool(self._stream.pieces)

    def _take(self) -> str:
        return self._stream.pieces.popleft()

    @property
    def done(self) -> bool:
        """Whether generation has ended, so that `result()` will not wait."""
        return self._stream.outcome is not None

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. A `TimeoutError` cancels nothing."""
        self._stream.wait(self._stream.awaiting_end, _never, deadline_after(timeout))
        return self._result()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._stream.wait_async(self._stream.awaiting_end, _never).__await__()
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
        if hasattr(self, "_stream"):  # or a Ctrl-C cut __init__ short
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
    """Reads from the start, and takes nothing from other readers."""

    def __init__(self, completion: Completion) -> None:
        self._follow(completion)
        self._position = 0

    def _at(self, position: int) -> Item:
        """The item there, or IndexError."""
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
            from pyllama.chat import Delta  # with Jinja, which is slow to import

            delta = Delta(stream.text[position])
        if stream.logprobs is None:
            return delta
        start, stop = stream.logprob_counts[position : position + 2]
        return dataclasses.replace(delta, logprobs=tuple(stream.logprobs[start:stop]))


class TextStream(_Cursor[str]):
    """The text as the model wrote it, which for a chat includes its reasoning and calls."""

    def _at(self, position: int) -> str:
        return self._stream.text[position]
