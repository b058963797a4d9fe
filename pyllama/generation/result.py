"""A finished completion."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from pyllama.core.logprobs import Token

FinishReason: TypeAlias = Literal["eos", "stop", "length", "context_full", "cancelled"]


@dataclass(frozen=True)
class Result:
    text: str
    """Ends before any stop string."""
    tokens: list[int]
    """All that was sampled, less an end-of-generation token."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens did not have to be decoded."""
    logprobs: list[Token] | None = None
    """One for each of `tokens`, if `Sampling(logprobs=...)` was given."""
