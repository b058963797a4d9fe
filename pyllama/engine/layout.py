"""How an engine's cache is laid out. The scheduler's policy knows nothing of this.

The cache is always unified, because only there can sequences share the cells of a prefix and one
budget of tokens.
"""

from typing import NamedTuple

from pyllama._support.checks import integer
from pyllama.core.context.settings import context_size
from pyllama.core.model.model import Model
from pyllama.core.params import AGENT_CONTEXT, FEWEST_DEFAULT_SEQUENCES, MAX_SEQUENCES

DEFAULT_SEQUENCES = 64


class Layout(NamedTuple):
    max_running: int
    sequences: int
    """The context's sequences. The last is kept empty, for `SharedCache` to move pages through.

    The others beyond `max_running` hold finished and preempted jobs.
    """
    swa_full: bool
    """Whether sliding-window layers get all of `n_ctx`, and not just a window for each sequence."""


def choose_layout(model: Model, n_ctx: int | None, max_sequences: int | None) -> Layout:
    """Choose twice as many sequences as may run, if the model can afford them.

    In most models a sequence takes no memory but that of its tokens. A recurrent model reserves a
    state for each sequence, and a sliding-window model a window, so these get fewer.
    """
    cells = context_size(0 if n_ctx is None else n_ctx, model.n_ctx_train)
    if n_ctx is None:  # a cache that grows is laid out for what a GPU's layers leave room for
        cells = min(cells, AGENT_CONTEXT)
    window = model.sliding_window
    affordable = MAX_SEQUENCES
    if model.is_recurrent:
        affordable = FEWEST_DEFAULT_SEQUENCES
    elif window and window * FEWEST_DEFAULT_SEQUENCES < cells:
        # Together the windows should take no more than a quarter of the cells.
        affordable = max(cells // (4 * window), FEWEST_DEFAULT_SEQUENCES)
    if max_sequences is None:
        max_sequences = min(affordable, DEFAULT_SEQUENCES)
    max_running = integer("max_sequences", max_sequences, 1, MAX_SEQUENCES)
    max_running = min(max_running, MAX_SEQUENCES - 1)
    sequences = max(min(2 * max_running, affordable, MAX_SEQUENCES), max_running + 1, 3)
    small_windows = window > 0 and (n_ctx is None or window * sequences < cells)
    return Layout(max_running, sequences, swa_full=not small_windows)
