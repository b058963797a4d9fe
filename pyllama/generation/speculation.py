"""Guessing the next tokens, so that several can be checked in one decode."""

from array import array
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pyllama._checks import integer, token_array
from pyllama.core.model import Model
from pyllama.generation.prefix import common_prefix

Drafter: TypeAlias = Callable[[Sequence[int], int], Sequence[int]]
"""Given the tokens so far and a count, guesses at most that many that follow."""

MAX_DRAFT = 15
# A drafted token costs about a third of a step on a CPU, so drafts are sent only once guesses have
# come true for a while. Until then each guess is compared with what is sampled, which is free.
_PROOF = 3
_MATCH_LENGTHS = (8, 4, 2)
_WIDTH = array("i").itemsize


class Lookup:
    """The built-in drafter: what followed the latest tokens when they last occurred."""

    def __init__(self) -> None:
        self._packed = bytearray()

    def __call__(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        packed = self._packed
        packed += array("i", tokens[len(packed) // _WIDTH :])
        for length in _MATCH_LENGTHS:
            recent = packed[-length * _WIDTH :]
            at = packed.rfind(recent, 0, len(packed) - _WIDTH)
            while at > 0 and at % _WIDTH:  # a match that straddles tokens
                at = packed.rfind(recent, 0, at + len(recent) - 1)
            if at >= 0:
                start = (at + len(recent)) // _WIDTH
                return tokens[start : start + count]
        return ()


class Speculation:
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
            self._guess = token_array(self._drafter(tokens.copy(), asked))[:asked].tolist()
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


def speculation_for(speculate: bool | Drafter, model: Model) -> Callable[[], Speculation] | None:
    """What makes a `Speculation` for each completion, or None if there is to be none."""
    if not isinstance(speculate, bool) and not callable(speculate):
        raise TypeError(f"speculate must be True, False or a drafter, not {speculate!r:.80}")
    if speculate is False or model.is_recurrent:  # whose state cannot take a wrong guess back
        return None
    drafter, n_vocab = None if speculate is True else speculate, model.n_vocab
    return lambda: Speculation(drafter, n_vocab)
