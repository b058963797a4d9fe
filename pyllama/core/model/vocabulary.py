"""A model's tokens as Python data, so that reading them never releases the GIL.

A token's *spelling* is its bytes, and its *text* is what it adds to an answer. The two differ only
for a control token, which has a spelling such as `<|im_end|>`, and an empty text.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from pyllama._support.checks import Logits
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_model_p

MAX_TEXT = 64 << 20

Value = TypeVar("Value")


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids, or None where the model has no such token."""

    bos: int | None
    eos: int | None
    eot: int | None
    sep: int | None
    pad: int | None
    fim_pre: int | None
    fim_suf: int | None
    fim_mid: int | None
    fim_rep: int | None
    fim_sep: int | None
    decoder_start: int | None
    endings: frozenset[int]
    """Every token that ends generation."""


class _OnFirstUse(Generic[Value]):
    """A cached property with no lock. Two threads may both compute it, and get the same object.

    On Python 3.11 `functools.cached_property` takes a lock, which a forked child can inherit held.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class Vocabulary:
    """Immutable, and shared by all handles on a model."""

    def __init__(self, model: pyllama_model_p) -> None:
        self.size: int = model.n_vocab
        offsets = ffi.buffer(model.piece_offsets, (self.size + 1) * ffi.sizeof("size_t"))
        self._offsets = np.frombuffer(bytes(offsets), np.uintp)
        self._bytes = bytes(ffi.buffer(model.piece_bytes, int(self._offsets[-1])))
        self.longest_piece = int(np.diff(self._offsets).max(initial=1))
        self.attributes = np.empty(self.size, np.int32)
        lib.pyllama_model_token_attributes(model, ffi.from_buffer("int32_t[]", self.attributes))
        endings = frozenset(np.flatnonzero(self.attributes < 0).tolist())  # the sign bit marks them
        control = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        self.control: list[int] = np.flatnonzero(self.attributes & control).tolist()
        names = ["bos", "eos", "eot", "sep", "pad"]
        names += [f"fim_{part}" for part in ("pre", "suf", "mid", "rep", "sep")]
        ids = {name: getattr(lib, f"llama_vocab_{name}")(model.vocab) for name in names}
        ids["decoder_start"] = lib.llama_model_decoder_start_token(model.raw)
        known = {name: id_ if 0 <= id_ < self.size else None for name, id_ in ids.items()}
        self.special = SpecialTokens(**known, endings=endings)

    def logits_row(self, logits: npt.ArrayLike) -> Logits:
        """A checked float32 copy of a caller's logits."""
        with np.errstate(over="ignore"):
            row = np.array(logits, np.float32)
        if row.shape != (self.size,):
            raise ValueError(f"expected {self.size} logits, not shape {row.shape}")
        if not (row < np.inf).all():
            raise ValueError("the logits hold NaN or +inf; -inf rules a token out")
        return row

    def spelling(self, token: int) -> bytes:
        return self._bytes[self._offsets[token] : self._offsets[token + 1]]

    def spellings(self) -> list[bytes]:
        return [self._bytes[start:stop] for start, stop in pairwise(self._offsets.tolist())]

    @_OnFirstUse
    def texts(self) -> tuple[bytes, ...]:
        texts = self.spellings()
        for token in self.control:
            texts[token] = b""
        return tuple(texts)

    @_OnFirstUse
    def control_by_spelling(self) -> dict[str, int]:
        return self._by_spelling(self.control)

    @_OnFirstUse
    def user_defined_by_spelling(self) -> dict[str, int]:
        tokens = np.flatnonzero(self.attributes & lib.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return self._by_spelling(tokens.tolist())

    @_OnFirstUse
    def control_pattern(self) -> re.Pattern[str]:
        """Matches, and captures, the spelling of any control token."""
        longest_first = sorted(self.control_by_spelling, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @_OnFirstUse
    def missing_bytes(self) -> bytes:
        """The bytes that UTF-8 uses, and that no token spells by itself."""
        single = np.flatnonzero(np.diff(self._offsets) == 1)
        spelled = set(np.frombuffer(self._bytes, np.uint8)[self._offsets[single]].tolist())
        return bytes({*range(0xC0), *range(0xC2, 0xF5)} - spelled)

    def _by_spelling(self, tokens: list[int]) -> dict[str, int]:
        spelled = {self.spelling(token).decode(errors="replace"): token for token in tokens}
        spelled.pop("", None)
        return spelled

    def find(self, spelling: str) -> int | None:
        """The token with exactly this spelling, if there is one."""
        if spelling in self.control_by_spelling:
            return self.control_by_spelling[spelling]
        try:
            return self.texts.index(spelling.encode())
        except ValueError:
            return None
