"""How many prompt tokens one step may prefill.

Every stream waits while a step prefills, so small chunks keep streams flowing. But large chunks
take less time for each token. The pacer times the steps, and looks for the largest chunk that
keeps a step within `STEP_SECONDS`:

    >>> pacer = Pacer(largest=512)
    >>> pacer.budget(streams=1, backlog=0).prefill
    64
    >>> pacer.record(streams=1, prompt_tokens=64, seconds=0.1)  # twice that would be short enough
    >>> pacer.chunk
    128
    >>> pacer.record(streams=1, prompt_tokens=128, seconds=0.2)  # about right
    >>> pacer.chunk
    128
    >>> pacer.record(streams=1, prompt_tokens=128, seconds=0.4)  # too long
    >>> pacer.chunk
    64

A step may have several chunks when no stream is running, or many prompts are waiting. But a request
that arrives during a step waits for its end, so the step is still held to `LONGEST_STEP_SECONDS`.
"""

import math
from typing import NamedTuple

STEP_SECONDS, LONGEST_STEP_SECONDS = 0.3, 1.2
URGENT_SECONDS = 1.5  # the most that other jobs' tokens should delay an urgent job's first
# The CPU attends to a prompt in tiles of this many tokens, and to a part of a tile far more slowly.
TILE = 64
SMALLEST_CHUNK = 16
# When many prompts are waiting, everyone gains from fewer and longer steps. A step gets one chunk
# for each `BACKLOG_CHUNKS` chunks that are waiting.
BACKLOG_CHUNKS = 4
# Each step has a fixed cost, which with BLAS can be most of its time. A small chunk then does not
# make a short step. So a chunk is doubled, however long the step gets, for as long as doubling
# cuts the time per token to this share or less.
WORTH_DOUBLING = 0.8
FORGET_AFTER = 100  # measurements, so that one unlucky step does not rule a size out for ever
# Operations a second, of a good CPU core and of a GPU, to guess a model's speed by.
_CORE_FLOPS, _GPU_FLOPS = 1e11, 5e13


def likely_speed(n_params: int, n_threads: int, on_gpu: bool) -> float:
    """The tokens that a model should prefill in a second. Each takes two operations a weight."""
    return (_GPU_FLOPS if on_gpu else _CORE_FLOPS * n_threads) / (2 * n_params)


class Budget(NamedTuple):
    """The tokens that the next step may have."""

    prefill: int
    beside_urgent: float = math.inf
    """The most of other jobs, prompts and streams alike, in a step that has an urgent job."""


class Pacer:
    """Doubles or halves `chunk`, going by how long the steps with a full chunk took."""

    def __init__(self, largest: int, likely_speed: float = math.inf) -> None:
        self.prefill_speed = likely_speed
        """In tokens a second: the latest that was measured, or else the caller's guess."""
        self.chunk = min(TILE, largest)
        self._largest = largest
        self._seconds_per_token: dict[int, float] = {}  # by the size of the chunk
        self._measurements = 0
        self._timed_chunk = self.chunk  # it differs while a new size has yet to be measured
        self._tokens_per_second = TILE / LONGEST_STEP_SECONDS  # until a step has shown the speed
        self._latest_seconds = 0.0

    def budget(self, streams: int, backlog: int) -> Budget:
        chunk, speed = self.chunk, self._tokens_per_second
        if streams:
            chunks = math.ceil(backlog / (BACKLOG_CHUNKS * chunk))
            wanted = min(chunk * max(chunks, 1), self._largest)
        else:  # no stream is held up, so prompts that came together are prefilled together
            wanted = 2 * self._largest
        longest = max(round(speed * LONGEST_STEP_SECONDS), TILE)
        if chunk != self._timed_chunk and longest <= 2 * max(chunk, TILE):
            # Steps may be this slow only because of their fixed cost. To find that out, each new
            # size of chunk gets a step of its own.
            wanted = chunk
        prefill = min(wanted, max(longest - streams, chunk))
        return Budget(prefill, speed * (URGENT_SECONDS - self._latest_seconds))

    def record_speed(self, tokens: int, seconds: float) -> None:
        """Note how long a whole step took, whatever kinds of tokens it had."""
        self._latest_seconds = min(seconds, URGENT_SECONDS)
        if tokens >= SMALLEST_CHUNK and seconds > 0:  # a smaller step is mostly fixed cost
            self._tokens_per_second = self.prefill_speed = tokens / seconds

    def record(self, streams: int, prompt_tokens: int, seconds: float) -> None:
        """Note how long a batch took, and adjust `chunk`."""
        chunk, costs = self.chunk, self._seconds_per_token
        if prompt_tokens <= chunk // 2:  # too few to tell how long a full chunk takes
            return
        if prompt_tokens > chunk:
            # The step had several chunks. That tells whether two would be short enough, but it is
            # not a measurement of this size.
            if 2 * seconds * chunk / prompt_tokens <= STEP_SECONDS:
                self.chunk = min(chunk * 2, self._largest)
            return
        self._measurements += 1
        self._timed_chunk = chunk
        if self._measurements % FORGET_AFTER == 0:
            costs.clear()
        cost = costs[chunk] = seconds / (streams + prompt_tokens)
        smaller = max(chunk // 2, min(SMALLEST_CHUNK, chunk))
        larger = min(chunk * 2, self._largest)
        last_doubling_paid = cost < WORTH_DOUBLING * costs.get(smaller, 0)
        if larger in costs:
            next_doubling_pays = costs[larger] < WORTH_DOUBLING * cost
        else:  # not measured yet: try it if the chunk is still small, or the last doubling paid
            next_doubling_pays = chunk < TILE or last_doubling_paid
        if 2 * seconds <= STEP_SECONDS or next_doubling_pays:
            self.chunk = larger
        elif seconds > STEP_SECONDS and not last_doubling_paid:
            self.chunk = smaller
