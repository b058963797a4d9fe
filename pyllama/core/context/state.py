"""A saved sequence, and its stored format, which docs/architecture.md specifies.

The bytes of a state of three tokens, with no logits, no cache and no sections, are:

    header (60 bytes) | tokens (3 * 4 bytes) | checksum (16 bytes)

Logits, the cache, and sections for checkpoints and pictures go before the checksum, in that order.

Pickles name this module, so `State` must stay importable from it.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import xxhash

from pyllama.core.media.chunks import MediaChunk, chunks_in, with_media
from pyllama.errors import StateError

_MAGIC = b"PYLLAMA\x00"
_HEADER = struct.Struct("<8sI16s16sIIQ")
_SECTION = struct.Struct("<4sQ")
_CHECKPOINTS, _MEDIA = b"CKPT", b"MDIA"
# A chunk's id means nothing in another process. So the stored tokens have -2 for the chunk in the
# first media section, -3 for the next, and so on.
_FIRST_MEDIA = -2
_CHECKSUM_SIZE = 16


@dataclass(frozen=True, eq=False)
class State:
    """The tokens of a sequence, with a cache that spares decoding them again. Immutable."""

    _fingerprint: bytes  # of the weights and adapters that computed it
    _layout: bytes  # see `cache_layout`
    _tokens: bytes  # as int32
    _logits: bytes  # as float32, or empty
    _cache: memoryview = field(repr=False)
    _checkpoints: memoryview = field(default=memoryview(b""), repr=False)
    _media: tuple[MediaChunk, ...] = ()

    @property
    def tokens(self) -> list[int]:
        return with_media(array("i", self._tokens).tolist(), self._media)

    @property
    def logits(self) -> npt.NDArray[np.float32] | None:
        """The logits that follow the last token, if they were saved."""
        return np.frombuffer(self._logits, np.float32).copy() if self._logits else None

    @property
    def size(self) -> int:
        """The length of `to_bytes()`."""
        return sum(map(len, self._parts())) + _CHECKSUM_SIZE

    def __native__(
        self,
    ) -> tuple[bytes, bytes, bytes, bytes, memoryview, memoryview, tuple[MediaChunk, ...]]:
        return (
            self._fingerprint,
            self._layout,
            self._tokens,
            self._logits,
            self._cache,
            self._checkpoints,
            self._media,
        )

    def __repr__(self) -> str:
        return f"<State of {len(self._tokens) // 4} tokens, {self.size} bytes>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        return type(self).from_bytes, (self.to_bytes(),)

    def _parts(self) -> list[bytes | memoryview]:
        """The stored bytes, without the checksum.

        A state with no sections is written in format 1, so that the first release opens it too.
        """
        sections: list[bytes | memoryview] = []
        if self._checkpoints:
            sections += [_SECTION.pack(_CHECKPOINTS, len(self._checkpoints)), self._checkpoints]
        for chunk in self._media:
            saved = chunk.saved()
            sections += [_SECTION.pack(_MEDIA, sum(map(len, saved))), *saved]
        numbers = {chunk.id: _FIRST_MEDIA - at for at, chunk in enumerate(self._media)}
        sizes = len(self._tokens) // 4, len(self._logits) // 4, len(self._cache)
        version = 2 if sections else 1
        header = _HEADER.pack(_MAGIC, version, self._fingerprint, self._layout, *sizes)
        return [header, _renumbered(self._tokens, numbers), self._logits, self._cache, *sections]

    def to_bytes(self) -> bytes:
        parts = self._parts()
        checksum = xxhash.xxh3_128()
        for part in parts:
            checksum.update(part)
        return b"".join([*parts, checksum.digest()])

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """Raises `StateError` unless `data` is, byte for byte, what `to_bytes` gave."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a saved state is bytes, not {type(data).__name__}")
        view = memoryview(bytes(data))  # this copies only what the caller could still change
        if len(view) < _HEADER.size + _CHECKSUM_SIZE or view[: len(_MAGIC)] != _MAGIC:
            raise StateError("these bytes are not a saved pyllama state, or only the start of one")
        body = view[:-_CHECKSUM_SIZE]
        if xxhash.xxh3_128_digest(body) != view[-_CHECKSUM_SIZE:]:
            raise StateError("the saved state is damaged or cut off: its checksum does not match")
        _, version, fingerprint, layout, n_tokens, n_logits, cache_size = _HEADER.unpack_from(body)
        if version not in (1, 2):
            raise StateError(f"the saved state has format {version}; upgrade pyllama to open it")
        logits_at = _HEADER.size + 4 * n_tokens
        cache_at = logits_at + 4 * n_logits
        cache_end = at = cache_at + cache_size
        checkpoints, media = body[:0], list[MediaChunk]()
        while version == 2 and at + _SECTION.size <= len(body):
            tag, size = _SECTION.unpack_from(body, at)
            if tag not in (_CHECKPOINTS, _MEDIA):
                raise StateError(
                    f"the saved state has a section {tag!r}; upgrade pyllama to open it"
                )
            at += _SECTION.size + size
            if tag == _MEDIA:
                media.append(MediaChunk.load(body[at - size : at]))
            else:
                checkpoints = body[at - size : at]
        if at != len(body):
            raise StateError("the saved state is damaged: its lengths do not add up")
        tokens, logits = bytes(body[_HEADER.size : logits_at]), bytes(body[logits_at:cache_at])
        ids = {_FIRST_MEDIA - at: chunk.id for at, chunk in enumerate(media)}
        tokens = _renumbered(tokens, ids)
        cache = body[cache_at:cache_end]
        return cls(fingerprint, layout, tokens, logits, cache, checkpoints, tuple(media))


def state_of_tokens(fingerprint: bytes, tokens: list[int]) -> State:
    """A state with no cache, whose tokens are decoded when it is restored."""
    return State(fingerprint, bytes(16), array("i", tokens).tobytes(), b"", memoryview(b""))


def seal(label: bytes, data: bytes | memoryview, tokens: Sequence[int] = ()) -> bytes:
    """Any data in the format of a state, which gives it a checksum and keeps the tokens' pictures.

    The 16 bytes of `label` take the place of the fingerprint, so no context will restore it.
    """
    ids, media = array("i", tokens).tobytes(), tuple(chunks_in(tokens))
    return State(label, bytes(16), ids, b"", memoryview(data), _media=media).to_bytes()


def unseal(label: bytes, sealed: bytes) -> tuple[memoryview, list[int]]:
    """The data and the tokens that were sealed under this label."""
    state = State.from_bytes(sealed)
    found, _, _, _, data, _, _ = state.__native__()
    if found != label:
        raise StateError("this entry was written under another key")
    return data, state.tokens


def relabelled(state: State, old: bytes, new: bytes) -> State:
    """The state under the fingerprint `new`, if it was saved under `old`."""
    return replace(state, _fingerprint=new) if state.__native__()[0] == old else state


def _renumbered(tokens: bytes, ids: dict[int, int]) -> bytes:
    if not ids:
        return tokens
    return array("i", [ids.get(token, token) for token in array("i", tokens)]).tobytes()
