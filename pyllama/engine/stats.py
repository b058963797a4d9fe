"""What an engine is doing, and has done."""

import bisect
import math
from collections import deque
from dataclasses import dataclass

_RATE_MEMORY = 5.0  # seconds of work over which the rate is averaged
_RECENT_REQUESTS = 1000
BUCKET_SECONDS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100, 300)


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
    """The memory that holds caches outside the context: of parked and of finished requests."""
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
    """Lookups in the store that found more of a prompt than the engine had."""
    store_misses: int
    store_writes: int
    store_errors: int
    drafted_tokens: int = 0
    """Guesses that were sent to the model to be checked, a grammar's forced tokens included."""
    accepted_tokens: int = 0
    """Those of `drafted_tokens` that were right."""
    cells: int = 0
    """The tokens that the cache has room for now. It grows up to `n_ctx`."""
    prompt_tokens_per_second: float = 0.0
    """The rate of decoded prompt tokens, over about the last five seconds of steps that had any."""


class Histogram:
    """`counts[N]` is how many durations fell in the bucket that ends at `BUCKET_SECONDS[N]`.

    The last count is of those past all the buckets.
    """

    def __init__(self) -> None:
        self.counts, self.seconds = [0] * (len(BUCKET_SECONDS) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Note `count` equal durations that took `seconds` together."""
        self.counts[bisect.bisect_left(BUCKET_SECONDS, seconds / count)] += count
        self.seconds += seconds


class _Rate:
    def __init__(self) -> None:
        # Sums of tokens and of seconds in which older steps count for less. They are one tuple, so
        # that another thread cannot read the tokens of one step with the seconds of another.
        self._sums = (0.0, 0.0)

    def add(self, tokens: int, seconds: float) -> None:
        fade = math.exp(-seconds / _RATE_MEMORY)
        self._sums = (self._sums[0] * fade + tokens, self._sums[1] * fade + seconds)

    def per_second(self) -> float:
        tokens, seconds = self._sums
        return tokens / seconds if seconds else 0.0


class Counters:
    """Written by the engine's thread, and read by any.

    Each `int` attribute becomes the field of `EngineStats` that has its name.
    """

    def __init__(self) -> None:
        self.finished = self.failed = self.cells_used = 0
        self.prompt_tokens = self.cached_tokens = self.cache_hits = self.generated_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.first_tokens, self.token_gaps = Histogram(), Histogram()
        self._recent_first_tokens: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        self._generating, self._prefilling = _Rate(), _Rate()

    def record_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.cache_hits += cached > 0

    def record_first_token(self, seconds: float) -> None:
        self.first_tokens.add(seconds)
        self._recent_first_tokens.append(seconds)

    def record_step(self, generated: int, prefilled: int, seconds: float) -> None:
        self.generated_tokens += generated
        self._generating.add(generated, seconds)
        if prefilled:
            self._prefilling.add(prefilled, seconds)

    def stats(self, **others: int) -> EngineStats:
        waits = sorted(self._recent_first_tokens.copy())  # the engine may append to the original
        return EngineStats(
            tokens_per_second=self._generating.per_second(),
            prompt_tokens_per_second=self._prefilling.per_second(),
            time_to_first_token=waits[len(waits) // 2] if waits else None,
            time_to_first_token_p99=waits[len(waits) * 99 // 100] if waits else None,
            **{name: count for name, count in vars(self).items() if isinstance(count, int)},
            **others,
        )
