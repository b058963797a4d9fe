"""The step: one native call that decodes a batch and samples its outputs.

`Step` lays out that call's arguments: one array of all tokens, and a `pyllama_run` for each run of
consecutive tokens in one sequence. For `Feed([10, 11], sampler=sampler, limit=3, draft=[12, 13])`:

    tokens: [10, 11, 12, 13]
    run:    count=4, drafted=2, outputs=3, limit=3

The sampler draws from the logits after 11. If it draws 12, the draft was right, and it draws again
from the logits after 12, which are there already. The step removes a wrong draft from the sequence.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from threading import current_thread, main_thread
from typing import NamedTuple

from pyllama._support.checks import instance, integer, token_array
from pyllama._support.exit import exit_waits_for
from pyllama._support.failures import detached
from pyllama._support.no_effect import warn_no_effect
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.context.batch import Batch
from pyllama.core.context.native import NativeContext
from pyllama.core.media.chunks import MediaChunk, chunks_in
from pyllama.core.sampling.native import NativeSampler
from pyllama.core.sampling.sampler import Sampler
from pyllama.ownership import borrow_all
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_run, pyllama_run_p


@dataclass(slots=True)
class Feed:
    """One sequence's share of `Context.generate`: tokens to add, and what to sample after them."""

    tokens: Sequence[int]
    seq: int = 0
    sampler: Sampler | None = None
    limit: int = 1
    """The most tokens to sample. Fewer may come, and sampling stops at an end-of-text token."""
    draft: Sequence[int] = ()
    """A guess at the next tokens. It saves time if it is right, and never changes the result."""
    pause_at: bytes = b""
    """Sample no further after a token whose text or spelling has one of these bytes."""


class Drawn(NamedTuple):
    """What was sampled for a `Feed`. All but the last token are in the sequence already."""

    tokens: list[int]
    error: BaseException | None = None
    """Set if the sampler failed after drawing `tokens`. All of them are then in the sequence."""


class Step:
    """The arguments of one native step: runs of tokens, and the samplers of some of them."""

    def __init__(self, count: int) -> None:
        self._array: pyllama_run_p = ffi.new("struct pyllama_run[]", count)
        self._runs: list[pyllama_run] = list(self._array)
        self._tokens = array("i")
        self._sampled: list[pyllama_run] = []  # the run of each of `_samplers`
        self._samplers: list[Sampler] = []
        self._media: list[MediaChunk] = []

    @classmethod
    def of_batch(cls, batch: Batch, samplers: Sequence[Sampler] | None = None) -> "Step":
        added = instance("batch", batch, Batch).__native__()
        self = cls(len(added))
        for run, each in zip(self._runs, added, strict=True):
            run.seq, run.pos, run.count, run.outputs = each.seq, each.pos, each.size, each.outputs
            self._tokens.frombytes(each.tokens)
            self._media += each.media
            if each.outputs and samplers is not None:
                self._sampled.append(run)
        self._samplers = [instance("each sampler", sampler, Sampler) for sampler in samplers or ()]
        if len(self._sampled) != len(self._samplers):
            raise ValueError(
                f"give one sampler for each batch.add() that asked for logits: there are "
                f"{len(self._sampled)} of those, and {len(self._samplers)} samplers"
            )
        return self

    @classmethod
    def of_feeds(cls, feeds: Sequence[Feed]) -> "Step":
        feeds = list(feeds)
        self = cls(len(feeds))
        for run, feed in zip(self._runs, feeds, strict=True):
            self._fill(run, instance("each feed", feed, Feed))
        if len({run.seq for run in self._runs}) < len(feeds):
            raise ValueError("two feeds are for the same sequence; join them")
        return self

    def _fill(self, run: pyllama_run, feed: Feed) -> None:
        tokens = token_array(feed.tokens)
        if not tokens:
            raise ValueError("a feed needs at least one token")
        if len(tokens) > 1 or tokens[0] < 0:  # the usual feed, one text token, skips the search
            self._media += chunks_in(feed.tokens)
        run.seq, run.pos = integer("seq", feed.seq), -1
        if feed.sampler is not None:
            self._samplers.append(instance("a feed's sampler", feed.sampler, Sampler))
            run.limit = integer("limit", feed.limit, 1)
            if len(feed.draft):
                tokens += (draft := token_array(feed.draft)[: run.limit - 1])
                run.drafted = len(draft)
            for byte in instance("pause_at", feed.pause_at, bytes):
                run.pause |= 1 << byte % 64  # bytes share bits, which at worst pauses too early
            run.outputs = run.drafted + 1
            self._sampled.append(run)
        elif (feed.limit, len(feed.draft), feed.pause_at) != (1, 0, b""):
            warn_no_effect("limit, draft or pause_at", "on a feed with no sampler")
        run.count = len(tokens)
        self._tokens += tokens

    def run(self, context: NativeContext, abort: Abort | None) -> list[Drawn]:
        """Decode, and give what each sampler drew."""

        def with_samplers(samplers: list[NativeSampler]) -> list[Drawn]:
            draws = [
                _Draws(context, run, sampler)
                for run, sampler in zip(self._sampled, samplers, strict=True)
            ]
            tokens = ffi.from_buffer("llama_token[]", self._tokens)
            lib.pyllama_step(context.pointer, self._array, len(self._runs), tokens, flag_of(abort))
            return [each.outcome() for each in draws]

        context.expect_logits(sum(run.outputs for run in self._runs))
        if self._media:
            context.add_media(self._media, flag_of(abort))
        return borrow_all(self._samplers, with_samplers)


class _Draws:
    """A sampler's part in one step. If it has stages in Python, the step calls this for a token."""

    def __init__(self, context: NativeContext, run: pyllama_run, sampler: NativeSampler) -> None:
        context.check_sampler(sampler)
        self._context, self._run, self._sampler = context, run, sampler
        self._error: BaseException | None = None
        run.sampler = sampler.pointer
        if sampler.in_python:
            run.draw_in_python = id(self)

    def __call__(self, index: int) -> int:
        try:
            return exit_waits_for(self._sampler.draw, self._context.logits(index))
        except BaseException as error:
            self._keep(error)
            return lib.LLAMA_TOKEN_NULL

    def outcome(self) -> Drawn:
        run = self._run
        self._sampler.read_reports()
        if run.failed:
            try:
                lib.pyllama_sampler_raise(run.sampler)
            except BaseException as error:
                self._keep(error)
        return Drawn(ffi.unpack(run.sampled, run.n_sampled) if run.n_sampled else [], self._error)

    def _keep(self, error: BaseException) -> None:
        # Ctrl-C stops the whole call, but it arrives only on the main thread. On any other thread
        # a KeyboardInterrupt came from the user's function, and is this one sampler's failure.
        if isinstance(error, KeyboardInterrupt) and current_thread() is main_thread():
            raise error
        self._error = detached(error)
