"""The step: one native call that decodes a batch and samples its outputs."""

import traceback
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from threading import current_thread, main_thread
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pyllama._checks import instance, integer, token_array
from pyllama.core.batch import Batch
from pyllama.core.sampler import Sampler
from pyllama.ownership import borrow_all
from pyllama.raw import ffi, lib

Row = list[Any]  # the fields of a struct pyllama_run
_COUNT, _OUTPUTS, _SAMPLER = 2, 3, 4


@dataclass(slots=True)
class Feed:
    """One sequence's share of `Context.generate`: tokens to add, and what to sample after them."""

    tokens: Sequence[int]
    seq: int = 0
    sampler: Sampler | None = None
    limit: int = 1
    """The most tokens to sample. Fewer may come, and none after one that ends generation."""
    draft: Sequence[int] = ()
    """A guess at the tokens that will be sampled. A right one saves time; none changes them."""
    pause_at: bytes = b""
    """Sample no further after a token that has one of these bytes."""


class Drawn(NamedTuple):
    """What was sampled for a `Feed`. All but the last token are in the sequence already."""

    tokens: list[int]
    error: BaseException | None = None
    """The sampler's own failure, after those tokens, all of which are then in the sequence."""


def read_logits(native: Any, index: int, n_vocab: int) -> npt.NDArray[np.float32]:
    logits = np.empty(n_vocab, np.float32)
    lib.pyllama_logits(native, checked_index(index), ffi.from_buffer("float[]", logits.data))
    return logits


def checked_index(index: int) -> int:
    try:
        return integer("index", index, -(2**62), 2**62)
    except ValueError:
        raise IndexError(f"index {index} is outside the last batch") from None


def batch_rows(batch: Batch) -> tuple[list[Row], Any]:
    runs = instance("batch", batch, Batch)._runs.copy()
    rows = [[run.seq, run.pos, run.size, run.outputs, ffi.NULL, 0, 1] for run in runs]
    return rows, ffi.from_buffer("llama_token[]", b"".join([run.tokens for run in runs]))


def feed_rows(feeds: Sequence[Feed]) -> tuple[list[Row], Any, dict[int, Sampler]]:
    rows: list[Row] = []
    tokens = array("i")
    samplers = {}
    for feed in feeds:
        sampler, start = instance("each feed", feed, Feed).sampler, len(tokens)
        seq = integer("seq", feed.seq)
        tokens += token_array(feed.tokens)
        fed = len(tokens)
        if fed == start:
            raise ValueError("a feed needs at least one token")
        if sampler is None:
            rows.append([seq, -1, fed - start])
            continue
        samplers[len(rows)] = instance("a feed's sampler", sampler, Sampler)
        limit, pause = integer("limit", feed.limit, 1), 0
        if len(feed.draft) and not sampler._in_python:
            tokens += token_array(feed.draft)[: limit - 1]
        for byte in instance("pause_at", feed.pause_at, bytes):
            pause |= 1 << byte % 64
        size, drafted = len(tokens) - start, len(tokens) - fed
        rows.append([seq, -1, size, drafted + 1, ffi.NULL, drafted, limit, pause])
    if len({row[0] for row in rows}) < len(rows):
        raise ValueError("two feeds are for the same sequence; join them")
    return rows, ffi.from_buffer("llama_token[]", tokens), samplers


def run(
    native: Any, rows: list[Row], tokens: Any, samplers: dict[int, Sampler], abort: Any
) -> list[Drawn]:
    """Decode the rows, and give what was drawn for each of `samplers`, which are by row."""

    def with_pointers(pointers: list[Any]) -> list[Drawn]:
        for (at, sampler), pointer in zip(samplers.items(), pointers, strict=True):
            if sampler._in_python:
                lib.pyllama_sampler_check(pointer, native)
            else:
                rows[at][_SAMPLER] = pointer
        packed = lib.pyllama_step(native, rows, len(rows), tokens, abort)
        results, cursor = ffi.unpack(packed, packed[0]), 1
        drawn = []
        for (at, sampler), pointer in zip(samplers.items(), pointers, strict=True):
            sampled: list[int] = []
            try:
                if sampler._in_python:
                    index = sum(row[_COUNT] for row in rows[: at + 1]) - 1
                    logits = read_logits(native, index, sampler._model.n_vocab)
                    sampled = [sampler._choose(pointer, logits)]
                else:
                    count, start = results[cursor], cursor + 1
                    cursor = start + (count if count >= 0 else ~count)
                    sampled = results[start:cursor]
                    if count < 0:
                        lib.pyllama_sampler_raise(pointer)
            except BaseException as error:
                # Only on the main thread can that be Ctrl-C, and not the sampler's own doing.
                if isinstance(error, KeyboardInterrupt) and current_thread() is main_thread():
                    raise
                drawn.append(Drawn(sampled, _detached(error, sampler)))
            else:
                drawn.append(Drawn(sampled))
        return drawn

    return borrow_all(list(samplers.values()), with_pointers)


def _detached(error: BaseException, sampler: Sampler) -> BaseException:
    """Without its traceback, which leads to the caller's frame and would put that in a cycle."""
    if sampler._sampling.custom:
        error.add_note("".join(["Raised at:\n", *traceback.format_tb(error.__traceback__)]))
    error.__context__ = None
    return error.with_traceback(None)


def sampled_rows(rows: list[Row], samplers: Sequence[Sampler]) -> dict[int, Sampler]:
    with_logits = [at for at, row in enumerate(rows) if row[_OUTPUTS]]
    if len(with_logits) != len(samplers):
        raise ValueError(
            f"give one sampler for each batch.add() that asked for logits: there are "
            f"{len(with_logits)} of those, and {len(samplers)} samplers"
        )
    pairs = zip(with_logits, samplers, strict=True)
    return {at: instance("each sampler", sampler, Sampler) for at, sampler in pairs}
