"""The fields that every protocol takes for one completion: its sampling, its length and its stops.

They have OpenAI's names, and llama.cpp's where OpenAI has none. A protocol with other names for
them lists those as synonyms.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, SkipValidation

from pyllama._support.checks import Prompt
from pyllama._support.unknown_fields import log_ignored
from pyllama.chat.options import Chat
from pyllama.core.model.model import Model
from pyllama.engine.engine import has_store
from pyllama.generation.request import Request
from pyllama.protocols.bodies import GenerationBody, Items
from pyllama.protocols.exchange import Service
from pyllama.protocols.json_text import Json

_LONGEST_LOOKBACK = 2**16
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp takes both numbers for "random"
_MAX_BIASED_TEXT = 1024
_BIAS_FORM = '"logit_bias" takes pairs of a token or a short text, and a number'


class SamplingFields(BaseModel):
    """OpenAI's and llama.cpp's fields. Each is named as in `Sampling`; an alias is llama.cpp's."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    repeat_penalty: float | None = None
    penalty_last_n: int | None = Field(None, alias="repeat_last_n")
    penalize_prompt: bool | None = None
    temperature_range: float | None = Field(None, alias="dynatemp_range")
    temperature_exponent: float | None = Field(None, alias="dynatemp_exponent")
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_last_n: int | None = Field(None, alias="dry_penalty_last_n")
    dry_breakers: Items[str] | None = Field(None, alias="dry_sequence_breakers")
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    ignore_eos: bool | None = None
    infill: bool | None = None
    grammar: str | None = None
    json_schema: Json | None = None


class CompletionFields(GenerationBody, SamplingFields):
    SYNONYMS: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "max_output_tokens": "max_tokens",
        "max_new_tokens": "max_tokens",
        "n_predict": "max_tokens",
        "num_predict": "max_tokens",
        "promptCacheKey": "prompt_cache_key",
        "typical": "typical_p",
        "stop_sequences": "stop",
        "repetition_penalty": "repeat_penalty",
    }
    # llama.cpp's and vLLM's. Without them, the answer would be another than the one asked for.
    REFUSED: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            [
                *("guided_json", "guided_choice", "guided_regex", "guided_grammar"),
                *("structured_outputs", "grammar_lazy", "grammar_triggers"),
            ],
            'constrain the answer with "json_schema" or "grammar"',
        ),
        "stop_token_ids": 'spell the tokens out in "stop"',
        "prompt_logprobs": 'send "echo" with "logprobs" to /v1/completions',
        "lora": "start the server with --lora, which applies to all requests",
    }

    max_tokens: int | None = Field(None, ge=-2, description="A negative one is no limit.")
    max_input_tokens: int | None = Field(None, description="A longer prompt loses its start.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: str | Items[str] | None = None
    logit_bias: SkipValidation[dict[str, float | bool] | list[list[int | float | bool | str]]] = {}
    prompt_cache_key: str | None = Field(None, description="The conversation's name. Optional.")
    cache_salt: str | None = Field(None, description="Different salts share no cache.")
    min_keep: Literal[0, 1] = 0

    def request(
        self,
        service: Service,
        input: Prompt | Chat,
        default_max_tokens: int | None,
        **logprobs: int | None,
    ) -> Request:
        """`logprobs` has the settings of `Sampling` for those."""
        limit = default_max_tokens if self.max_tokens is None else self.max_tokens
        conversation = self.prompt_cache_key
        if conversation is not None and not has_store(service.engine):
            conversation = None
            log_ignored("for lack of a store, the field", "prompt_cache_key")
        return service.request(
            input,
            self._sampling(service) | logprobs,
            max_tokens=None if limit is None or limit < 0 else limit,
            max_input_tokens=self.max_input_tokens,
            conversation=conversation,
            cache_salt=self.cache_salt,
            **({} if self.stop is None else {"stop": self.stop or ()}),
        )

    def _sampling(self, service: Service) -> dict[str, Any]:
        settings = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if settings.get("grammar") == "":
            del settings["grammar"]
        lookback = min(service.engine.max_length, _LONGEST_LOOKBACK)
        meaning_of_minus_one = {
            "top_k": 0,
            "top_n_sigma": 0,
            "adaptive_target": None,
            "penalty_last_n": lookback,
            "dry_last_n": lookback,
        }
        settings |= {k: v for k, v in meaning_of_minus_one.items() if settings.get(k) == -1}
        if self.seed is not None and self.seed not in _RANDOM_SEEDS:
            settings["seed"] = self.seed % 2**64
        if self.logit_bias not in ({}, []):
            settings["logit_bias"] = dict(_biases(self.logit_bias, service.model))
        return settings


def _biases(given: object, model: Model) -> Iterator[tuple[Any, Any]]:
    """OpenAI maps ids to numbers. llama.cpp also takes pairs, texts, and false for "never"."""
    if not isinstance(given, dict | list):
        raise TypeError(_BIAS_FORM)
    if len(given) > model.n_vocab:
        raise ValueError('"logit_bias" has more entries than the model has tokens')
    for pair in given.items() if isinstance(given, dict) else given:
        match pair:
            case [int(token), bias]:
                tokens = [token]
            case [str(key), bias] if len(key) <= _MAX_BIASED_TEXT:
                is_id = isinstance(given, dict) and key.removeprefix("-").isdecimal()
                # Whoever bans "<|im_end|>" means that token, and not "<", "|" and "im".
                tokens = [int(key)] if is_id else model.tokenize(key, False, parse_special=True)
            case _:
                raise ValueError(_BIAS_FORM)
        yield from ((token, -math.inf if bias is False else bias) for token in tokens)
