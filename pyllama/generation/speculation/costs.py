"""What a step costs with and without a draft, and which draft is therefore worth sending."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from statistics import median_low

# With the token before it, a draft fills the CPU's tiles of four rows: seven rows take longer than
# eight. A GPU does not mind, and few sizes are quick to measure.
SIZES = (1, 3, 7, 11, 15)
# The steps that each adds on a CPU. They are scaled as soon as one size has been measured.
_USUAL = {size: 0.85 * size**0.6 for size in SIZES}
_FORGET_AFTER = 500  # steps, so that one slow moment cannot rule a size out for ever


class Recent:
    """A measured value that a single outlier does not move."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=5)

    def add(self, sample: float) -> None:
        self._samples.append(sample)

    def get(self, default: float = 0.0) -> float:
        return median_low(self._samples) if self._samples else default


class StepCosts:
    """For one number of streams. The unit is one stream's share of a step without drafts."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=5)
        self._extra: dict[int, Recent] = {}
        self._steps = 0

    @property
    def plain_seconds(self) -> float:
        """0 until it is known. The least, since a slow step would make every draft look cheap."""
        return min(self._plain) if len(self._plain) > 1 else 0.0

    def measured(self, sizes: Sequence[int], seconds: float) -> None:
        """A step took this long, with a draft of each size."""
        self._steps += 1
        if self._steps % _FORGET_AFTER == 0:
            self._extra.clear()
        if not any(sizes):
            self._plain.append(seconds / len(sizes))
        elif plain := self.plain_seconds:
            each = max(seconds / plain - len(sizes), 0) / sum(sizes)
            for size in set(sizes) - {0}:
                self._extra.setdefault(size, Recent()).add(each * size)

    def extras(self) -> dict[int, float]:
        """What each size adds to a step. One not yet measured is thought cheap, so it is tried."""
        known = {size: extra.get() for size, extra in self._extra.items()}
        scale = min((extra / _USUAL[size] for size, extra in known.items()), default=1)
        return {size: known.get(size, scale * _USUAL[size]) for size in SIZES}


def gains(chances: Sequence[float], extras: dict[int, float]) -> dict[int, float]:
    """The steps that each size should save, given each token's chance if those before are right."""
    accepted = list(accumulate(accumulate(chances, mul)))
    fitting = (size for size in SIZES if size <= len(chances))
    return {0: 0.0} | {size: accepted[size - 1] - extras[size] for size in fitting}
