"""What a `Llama` takes as its `draft_model`."""

import abc
from typing import Any

import numpy as np
import numpy.typing as npt


class LlamaDraftModel(abc.ABC):
    @abc.abstractmethod
    def __call__(self, input_ids: npt.NDArray[np.intc], /, **kwargs: Any) -> npt.NDArray[np.intc]:
        """Guess the tokens that follow `input_ids`."""


class LlamaPromptLookupDecoding(LlamaDraftModel):
    """Guesses that the text repeats itself.

    A `Llama` that is given one uses the engine's own prompt lookup, which it also does by default.
    """

    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size, self.num_pred_tokens = max_ngram_size, num_pred_tokens

    @staticmethod
    def find_candidate_pred_tokens(
        input_ids: npt.NDArray[np.intc], max_ngram_size: int, num_pred_tokens: int
    ) -> npt.NDArray[np.intc]:
        """What followed the first earlier occurrence of the longest ending that has one."""
        ids = input_ids.tolist()
        for size in range(max_ngram_size, 0, -1):
            for stop in range(size, len(ids)):
                if ids[stop - size : stop] == ids[-size:]:
                    return input_ids[stop : stop + num_pred_tokens]
        return np.empty(0, np.intc)

    def __call__(self, input_ids: npt.NDArray[np.intc], /, **kwargs: Any) -> npt.NDArray[np.intc]:
        return self.find_candidate_pred_tokens(input_ids, self.max_ngram_size, self.num_pred_tokens)
