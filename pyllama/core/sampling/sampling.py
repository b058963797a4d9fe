"""How to choose a token from logits."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

from pyllama._support.checks import INT32_MAX, flag, instance, integer, known_names, number
from pyllama._support.no_effect import warn_no_effect
from pyllama.core.sampling.no_effect import without_effect
from pyllama.core.sampling.processors import Custom, LogitsProcessor
from pyllama.errors import GrammarError

if TYPE_CHECKING:
    from pyllama.core.model.model import Model

MAX_LOOKBACK = 2**16
MAX_BIAS = 1e6
MAX_LOGPROBS = 1000
MAX_DRY_BREAKERS = 64
MAX_INFILL_CANDIDATES = 1000  # the infill stage compares every pair of candidates

# The lowest and the highest value of each number, and the highest of each integer.
_NUMBERS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-3, 1e6),
    "frequency_penalty": (-MAX_BIAS, MAX_BIAS),
    "presence_penalty": (-MAX_BIAS, MAX_BIAS),
    "typical_p": (0, 1),
    "top_n_sigma": (0, 1e3),
    "temperature_range": (0, 1e3),
    "temperature_exponent": (0, 10),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dry_multiplier": (0, 1e3),
    "dry_base": (1, 1e3),
    "mirostat_tau": (1e-3, 1e3),
    "mirostat_eta": (0, 10),
    "adaptive_target": (0, 1),
    "adaptive_decay": (0, 0.99),
}
_INTEGERS = {
    "top_k": INT32_MAX,
    "seed": 2**128,
    "penalty_last_n": MAX_LOOKBACK,
    "dry_allowed_length": MAX_LOOKBACK,
    "dry_last_n": MAX_LOOKBACK,
    "mirostat": 2,
    "logprobs": MAX_LOGPROBS,
    "prompt_logprobs": MAX_LOGPROBS,
}
_FLAGS = ("ignore_eos", "infill", "penalize_prompt")
_SCALARS = (*_NUMBERS, *_INTEGERS, *_FLAGS)
_OPTIONAL = {"seed", "logprobs", "prompt_logprobs", "adaptive_target"}
# A model's file recommends settings under keys with this prefix, and has its own names for two.
_METADATA_PREFIX = "general.sampling."
_METADATA_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}


@dataclass(frozen=True)
class Sampling:
    """Settings for a `Sampler`. Immutable; `temperature=0` is greedy.

    docs/settings.md describes each, and the order in which they apply.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    grammar: str | None = None
    json_schema: Mapping[str, Any] | str | None = None
    ignore_eos: bool = False
    _: KW_ONLY
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_last_n: int = 64
    penalize_prompt: bool = True
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = ()
    logprobs: int | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    custom: Custom | None = None
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    temperature_range: float = 0.0
    temperature_exponent: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_last_n: int = 1024
    dry_breakers: Sequence[str] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float | None = None
    adaptive_decay: float = 0.9
    infill: bool = False
    prompt_logprobs: int | None = None

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        # The generated `__init__` would refuse an unknown name too, but would suggest no other.
        known_names("Sampling", settings, [field.name for field in dataclasses.fields(cls)])
        return super().__new__(cls)

    @classmethod
    def from_model(cls, model: "Model", **settings: Any) -> Self:
        """The settings that the model's file recommends, with the given `settings` on top."""
        from pyllama.core.model.model import Model

        recommended = _recommended(instance("model", model, Model).metadata)
        given = {
            name: _checked(name, value) for name, value in settings.items() if name in _SCALARS
        }
        # A file may tune a stage that is switched off. That is not the caller's mistake, so it is
        # left out and not warned of.
        for names, _ in without_effect(_DEFAULTS | recommended | given, _DEFAULTS):
            recommended = {name: value for name, value in recommended.items() if name not in names}
        return cls(**recommended | settings)

    def __post_init__(self) -> None:
        values = vars(self)  # written to directly, as the class is frozen
        values.update({name: _checked(name, values[name]) for name in _SCALARS})
        if self.grammar is not None:
            instance("grammar", self.grammar, str)
            if self.json_schema is not None:
                raise ValueError("give a grammar or a json_schema, not both")
        if self.custom is not None and not callable(self.custom):
            raise TypeError("custom must be a function of the candidates and the tokens so far")
        if self.mirostat and self.adaptive_target is not None:
            raise ValueError("mirostat and adaptive_target each choose the token; give one of them")
        if self.infill and not 0 < self.top_k <= MAX_INFILL_CANDIDATES:
            raise ValueError(f"infill=True needs a top_k from 1 to {MAX_INFILL_CANDIDATES}")
        constrained = self.grammar is not None or self.json_schema is not None or self.ignore_eos
        if self.infill and constrained:
            raise ValueError(
                "infill=True ends the text when it sees fit, so it cannot go with a grammar, "
                "json_schema or ignore_eos; leave one out"
            )
        # Immutable copies, so that the caller's later edits change nothing.
        values["json_schema"] = _schema_text(self.json_schema)
        values["logit_bias"] = _bias_pairs(self.logit_bias)
        values["logits_processors"] = _processors(self.logits_processors)
        values["dry_breakers"] = _breakers(self.dry_breakers)
        for names, reason in without_effect(values, _DEFAULTS):
            warn_no_effect(f"setting {' and '.join(names)}", reason)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Sampling)}


def _checked(name: str, value: Any) -> float | None:
    """The value of one of `_SCALARS`, in its proper type."""
    if value is None and name in _OPTIONAL:
        return None
    if name in _NUMBERS:
        return number(name, value, *_NUMBERS[name])
    if name in _INTEGERS:
        return integer(name, value, 0, _INTEGERS[name])
    return flag(name, value)


def _recommended(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The settings in a model's metadata. An invalid setting is skipped, with a warning."""
    settings = {}
    for key, text in metadata.items():
        if not key.startswith(_METADATA_PREFIX):
            continue
        name = key.removeprefix(_METADATA_PREFIX)
        name = _METADATA_NAMES.get(name, name)
        if name not in _NUMBERS and name not in _INTEGERS:
            warn_no_effect(f"the model's {key}", "here: Sampling has no such setting")
            continue
        try:
            settings[name] = _checked(name, _from_file(name, text))
        except ValueError as error:
            warn_no_effect(f"the model's {key}", f"here: {error}")
    return settings


def _from_file(name: str, text: str) -> float:
    if name in _NUMBERS:
        return float(text)
    value = int(text)  # to llama.cpp, a negative one is "no limit"
    if name == "penalty_last_n":
        return value if 0 <= value <= MAX_LOOKBACK else MAX_LOOKBACK
    return max(value, 0)


def _schema_text(schema: object) -> str | None:
    if schema is None or isinstance(schema, str):
        return schema
    if not isinstance(schema, Mapping | bool):
        raise TypeError(f"json_schema must be a dict or JSON text, not {type(schema).__name__}")
    try:
        return json.dumps(schema if isinstance(schema, bool) else dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"json_schema cannot be written as JSON: {error}") from None


def _bias_pairs(biases: Any) -> tuple[tuple[int, float], ...]:
    if not isinstance(biases, Mapping | list | tuple):
        raise TypeError("logit_bias must be a dict from token id to the number to add")
    by_token = dict(biases)
    if len(by_token) < len(biases):
        warn_no_effect("a bias in logit_bias", "when a later one is for the same token")
    return tuple(
        (
            integer("a token id in logit_bias", token),
            -math.inf if bias == -math.inf else number("a bias", bias, -MAX_BIAS, MAX_BIAS),
        )
        for token, bias in by_token.items()
    )


def _processors(processors: Any) -> tuple[LogitsProcessor, ...]:
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise TypeError("logits_processors must be a list of functions of input_ids and scores")
    return tuple(processors)


def _breakers(breakers: Any) -> tuple[str, ...]:
    if not isinstance(breakers, list | tuple) or not all(isinstance(b, str) for b in breakers):
        raise TypeError("dry_breakers must be a list of strings")
    if len(breakers) > MAX_DRY_BREAKERS or not all(b and "\0" not in b for b in breakers):
        raise ValueError(f"dry_breakers takes up to {MAX_DRY_BREAKERS} strings, not empty, no NUL")
    return tuple(breakers)
