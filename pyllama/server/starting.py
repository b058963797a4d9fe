"""A request's body as completions of the engine. This can be slow, so it runs off the loop."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pyllama import Completion, Engine, Sampling
from pyllama.server.bodies import (
    MAX_CHOICES,
    ChatBody,
    CompletionBody,
    GenerationBody,
    SamplingFields,
)
from pyllama.server.openai_format import Answer
from pyllama.server.prompts import Parts, each_prompt, read_prompt

_LONGEST_LOOKBACK = 2**16
_RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama.cpp's two spellings of it
_NO_REASONING = [("enable_thinking", False), ("reasoning_effort", "none")]
_MAX_BIASED_TEXT = 1024
_BIAS_FORM = '"logit_bias" takes pairs of a token or a short text, and a number'


@dataclasses.dataclass(frozen=True)
class Started:
    answer: Answer
    completions: list[Completion]
    scores_prompt: bool = False


class Starter:
    def __init__(self, engine: Engine, name: str, defaults: Sampling) -> None:
        self._engine, self._model = engine, engine.model
        self._name, self._defaults = name, defaults
        self._reasons = re.search("think|thought|reason", self._model.chat_template or "")

    def chat(self, body: ChatBody) -> Started:
        if body.top_logprobs and not body.logprobs:
            raise ValueError('"top_logprobs" needs "logprobs": true')
        if body.add_generation_prompt == body.continue_final_message:
            raise ValueError(
                '"add_generation_prompt" must be the opposite of "continue_final_message"'
            )
        variables = dict(body.chat_template_kwargs)
        if body.reasoning_effort:
            variables["reasoning_effort"] = body.reasoning_effort
        if not self._reasons:  # then such a request is met already
            variables = dict(each for each in variables.items() if each not in _NO_REASONING)
        top = (body.top_logprobs or 0) if body.logprobs else None
        completions = _all_or_none(
            self._engine.chat(
                body.messages,
                tools=body.tools or None,
                tool_choice=body.tool_choice,
                parallel_tool_calls=body.parallel_tool_calls,
                response_format=body.response_format,
                continue_final_message=body.continue_final_message,
                template_variables=variables,
                drop_oldest=body.drop_oldest,
                **options,
            )
            for options in self._choices(body, logprobs=top)
        )
        return Started(Answer(self._model, self._name, is_chat=True, n=body.n), completions)

    def complete(self, body: CompletionBody) -> Started:
        given = each_prompt(body.prompt, MAX_CHOICES // body.n)
        if body.suffix:
            prompts, echoes = [self._infill(parts, body) for parts in given], []
        else:
            read = [read_prompt(self._model, parts, self._engine.max_length) for parts in given]
            prompts = [prompt.tokens for prompt in read]
            echoes = [prompt.echo(self._model) for prompt in read if body.echo]
        scored = body.logprobs if body.echo else None
        choices = list(self._choices(body, logprobs=body.logprobs, prompt_logprobs=scored))
        completions = _all_or_none(
            self._engine.submit(tokens, **options) for tokens in prompts for options in choices
        )
        answer = Answer(self._model, self._name, is_chat=False, n=body.n, echoes=echoes)
        return Started(answer, completions, scores_prompt=scored is not None)

    def _infill(self, parts: Parts, body: CompletionBody) -> list[int]:
        """Here the markup is ours, and both texts are the user's document, so they stay text."""
        if body.echo or len(parts) != 1 or not isinstance(prefix := parts[0], str):
            raise ValueError('"suffix" needs a prompt that is text, and no "echo"')
        for text in (prefix, body.suffix):  # this refuses a huge text before it is tokenized
            self._model.prompt_tokens(text, limit=self._engine.max_length)
        return self._model.infill_prompt(prefix, body.suffix)

    def _choices(self, body: GenerationBody, **reports: Any) -> Iterator[dict[str, Any]]:
        """The engine's arguments for each of the `n` choices."""
        settings = body.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if settings.get("grammar") == "":
            del settings["grammar"]
        lookback = min(self._engine.max_length, _LONGEST_LOOKBACK)
        meaning_of_minus_one = {
            "top_k": 0,
            "top_n_sigma": 0,
            "adaptive_target": None,
            "penalty_last_n": lookback,
            "dry_last_n": lookback,
        }
        settings |= {k: v for k, v in meaning_of_minus_one.items() if settings.get(k) == -1}
        if body.logit_bias not in ({}, []):
            settings["logit_bias"] = dict(self._biases(body))
        sampling = dataclasses.replace(self._defaults, **settings, **reports)
        seed = sampling.seed if body.seed in _RANDOM_SEEDS else body.seed
        limit = body.max_tokens
        for index in range(body.n):
            own_seed = None if seed is None else (seed + index) % 2**64
            if own_seed != sampling.seed:
                sampling = dataclasses.replace(sampling, seed=own_seed)
            yield {
                "sampling": sampling,
                "max_tokens": None if limit is None or limit < 0 else limit,
                "stop": body.stop or (),
                "conversation": None if index else body.prompt_cache_key,
            }

    def _biases(self, body: GenerationBody) -> Iterator[tuple[Any, Any]]:
        """llama.cpp also takes pairs, text for its tokens, and false for "never"."""
        given: object = body.logit_bias
        if not isinstance(given, dict | list):
            raise TypeError(_BIAS_FORM)
        if len(given) > self._model.n_vocab:
            raise ValueError('"logit_bias" has more entries than the model has tokens')
        for pair in given.items() if isinstance(given, dict) else given:
            match pair:
                case [int(token), bias]:
                    tokens = [token]
                case [str(key), bias] if len(key) <= _MAX_BIASED_TEXT:
                    is_id = isinstance(given, dict) and key.removeprefix("-").isdecimal()
                    tokens = [int(key)] if is_id else self._named_tokens(key)
                case _:
                    raise ValueError(_BIAS_FORM)
            yield from ((token, -math.inf if bias is False else bias) for token in tokens)

    def _named_tokens(self, text: str) -> list[int]:
        """Whoever bans "<|im_end|>" means that token, and not "<", "|" and "im"."""
        return self._model.tokenize(text, add_special=False, parse_special=True)


def _all_or_none(starting: Iterable[Completion]) -> list[Completion]:
    with contextlib.ExitStack() as cancelling:
        completions = [cancelling.enter_context(each) for each in starting]
        cancelling.pop_all()
    return completions
