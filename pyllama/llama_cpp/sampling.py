"""llama-cpp-python's sampling arguments as a `Sampling` that draws the same tokens."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pyllama import Sampling
from pyllama.llama_cpp.llama_grammar import LlamaGrammar
from pyllama.llama_cpp.settings import RANDOM_SEED

Ids: TypeAlias = npt.NDArray[np.intc]
Scores: TypeAlias = npt.NDArray[np.single]
Arguments: TypeAlias = Mapping[str, Any]
"""The arguments of one call, by llama-cpp-python's names."""

LogitsProcessor: TypeAlias = Callable[[Ids, Scores], Scores]
StoppingCriteria: TypeAlias = Callable[[Ids, Scores], bool]

_LONGEST_WINDOW = 2**16  # that a `Sampling` takes


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: Ids, scores: Scores) -> Scores:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: Ids, logits: Scores) -> bool:
        answers = [criterion(input_ids, logits) for criterion in self]  # each may keep a count
        return any(answers)


class MinTokensLogitsProcessor:
    """Forbids `token_eos` until `min_tokens` have been generated. It serves one completion."""

    def __init__(self, min_tokens: int, token_eos: int) -> None:
        self.min_tokens, self.token_eos = min_tokens, token_eos
        self.prompt_tokens: int | None = None

    def __call__(self, input_ids: Ids, scores: Scores) -> Scores:
        self.prompt_tokens = self.prompt_tokens or len(input_ids)
        if len(input_ids) < self.prompt_tokens + self.min_tokens:
            scores[self.token_eos] = -np.inf
        return scores


class _Penalties:
    """The three penalties, over the last `window` tokens that one completion has generated.

    `Sampling`'s frequency and presence penalties have no window, so with either of them this takes
    over. It adds the biases too, because they must come first.
    """

    def __init__(self, arguments: Arguments, window: int) -> None:
        self._window, self._biases = window, _biases(arguments)
        self._repeat, self._frequency, self._presence = _penalties(arguments)
        self._prompt_length = 0

    def __call__(self, input_ids: Ids, scores: Scores) -> Scores:
        for token, bias in self._biases.items():
            scores[token] += bias
        self._prompt_length = self._prompt_length or len(input_ids)
        start = max(self._prompt_length, len(input_ids) - self._window)
        tokens, counts = np.unique(input_ids[start:], return_counts=True)
        seen = scores[tokens]
        seen = np.where(seen > 0, seen / self._repeat, seen * self._repeat)
        scores[tokens] = seen - (counts * self._frequency + self._presence)
        return scores


def _penalties(arguments: Arguments) -> list[float]:
    return [arguments[f"{name}_penalty"] for name in ("repeat", "frequency", "presence")]


def _biases(arguments: Arguments) -> dict[int, float]:
    return {int(token): float(by) for token, by in (arguments.get("logit_bias") or {}).items()}


def sampling_for(arguments: Arguments, seed: int, window: int, **others: Any) -> Sampling:
    """`window` is the penalties', and `others` are further settings of `Sampling`."""
    grammar = arguments.get("grammar") or LlamaGrammar()
    if not isinstance(grammar, LlamaGrammar):
        raise TypeError(
            "grammar must be a LlamaGrammar of pyllama.llama_cpp, as from "
            f"LlamaGrammar.from_string(text), not {grammar!r:.80}"
        )
    given = arguments.get("logits_processor") or ()
    processors = list(given) if isinstance(given, Iterable) else [given]
    repeat, *counting = _penalties(arguments)
    if not repeat > 0:
        raise ValueError(f"repeat_penalty must be above 0, and 1 is none; it is {repeat}")
    others["logit_bias"] = _biases(arguments)
    if window > 0 and any(counting):
        processors.append(_Penalties(arguments, window))
        del others["logit_bias"]
    elif window > 0 and repeat != 1:
        window = min(window, _LONGEST_WINDOW)
        others |= {"repeat_penalty": repeat, "penalty_last_n": window, "penalize_prompt": False}
    seed &= RANDOM_SEED  # as C takes it, so that -1 is the random seed
    return Sampling(
        seed=None if seed == RANDOM_SEED else seed,
        grammar=grammar.gbnf,
        json_schema=grammar.json_schema,
        logits_processors=processors,
        **_drawing(arguments),
        **others,
    )


def _drawing(arguments: Arguments) -> dict[str, Any]:
    temperature = arguments["temperature"]
    if temperature == 0:
        return {"temperature": 0}
    if temperature < 0:  # the model's own distribution
        return {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    if arguments["mirostat_mode"] in (1, 2):  # llama-cpp-python applies no temperature here
        tuning = {name: arguments[name] for name in ("mirostat_tau", "mirostat_eta")}
        return {"temperature": 1, "mirostat": arguments["mirostat_mode"], **tuning}
    shares = {name: min(max(arguments[name], 0), 1) for name in ("top_p", "min_p", "typical_p")}
    return {"temperature": temperature, "top_k": max(arguments["top_k"], 0), **shares}
