"""The stages of sampling that are a user's Python: `logits_processors`, and `custom`.

Both edit a copy of the logits, which they may keep. A token is drawn in four stages:

1. each of the `logits_processors` edits the model's logits;
2. the grammar or schema, in C++, sets the logits of the tokens that it forbids to -inf;
3. `custom` edits the logits, or returns a token;
4. unless it returned one, the rest of the chain draws a token, in C++.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pyllama._support.checks import Logits, integer

LogitsProcessor: TypeAlias = Callable[[npt.NDArray[np.intc], Logits], npt.ArrayLike]
Custom: TypeAlias = Callable[[npt.NDArray[np.void], Sequence[int]], int | None]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32)])


def apply_processor(processor: LogitsProcessor, input_ids: "array[int]", logits: Logits) -> Logits:
    """The scores that the processor returns. It may edit `logits` in place."""
    returned = processor(np.array(input_ids, np.intc), logits)
    # A copy, since the next stage may edit it, and a processor may return the same array again.
    scores = np.asarray(returned, np.float32).copy()
    if scores.shape != logits.shape:
        found = "None" if returned is None else f"the shape {scores.shape}"
        raise ValueError(
            f"a logits processor must return a score for each of the {len(logits)} tokens, as a "
            f"1-D array, and {_name(processor)} returned {found}"
        )
    return _usable(scores, processor)


def apply_custom(custom: Custom, so_far: "array[int]", logits: Logits) -> int | Logits:
    """The token that `custom` chose, or else the logits that it left, even if it sorted them."""
    candidates = np.empty(len(logits), _CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    if (chosen := custom(candidates, so_far.tolist())) is not None:
        return integer("the token that custom returned", chosen, 0, len(logits) - 1)
    ids = candidates["id"]
    if ids.shape != logits.shape or ids.min() < 0 or ids.max() >= len(logits):
        raise ValueError("custom may edit the logits and reorder the candidates, but not their ids")
    scores = np.full_like(logits, -np.inf)
    scores[ids] = candidates["logit"]
    scores[logits == -np.inf] = -np.inf  # so that `custom` cannot break a grammar
    return _usable(scores, custom)


def _usable(scores: Logits, source: Callable[..., Any]) -> Logits:
    """Refuse NaN. People write +inf to force a token, so that rules out all the others."""
    highest = scores.max()
    if np.isnan(highest):
        raise ValueError(f"{_name(source)} left NaN among the logits; -inf rules a token out")
    if highest == np.inf:
        return np.where(scores == np.inf, 0, -np.inf).astype(np.float32)
    return scores


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)
