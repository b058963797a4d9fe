"""What an engine is doing, and has done."""

import math
from collections import deque
from dataclasses import dataclass

_RATE_MEMORY = 5.0  # seconds of work over which the rate is averaged
_RECENT_REQUESTS = 1000


@dataclass(frozen=True)
class EngineStats:
    """What an engine holds now, and its totals since it was made."""

    queued: int
    """Requests that have not started."""
    running: int
    parked: int
    """Requests that have started, were preempted, and wait to go on."""
    cells_used: int
    """How many of `cells` are in use, including by finished requests that are still cached."""
    parked_bytes: int
    """The memory that holds the caches of parked requests, outside the context."""
    finished: int
    """Requests that have ended, including those that failed or were cancelled."""
    failed: int
    times_parked: int
    prompt_tokens: int
    cached_tokens: int
    """How many of `prompt_tokens` came from a cache, and so were not decoded."""
    cache_hits: int
    """Requests with any cached tokens."""
    generated_tokens: int
    tokens_per_second: float
    """The rate of generated tokens, over about the last five seconds in which there was work."""
    time_to_first_token: float | None
    """The median in seconds, over the last thousand requests."""
    time_to_first_token_p99: float | None
    store_hits: int
    """Stored entries that shared a prefix with the prompt, even if their cache went unused."""
    store_misses: int
    store_writes: int
    store_errors: int
    drafted_tokens: int = 0
    """Guesses that `speculate` sent to the model to be checked."""
    accepted_tokens: int = 0
    """Those of `drafted_tokens` that were right."""
    cells: int = 0
    """The tokens that the cache has room for now. It grows up to `n_ctx`."""


class Counters:
    """Written by the engine's thread, and read by any.

    Each `int` attribute becomes the field of `EngineStats` that has its name.
    """

    def __init__(self) -> None:
        self.finished = self.failed = self.cells_used = 0
        self.prompt_tokens = self.cached_tokens = self.cache_hits = self.generated_tokens = 0
        self.first_token_waits: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        # Sums of tokens and of seconds in which older steps count for less. They are one tuple, so
        # that another thread cannot read the tokens of one step with the seconds of another.
        self.recent = (0.0, 0.0)

    def record_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.cache_hits += cached > 0

    def record_step(self, tokens: int, seconds: float) -> None:
        self.generated_tokens += tokens
        fade = math.exp(-seconds / _RATE_MEMORY)
        self.recent = (self.recent[0] * fade + tokens, self.recent[1] * fade + seconds)

    def stats(self, **others: int) -> EngineStats:
        tokens, seconds = self.recent
        waits = sorted(self.first_token_waits.copy())  # a copy, since the engine may append to it
        return EngineStats(
            tokens_per_second=tokens / seconds if seconds else 0.0,
            time_to_first_token=waits[len(waits) // 2] if waits else None,
            time_to_first_token_p99=waits[len(waits) * 99 // 100] if waits else None,
            **{name: count for name, count in vars(self).items() if isinstance(count, int)},
            **others,
        )
