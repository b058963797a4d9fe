"""A saved sequence, and its format (docs/sessions.md)."""

import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import xxhash

from pyllama.errors import StateError

_MAGIC = b"PYLLAMA\x00"
_VERSION = 1
_HEADER = struct.Struct("<8sI16s16sIIQ")
_CHECKSUM_SIZE = 16


@dataclass(frozen=True, eq=False)
class State:
    """The tokens of a sequence, with a cache that spares decoding them again. Immutable."""

    _weights: bytes
    _layout: bytes
    _tokens: bytes
    _logits: bytes
    _cache: memoryview = field(repr=False)

    @property
    def tokens(self) -> list[int]:
        return array("i", self._tokens).tolist()

    @property
    def logits(self) -> npt.NDArray[np.float32] | None:
        """Those that follow the last token, if they were saved."""
        return np.frombuffer(self._logits, np.float32).copy() if self._logits else None

    @property
    def size(self) -> int:
        """The length of `to_bytes()`."""
        body = len(self._tokens) + len(self._logits) + len(self._cache)
        return _HEADER.size + body + _CHECKSUM_SIZE

    def __repr__(self) -> str:
        return f"<State of {len(self._tokens) // 4} tokens, {self.size} bytes>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        return type(self).from_bytes, (self.to_bytes(),)

    def to_bytes(self) -> bytes:
        sizes = len(self._tokens) // 4, len(self._logits) // 4, len(self._cache)
        header = _HEADER.pack(_MAGIC, _VERSION, self._weights, self._layout, *sizes)
        parts: list[bytes | memoryview] = [header, self._tokens, self._logits, self._cache]
        checksum = xxhash.xxh3_128()
        for part in parts:
            checksum.update(part)
        return b"".join([*parts, checksum.digest()])

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """Raises `StateError` unless `data` is, byte for byte, what `to_bytes` gave."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a saved state is bytes, not a {type(data).__name__}")
        view = memoryview(bytes(data))  # no copy of bytes, and no view of what could change
        if len(view) < _HEADER.size + _CHECKSUM_SIZE or view[: len(_MAGIC)] != _MAGIC:
            raise StateError("these bytes are not a saved pyllama state, or only the start of one")
        body = view[:-_CHECKSUM_SIZE]
        if xxhash.xxh3_128_digest(body) != view[-_CHECKSUM_SIZE:]:
            raise StateError("the saved state is damaged or cut off: its checksum does not match")
        _, version, weights, layout, n_tokens, n_logits, cache_size = _HEADER.unpack_from(body)
        if version != _VERSION:
            raise StateError(f"the saved state has format {version}; upgrade pyllama to open it")
        logits_at = _HEADER.size + 4 * n_tokens
        cache_at = logits_at + 4 * n_logits
        if cache_at + cache_size != len(body):
            raise StateError("the saved state is damaged: its lengths do not add up")
        tokens, logits = bytes(body[_HEADER.size : logits_at]), bytes(body[logits_at:cache_at])
        return cls(weights, layout, tokens, logits, body[cache_at:])
