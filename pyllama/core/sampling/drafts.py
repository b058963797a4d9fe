"""Having the native step choose a sampler's drafts, and giving it guesses to choose from."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from pyllama.core.sampling.native import NativeSampler
from pyllama.core.sampling.sampler import Sampler
from pyllama.ownership import borrows
from pyllama.raw import ffi, lib

MAX_DRAFT: int = lib.PYLLAMA_MAX_DRAFT_BATCH - 1
MAX_DRAFTING_STREAMS: int = lib.PYLLAMA_MAX_DRAFTING_STREAMS


class Drafts(Enum):
    """Where guesses come from, beside the tokens that a grammar or a schema forces."""

    ONLY_FORCED = lib.PYLLAMA_FORCED_DRAFTS
    LOOKUP = lib.PYLLAMA_LOOKUP_DRAFTS
    OFFERED = lib.PYLLAMA_OFFERED_DRAFTS


class Guess(NamedTuple):
    token: int
    chance: float
    """That it is right, if all the guesses before it are."""


@borrows
def enable_drafts(_: Sampler, native: NativeSampler, drafts: Drafts) -> None:
    native.pointer.drafts = drafts.value


@borrows
def forced_tokens(_: Sampler, native: NativeSampler, room: int) -> list[int]:
    """Up to `room` next tokens that the grammar or schema all but dictates."""
    tokens = ffi.new("llama_token[]", room)
    return list(ffi.unpack(tokens, lib.pyllama_sampler_forced(native.pointer, tokens, room)))


@borrows
def offer(_: Sampler, native: NativeSampler, guesses: Sequence[Guess]) -> None:
    """Replace the guesses at the next tokens. Steps send as many of them as should pay."""
    lib.pyllama_query_offer(native.pointer, _array(guesses), len(guesses))


@borrows
def gains(
    _: Sampler, native: NativeSampler, guesses: Sequence[Guess], streams: int, length: int
) -> list[float]:
    """The plain steps that a draft of each size, from 0, should save if these were offered.

    The draft would follow `length` tokens, in a batch that has this many streams.
    """
    by_size = ffi.new("double[]", len(guesses) + 1)
    lib.pyllama_query_gains(native.pointer, _array(guesses), len(guesses), streams, length, by_size)
    return list(by_size)


def _array(guesses: Sequence[Guess]) -> Any:
    return ffi.new("struct pyllama_guess[]", list(guesses))
