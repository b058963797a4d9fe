"""How many prompt tokens go into a step: few so that streams flow, yet enough to be efficient."""

STEP_SECONDS = 0.3
# With a backlog, everyone gains more from fewer and longer steps: one chunk more for each so many.
BACKLOG_CHUNKS, LONGEST_STRETCH = 4, 4
SMALLEST, FIRST = 16, 64
# A step has a fixed cost, which with BLAS can be most of it. Then a short step is not to be had,
# and a chunk is doubled for as long as that cuts the time for each token to this share.
WORTH_DOUBLING = 0.8
FORGET_AFTER = 100  # measurements, so that one unlucky step does not settle the matter


class Pacer:
    """Climbs between powers of two, going by how long full chunks took."""

    def __init__(self, largest: int) -> None:
        self.chunk = min(FIRST, largest)
        self._largest = largest
        self._per_token: dict[int, float] = {}
        self._measurements = 0

    def budget(self, streams: int, prompts: int, backlog: int) -> int:
        """With no stream to hold up, prompts that arrived together are decoded together."""
        if not streams:
            return min(self.chunk * max(prompts, LONGEST_STRETCH), 2 * self._largest)
        stretch = min(max(-(-backlog // (BACKLOG_CHUNKS * self.chunk)), 1), LONGEST_STRETCH)
        return min(self.chunk * stretch, self._largest)

    def measured(self, streams: int, prompt_tokens: int, seconds: float) -> None:
        chunk, costs = self.chunk, self._per_token
        if prompt_tokens <= chunk // 2:
            return
        if prompt_tokens > chunk:  # a stretched step says only how long a chunk would take
            if 2 * seconds * chunk / prompt_tokens <= STEP_SECONDS:
                self.chunk = min(chunk * 2, self._largest)
            return
        self._measurements += 1
        if self._measurements % FORGET_AFTER == 0:
            costs.clear()
        cost = costs[chunk] = seconds / (streams + prompt_tokens)
        smaller, larger = max(chunk // 2, min(SMALLEST, chunk)), min(chunk * 2, self._largest)
        # A size that has not been tried is taken to be worth trying.
        gained = chunk <= FIRST or cost < WORTH_DOUBLING * costs.get(smaller, 0)
        would_gain = costs[larger] < WORTH_DOUBLING * cost if larger in costs else gained
        if 2 * seconds <= STEP_SECONDS or would_gain:
            self.chunk = larger
        elif seconds > STEP_SECONDS and cost >= WORTH_DOUBLING * costs.get(smaller, 0):
            self.chunk = smaller
