"""A model's tokens as Python data, so that reading them never releases the GIL."""

import re
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from pyllama.raw import ffi, lib

if TYPE_CHECKING:
    from pyllama.core.json_schema import JsonTokenizer


class Vocabulary:
    """Immutable, and shared by all handles on a model."""

    json_tokenizer: "JsonTokenizer | None" = None  # made on first use

    def __init__(self, native: Any) -> None:
        self.size: int = native.n_vocab
        offsets = ffi.buffer(native.piece_offsets, (self.size + 1) * ffi.sizeof("size_t"))
        self._offsets = np.frombuffer(bytes(offsets), np.uintp)
        self._bytes = bytes(ffi.buffer(native.piece_bytes, int(self._offsets[-1])))
        self.longest_piece = int(np.diff(self._offsets).max(initial=1))
        self.attributes = np.empty(self.size, np.int32)
        lib.pyllama_model_token_attributes(
            native, ffi.from_buffer("int32_t[]", self.attributes.data)
        )
        self.endings = frozenset(np.flatnonzero(self.attributes < 0).tolist())
        control = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        self.control: list[int] = np.flatnonzero(self.attributes & control).tolist()

    def spelling(self, token: int) -> bytes:
        return self._bytes[self._offsets[token] : self._offsets[token + 1]]

    def spellings(self) -> list[bytes]:
        return [self._bytes[start:stop] for start, stop in pairwise(self._offsets.tolist())]

    @cached_property
    def texts(self) -> tuple[bytes, ...]:
        texts = self.spellings()
        for token in self.control:
            texts[token] = b""
        return tuple(texts)

    @cached_property
    def control_by_spelling(self) -> dict[str, int]:
        spelled = {self.spelling(token).decode(errors="replace"): token for token in self.control}
        spelled.pop("", None)
        return spelled

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.control_by_spelling, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def control_beginnings(self) -> frozenset[str]:
        spellings = self.control_by_spelling
        return frozenset(each[:stop] for each in spellings for stop in range(1, len(each)))

    def find(self, spelling: str) -> int | None:
        if spelling in self.control_by_spelling:
            return self.control_by_spelling[spelling]
        try:
            return self.texts.index(spelling.encode())
        except ValueError:
            return None
