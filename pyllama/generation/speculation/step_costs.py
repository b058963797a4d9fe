"""What a step costs with and without a draft, and so which size of draft is worth sending.

Costs and gains are counted in *plain steps*: the time that the main model takes to generate one
token of one stream with no draft. Each accepted token of a draft saves one plain step.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from statistics import median_low

# A draft is decoded together with the token before it, so from 3 on these sizes make batches of 4,
# 8, 12 and 16 rows. The CPU works in tiles of four rows, and takes longer for seven than for eight.
# A GPU does not mind, and with few sizes each is soon measured.
SIZES = (1, 3, 7, 11, 15)
# The plain steps that a draft of each size typically adds to a step on a CPU.
_TYPICAL_COSTS = {size: 0.85 * size**0.6 for size in SIZES}
_FORGET_AFTER = 500  # steps, so that one slow moment cannot rule a size out for ever


class RecentMedian:
    """The median of the last five samples, which a single outlier does not move."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=5)

    def add(self, sample: float) -> None:
        self._samples.append(sample)

    def get(self, default: float = 0.0) -> float:
        return median_low(self._samples) if self._samples else default


class StepCosts:
    """The measured costs of steps that have a certain number of streams in them."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=5)
        self._by_size: dict[int, RecentMedian] = {}
        self._steps = 0

    @property
    def plain_seconds(self) -> float:
        """The length of a plain step, or 0 until two have been measured.

        It is the fastest of the recent ones, since a slow one would make every draft look cheap.
        """
        return min(self._plain) if len(self._plain) > 1 else 0.0

    def record(self, sizes: Sequence[int], seconds: float) -> None:
        """Note how long a step took. `sizes` has the size of each stream's draft, 0 for none."""
        self._steps += 1
        if self._steps % _FORGET_AFTER == 0:
            self._by_size.clear()
        if not any(sizes):
            self._plain.append(seconds / len(sizes))
        elif plain := self.plain_seconds:
            per_drafted_token = max(seconds / plain - len(sizes), 0) / sum(sizes)
            for size in set(sizes) - {0}:
                self._by_size.setdefault(size, RecentMedian()).add(per_drafted_token * size)

    def draft_costs(self) -> dict[int, float]:
        """The plain steps that a draft of each size adds to a step.

        A size that has not been measured gets its typical cost, scaled by the best ratio of
        measured to typical cost. That errs on the cheap side, so the size gets tried.
        """
        known = {size: cost.get() for size, cost in self._by_size.items()}
        scale = min((cost / _TYPICAL_COSTS[size] for size, cost in known.items()), default=1)
        return {size: known.get(size, scale * _TYPICAL_COSTS[size]) for size in SIZES}


def gains(chances: Sequence[float], draft_costs: dict[int, float]) -> dict[int, float]:
    """The plain steps that a draft of each size is expected to save, less what it costs.

    `chances[i]` is the chance that guess `i` is accepted, given that all before it were.
    """
    expected_accepted = list(accumulate(accumulate(chances, mul)))
    sizes = (size for size in SIZES if size <= len(chances))
    return {0: 0.0} | {size: expected_accepted[size - 1] - draft_costs[size] for size in sizes}
