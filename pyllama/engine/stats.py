"""What an engine is doing, and has done."""

import math
from collections import deque
from dataclasses import dataclass

_RATE_MEMORY = 5.0  # seconds of work over which the rate is averaged
_RECENT_REQUESTS = 1000


@dataclass(frozen=True)
class EngineStats:
    queued: int
    """Requests that have not started."""
    running: int
    parked: int
    """Requests that have started, and wait to go on."""
    cells_used: int
    """Of `n_ctx`, finished conversations that are still resident included."""
    parked_bytes: int
    finished: int
    failed: int
    times_parked: int
    prompt_tokens: int
    cached_tokens: int
    """Those of `prompt_tokens` that were not decoded."""
    cache_hits: int
    """Requests with any cached tokens."""
    generated_tokens: int
    tokens_per_second: float
    """Generated, over the last seconds in which it had work."""
    time_to_first_token: float | None
    """The median in seconds, over the last thousand requests."""
    time_to_first_token_p99: float | None
    store_hits: int
    store_misses: int
    store_writes: int
    store_errors: int


class Counters:
    """Written by the engine's thread, and read by any."""

    def __init__(self) -> None:
        self.finished = self.failed = 0
        self.prompt_tokens = self.cached_tokens = self.cache_hits = self.generated_tokens = 0
        self.first_token_waits: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        self.recent = (0.0, 0.0)  # tokens and seconds, fading

    def stepped(self, tokens: int, seconds: float) -> None:
        fade = math.exp(-seconds / _RATE_MEMORY)
        self.recent = (self.recent[0] * fade + tokens, self.recent[1] * fade + seconds)

    def rate(self) -> float:
        tokens, seconds = self.recent
        return tokens / seconds if seconds else 0.0

    def first_token_wait(self, quantile: float) -> float | None:
        waits = sorted(self.first_token_waits.copy())
        return waits[int(quantile * len(waits))] if waits else None
