"""What a `Sampler` owns: llama.cpp's chain, and the stages that run in Python.

Most samplers run wholly in C++, inside the step. One with a `custom` function cannot, so after the
decode, `choose` takes its logits through three stages:

1. the grammar or schema, in C++, sets the logits of the tokens that it forbids to -inf;
2. `custom` edits the logits, or returns a token;
3. unless it returned one, the rest of the chain draws a token, in C++.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pyllama._support.checks import Logits, integer
from pyllama.core.model.vocabulary import Vocabulary
from pyllama.core.sampling.logprobs import Token
from pyllama.core.sampling.sampling import Sampling
from pyllama.raw import ffi, lib
from pyllama.raw.types import pyllama_sampler_p

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32)])
_REPORT = struct.Struct("if")  # a token and its log-probability


def runs_in_python(sampling: Sampling) -> bool:
    """Whether these settings need Python between the decode and the draw."""
    return sampling.custom is not None


class NativeSampler:
    def __init__(
        self, pointer: pyllama_sampler_p, vocabulary: Vocabulary, sampling: Sampling
    ) -> None:
        self.pointer, self.vocabulary = pointer, vocabulary
        self.sampling = sampling
        self.free = partial(lib.pyllama_sampler_free, pointer)
        self.accepted: list[int] = []  # the tokens so far; kept only to give to `custom`
        self._raw_changes = 0  # how many raw calls on the chain `accepted` takes into account
        self.reports: list[Token] = []  # with `logprobs`, for the tokens that were last sampled
        self.in_python = runs_in_python(sampling)

    def constrained(self, logits: Logits) -> Logits:
        """A copy of the logits, with -inf for the tokens that the grammar or schema forbids."""
        logits = logits.copy()
        lib.pyllama_sampler_forbid(self.pointer, ffi.from_buffer("float[]", logits))
        return logits

    def choose(self, logits: Logits) -> int:
        """Sample a token from these logits, and accept it."""
        custom = self.sampling.custom
        scores = self.constrained(logits) if custom else logits
        chosen = None
        if custom:
            self._follow_raw_calls()
            # This is a new array and not llama.cpp's memory, so `custom` may safely keep it.
            candidates = np.empty(len(scores), _CANDIDATE)
            candidates["id"], candidates["logit"] = np.arange(len(scores)), scores
            chosen = custom(candidates, _ReadOnly(self.accepted))
            scores = _rescored(candidates, scores)
        if chosen is None:
            token = lib.pyllama_sample_logits(self.pointer, ffi.from_buffer("float[]", scores))
        else:
            token = integer("the token that custom returned", chosen, 0, len(scores) - 1)
            lib.pyllama_sampler_accept(self.pointer, token)
        if custom:
            self.accepted.append(token)
        if self.sampling.logprobs is not None:
            lib.pyllama_sampler_report(self.pointer, ffi.from_buffer("float[]", logits), token)
            self.read_reports()
        return token

    def _follow_raw_calls(self) -> None:
        """A call through the borrowed raw pointer may have accepted tokens, or reset the chain."""
        if self.pointer.raw_changes != self._raw_changes:
            self.reload_accepted()
            self._raw_changes = self.pointer.raw_changes

    def reload_accepted(self) -> None:
        tokens = ffi.new("llama_token[]", lib.pyllama_query_accepted(self.pointer, ffi.NULL))
        self.accepted = list(ffi.unpack(tokens, lib.pyllama_query_accepted(self.pointer, tokens)))

    def accept(self, token: int) -> None:
        lib.pyllama_sampler_accept(self.pointer, token)
        if self.sampling.custom:
            self.accepted.append(token)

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


class _ReadOnly(Sequence[int]):
    """A view of a list, because a copy for each token would make long texts quadratic."""

    def __init__(self, items: list[int]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


def _rescored(candidates: "np.ndarray[Any, np.dtype[np.void]]", before: Logits) -> Logits:
    """The logits that `custom` left in `candidates`, indexed by token even if it sorted them.

    A token that was ruled out `before` stays ruled out, so `custom` cannot break a grammar.
    """
    ids, logits = candidates["id"], candidates["logit"]
    if ids.shape != before.shape or ids.min() < 0 or ids.max() >= len(before):
        raise ValueError("custom may edit the logits and reorder the candidates, but not their ids")
    if not (logits < np.inf).all():
        raise ValueError("custom left NaN or +inf among the logits; -inf rules a token out")
    scores = np.full_like(before, -np.inf)
    scores[ids] = logits
    scores[before == -np.inf] = -np.inf
    return scores
