"""Log-probabilities from logits."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True, slots=True)
class Token:
    """A token of a text. The probabilities are the model's own, before any sampling setting."""

    id: int
    logprob: float | None = None
    """None unless `Sampling` asked for it."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens with their log-probabilities, best first."""


def log_softmax(logits: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    shifted: npt.NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def token_among(logprobs: npt.NDArray[np.float32], token: int, top: int) -> Token:
    """`token` with its log-probability in this row, and the `top` likeliest tokens of the row."""
    top = min(top, len(logprobs))
    best = np.argpartition(logprobs, -top)[-top:].tolist() if top else []
    pairs = [(each, float(logprobs[each])) for each in sorted(best)]
    return Token(token, float(logprobs[token]), tuple(sorted(pairs, key=lambda pair: -pair[1])))
