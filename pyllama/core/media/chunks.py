"""Pictures among tokens.

A projector cuts a picture into chunks, such as tiles. In a list of tokens a chunk stands as one
`MediaToken` for each cell that it takes, so lengths, slices and comparisons work as for text.
Audio would be another source of chunks.
"""

import itertools
import secrets
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pyllama.core.media.image import Image
from pyllama.errors import StateError
from pyllama.raw import ffi

# No id is used twice. The start is random so that another process's ids mean nothing here.
_ids = itertools.count(-(2**29) - secrets.randbelow(2**29), -1)
_alive: "weakref.WeakValueDictionary[Shape, MediaChunk]" = weakref.WeakValueDictionary()
_SAVED = struct.Struct("<16s16sIII??")
_POSITION_BYTES = 32  # for each token


class Shape(NamedTuple):
    """All about a chunk but its embeddings, which follow from it."""

    projector: bytes
    content: bytes
    """A hash of the pixels, of how they were cut, and of which chunk this is."""
    size: int
    n_positions: int
    width: int
    non_causal: bool
    positions: bytes
    """Empty without M-RoPE."""


class MediaChunk:
    """Shared by all threads. Its embeddings are written once, and then never change."""

    def __init__(self, shape: Shape, image: Image | None) -> None:
        self.shape, self.image, self.id = shape, image, next(_ids)
        self._embeddings = np.empty(shape.size * shape.width, np.float32)
        self._positions = np.frombuffer(shape.positions, np.int32)
        self.pointer: Any = ffi.new("struct pyllama_media *")
        native = self.pointer
        native.id, native.count, native.n_positions = self.id, shape.size, shape.n_positions
        native.non_causal, native.last_position = shape.non_causal, shape.size - 1
        native.embeddings = ffi.from_buffer("float[]", self._embeddings)
        if shape.positions:
            native.positions = ffi.from_buffer("int32_t[]", self._positions)
            native.last_position = self._positions[::8].max()

    @classmethod
    def of(cls, shape: Shape, image: Image | None) -> "MediaChunk":
        # Two threads may each make one. That costs sharing, and confuses nothing.
        return _alive.get(shape) or _alive.setdefault(shape, cls(shape, image))

    @property
    def encoded(self) -> bool:
        return bool(self.pointer.encoded)

    def tokens(self) -> list[int]:
        return [MediaToken(self)] * self.shape.size

    def saved(self) -> list[bytes | memoryview]:
        """As a section of a `State` has it (docs/architecture.md). It must be encoded."""
        *head, positions = self.shape
        return [_SAVED.pack(*head, bool(positions)), positions, self._embeddings.data.cast("B")]

    @classmethod
    def load(cls, data: bytes | memoryview) -> "MediaChunk":
        damaged = StateError("the saved state is damaged: a picture in it does not add up")
        if len(data) < _SAVED.size:
            raise damaged
        projector, content, size, n_positions, width, non_causal, mrope = _SAVED.unpack_from(data)
        start = _SAVED.size + _POSITION_BYTES * size * mrope
        if not (0 < n_positions <= size and width and len(data) == start + 4 * size * width):
            raise damaged
        positions = bytes(data[_SAVED.size : start])
        shape = Shape(projector, content, size, n_positions, width, non_causal, positions)
        chunk = cls.of(shape, None)
        if not 0 <= chunk.pointer.last_position < n_positions:
            raise damaged
        if not chunk.encoded:
            ffi.memmove(chunk.pointer.embeddings, data[start:], len(data) - start)
            chunk.pointer.encoded, chunk.image = True, None
        return chunk

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if image := self.image:  # which is let go of only once it is encoded
            return MediaChunk.of, (self.shape, image)
        return MediaChunk.load, (b"".join(self.saved()),)


class MediaToken(int):
    """A negative id that keeps its picture alive, and equals no other picture's."""

    chunk: MediaChunk

    def __new__(cls, chunk: MediaChunk) -> Self:
        self = super().__new__(cls, chunk.id)
        self.chunk = chunk
        return self

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[MediaChunk]]:
        return MediaToken, (self.chunk,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def chunks_in(tokens: Iterable[object]) -> list[MediaChunk]:
    """Each once, in their order."""
    if isinstance(tokens, np.ndarray) or MediaToken not in map(type, tokens):
        return []
    return list({token.chunk: None for token in tokens if type(token) is MediaToken})


def with_media(ids: list[int], chunks: Iterable[MediaChunk]) -> list[int]:
    """The ids, with those of these chunks as tokens that keep them alive."""
    tokens = {chunk.id: MediaToken(chunk) for chunk in chunks}
    return [tokens.get(each, each) for each in ids] if tokens else ids


def chunk_around(tokens: Sequence[int], length: int) -> tuple[int, int]:
    """The start and end of the chunk that `tokens[:length]` would cut; else `length` twice."""
    last = tokens[length - 1] if length else None
    if type(last) is not MediaToken:
        return length, length
    start, size = length - 1, last.chunk.shape.size
    while start and tokens[start - 1] == last:
        start -= 1
    inside = (length - start) % size
    return length - inside, length + -inside % size


def refuse_cut(tokens: Sequence[int], length: int) -> None:
    start, stop = chunk_around(tokens, length)
    if start != stop:
        raise ValueError(f"index {length} is inside a picture's tile; cut at {start} or {stop}")


def refuse_parts(tokens: Sequence[int]) -> None:
    """Every token must be an id that is not negative, or belong to a whole chunk."""
    for token, run in itertools.groupby(tokens):
        if token >= 0:
            continue
        if type(token) is not MediaToken:
            raise ValueError(
                f"a token id must be from 0 up, not {token}; a picture's tokens cannot go through "
                "an array or JSON, so give the Image again"
            )
        if len(list(run)) % (size := token.chunk.shape.size):
            raise ValueError(
                f"these tokens have only some of the {size} that a picture's tile takes; "
                "give all of them, or none"
            )
