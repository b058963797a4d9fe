"""The sequences that a context holds."""

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from pyllama._checks import INT32_MAX, flag, instance, integer
from pyllama.core.state import State
from pyllama.errors import NativeError, StateError
from pyllama.ownership import Part, borrows
from pyllama.raw import ffi, lib

if TYPE_CHECKING:
    from pyllama.core.context import Context


def _span(start: int, stop: int | None) -> tuple[int, int]:
    start = integer("start", start)
    return start, INT32_MAX if stop is None else integer("stop", stop, start)


def _tokens(native: Any, seq: int) -> Any:
    first = lib.pyllama_memory_tokens(native, integer("seq", seq))
    return ffi.buffer(first, 4 * lib.pyllama_memory_length(native, seq))


class Memory(Part):
    """`ctx.memory`. Unless a method says otherwise, a sequence answers as its tokens would afresh.

    Where the model's cache cannot follow an edit, the next decode replays the tokens. An edit
    discards the last batch's logits.
    """

    _holder: "Context"

    @borrows
    def _begin_loan(self, native: Any) -> object:
        return lib.llama_get_memory(native.raw)

    def _end_loan(self) -> None:
        self._holder._end_loan()

    @borrows
    def length(self, native: Any, seq: int = 0) -> int:
        """The position at which the sequence continues."""
        try:
            return lib.pyllama_memory_length(native, seq)
        except (TypeError, OverflowError):  # checked only now, as loops call this for every token
            integer("seq", seq)
            raise

    @borrows
    def cached(self, native: Any, seq: int = 0) -> int:
        """How many of its tokens the next decode will not have to replay."""
        return lib.pyllama_memory_cached(native, integer("seq", seq))

    @borrows
    def tokens(self, native: Any, seq: int = 0) -> list[int]:
        return np.frombuffer(_tokens(native, seq), np.int32).tolist()  # type: ignore[no-any-return]

    @borrows
    def size(self, native: Any, seq: int = 0) -> int:
        """The bytes of cache that the sequence takes."""
        cached = lib.pyllama_memory_cached(native, integer("seq", seq))
        return lib.llama_state_seq_get_size(native.raw, seq) if cached else 0

    @borrows
    def can_truncate(self, native: Any, seq: int, length: int) -> bool:
        """Whether the first `length` tokens stay cached if the rest is removed."""
        seq, length = integer("seq", seq), integer("length", length)
        return lib.pyllama_memory_can_truncate(native, seq, length)

    @borrows
    def remove(
        self,
        native: Any,
        seq: int,
        start: int = 0,
        stop: int | None = None,
        *,
        approximate: bool = False,
    ) -> None:
        """Remove the tokens from `start` up to `stop`. Later ones move down to close the gap.

        They are then decoded again, unless `approximate` is set: that keeps their cache where the
        model allows, and with it their memory of what was removed.
        """
        keep_cache = flag("approximate", approximate)
        lib.pyllama_memory_remove(native, integer("seq", seq), *_span(start, stop), keep_cache)

    @borrows
    def copy(self, native: Any, source: int, target: int, length: int | None = None) -> None:
        """Replace `target` with `source`, or its first `length` tokens."""
        length = INT32_MAX if length is None else integer("length", length)
        source, target = integer("source", source), integer("target", target)
        lib.pyllama_memory_copy(native, source, target, length)

    def keep(self, seq: int) -> None:
        """Remove every other sequence."""
        self.length(seq)
        for other in range(self._holder.n_seq_max):
            if other != seq:
                self.remove(other)

    def clear(self) -> None:
        self.keep(0)
        self.remove(0)

    @borrows
    def shift(
        self, native: Any, seq: int, delta: int, start: int = 0, stop: int | None = None
    ) -> None:
        """Add `delta` to a range of positions. From then on the sequence is only its cache."""
        delta = integer("delta", delta, -INT32_MAX)
        lib.pyllama_memory_shift(native, integer("seq", seq), *_span(start, stop), delta, 1)

    @borrows
    def divide(
        self, native: Any, seq: int, divisor: int, start: int = 0, stop: int | None = None
    ) -> None:
        """Divide a range of positions, as self-extend does. The same caveat as for `shift`."""
        divisor = integer("divisor", divisor, 1)
        lib.pyllama_memory_shift(native, integer("seq", seq), *_span(start, stop), 0, divisor)

    @borrows
    def save(
        self, native: Any, seq: int = 0, logits: npt.NDArray[np.float32] | None = None
    ) -> State:
        """The sequence as a `State`, with a row of `logits` to go along if one is given."""
        context = self._holder
        context._require_decoder_only()
        tokens = bytes(_tokens(native, seq))
        row = b"" if logits is None else context._model._logits_row(logits).tobytes()
        cache = np.empty(0, np.uint8)
        if lib.pyllama_memory_cached(native, seq):
            cache = np.empty(lib.llama_state_seq_get_size(native.raw, seq), np.uint8)
            room = ffi.from_buffer("uint8_t[]", cache.data)
            if lib.llama_state_seq_get_data(native.raw, room, len(cache), seq) != len(cache):
                raise NativeError("llama.cpp could not write the sequence's cache out")
        return State(context._weights(), context._layout, tokens, row, cache.data.toreadonly())

    @borrows
    def restore(self, native: Any, state: State, seq: int = 0) -> None:
        """Replace the sequence with a saved one. If that is refused, nothing changes."""
        context = self._holder
        context._require_decoder_only()
        if instance("state", state, State)._weights != context._weights():
            raise StateError(
                "this state was saved with another model file or other adapters; load those, or "
                "start again from state.tokens if the vocabulary is the same"
            )
        ids, n_vocab = np.frombuffer(state._tokens, np.uint32), context._model.n_vocab
        if ids.max(initial=0) >= n_vocab or len(state._logits) not in (0, 4 * n_vocab):
            raise StateError("the saved state is damaged: it does not fit the model's vocabulary")
        cache = state._cache if state._layout == context._layout else b""
        lib.pyllama_memory_restore(
            native,
            integer("seq", seq),
            ffi.from_buffer("llama_token[]", state._tokens),
            len(ids),
            ffi.from_buffer("uint8_t[]", cache),
            len(cache),
        )
