"""The context of a session or an engine, whose cache grows unless the caller gave it a size.

Its user asks for cells before it fills them. With 1,024 cells, `reserve(1000)` does nothing, and
`reserve(2000)` makes a cache of 3,072, which leaves room for an answer. All that was cached stays
so (see `context/resize.cpp`). A `Context` does not grow, since its raw pointer would change.
"""

import time
from collections.abc import Mapping
from typing import Any

from pyllama._support.block import holding
from pyllama._support.checks import instance
from pyllama._support.logs import logger
from pyllama.core import params as parameters
from pyllama.core.context.capacity import (
    NEEDED_SHARE,
    WANTED_SHARE,
    Capacity,
    Limits,
    default_limits,
    past_memory,
)
from pyllama.core.context.context import Context
from pyllama.core.context.footprint import allocating
from pyllama.core.context.native import NativeContext
from pyllama.core.context.settings import cache_parts, context_size
from pyllama.core.context.trained_length import trained_length
from pyllama.core.model.model import Model, native_model
from pyllama.errors import ContextFullError, NativeError
from pyllama.ownership import borrows
from pyllama.raw import lib

_GROWTH = 1.5  # times the cells that are asked for, so that a long answer is copied seldom
# The seconds for which `try_reserve` gives up at once on about the size that it could not get. An
# engine may ask at every step, and looking at the free memory takes a moment, while an allocation
# that fails takes as long as growing does.
_PAUSE_AFTER_REFUSAL, _PAUSE_AFTER_FAILURE = 1.0, 300.0
_ALLOCATION_ERRORS = (NativeError, MemoryError)
_SIZING_PARAMS = ("n_seq_max", "kv_unified", "n_ubatch", *parameters.CacheParams.__annotations__)

_log = logger.getChild("context")


class GrowingContext(Context):
    """`capacity` has its sizes. `n_ctx` and `max_length` are those that it was made with."""

    _WATCHABLE = False

    def __init__(
        self, model: Model, n_ctx: int | None, max_running: int, params: Mapping[str, Any]
    ) -> None:
        base = native_model(instance("model", model, Model))
        sizing = {name: params[name] for name in _SIZING_PARAMS if params.get(name) is not None}
        parameters.checked("Context", sizing, parameters.CONTEXT)
        if n_ctx is None:
            limits = default_limits(base, sizing, max_running)
            parts = cache_parts(sizing)
            first = min(context_size(limits.first_cells, 0) * parts, parameters.MAX_CONTEXT)
            super().__init__(model, first, **params)
            limits = limits._replace(first_cells=min(first // parts, limits.max_cells))
        else:
            super().__init__(model, n_ctx, **params)
            # The context's size is rounded up, which must not take it past the caller's.
            cells = min(n_ctx or self.n_ctx, self.n_ctx)
            length = min(n_ctx or base.n_ctx_train or cells, self.max_length)
            limits = Limits(cells, cells, length)
        self.capacity = Capacity(base, self._values, limits, trained_length(base, sizing))
        self._next_try, self._refused_cells = 0.0, 0

    @property
    def cells(self) -> int:
        return self.capacity.cells

    def reserve(self, cells: int) -> None:
        """Make room for this many cells, or else raise `ContextFullError` and lose no token."""
        if cells <= self.cells:
            return
        try:
            try:
                room = self._grow(cells, _GROWTH, needed=True)
            except _ALLOCATION_ERRORS:  # it seemed to fit, so one with nothing to spare may do
                room = self._grow(cells, 1, needed=True)
        except _ALLOCATION_ERRORS as error:
            problem = f"the cache could not grow to hold {cells} tokens ({error})"
            raise ContextFullError(problem, ["use fewer", "free some memory"]) from None
        if room < cells:
            problem = f"{cells} tokens do not fit in {room}"
            raise past_memory(ContextFullError(problem, ["use fewer"]))

    def try_reserve(self, cells: int) -> bool:
        """Make room for this many cells if memory is plentiful. Return whether there is room."""
        is_paused = cells * _GROWTH >= self._refused_cells and time.monotonic() < self._next_try
        if self.cells < cells <= self.capacity.max_cells and not is_paused:
            try:
                if self._grow(cells, _GROWTH, needed=False) < cells:
                    self._pause(cells, _PAUSE_AFTER_REFUSAL)
            except _ALLOCATION_ERRORS as error:
                self._pause(cells, _PAUSE_AFTER_FAILURE)
                _log.warning("the cache could not grow to hold %d tokens: %s", cells, error)
        return cells <= self.cells

    def _pause(self, cells: int, seconds: float) -> None:
        self._next_try, self._refused_cells = time.monotonic() + seconds, cells

    @borrows
    def _grow(self, native: NativeContext, cells: int, growth: float, needed: bool) -> int:
        """Grow if that makes room for `cells`. Return the size that the memory allows."""
        capacity = self.capacity
        with holding(allocating.get()):
            size = capacity.fitting(int(cells * growth), NEEDED_SHARE if needed else WANTED_SHARE)
            if size < cells:
                return size
            old, new = capacity.footprint(capacity.cells), capacity.footprint(size)
            # The cells pass through the host's memory. With no room there, they are decoded again.
            copy = lib.llama_state_get_size(native.raw) if native.raw else 0
            keep_cache = new.fits_in_place_of(old, 1, beside=copy)
            if not keep_cache and not needed:
                return capacity.cells
            try:
                lib.pyllama_context_resize(native.pointer, new.n_ctx, keep_cache, new.host_compute)
            finally:
                capacity.cells = min(native.pointer.n_cells, capacity.max_cells)
        _log.info("the cache has grown to %d tokens", size)
        return size
