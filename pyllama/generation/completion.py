"""The reader's handle on text being generated."""

import math
from collections.abc import Generator
from typing import Any, Generic, Self, TypeVar

from pyllama._threads import deadline_after
from pyllama.core.logprobs import Token
from pyllama.generation.failure import twin_of
from pyllama.generation.result import Result
from pyllama.generation.stream import Stream
from pyllama.ownership import Unique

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

    def _result(self) -> Result:
        stream = self._stream
        stream.open = False
        if isinstance(stream.outcome, Result):
            return stream.outcome
        error = stream.outcome
        assert error is not None
        stream.outcome = twin_of(error)  # the one that is raised will hold the reader's frames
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

    def stream_tokens(self) -> "TokenStream":
        """The sampled tokens from the first on, for `for` or `async for`."""
        return TokenStream(self)

    def cancel(self) -> None:
        """Stop generating. What was generated can still be read."""
        self._stream.cancel()

    __del__ = cancel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class TokenStream(_Reader[Token]):
    def __init__(self, completion: Completion) -> None:
        self._completion = completion  # dropping it would cancel
        self._stream = completion._stream
        self._position = 0

    def _ready(self) -> bool:
        return self._position < len(self._stream.tokens)

    def _take(self) -> Token:
        position, logprobs = self._position, self._stream.logprobs
        token = self._stream.tokens[position]
        self._position = position + 1
        return Token(token) if logprobs is None else logprobs[position]
