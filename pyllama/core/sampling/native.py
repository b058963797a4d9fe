"""What a `Sampler` owns: llama.cpp's chain, and the tokens that its stages in Python need."""

import struct
from abc import ABC, abstractmethod
from array import array
from functools import partial

from pyllama._support.checks import Logits
from pyllama.core.model.vocabulary import Vocabulary
from pyllama.core.sampling.logprobs import Token
from pyllama.core.sampling.processors import apply_custom, apply_processor
from pyllama.core.sampling.sampling import Sampling
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_sampler_p

_REPORT = struct.Struct("if")  # a token and its log-probability


def runs_in_python(sampling: Sampling) -> bool:
    """Whether these settings need Python between the decode and the draw."""
    return sampling.custom is not None or bool(sampling.logits_processors)


class NativeSampler:
    def __init__(
        self,
        pointer: pyllama_sampler_p,
        vocabulary: Vocabulary,
        sampling: Sampling,
        prompt: "array[int]",
    ) -> None:
        self.pointer, self.vocabulary = pointer, vocabulary
        self.sampling, self.prompt = sampling, prompt
        self.free = partial(lib.pyllama_sampler_free, pointer)
        self.reports: list[Token] = []  # with `logprobs`, for the tokens that were last sampled
        self.in_python = runs_in_python(sampling)

    def constrained(self, logits: Logits) -> Logits:
        """A copy of the logits, with -inf for the tokens that the grammar or schema forbids."""
        logits = logits.copy()
        lib.pyllama_sampler_forbid(self.pointer, ffi.from_buffer("float[]", logits))
        return logits

    def draw(self, logits: Logits) -> int:
        """Sample a token from these logits, and accept it. The processors may edit them."""
        accepted = self._accepted() if self.in_python else array("i")
        for processor in self.sampling.logits_processors:
            logits = apply_processor(processor, self.prompt + accepted, logits)
        if (custom := self.sampling.custom) is not None:
            outcome = apply_custom(custom, accepted, self.constrained(logits))
            if isinstance(outcome, int):
                lib.pyllama_sampler_accept(self.pointer, outcome)
                return outcome
            logits = outcome
        return lib.pyllama_sample_logits(self.pointer, ffi.from_buffer("float[]", logits))

    def draw_and_report(self, logits: Logits) -> int:
        token = self.draw(logits.copy())
        if self.sampling.logprobs is not None:
            lib.pyllama_sampler_report(self.pointer, ffi.from_buffer("float[]", logits), token)
            self.read_reports()
        return token

    def _accepted(self) -> "array[int]":
        """C++ keeps them, since it also sees the calls through a borrowed raw pointer."""
        tokens = array("i", [0]) * lib.pyllama_query_accepted(self.pointer, ffi.NULL)
        lib.pyllama_query_accepted(self.pointer, ffi.from_buffer("llama_token[]", tokens))
        return tokens

    def read_reports(self) -> None:
        """Fetch the log-probabilities that the last native call recorded, if any."""
        if self.sampling.logprobs is None or not (count := self.pointer.n_reports):
            return
        pairs = list(_REPORT.iter_unpack(ffi.buffer(self.pointer.reports, count * _REPORT.size)[:]))
        # Each sampled token has a row: its own pair, and then those of the likeliest tokens.
        width = 1 + min(self.sampling.logprobs, self.vocabulary.size)
        rows = (pairs[start : start + width] for start in range(0, count, width))
        self.reports = [Token(token, logprob, tuple(top)) for (token, logprob), *top in rows]


class LogitsSource(ABC):
    """A context, to a sampler. `core.context` imports this package, and not the reverse."""

    @abstractmethod
    def sample(self, sampler: NativeSampler, index: int) -> int: ...
