"""Pictures among tokens.

A projector cuts a picture into chunks, such as tiles. In a list of tokens a chunk stands as one
`MediaToken` for each cell that it takes, so lengths, slices and comparisons work as for text.
With a picture that is one chunk of three cells, and whose chunk got the id -7:

    tokens = [281, 72, -7, -7, -7, 65]  # each -7 is a MediaToken, which keeps the chunk alive
    assert chunk_around(tokens, 3) == (2, 5)  # tokens[:3] would cut through the chunk

A row of a user's own embeddings is a chunk too, of one cell, and so can be replayed and saved.

Users may pickle such a list, so the classes here must stay importable under these names.
"""

import itertools
import secrets
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import xxhash

from pyllama.core.media.image import Image
from pyllama.errors import StateError
from pyllama.raw import ffi, lib

# No id is used twice. The start is random so that another process's ids mean nothing here.
_ids = itertools.count(-(2**29) - secrets.randbelow(2**29), -1)
# The chunks that exist, so that the same picture gets the same ids, and so shares cached cells.
_alive: "weakref.WeakValueDictionary[Shape, MediaChunk]" = weakref.WeakValueDictionary()
_SAVED_SHAPE = struct.Struct("<16s16sIII??")
NO_PROJECTOR = bytes(16)  # the `projector` of a row that a user gave
_POSITION_BYTES = 32  # under M-RoPE, each token has eight int32 (see `struct pyllama_media`)


class Shape(NamedTuple):
    """Everything about a chunk except its embeddings. Equal shapes have equal embeddings."""

    projector: bytes
    """The fingerprint of the model and the projector."""
    content: bytes
    """A hash of the pixels, of how they were cut, and of which chunk this is."""
    size: int
    """The number of tokens, each of which takes a cell."""
    n_positions: int
    """How far the chunk advances the position. Under M-RoPE that may be less than `size`."""
    width: int
    """The number of floats in one token's embedding."""
    non_causal: bool
    """Whether each of its tokens also attends to its later tokens."""
    positions: bytes
    """Each token's place in the picture, for M-RoPE. Otherwise it is empty."""


class MediaChunk:
    """A part of a picture that is decoded whole or not at all. All threads share it.

    A new chunk has its `image`, and no embeddings yet. The projector writes the embeddings once,
    which sets `encoded`, and then lets go of the image. Until then they take no memory.
    """

    _embeddings: npt.NDArray[np.float32]

    def __init__(self, shape: Shape, image: Image | None) -> None:
        self.shape, self.image, self.id = shape, image, next(_ids)
        self._positions = np.frombuffer(shape.positions, np.int32)
        self.pointer: Any = ffi.new("struct pyllama_media *")
        self.encoded_flag = ffi.addressof(self.pointer, "encoded")
        native = self.pointer
        native.id, native.count, native.n_positions = self.id, shape.size, shape.n_positions
        native.non_causal, native.last_position = shape.non_causal, shape.size - 1
        if shape.positions:
            native.positions = ffi.from_buffer("int32_t[]", self._positions)
            native.last_position = self._positions[::8].max()

    @classmethod
    def of(cls, shape: Shape, image: Image | None) -> "MediaChunk":
        """The existing chunk of this shape, or else a new one."""
        # Two threads may each make a chunk. The two have different ids, so they merely do not
        # share cached cells.
        return _alive.get(shape) or _alive.setdefault(shape, cls(shape, image))

    @property
    def encoded(self) -> bool:
        return lib.pyllama_query_flag(self.encoded_flag)

    @property
    def embedding_bytes(self) -> int:
        return 4 * self.shape.size * self.shape.width

    def allocate(self) -> None:
        """Make room for the embeddings, which are about to be written."""
        # If two threads get here at once, `setdefault` makes both use the same array.
        new = np.empty(self.shape.size * self.shape.width, np.float32)
        embeddings = vars(self).setdefault("_embeddings", new)
        self.pointer.embeddings = ffi.from_buffer("float[]", embeddings)

    def tokens(self) -> list[int]:
        return [MediaToken(self)] * self.shape.size

    def saved(self) -> list[bytes | memoryview]:
        """The bytes of an encoded chunk, for a section of a `State`. `load` reads them."""
        *fields, positions = self.shape
        header = _SAVED_SHAPE.pack(*fields, bool(positions))
        return [header, positions, self._embeddings.data.cast("B")]

    @classmethod
    def load(cls, data: bytes | memoryview) -> "MediaChunk":
        damaged = StateError("the saved state is damaged: a picture in it does not add up")
        if len(data) < _SAVED_SHAPE.size:
            raise damaged
        fields = _SAVED_SHAPE.unpack_from(data)
        projector, content, size, n_positions, width, non_causal, mrope = fields
        start = _SAVED_SHAPE.size + _POSITION_BYTES * size * mrope
        if not (0 < n_positions <= size and width and len(data) == start + 4 * size * width):
            raise damaged
        positions = bytes(data[_SAVED_SHAPE.size : start])
        shape = Shape(projector, content, size, n_positions, width, non_causal, positions)
        chunk = cls.of(shape, None)
        if not 0 <= chunk.pointer.last_position < n_positions:
            raise damaged
        chunk.fill(data[start:])
        return chunk

    def fill(self, embeddings: bytes | memoryview) -> None:
        """Give it embeddings that need no projector, unless it has them already."""
        if not self.encoded:
            self.allocate()
            ffi.memmove(self.pointer.embeddings, embeddings, self.embedding_bytes)
            lib.pyllama_query_set_flag(self.encoded_flag, True)
            self.image = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if image := self.image:  # a chunk has its image until it has embeddings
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


def embedding_token(row: npt.NDArray[np.float32]) -> int:
    data = row.tobytes()
    shape = Shape(NO_PROJECTOR, xxhash.xxh3_128_digest(data), 1, 1, len(row), False, b"")
    chunk = MediaChunk.of(shape, None)
    chunk.fill(data)
    return MediaToken(chunk)


def chunks_in(tokens: Iterable[object]) -> list[MediaChunk]:
    """The chunks among these tokens, each once, in order."""
    if isinstance(tokens, np.ndarray) or MediaToken not in map(type, tokens):
        return []
    return list({token.chunk: None for token in tokens if type(token) is MediaToken})


def with_media(ids: list[int], chunks: Iterable[MediaChunk]) -> list[int]:
    """The ids, with a `MediaToken` in place of each plain id of one of these chunks."""
    tokens = {chunk.id: MediaToken(chunk) for chunk in chunks}
    return [tokens.get(each, each) for each in ids] if tokens else ids


def chunk_around(tokens: Sequence[int], length: int) -> tuple[int, int]:
    """The start and the end of the chunk that `tokens[:length]` would cut through.

    If the cut goes through no chunk, both are `length`.
    """
    last = tokens[length - 1] if length else None
    if type(last) is not MediaToken:
        return length, length
    start, size = length - 1, last.chunk.shape.size
    while start and tokens[start - 1] == last:
        start -= 1
    inside = (length - start) % size  # the same chunk may stand several times in a row
    return length - inside, length + -inside % size


def refuse_cut(tokens: Sequence[int], length: int) -> None:
    start, stop = chunk_around(tokens, length)
    if start != stop:
        raise ValueError(f"index {length} is inside a picture's tile; cut at {start} or {stop}")


def check_whole_chunks(tokens: Sequence[int]) -> None:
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
