"""The sequences that a context holds: reading, editing, saving and restoring them.

A sequence is its tokens. llama.cpp's cache covers some first part of them, and the next decode
*replays* the rest, which means that it decodes them again. With 40 tokens in sequence 0:

    memory.remove(0, 10, 20)
    assert (memory.length(0), memory.cached(0)) == (30, 10)

The last 20 tokens were computed with the removed ones in view, so their cache is dropped. The
bookkeeping is in C++. This module checks arguments, and converts to and from `State`.
"""

import contextlib
from collections.abc import Generator
from functools import partial

import numpy as np

from pyllama._support.block import block
from pyllama._support.checks import INT32_MAX, Logits, flag, instance, integer
from pyllama.core.context.native import NativeContext
from pyllama.core.context.state import State
from pyllama.core.loans import lend
from pyllama.core.media.chunks import MediaChunk, with_media
from pyllama.errors import NativeError, OwnershipError, StateError
from pyllama.ownership import Handle, Part, borrows
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_memory_i_p


def _span(start: int, stop: int | None) -> tuple[int, int]:
    start = integer("start", start)
    return start, INT32_MAX if stop is None else integer("stop", stop, start)


def _tokens(native: NativeContext, seq: int) -> bytes:
    first = lib.pyllama_query_tokens(native.pointer, integer("seq", seq))
    return bytes(ffi.buffer(first, 4 * lib.pyllama_query_length(native.pointer, seq)))


def _media(native: NativeContext, tokens: bytes) -> tuple[MediaChunk, ...]:
    """The chunks of pictures that these token ids refer to, in order."""
    if not native.media:
        return ()
    ids = np.frombuffer(tokens, np.int32)
    return tuple(native.media[id_] for id_ in dict.fromkeys(ids[ids < 0].tolist()))


def _require_savable(native: NativeContext) -> None:
    if not native.can_generate:
        raise ValueError("only a context that generates with no encoder has a state to keep")


@borrows
def check_state(_: Handle[NativeContext], native: NativeContext, state: State) -> None:
    """Raise unless this context may take the state's tokens."""
    _check_state(native, native.fingerprint, state)


def _check_state(
    native: NativeContext, fingerprint: bytes, state: State, sampled: bytes = b""
) -> None:
    model = native.model
    saved_under, _, tokens, logits, _, _, media = instance("state", state, State).__native__()
    if saved_under not in (fingerprint, sampled or native.fingerprints.sampled):
        raise StateError(
            "this state was saved with another model file or other adapters; load those, or "
            "start again from state.tokens if the vocabulary is the same"
        )
    ids, n_vocab = np.frombuffer(tokens, np.int32), model.vocabulary.size
    known = (ids >= 0) & (ids < n_vocab)
    if media:
        known |= np.isin(ids, [chunk.id for chunk in media])
    if not known.all() or len(logits) not in (0, 4 * n_vocab):
        raise StateError("the saved state is damaged: it does not fit the model's vocabulary")
    try:
        model.check_media(media)
    except ValueError:
        raise StateError(
            "this state has pictures; load the model with the mmproj that it was saved with"
        ) from None


class Memory(Part):
    """The sequences of a context, as `ctx.memory`.

    After an edit, a sequence gives the same logits as a new context with its tokens would, unless
    the method says otherwise. Where the model's cache cannot follow the edit, the next decode
    computes the tokens again. An edit discards the logits of the sequence that it changes, so the
    source of a `copy` can still be sampled from.
    """

    @block
    def pointer(self) -> Generator[llama_memory_i_p, None, None]:
        """Borrow the raw pointer. Until the block ends the context cannot be closed or moved."""
        with super().pointer() as native:
            self._resync(loan_begins=True)
            try:
                with lend(self, lib.llama_get_memory(native.raw)) as pointer:
                    yield pointer
            finally:
                # The garbage collector may end an abandoned block, on any thread and at any time.
                with contextlib.suppress(OwnershipError):
                    self._resync(loan_begins=False)

    @borrows
    def _resync(self, native: NativeContext, loan_begins: bool) -> None:
        """Bring our records of the sequences in line with what raw calls did to the cache."""
        lib.pyllama_context_resync(native.pointer, loan_begins)

    @borrows
    def length(self, native: NativeContext, seq: int = 0) -> int:
        """The position at which the sequence continues."""
        try:
            return lib.pyllama_query_length(native.pointer, seq)
        except (TypeError, OverflowError):
            # Loops call this for every token, so `seq` is checked only once CFFI has refused it.
            integer("seq", seq)
            raise

    @borrows
    def cached(self, native: NativeContext, seq: int = 0) -> int:
        """How many of the sequence's tokens are cached. The next decode computes the rest."""
        return lib.pyllama_query_cached(native.pointer, integer("seq", seq))

    @borrows
    def tokens(self, native: NativeContext, seq: int = 0) -> list[int]:
        tokens = _tokens(native, seq)
        return with_media(np.frombuffer(tokens, np.int32).tolist(), _media(native, tokens))

    @borrows
    def size(self, native: NativeContext, seq: int = 0) -> int:
        """The bytes of cache that the sequence takes."""
        cached = lib.pyllama_query_cached(native.pointer, integer("seq", seq))
        return lib.llama_state_seq_get_size(native.raw, seq) if cached else 0

    @borrows
    def can_truncate(self, native: NativeContext, seq: int, length: int) -> bool:
        """Whether the first `length` tokens stay cached if the rest is removed."""
        seq, length = integer("seq", seq), integer("length", length)
        return lib.pyllama_query_can_truncate(native.pointer, seq, length)

    @borrows
    def remove(
        self,
        native: NativeContext,
        seq: int,
        start: int = 0,
        stop: int | None = None,
        *,
        approximate: bool = False,
    ) -> None:
        """Remove the tokens from `start` up to `stop`. Later ones move down to close the gap.

        The later tokens are then decoded again. `approximate` keeps their cache instead, where the
        model allows it. That is fast, but the cache still reflects the tokens that were removed.
        """
        keep_cache = flag("approximate", approximate)
        lib.pyllama_memory_remove(
            native.pointer, integer("seq", seq), *_span(start, stop), keep_cache
        )

    @borrows
    def copy(
        self, native: NativeContext, source: int, target: int, length: int | None = None
    ) -> None:
        """Replace `target` with `source`, or its first `length` tokens."""
        length = INT32_MAX if length is None else integer("length", length)
        source, target = integer("source", source), integer("target", target)
        lib.pyllama_memory_copy(native.pointer, source, target, length)

    @borrows
    def keep(self, native: NativeContext, seq: int) -> None:
        """Remove every other sequence."""
        lib.pyllama_query_length(native.pointer, integer("seq", seq))  # raises for a bad `seq`
        for other in set(range(native.pointer.n_sequences)) - {seq}:
            lib.pyllama_memory_remove(native.pointer, other, 0, INT32_MAX, False)

    def clear(self) -> None:
        """Remove every sequence."""
        self.keep(0)
        self.remove(0)

    @borrows
    def shift(
        self, native: NativeContext, seq: int, delta: int, start: int = 0, stop: int | None = None
    ) -> None:
        """Add `delta` to a range of positions.

        No list of tokens would give such a cache. So from then on the sequence's tokens are
        unknown, and it cannot be saved.
        """
        delta = integer("delta", delta, -INT32_MAX)
        lib.pyllama_memory_shift(native.pointer, integer("seq", seq), *_span(start, stop), delta, 1)

    @borrows
    def divide(
        self, native: NativeContext, seq: int, divisor: int, start: int = 0, stop: int | None = None
    ) -> None:
        """Divide a range of positions, as self-extend does. As with `shift`, tokens are lost."""
        divisor = integer("divisor", divisor, 1)
        lib.pyllama_memory_shift(
            native.pointer, integer("seq", seq), *_span(start, stop), 0, divisor
        )

    @borrows
    def _check(
        self, native: NativeContext, state: State, fingerprint: bytes, sampled: bytes
    ) -> None:
        _check_state(native, fingerprint, state, sampled)

    @borrows
    def _fingerprint(self, native: NativeContext) -> bytes:
        return native.fingerprint

    def save(self, seq: int = 0, logits: Logits | None = None) -> State:
        """The sequence as a `State`, with a row of `logits` to go along if one is given.

        A restored state must give the same logits as its tokens, so an approximate cache is not
        saved.
        """
        return self._save(seq, logits, self._fingerprint())

    @borrows
    def _save(
        self, native: NativeContext, seq: int, logits: Logits | None, fingerprint: bytes
    ) -> State:
        _require_savable(native)
        tokens = _tokens(native, seq)
        row = b"" if logits is None else native.model.vocabulary.logits_row(logits).tobytes()
        cache = checkpoints = np.empty(0, np.uint8)
        is_approximate = lib.pyllama_query_is_approximate(native.pointer, seq)
        is_reusable = native.computes_as_fingerprinted and not is_approximate
        if lib.pyllama_query_cached(native.pointer, seq) and is_reusable:
            cache = np.empty(lib.llama_state_seq_get_size(native.raw, seq), np.uint8)
            room = ffi.from_buffer("uint8_t[]", cache)
            if lib.llama_state_seq_get_data(native.raw, room, len(cache), seq) != len(cache):
                raise NativeError("llama.cpp could not write the sequence's cache out")
            save_checkpoints = partial(lib.pyllama_memory_save_checkpoints, native.pointer, seq)
            checkpoints = np.empty(save_checkpoints(ffi.NULL), np.uint8)  # NULL asks for the size
            save_checkpoints(ffi.from_buffer("uint8_t[]", checkpoints))
        views = cache.data.toreadonly(), checkpoints.data.toreadonly()
        return State(fingerprint, native.layout, tokens, row, *views, _media(native, tokens))

    def restore(self, state: State, seq: int = 0) -> None:
        """Replace the sequence with a saved one. If that is refused, nothing changes."""
        self._restore(state, seq, self._fingerprint())

    @borrows
    def _restore(self, native: NativeContext, state: State, seq: int, fingerprint: bytes) -> None:
        _require_savable(native)
        _check_state(native, fingerprint, state)
        saved_under, layout, tokens, _, cache, checkpoints, media = state.__native__()
        if media:
            native.add_media(list(media), ffi.NULL)
        # `_check_state` also lets the sampled fingerprint pass, which a fine-tune of this model may
        # share. The cache of such a state is not used, and its tokens are decoded again.
        same = saved_under == fingerprint and layout == native.layout
        cache_fits = same and native.computes_as_fingerprinted
        lib.pyllama_memory_restore(
            native.pointer,
            integer("seq", seq),
            *(ffi.from_buffer("llama_token[]", tokens), len(tokens) // 4),
            *(ffi.from_buffer("uint8_t[]", cache), len(cache) if cache_fits else 0),
        )
        if checkpoints:
            lib.pyllama_memory_restore_checkpoints(
                native.pointer, seq, ffi.from_buffer("uint8_t[]", checkpoints), len(checkpoints)
            )
