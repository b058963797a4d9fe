"""The context and the cache as the engine uses them, with sequences that share cells.

A sequence that is copied from another shares the cells of their common prefix. If sequence 0 holds
`[1, 2, 3, 4]`, and sequence 1 is a copy of its first two tokens that went on with `[7, 8, 9]`:

    assert cache.prefixes([1, 2, 3, 9]) == [3, 2]
    assert cache.cells([0, 1]) == 7  # and not 4 + 5
"""

from array import array
from collections.abc import Iterable

from pyllama.core.context.growing import GrowingContext
from pyllama.core.context.memory import Memory
from pyllama.core.context.native import NativeContext
from pyllama.core.context.state import State
from pyllama.core.model.adapter import AdapterSet
from pyllama.ownership import borrows
from pyllama.raw import ffi, lib


class SharedContext(GrowingContext):
    """A context whose sequences may each have been computed with different adapters.

    The caller must remember which, and apply those adapters before it decodes in a sequence.
    """

    def switch_adapters(self, adapters: AdapterSet) -> None:
        """Apply these from the next decode on, and leave every cache as it is."""
        self._apply_adapters(adapters.scales, keep_caches=True)


class SharedCache(Memory):
    def save_under(self, fingerprint: bytes, seq: int) -> State:
        """`save`, for a sequence that was computed under the adapters with this fingerprint."""
        return self._save(seq, None, fingerprint)

    def restore_under(self, fingerprint: bytes, state: State, seq: int) -> None:
        """`restore`, for a sequence that will go on under the adapters with this fingerprint."""
        self._restore(state, seq, fingerprint)

    @borrows
    def all_cached(self, native: NativeContext) -> list[int]:
        """`cached` for each sequence, at the cost of one call."""
        lengths = ffi.new("int32_t[]", native.pointer.n_sequences)
        lib.pyllama_query_all_cached(native.pointer, lengths)
        return ffi.unpack(lengths, len(lengths))  # type: ignore[no-any-return]

    @borrows
    def prefixes(self, native: NativeContext, tokens: list[int]) -> list[int]:
        """For each sequence, how many of the first `tokens` could be taken from its cache."""
        lengths = ffi.new("int32_t[]", native.pointer.n_sequences)
        source = ffi.from_buffer("llama_token[]", array("i", tokens))
        lib.pyllama_query_prefixes(native.pointer, source, len(tokens), lengths)
        return ffi.unpack(lengths, len(lengths))  # type: ignore[no-any-return]

    @borrows
    def cells(
        self, native: NativeContext, seqs: Iterable[int], prefix: tuple[int, int] = (0, 0)
    ) -> int:
        """How many cells these sequences take together. A shared cell counts once.

        `prefix` is `(seq, length)`, and adds the first `length` cells of one more sequence.
        """
        listed = list(seqs)
        return lib.pyllama_query_cells(native.pointer, listed, len(listed), *prefix)
