"""What a `Context` owns: llama.cpp's context, and the facts about it that the core needs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from pyllama._support.checks import Logits, integer
from pyllama.core.context.footprint import check_logits_fit
from pyllama.core.context.watch import Watchers
from pyllama.core.media.chunks import MediaChunk
from pyllama.core.model.adapter import fingerprint_with
from pyllama.core.model.native import NativeModel
from pyllama.core.sampling.native import LogitsSource, NativeSampler
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_context_p, pyllama_context_p


def check_micro_batch(chunks: Iterable[MediaChunk], n_ubatch: int) -> None:
    """The tokens of a non-causal chunk all attend to each other, so they need one micro-batch."""
    for chunk in chunks:
        if chunk.shape.non_causal and chunk.shape.size > n_ubatch:
            raise ValueError(
                f"this model decodes a picture's {chunk.shape.size} tokens at once, and n_ubatch "
                f"is {n_ubatch}; give n_ubatch, n_batch and n_ctx at least that many"
            )


class NativeContext(LogitsSource):
    def __init__(self, pointer: pyllama_context_p, model: NativeModel, layout: bytes) -> None:
        self.pointer, self.model, self.layout = pointer, model, layout
        self.free = partial(lib.pyllama_context_free, pointer)
        self.can_generate: bool = pointer.can_generate
        self.fingerprints = fingerprint_with(model, ())
        self.n_ubatch: int = lib.llama_n_ubatch(self.raw)
        # By id, the chunks that C++ has pointers to. `add_media` drops those that no sequence has.
        self.media: dict[int, MediaChunk] = {}
        self._most_logits = 0  # the most rows of logits that one batch has asked for
        self.watchers = Watchers()

    @property
    def raw(self) -> llama_context_p:
        """It is read each time, because growing replaces it."""
        raw: llama_context_p = self.pointer.raw
        return raw

    @property
    def fingerprint(self) -> bytes:
        return self.fingerprints.whole

    def expect_logits(self, rows: int) -> None:
        """Raise unless there is memory for a batch with this many rows of logits."""
        if rows > self._most_logits:
            check_logits_fit(self.model.vocabulary.size, self.n_ubatch, rows, self._most_logits)
            self._most_logits = rows

    def add_media(self, chunks: list[MediaChunk], abort_flag: Any) -> None:
        """Encode these chunks, and keep them for as long as a sequence has them."""
        self.model.check_media(chunks)
        check_micro_batch(chunks, self.n_ubatch)
        if self.model.projector:
            self.model.projector.encode(chunks, abort_flag)
        kept = ffi.new("llama_token[]", len(self.media))
        count = lib.pyllama_query_drop_unused_media(self.pointer, kept)
        self.media = {id_: self.media[id_] for id_ in kept[0:count]}
        for chunk in chunks:
            self.media[chunk.id] = chunk  # before C++ gets a pointer, which must not dangle
            lib.pyllama_query_add_media(self.pointer, chunk.pointer)

    def notice_watchers(self) -> None:
        """Call this after adding one. C++ stops asking for them whenever it finds none."""
        self.pointer.watchers = id(self.watchers)

    @property
    def computes_as_fingerprinted(self) -> bool:
        """Whether it can exchange caches with other contexts that have the same fingerprint.

        That ends when a raw call sets adapters or a control vector, or otherwise changes what the
        context computes, since the fingerprint does not cover such changes.
        """
        return not (self.pointer.raw_adapters or self.pointer.raw_computation)

    def logits(self, index: int) -> Logits:
        logits = np.empty(self.model.vocabulary.size, np.float32)
        lib.pyllama_logits(self.pointer, _checked_index(index), ffi.from_buffer("float[]", logits))
        return logits

    def sample(self, sampler: NativeSampler, index: int) -> int:
        self.check_sampler(sampler)
        if sampler.in_python:
            return sampler.draw_and_report(self.logits(index))
        token = lib.pyllama_sample(sampler.pointer, self.pointer, _checked_index(index))
        sampler.read_reports()
        return token

    def check_sampler(self, sampler: NativeSampler) -> None:
        if sampler.vocabulary is not self.model.vocabulary:
            raise ValueError("this sampler was made for another model than the context's")


def _checked_index(index: int) -> int:
    try:
        return integer("index", index, -(2**62), 2**62)
    except ValueError:
        raise IndexError(f"index {index} is outside the last batch") from None
