"""What a scheduler asks about a cache whose sequences share cells."""

from array import array
from collections.abc import Iterable

from pyllama.core.context.context import Context
from pyllama.core.context.memory import Memory
from pyllama.core.context.native import NativeContext
from pyllama.core.context.state import State
from pyllama.core.model.adapter import AdapterSet
from pyllama.ownership import borrows
from pyllama.raw import ffi, lib


class SharedContext(Context):
    """Its user keeps track of the adapters that each sequence was computed under."""

    def switch_adapters(self, adapters: AdapterSet) -> None:
        """Apply these from the next decode on, and leave every cache as it is."""
        self._apply_adapters(adapters.scales, keep_caches=True)


class SharedCache(Memory):
    def save_under(self, weights: bytes, seq: int) -> State:
        """`save`, for a sequence that was computed under the adapters with this fingerprint."""
        return self._save(seq, None, weights)

    def restore_under(self, weights: bytes, state: State, seq: int) -> None:
        self._restore(state, seq, weights)

    @borrows
    def all_cached(self, native: NativeContext) -> list[int]:
        """`cached` for each sequence, at the cost of one call."""
        lengths = ffi.new("int32_t[]", native.pointer.n_sequences)
        lib.pyllama_query_all_cached(native.pointer, lengths)
        return ffi.unpack(lengths, len(lengths))  # type: ignore[no-any-return]

    @borrows
    def prefixes(self, native: NativeContext, tokens: list[int]) -> list[int]:
        """For each sequence, how many of the first `tokens` a copy of it would have cached."""
        lengths = ffi.new("int32_t[]", native.pointer.n_sequences)
        source = ffi.from_buffer("llama_token[]", array("i", tokens))
        lib.pyllama_query_prefixes(native.pointer, source, len(tokens), lengths)
        return ffi.unpack(lengths, len(lengths))  # type: ignore[no-any-return]

    @borrows
    def cells(
        self, native: NativeContext, seqs: Iterable[int], prefix: tuple[int, int] = (0, 0)
    ) -> int:
        """The cells that these sequences take, with the first so many of one more."""
        listed = list(seqs)
        return lib.pyllama_query_cells(native.pointer, listed, len(listed), *prefix)
