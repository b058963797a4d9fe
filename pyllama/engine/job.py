"""A request inside the engine."""

from dataclasses import dataclass
from typing import NamedTuple

from pyllama.core.context.state import State
from pyllama.core.media.chunks import chunk_around
from pyllama.core.model.adapter import AdapterSet
from pyllama.generation.generation import Generation


class SavedCache(NamedTuple):
    """A job's cache outside the context: swapped out, or read from the store."""

    state: State
    length: int
    useful: int
    """How many of its `length` tokens are the start of the job's."""


@dataclass(eq=False, slots=True)
class Job:
    generation: Generation
    tokens: list[int]
    """The generation's own list: the prompt, and then what is generated."""
    max_length: int
    submitted: float = 0.0
    key: str | None = None
    """Its conversation's name in the store."""
    ready: bool = True
    """False while it waits for the store."""
    adapters: AdapterSet | None = None
    weights: bytes = b""
    """The fingerprint of the model under its adapters. Only equal ones share a batch or a cache."""
    sampled_weights: bytes = b""
    """The fingerprint that earlier releases stored its conversation under."""
    encoding: bool = False
    """True until its pictures have their embeddings."""
    looked_up: bool = False
    saved: SavedCache | None = None
    seq: int | None = None
    """Where it runs; or, once preempted, where its tokens still are."""
    started: bool = False
    counted: bool = False  # in the statistics, on its first batch
    fed: bool = False
    """Whether it has been in a batch since it was last admitted."""
    streaming_since: float | None = None
    unscored: int = 0
    """How many of its last tokens but one must be decoded for their logits, whatever is cached."""

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from a cache. The last is decoded for its logits."""
        return chunk_around(self.tokens, len(self.tokens) - 1 - self.unscored)[0]
