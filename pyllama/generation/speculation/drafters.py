"""Drafts from a function: the user's own drafter, or the built-in lookup of n-grams.

The lookup finds where the latest tokens occurred before, and guesses what followed them there:

    >>> NgramDrafter()([5, 6, 7, 8, 1, 5, 6], 3)
    [7, 8, 1]

A `FunctionProposer` decides how much of such a guess to send. Its drafts grow while they are
right, and stop at the first miss. Here the drafter always guesses the token 7:

    >>> proposer = FunctionProposer(lambda tokens, count: [7] * count, n_vocab=10)
    >>> proposer.propose([1], max_size=15)
    [7, 7, 7]
    >>> proposer.observe([7, 7, 7, 7])
    >>> proposer.propose([1, 7, 7, 7, 7], max_size=15)
    [7, 7, 7, 7, 7, 7, 7]
    >>> proposer.observe([7, 8])
    >>> proposer.propose([1, 7, 7, 7, 7, 7, 8], max_size=15)
    []
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import TypeAlias

from pyllama._support.checks import integer, token_array
from pyllama._support.prefix import common_prefix
from pyllama.core.media.chunks import chunks_in

Drafter: TypeAlias = Callable[[Sequence[int], int], Sequence[int]]
"""Given the tokens so far and a count, guesses at most that many that follow."""

MAX_DRAFT = 15
# On a CPU each drafted token costs about a third of a step. So nothing is sent until this many
# tokens in a row were guessed right. Until then guesses are only compared with what is sampled,
# which costs the model nothing.
_MIN_STREAK = 3
_NGRAM_LENGTHS = (8, 4, 2)  # the longest that matches is used


class NgramDrafter:
    """The built-in drafter. It serves one completion, whose tokens it indexes as they grow."""

    def __init__(self) -> None:
        # From the hash of each n-gram to the index just after its latest occurrence. If two hashes
        # collide, the only harm is a bad guess.
        self._ends: dict[int, int] = {}
        self._indexed = 0  # how many tokens there were at the last call

    def __call__(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        size = len(tokens)
        # Index the new n-grams, but not those that end the text, which would match themselves.
        for length in _NGRAM_LENGTHS:
            ends = range(max(self._indexed, length), size)
            if ends:
                # Zipping shifted slices makes every n-gram without a loop in Python.
                columns = [tokens[ends.start - back : size - back] for back in range(length, 0, -1)]
                self._ends.update(zip(map(hash, zip(*columns, strict=True)), ends, strict=True))
        self._indexed = size
        for length in _NGRAM_LENGTHS:
            if start := self._ends.get(hash(tuple(tokens[-length:]))):
                return _before_any_picture(tokens[start : start + count])
        return ()


class FunctionProposer:
    """One completion's `Proposer` for a user's drafter, or for the lookup if that is None."""

    def __init__(self, drafter: Drafter | None, n_vocab: int) -> None:
        self._drafter = drafter
        self._lookup = NgramDrafter()
        self._n_vocab = n_vocab
        # How many tokens in a row were guessed right. A user's drafter is trusted from the start.
        self._streak = 0 if drafter is None else _MIN_STREAK
        self._guess: list[int] | None = None  # the whole guess, of which only the start is sent

    def propose(self, tokens: list[int], max_size: int) -> list[int]:
        size = min(self._streak, MAX_DRAFT, max_size) if self._streak >= _MIN_STREAK else 0
        # A step samples one token more than it accepts, so one more is guessed, for `observe`.
        if self._drafter is None:
            self._guess = list(self._lookup(tokens, MAX_DRAFT + 1))
        else:
            asked = max(size + 1, _MIN_STREAK)
            guess = self._drafter(tokens.copy(), asked)
            self._guess = token_array(guess)[:asked].tolist()
            if chunks_in(guess):  # the drafter copied a picture from the prompt
                self._guess = _before_any_picture(self._guess)
            for token in self._guess:
                integer("a drafted token id", token, 0, self._n_vocab - 1)
        return self._guess[:size]

    def observe(self, sampled: list[int]) -> None:
        if self._guess is None:
            return
        right = common_prefix(self._guess, sampled)
        missed = right < min(len(self._guess), len(sampled)) or not self._guess
        self._streak = 0 if missed else self._streak + right
        self._guess = None


def _before_any_picture(tokens: Iterable[int]) -> list[int]:
    """A picture's tokens have negative ids, and the model can never sample one."""
    return list(takewhile((0).__le__, tokens))
