"""Guesses from a user's own drafter.

The function does not say how sure it is. So a guess counts as likelier, the more tokens in a row
were guessed right before it. Here the drafter always guesses the token 7:

    >>> proposer = FunctionProposer(lambda tokens, count: [7] * count, n_vocab=10)
    >>> [round(guess.chance, 2) for guess in proposer.propose([1], max_size=2, streams=1)]
    [0.9, 0.91, 0.92]

The model then samples 7 and 8, of which the second is a miss:

    >>> [round(guess.chance, 2) for guess in proposer.propose([1, 7, 8], max_size=2, streams=1)]
    [0.5, 0.67, 0.75]
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TypeAlias

from pyllama._support.checks import integer, token_array
from pyllama._support.prefix import common_prefix
from pyllama.core.media.chunks import chunks_in
from pyllama.core.sampling.drafts import Guess

Drafter: TypeAlias = Callable[[Sequence[int], int], Sequence[int]]
"""Given the tokens so far and a count, guesses at most that many that follow."""

_INITIAL_STREAK = 8  # a user's drafter is trusted from the start


class FunctionProposer:
    def __init__(self, drafter: Drafter, n_vocab: int) -> None:
        self._drafter, self._n_vocab = drafter, n_vocab
        self._streak = _INITIAL_STREAK
        self._guessed: list[int] = []
        self._length = 0  # of the text that `_guessed` follows

    def propose(self, tokens: list[int], max_size: int, streams: int) -> list[Guess]:
        sampled = tokens[self._length : self._length + len(self._guessed)]
        right = common_prefix(self._guessed, sampled)
        self._streak = self._streak + right if right == len(sampled) else 0
        count = max_size + 1  # a step samples one token more than it accepts, which can be compared
        guessed = self._drafter(tokens.copy(), count)
        self._guessed, self._length = token_array(guessed)[:count].tolist(), len(tokens)
        if chunks_in(guessed):  # it copied a picture from the prompt, whose ids are negative
            self._guessed = list(takewhile((0).__le__, self._guessed))
        return [
            Guess(integer("a drafted token id", token, 0, self._n_vocab - 1), odds / (odds + 1))
            for odds, token in enumerate(self._guessed, self._streak + 1)
        ]
