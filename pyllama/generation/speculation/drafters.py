"""Guessing the next tokens, so that several can be checked in one decode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeAlias

from pyllama._support.checks import integer, token_array
from pyllama._support.no_effect import warn_no_effect
from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import Context
from pyllama.core.media.chunks import chunks_in
from pyllama.core.model.model import Model
from pyllama.core.sampling.sampling import Sampling
from pyllama.generation.speculation.checks import check_vocabularies
from pyllama.generation.speculation.context import DraftContext
from pyllama.generation.speculation.drafter import ModelDrafter, ModelGuesses

Drafter: TypeAlias = Callable[[Sequence[int], int], Sequence[int]]
"""Given the tokens so far and a count, guesses at most that many that follow."""
Speculate: TypeAlias = bool | Drafter | Model

MAX_DRAFT = 15
# A drafted token costs about a third of a step on a CPU, so drafts are sent only once guesses have
# come true for a while. Until then each guess is compared with what is sampled, which is free.
_PROOF = 3
_MATCH_LENGTHS = (8, 4, 2)
_MOST_STREAMS = 8  # an engine sends no drafts in a larger batch
_CANNOT_GO_BACK = "which cannot take a wrong guess back"


class Lookup:
    """The built-in drafter: what followed the latest tokens when they last occurred."""

    def __init__(self) -> None:
        # For the hash of each run of tokens, where it last ended. A collision is only a bad guess.
        self._ends: dict[int, int] = {}
        self._indexed = 0

    def __call__(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        size = len(tokens)
        for length in _MATCH_LENGTHS:
            ends = range(max(self._indexed, length), size)
            if ends:
                columns = [tokens[ends.start - back : size - back] for back in range(length, 0, -1)]
                self._ends.update(zip(map(hash, zip(*columns, strict=True)), ends, strict=True))
        self._indexed = size
        for length in _MATCH_LENGTHS:
            if start := self._ends.get(hash(tuple(tokens[-length:]))):
                return list(takewhile((0).__le__, tokens[start : start + count]))  # no picture
        return ()


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


class Guesses:
    """Decides, for one completion, how much of a drafter's guess is worth sending."""

    def __init__(self, drafter: Drafter | None, n_vocab: int) -> None:
        self._drafter = drafter
        self._lookup = Lookup()
        self._n_vocab = n_vocab
        self._streak = 0 if drafter is None else _PROOF  # tokens in a row that were guessed
        self._guess: list[int] | None = None

    def draft(self, tokens: list[int], room: int) -> list[int]:
        count = min(self._streak, MAX_DRAFT, room) if self._streak >= _PROOF else 0
        if self._drafter is None:
            self._guess = list(self._lookup(tokens, MAX_DRAFT + 1))
        else:
            asked = max(count + 1, _PROOF)
            guess = self._drafter(tokens.copy(), asked)
            self._guess = token_array(guess)[:asked].tolist()
            if chunks_in(guess):  # a drafter that copies from the prompt
                self._guess = list(takewhile((0).__le__, self._guess))
            for token in self._guess:
                integer("a drafted token id", token, 0, self._n_vocab - 1)
        return self._guess[:count]

    def observe(self, sampled: list[int]) -> None:
        if self._guess is None:
            return
        right = common_prefix(self._guess, sampled)
        missed = right < min(len(self._guess), len(sampled)) or not self._guess
        self._streak = 0 if missed else self._streak + right
        self._guess = None


class Speculation:
    """One completion's drafts, counted."""

    def __init__(self, guesses: Guesses | ModelGuesses, counts: DraftCounts) -> None:
        self._guesses, self._counts = guesses, counts
        self._sent: list[int] = []

    def draft(self, tokens: list[int], room: int) -> list[int]:
        self._sent = self._guesses.draft(tokens, room)
        return self._sent

    def observe(self, sampled: list[int]) -> None:
        sent, self._sent = self._sent, []
        self._counts.drafted += len(sent)
        self._counts.accepted += common_prefix(sent, sampled)
        self._guesses.observe(sampled)


SpeculationFactory: TypeAlias = Callable[[Sampling], Speculation | None]


class Speculator:
    """The `speculate` argument of a session or an engine, checked."""

    def __init__(self, speculate: Speculate, model: Model) -> None:
        if not isinstance(speculate, bool | Model) and not callable(speculate):
            raise TypeError(
                f"speculate must be True, False, a draft Model or a drafter, not {speculate!r:.80}"
            )
        if isinstance(speculate, Model):
            check_vocabularies(model, speculate)
        if speculate is not False and model.is_recurrent:
            speculate = False
            warn_no_effect("speculate", f"on a recurrent model, {_CANNOT_GO_BACK}")
        elif isinstance(speculate, Model) and speculate.is_recurrent:
            speculate = False
            warn_no_effect("speculate", f"with a recurrent draft model, {_CANNOT_GO_BACK}")
        self._speculate, self._n_vocab = speculate, model.n_vocab
        self._draft: tuple[Context, ModelDrafter] | None = None
        self.counts = DraftCounts()

    def attach(self, context: Context, streams: int, settings: Mapping[str, Any]) -> None:
        """Give a draft model its context, which moves and closes with the one that it serves."""
        if isinstance(draft := self._speculate, Model):
            slots = DraftContext(draft, context.n_ctx, min(streams, _MOST_STREAMS), settings)
            context.adopt(slots.context)
            with context.model as model:
                self._draft = slots.context, ModelDrafter(slots, model, draft)
            self._speculate = True  # the caller's handle is theirs to close or drop

    def argument(self) -> Speculate:
        """What gives a copy the same speculation. Only the context's owner may ask."""
        return self._draft[0].model if self._draft else self._speculate

    def for_completion(self, abort: Abort, sampling: Sampling) -> Speculation | None:
        if self._speculate is False:
            return None
        if sampling.custom is not None:
            warn_no_effect("speculate", "on a completion with custom")
            return None
        if self._draft:
            guesses = ModelGuesses(self._draft[1], abort, sampling.temperature)
            return Speculation(guesses, self.counts)
        drafter = self._speculate if callable(self._speculate) else None
        return Speculation(Guesses(drafter, self._n_vocab), self.counts)
