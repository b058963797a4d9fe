"""How many tokens a session's or an engine's cache holds, and how many it could come to hold.

A caller's `n_ctx` fixes the size. Otherwise the cache starts small, and may grow until each running
sequence has the trained length. For an engine that runs 64 sequences of SmolLM2-1.7B:

    cells       1,024      what is allocated, at first
    max_length  8,192      the most tokens of one sequence
    max_cells   524,288    the most that `cells` can become

Memory usually sets a lower limit, which changes as other programs come and go. `fitting` finds it.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyllama._support.block import holding
from pyllama.core import params as parameters
from pyllama.core.context.footprint import CACHE_PADDING, Footprint, allocating, cell_size
from pyllama.core.context.settings import (
    DEFAULT_CONTEXT,
    cache_parts,
    context_size,
    long_rope_threshold,
)
from pyllama.core.context.trained_length import trained_length
from pyllama.core.model.native import NativeModel
from pyllama.errors import ContextFullError

FIRST_CELLS = 1024
# Where cells are small, a cache starts with up to DEFAULT_CONTEXT of them, within this many bytes.
# glibc serves less than 32 MB from recycled memory, where generating is up to a tenth slower.
FIRST_BYTES = 64 << 20
# The share of the available memory that a cache may take: for one sequence, which has no other way
# to go on, and for what only saves time, such as running more sequences at once.
NEEDED_SHARE, WANTED_SHARE = 0.9, 0.5


class Limits(NamedTuple):
    first_cells: int
    max_cells: int
    max_length: int


def default_limits(model: NativeModel, params: Mapping[str, Any], max_running: int) -> Limits:
    """The sizes for a caller who gave no `n_ctx`."""
    length = trained_length(model, params) or model.n_ctx_train or DEFAULT_CONTEXT
    length = min(length, parameters.MAX_CONTEXT)
    if model.has_encoder:  # its input is one micro-batch, which would have to grow too
        length = min(length, DEFAULT_CONTEXT)
        return Limits(length, length, length)
    cheap = min(FIRST_BYTES // max(cell_size(model), 1), DEFAULT_CONTEXT)
    # llama.cpp cuts the micro-batch down to the cache's size, and it must not change later.
    for_pictures = model.projector.micro_batch if model.projector else 0
    first = max(FIRST_CELLS, cheap, params.get("n_ubatch", for_pictures))
    most = min(max_running * length, parameters.MAX_CONTEXT)
    # Growing past this size would change every answer, so the cache stays on one side of it.
    if threshold := long_rope_threshold(model):
        if length > threshold:
            first = max(first, threshold + 1)
        else:
            most = max(min(most, threshold // CACHE_PADDING * CACHE_PADDING), length)
    return Limits(min(first, most), most, length)


class Capacity:
    """Any thread that holds the model open may use it. Only the context's owner sets `cells`."""

    def __init__(
        self, model: NativeModel, values: dict[str, Any], limits: Limits, trained: int | None
    ) -> None:
        self.cells, self.max_cells, self.max_length = limits
        self.trained_length, self._first_cells = trained, limits.first_cells
        self.max_length_was_given = False
        self._model, self._values = model, values
        self._footprints: dict[int, Footprint] = {}  # kept, because measuring one is slow

    def fitting(self, cells: int, share: float = NEEDED_SHARE) -> int:
        """A size that holds `cells`, or else the largest that the limits and the memory allow."""
        if min(cells, self.max_cells) <= self.cells:
            return self.cells
        wanted = self._size_for(cells)
        if self._fits(wanted, share):
            return wanted
        # While a cache is being replaced, the free memory does not tell what there is room for.
        with holding(allocating.get()):
            sizes = [self.cells]
            while sizes[-1] < wanted:
                sizes.append(self._size_for(sizes[-1] + 1))
            too_large = bisect_left(sizes, True, 1, key=lambda size: not self._fits(size, share))
            return sizes[too_large - 1]

    def footprint(self, cells: int) -> Footprint:
        if cells not in self._footprints:
            n_ctx = context_size(cells, 0) * cache_parts(self._values) if cells else 0
            self._footprints[cells] = Footprint(self._model, self._values | {"n_ctx": n_ctx})
        return self._footprints[cells]

    def explain(self, error: ContextFullError) -> ContextFullError:
        """For tokens past `max_length`. If the model sets that, a larger `n_ctx` would not help."""
        if self.max_length != self.trained_length:
            if self.max_length_was_given:
                return _not_for_n_ctx(error, "the engine's max_length", "raise that")
            return error
        reason = "the length that the model was trained on"
        return _not_for_n_ctx(error, reason, "use a model with a longer context")

    def _size_for(self, cells: int) -> int:
        """There are eight sizes to each doubling, so that few of them ever have to be measured."""
        step = max((1 << cells.bit_length()) // 16, CACHE_PADDING)
        return min(max(-(-cells // step) * step, self._first_cells), self.max_cells)

    def _fits(self, cells: int, share: float) -> bool:
        return self.footprint(cells).fits_in_place_of(self.footprint(self.cells), share)


def past_memory(error: ContextFullError) -> ContextFullError:
    """The same error for a limit that the available memory sets."""
    return _not_for_n_ctx(error, "all that there is memory for", "free some memory")


def _not_for_n_ctx(error: ContextFullError, reason: str, remedy: str) -> ContextFullError:
    arguments = [name for name in error.arguments if name != "n_ctx"]
    return ContextFullError(
        f"{error.problem}, which is {reason}", [*error.remedies, remedy], arguments
    )
