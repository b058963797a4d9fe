"""How many prompt tokens one step may prefill.

Every stream waits while a step prefills, so small chunks keep streams flowing. But large chunks
take less time for each token. The pacer times the steps, and looks for the largest chunk that
keeps a step within `STEP_SECONDS`:

    >>> pacer = Pacer(largest=512)
    >>> pacer.budget(streams=1, jobs=2, backlog=0)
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
"""

import math

STEP_SECONDS = 0.3
SMALLEST_CHUNK, FIRST_CHUNK = 16, 64
# When many prompts are waiting, everyone gains from fewer and longer steps. A step gets one chunk
# for each `BACKLOG_CHUNKS` chunks that are waiting, up to `MAX_CHUNKS`.
BACKLOG_CHUNKS, MAX_CHUNKS = 4, 4
# Each step has a fixed cost, which with BLAS can be most of its time. A small chunk then does not
# make a short step. So a chunk is doubled, however long the step gets, for as long as doubling
# cuts the time per token to this share or less.
WORTH_DOUBLING = 0.8
FORGET_AFTER = 100  # measurements, so that one unlucky step does not rule a size out for ever


class Pacer:
    """Doubles or halves `chunk`, going by how long the steps with a full chunk took."""

    def __init__(self, largest: int) -> None:
        self.chunk = min(FIRST_CHUNK, largest)
        self._largest = largest
        self._seconds_per_token: dict[int, float] = {}  # by the size of the chunk
        self._measurements = 0

    def budget(self, streams: int, jobs: int, backlog: int) -> int:
        """The next step's prefill budget. `jobs` counts all that are running or waiting."""
        if not streams:  # no one is held up, so prompts that came together are prefilled together
            return min(self.chunk * max(jobs, MAX_CHUNKS), 2 * self._largest)
        chunks = math.ceil(backlog / (BACKLOG_CHUNKS * self.chunk))
        return min(self.chunk * min(max(chunks, 1), MAX_CHUNKS), self._largest)

    def record(self, streams: int, prompt_tokens: int, seconds: float) -> None:
        """Note how long a step took, and adjust `chunk`."""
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
        if self._measurements % FORGET_AFTER == 0:
            costs.clear()
        cost = costs[chunk] = seconds / (streams + prompt_tokens)
        smaller = max(chunk // 2, min(SMALLEST_CHUNK, chunk))
        larger = min(chunk * 2, self._largest)
        last_doubling_paid = cost < WORTH_DOUBLING * costs.get(smaller, 0)
        if larger in costs:
            next_doubling_pays = costs[larger] < WORTH_DOUBLING * cost
        else:  # not measured yet: try it if the chunk is still small, or the last doubling paid
            next_doubling_pays = chunk <= FIRST_CHUNK or last_doubling_paid
        if 2 * seconds <= STEP_SECONDS or next_doubling_pays:
            self.chunk = larger
        elif seconds > STEP_SECONDS and not last_doubling_paid:
            self.chunk = smaller
