"""Log-probabilities from logits."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True, slots=True)
class Token:
    """A sampled token. The probabilities are the model's own, before any sampling setting."""

    id: int
    logprob: float | None = None
    """None unless `Sampling(logprobs=...)` was given."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens with their log-probabilities, best first."""


def log_softmax(logits: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    shifted: npt.NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def describe(token: int, logits: npt.NDArray[np.float32], alternatives: int) -> Token:
    logprobs = log_softmax(logits)
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((id_, float(logprobs[id_])) for id_ in best), key=lambda pair: -pair[1])
    return Token(token, float(logprobs[token]), tuple(top))
