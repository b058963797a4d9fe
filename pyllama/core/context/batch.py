"""Tokens to decode together."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt

from pyllama._support.checks import MAX_TOKENS, Tokens, choice, float_rows, integer, token_array
from pyllama.core.media.chunks import MediaChunk, chunks_in, embedding_token
from pyllama.core.params import MAX_SEQUENCES


class Run(NamedTuple):
    """What one `Batch.add` added: consecutive tokens of one sequence."""

    tokens: bytes  # as int32
    seq: int
    pos: int  # of the first token; -1 continues the sequence
    size: int
    outputs: int  # how many tokens at the end of the run get logits
    end: int  # the length of the batch up to and including this run
    media: Sequence[MediaChunk]


class Batch:
    """Up to `capacity` tokens to decode together, for one sequence or several.

    Any thread may use a batch, because a context takes a copy before it checks and decodes it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = integer("capacity", capacity, 1, MAX_TOKENS)
        self._runs: list[Run] = []  # a run is immutable, so a copy of this list is a snapshot

    @property
    def capacity(self) -> int:
        return self._capacity

    def __len__(self) -> int:
        last = self._runs[-1:]
        return last[0].end if last else 0

    def __native__(self) -> list[Run]:
        return self._runs.copy()

    def clear(self) -> None:
        self._runs = []

    def add(
        self, tokens: Tokens | int, pos: int | None = None, seq: int = 0, logits: str = "last"
    ) -> int:
        """Add tokens to a sequence, and return the index of the last one in the batch.

        `pos` is the position of the first token; None continues the sequence. `logits` says which
        tokens get logits: "last", "all" or "none".
        """
        listed: Any = [tokens] if isinstance(tokens, numbers.Integral) else tokens
        ids = token_array(listed)
        size, held = len(ids), len(self)
        outputs = {"last": 1, "all": size, "none": 0}
        if not size:
            raise ValueError("there are no tokens to add")
        if held + size > self._capacity:
            raise ValueError(
                f"a batch of capacity {self._capacity} that holds {held} has no room for {size} "
                "more tokens; clear() it, or make a larger one"
            )
        run = Run(
            ids.tobytes(),
            integer("seq", seq, 0, MAX_SEQUENCES - 1),
            -1 if pos is None else integer("pos", pos),
            size,
            outputs[choice("logits", logits, outputs)],
            held + size,
            chunks_in(listed),
        )
        self._runs.append(run)
        return run.end - 1

    def add_embeddings(
        self, array: npt.ArrayLike, seq: int = 0, *, pos: int | None = None, logits: str = "last"
    ) -> int:
        """Like `add`, with a copy of each row of `[tokens, n_embd]` in the place of a token."""
        return self.add(
            list(map(embedding_token, float_rows("embeddings", array))), pos, seq, logits
        )
