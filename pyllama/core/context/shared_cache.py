"""The context and the cache as the engine uses them, with sequences that share cells.

A sequence that is copied from another shares the cells of their common prefix. If sequence 0 holds
`[1, 2, 3, 4]`, and sequence 1 is a copy of its first two tokens that went on with `[7, 8, 9]`:

    assert cache.prefixes([1, 2, 3, 9]) == [3, 2]
    assert cache.cells([0, 1]) == 7  # and not 4 + 5
"""

from array import array
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from pyllama.core.context.growing import GrowingContext
from pyllama.core.context.memory import Memory
from pyllama.core.context.native import NativeContext
from pyllama.core.context.pages import Page, Saved, Snapshot
from pyllama.core.context.state import State
from pyllama.core.media.chunks import chunks_in
from pyllama.core.model.adapter import AdapterSet
from pyllama.errors import NativeError
from pyllama.ownership import borrows
from pyllama.raw import ffi, lib

_MAX_SNAPSHOTS = 5


class SharedContext(GrowingContext):
    """A context whose sequences may each have been computed with different adapters.

    The caller must remember which, and apply those adapters before it decodes in a sequence.
    """

    def switch_adapters(self, adapters: AdapterSet) -> None:
        """Apply these from the next decode on, and leave every cache as it is."""
        self._apply_adapters(adapters.scales, keep_caches=True)


class SharedCache(Memory):
    """The context's last sequence is not the caller's to use. Pages pass through it."""

    def __init__(self, context: SharedContext) -> None:
        super().__init__(context)
        self._spare = context.n_seq_max - 1
        self.needs_snapshots = self._choose_how_to_save()
        """Whether saved pages can be used only up to the length of a snapshot."""

    @borrows
    def _choose_how_to_save(self, native: NativeContext) -> bool:
        native.pointer.saves_whole = not _can_copy_ranges(native)
        model = native.model
        return bool(native.pointer.saves_whole or model.is_recurrent or model.sliding_window)

    @borrows
    def layout(self, native: NativeContext) -> bytes:
        """A hash of the settings that decide which bytes are cached for given tokens."""
        return native.layout

    @borrows
    def save_page(self, native: NativeContext, seq: int, start: int, tokens: list[int]) -> Page:
        """`tokens` are those that the sequence has cached from `start` on."""
        save = partial(lib.pyllama_memory_save_page, native.pointer, seq, self._spare)
        return Page(start, tokens, _written_by(partial(save, start, start + len(tokens))))

    @borrows
    def snapshot_lengths(self, native: NativeContext, seq: int) -> list[int]:
        """The sequence's end, and the checkpoints at which another text is likely to part."""
        lengths = ffi.new("int32_t[]", _MAX_SNAPSHOTS)
        count = lib.pyllama_query_snapshots(native.pointer, seq, lengths, len(lengths))
        return ffi.unpack(lengths, count)  # type: ignore[no-any-return]

    @borrows
    def save_snapshot(self, native: NativeContext, seq: int, length: int) -> Snapshot:
        save = partial(lib.pyllama_memory_save_snapshot, native.pointer, seq, length)
        return Snapshot(length, _written_by(save))

    def save_start(self, seq: int, length: int, fingerprint: bytes) -> State:
        """The first `length` tokens of a sequence, and nothing of those that follow."""
        try:
            self.copy(seq, self._spare, length)
            return self._save(self._spare, None, fingerprint)
        finally:
            self.remove(self._spare)

    def check(self, state: State, adapters: AdapterSet) -> None:
        """Raise unless a sequence with these adapters may take the state."""
        self._check(state, adapters.fingerprint, adapters.sampled_fingerprint)

    def load(self, seq: int, tokens: list[int], saved: Saved, fingerprint: bytes) -> None:
        """Cache `tokens[:saved.length]` in a sequence that has the first `saved.start` of them.

        `fingerprint` is that of the adapters with which the sequence will go on.
        """
        if saved.state:
            self._restore(saved.state, seq, fingerprint)
            self.remove(seq, saved.length)
        else:
            self._load_pages(seq, tokens[: saved.length], saved)

    @borrows
    def _load_pages(self, native: NativeContext, seq: int, tokens: list[int], saved: Saved) -> None:
        if media := chunks_in(tokens):
            native.add_media(media, ffi.NULL)
        pages = [
            (page.start, ffi.from_buffer("uint8_t[]", page.cells), len(page.cells))
            for page in saved.pages
        ]
        snapshot = saved.snapshots[-1].data if saved.snapshots else b""
        lib.pyllama_memory_load_pages(
            *(native.pointer, seq, self._spare),
            *(ffi.from_buffer("llama_token[]", array("i", tokens)), len(tokens)),
            *(ffi.new("struct pyllama_page[]", pages), len(pages)),
            *(ffi.from_buffer("uint8_t[]", snapshot), len(snapshot)),
        )

    @borrows
    def set_scope(self, native: NativeContext, seq: int, scope: bytes) -> None:
        """Where a sequence takes its checkpoints depends only on others with the same scope."""
        lib.pyllama_query_set_scope(native.pointer, seq, hash(scope))

    @borrows
    def expect_branch(self, native: NativeContext, seq: int, length: int) -> None:
        """Have a checkpoint taken when the sequence reaches this length. 0 asks for none."""
        lib.pyllama_query_expect_branch(native.pointer, seq, length)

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


def _can_copy_ranges(native: NativeContext) -> bool:
    """A few caches, such as DeepSeek V4's, assert on a range. For others this copy is a no-op."""
    try:
        lib.llama_memory_seq_cp(lib.llama_get_memory(native.raw), 0, 0, 0, 1)
    except NativeError:
        return False
    return True


def _written_by(save: Callable[[Any, int], int]) -> memoryview:
    data = np.empty(save(ffi.NULL, 0), np.uint8)  # NULL asks for the room that it needs
    size = save(ffi.from_buffer("uint8_t[]", data), len(data))
    return (data if size == len(data) else data[:size].copy()).data
