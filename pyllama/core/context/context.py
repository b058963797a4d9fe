"""`Context`, which runs a model: it holds sequences of tokens, and decodes more into them."""

import contextlib
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt

from pyllama._support.block import block
from pyllama._support.checks import Logits, Prompt, Tokens, flag, instance, token_array
from pyllama.core import params as parameters
from pyllama.core.context.abort import Abort, flag_of
from pyllama.core.context.batch import Batch
from pyllama.core.context.embeddings import (
    EmbeddingTokenizer,
    Tokenized,
    compute_rows,
    scale_to_unit_length,
)
from pyllama.core.context.footprint import Footprint, room_for_context
from pyllama.core.context.hidden_states import hidden_states
from pyllama.core.context.memory import Memory
from pyllama.core.context.native import NativeContext
from pyllama.core.context.settings import cache_layout, pools_last_token, resolve
from pyllama.core.context.step import Drawn, Feed, Step
from pyllama.core.context.watch import Tensors, name_matcher
from pyllama.core.loans import lend
from pyllama.core.model.adapter import (
    Adapters,
    AnyAdapter,
    fingerprint_with,
    native_arguments,
    shared_with_scales,
)
from pyllama.core.model.model import Model, free_native, native_model
from pyllama.core.sampling.logprobs import log_softmax
from pyllama.core.sampling.sampler import Sampler
from pyllama.errors import OwnershipError, StateError
from pyllama.ownership import Handle, borrows
from pyllama.raw import ffi, lib
from pyllama.raw.types import llama_context_p


@dataclass(frozen=True)
class Performance:
    """llama.cpp's counters. A batch of one token counts as generated, and any other as prompt."""

    prompt_tokens: int
    prompt_seconds: float
    generated_tokens: int
    generated_seconds: float


class Context(Handle[NativeContext]):
    """Holds up to `n_seq_max` sequences in `n_ctx` cells, and decodes. It belongs to one thread.

    A decode that fails or is interrupted leaves every sequence as it was.
    """

    _WATCHABLE = True

    def __init__(
        self,
        model: Model,
        n_ctx: int | None = None,
        n_seq_max: int = 1,
        n_threads: int | None = None,
        *,
        adapters: Adapters = (),
        parallel_gpu: bool = False,
        **params: Unpack[parameters.ContextParams],
    ) -> None:
        with instance("model", model, Model).share() as model:
            base = native_model(model)
            given = {"n_ctx": n_ctx, "n_seq_max": n_seq_max, "n_threads": n_threads, **params}
            values = resolve(base, given)
            options = {
                "serialize": not flag("parallel_gpu", parallel_gpu),
                "adaptive_threads": n_threads is None and params.get("n_threads_batch") is None,
                "max_checkpoint_bytes": values.pop("max_checkpoint_bytes", 0),
                "watchable": self._WATCHABLE,
                "position_table": base.has_position_table,
                "pools_last_token": pools_last_token(base, values),
                # Past its trained length an embedder is wrong, with no error. So a text may be
                # longer only if the caller asked for that, and not because n_ctx was rounded up.
                "longest": max(n_ctx or 0, base.n_ctx_train)
                if values.get("embeddings") and base.n_ctx_train
                else 0,
            }
            settings = parameters.fill(lib.llama_context_default_params(), values)
            wanted, layout = dict(shared_with_scales(adapters, base)), cache_layout(base, values)
            with room_for_context(base, values) as compute_bytes:
                options["compute_bytes"] = compute_bytes
                pointer = lib.pyllama_context_new(base.pointer, settings, options)
                native = NativeContext(pointer, base, layout)
                super().__init__(native, free_native, depends_on=[model])
            self._model = model.share()
        self._values = values  # for a `GrowingContext`, which is made again at another size
        # These are read once, because every native call releases the GIL, and getting it back from
        # a busy thread takes milliseconds.
        self._max_length: int = pointer.max_length
        self._n_ctx = lib.llama_n_ctx(native.raw)
        self._n_seq_max = lib.llama_n_seq_max(native.raw)
        self._n_batch = lib.llama_n_batch(native.raw)
        self._n_ubatch = native.n_ubatch
        self._n_threads = lib.llama_n_threads(native.raw)
        self._batch_sizes_given = [name for name in ("n_batch", "n_ubatch") if params.get(name)]
        self._embeds, self._can_generate = settings.embeddings, native.can_generate
        self._ranks = values.get("pooling") == lib.LLAMA_POOLING_TYPE_RANK
        self._adapters: list[tuple[AnyAdapter, float]] = []
        self._raw_adapters = False
        self._watchers = native.watchers
        if wanted:
            self.set_adapters(wanted)

    def close(self) -> None:
        super().close()
        for adapter, _ in self._adapters:
            adapter.close()
        self._model.close()

    @block
    def pointer(self) -> Generator[llama_context_p, None, None]:
        """Borrow the raw pointer. Until the block ends the context cannot be closed or moved."""
        with super().pointer() as native, self.memory.pointer(), lend(self, native.raw) as pointer:
            try:
                yield pointer
            finally:
                self._follow_raw_settings()

    @borrows
    def _read_raw_settings(self, native: NativeContext) -> None:
        self._n_threads = native.pointer.raw_threads or self._n_threads
        self._raw_adapters = native.pointer.raw_adapters

    def _follow_raw_settings(self) -> None:
        """Take note of threads and adapters that were set through a borrowed raw pointer."""
        # While the context is busy or is another thread's, we keep the values that we last read.
        with contextlib.suppress(OwnershipError):
            self._read_raw_settings()

    @property
    def model(self) -> Model:
        """A new handle on the model. It works even if the caller has closed its own handle."""
        return self._model.share()

    @property
    def adapters(self) -> dict[AnyAdapter, float]:
        """New handles on the adapters that are applied, with their scales."""
        self._follow_raw_settings()
        if self._raw_adapters:
            raise StateError(
                "the adapters are not known, because they were set through a raw pointer; "
                "call set_adapters()"
            )
        return {adapter.share(): scale for adapter, scale in self._adapters}

    @property
    def memory(self) -> Memory:
        """The context's sequences, to read, edit, save and restore."""
        return Memory(self)

    @property
    def can_generate(self) -> bool:
        """Whether `decode` alone continues a text. False for embeddings, or with an encoder."""
        return self._can_generate

    @property
    def n_ctx(self) -> int:
        """The cells that all sequences share: what was asked for, rounded up."""
        return self._n_ctx

    @property
    def max_length(self) -> int:
        """The most tokens in one sequence, or in one text to embed."""
        return self._max_length

    @property
    def n_seq_max(self) -> int:
        return self._n_seq_max

    @property
    def n_batch(self) -> int:
        """The most tokens in one call to llama.cpp. A larger batch is split."""
        return self._n_batch

    @property
    def n_ubatch(self) -> int:
        """The most tokens that are computed at once."""
        return self._n_ubatch

    @property
    def n_threads(self) -> int:
        """The most threads that it generates with."""
        self._follow_raw_settings()
        return self._n_threads

    @property
    @borrows
    def fingerprint(self, native: NativeContext) -> str:
        """A hash of the weights and adapters. Contexts that share it open each other's states."""
        return native.fingerprint.hex()

    @borrows
    def decode(self, native: NativeContext, batch: Batch, abort: Abort | None = None) -> None:
        """Add the batch's tokens to their sequences, and compute the logits it asks for."""
        Step.of_batch(batch).run(native, abort)

    @borrows
    def step(
        self, native: NativeContext, batch: Batch, *samplers: Sampler, abort: Abort | None = None
    ) -> list[int]:
        """Decode and sample in one native call, with a sampler for each `add` that has logits."""
        drawn = Step.of_batch(batch, samplers).run(native, abort)
        try:
            if any(each.error is not None for each in drawn):
                raise next(each.error for each in drawn if each.error is not None)
            return [each.tokens[0] for each in drawn]
        finally:
            # The error's traceback holds this frame. If the frame held the error too, that cycle
            # would keep the context alive until the garbage collector runs.
            del drawn

    @borrows
    def generate(
        self, native: NativeContext, feeds: Sequence[Feed], abort: Abort | None = None
    ) -> list[Drawn]:
        """A step for several sequences, giving a `Drawn` for each feed that has a sampler.

        As long as no feed has reached its `limit` or has to stop, the call decodes the sampled
        tokens and samples again. It does so for at most 100 ms, and returns sooner if coming back
        to Python costs little.
        """
        return Step.of_feeds(feeds).run(native, abort)

    @borrows
    def logits(self, native: NativeContext, index: int = -1) -> Logits:
        """A copy of the logits for the token at `index` in the last batch."""
        return native.logits(index)

    def logprobs(self, index: int = -1) -> Logits:
        """The log-probabilities of the next token, from `logits(index)`."""
        return log_softmax(self.logits(index))

    @borrows
    def hidden_states(
        self,
        native: NativeContext,
        tokens: Tokens,
        layers: Iterable[int] | None = None,
        abort: Abort | None = None,
    ) -> npt.NDArray[np.float32]:
        """Each layer's input for a text by itself, as `[layer, token, n_embd]`.

        `layers` are numbered as in transformers, where `n_layer` and -1 are the output of the final
        norm. The default is 0 to `n_layer - 1`. Every sequence keeps its tokens.
        """
        return hidden_states(native, tokens, layers, abort)

    @block
    def watch(
        self, pattern: str | re.Pattern[str]
    ) -> Generator[Mapping[str, npt.NDArray[Any]], None, None]:
        """Collect the tensors that are computed in the block, if their names match.

        The regular expression must match a whole name, with or without its layer: "l_out-3" or
        "l_out". The mapping has a row for each token that was decoded, and outlasts the block.
        """
        tensors = Tensors(name_matcher(pattern))
        with self._watchers.adding(tensors):
            self._notice_watchers()
            try:
                yield tensors
            finally:
                tensors.warn_if_none_matched(pattern)

    @borrows
    def _notice_watchers(self, native: NativeContext) -> None:
        native.notice_watchers()

    @borrows
    def encode(self, native: NativeContext, tokens: Tokens, abort: Abort | None = None) -> None:
        """Give an encoder-decoder model its input. The sequence starts again, empty."""
        ids = token_array(tokens)
        source = ffi.from_buffer("llama_token[]", ids)
        lib.pyllama_encode(native.pointer, source, len(ids), flag_of(abort))

    @borrows
    def embed(
        self,
        native: NativeContext,
        texts: Sequence[Prompt],
        normalize: bool = True,
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> npt.NDArray[np.float32]:
        """A row for each text, of unit length; with `pooling="none"`, a row for each token.

        With `truncate`, a text past `max_length` tokens loses its end, and is not refused.
        """
        if not self._embeds:
            raise ValueError("to embed, make the context with embeddings=True")
        if self._ranks:
            raise ValueError('a context with pooling="rank" gives no embeddings; call rank()')
        normalize = flag("normalize", normalize)
        tokens = self._tokenizer(native).texts(texts, flag("truncate", truncate))
        rows = compute_rows(native, tokens, lib.llama_model_n_embd_out(native.model.raw), abort)
        return scale_to_unit_length(rows) if normalize else rows

    @borrows
    def rank(
        self,
        native: NativeContext,
        query: str | None,
        documents: Sequence[Prompt] | Tokenized,
        abort: Abort | None = None,
        *,
        truncate: bool = False,
    ) -> npt.NDArray[np.float32]:
        """The model's raw score for each document: higher is more relevant to the query.

        An encoder with several labels gives a row of them for each document. With `truncate`, a
        document that does not fit beside the query loses its end, and is not refused.
        """
        if not self._ranks:
            raise ValueError('to rank, make the context with embeddings=True and pooling="rank"')
        pairs = self._tokenizer(native).pairs(query, documents, flag("truncate", truncate))
        labels = lib.llama_model_n_cls_out(native.model.raw)
        scores = compute_rows(native, pairs, labels, abort)
        # A decoder that ranks has the labels "yes" and "no", and its score is the first of them.
        return scores[:, 0].copy() if labels == 1 or native.model.causal else scores

    def _tokenizer(self, native: NativeContext) -> EmbeddingTokenizer:
        return EmbeddingTokenizer(native.model, self._max_length, self._sizes_to_raise(native))

    def _sizes_to_raise(self, native: NativeContext) -> list[str]:
        """The argument that would let a longer text be embedded, for a `ContextFullError`."""
        if self._max_length in (native.model.n_ctx_train, parameters.MAX_BATCH):
            return []  # no setting helps
        limiting = ["n_ctx"] if self._n_ctx == self._max_length else []
        limiting += self._batch_sizes_given if self._n_ubatch == self._max_length else []
        # Sizes that are equal must be raised together, so they are one piece of advice. If no size
        # equals the limit, the limit is the n_ctx that was asked for, before it was rounded up.
        return [" and ".join(limiting) or "n_ctx"]

    def set_adapters(self, adapters: Adapters) -> None:
        """Apply these adapters and no others. Each sequence is replayed when next decoded."""
        self._apply_adapters(adapters, keep_caches=False)

    @borrows
    def _apply_adapters(self, native: NativeContext, adapters: Adapters, keep_caches: bool) -> None:
        wanted, before = shared_with_scales(adapters, native.model), self._adapters
        arguments, fingerprints = native_arguments(wanted), fingerprint_with(native.model, wanted)
        try:
            lib.pyllama_context_set_adapters(native.pointer, *arguments, keep_caches)
        finally:  # even a call that fails has applied the adapters, since it does that first
            self._adapters, native.fingerprints = wanted, fingerprints
            self._raw_adapters = False
        for adapter, _ in before:
            adapter.close()

    @borrows
    def performance(self, native: NativeContext, reset: bool = False) -> Performance:
        """llama.cpp's token counts and times, since the start or the last `reset`."""
        lib.llama_synchronize(native.raw)  # llama.cpp updates its counters only here
        counters = lib.llama_perf_context(native.raw)
        if reset:
            lib.llama_perf_context_reset(native.raw)
        return Performance(
            counters.n_p_eval if counters.t_p_eval_ms else 0,  # llama.cpp reports 0 tokens as 1
            counters.t_p_eval_ms / 1000,
            counters.n_eval if counters.t_eval_ms else 0,
            counters.t_eval_ms / 1000,
        )


def footprint_of(context: Context) -> Footprint:
    """The context must stay open while this is used."""
    return Footprint(native_model(context._model), context._values)  # noqa: SLF001


def ranks(context: Context) -> bool:
    return context._ranks  # noqa: SLF001


@borrows
def draft_counts(_: Context, native: NativeContext) -> tuple[int, int]:
    """How many drafted tokens its steps have checked, and how many of those they accepted."""
    return native.pointer.drafted_tokens, native.pointer.accepted_tokens


@borrows
def embedding_tokenizer(context: Context, native: NativeContext) -> EmbeddingTokenizer:
    """The caller must keep a handle on the model open for as long as it uses the tokenizer."""
    return context._tokenizer(native)  # noqa: SLF001
