"""Where a model computes."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from pyllama._checks import Prompt, Tokens, flag, instance, token_array
from pyllama.core import context_settings, step
from pyllama.core import params as parameters
from pyllama.core.abort import Abort, flag_of
from pyllama.core.adapter import Adapter, Adapters, scaled
from pyllama.core.batch import Batch
from pyllama.core.logprobs import log_softmax
from pyllama.core.memory import Memory
from pyllama.core.model import Model
from pyllama.core.sampler import Sampler
from pyllama.core.step import Drawn, Feed
from pyllama.errors import ContextFullError, NativeError
from pyllama.ownership import Handle, borrows
from pyllama.raw import ffi, lib


@dataclass(frozen=True)
class Performance:
    """llama.cpp's counters. It counts a batch of one token as generation, and others as prompt."""

    prompt_tokens: int
    prompt_seconds: float
    generated_tokens: int
    generated_seconds: float


class Context(Handle[Any]):
    """Holds up to `n_seq_max` sequences in `n_ctx` cells, and decodes. It belongs to one thread.

    A decode that fails or is interrupted leaves every sequence as it was.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int | None = None,
        n_seq_max: int = 1,
        n_threads: int | None = None,
        *,
        adapters: Adapters = (),
        parallel_gpu: bool = False,
        **params: Any,
    ) -> None:
        with instance("model", model, Model).share() as model:
            given = {"n_ctx": n_ctx, "n_seq_max": n_seq_max, "n_threads": n_threads, **params}
            values = context_settings.resolve(model, given)
            settings = parameters.fill(lib.llama_context_default_params(), values)
            serialize = not flag("parallel_gpu", parallel_gpu)
            wanted = dict(scaled(adapters, model))
            native = model._with_native(
                lambda parent: lib.pyllama_context_new(parent, settings, serialize)
            )
            super().__init__(native, lib.pyllama_context_free, depends_on=[model])
            self._model = model.share()
        self._n_vocab = self._model.n_vocab
        # Read once: every native call lets the GIL go, and getting it back can take milliseconds.
        self._max_length: int = native.max_length
        self._n_ctx = lib.llama_n_ctx(native.raw)
        self._n_seq_max = lib.llama_n_seq_max(native.raw)
        self._n_batch = lib.llama_n_batch(native.raw)
        self._n_ubatch = lib.llama_n_ubatch(native.raw)
        self._n_threads = lib.llama_n_threads(native.raw)
        self._embeds = bool(settings.embeddings)
        self._decoder_only = not (
            self._embeds
            or self._model._with_native(lambda parent: lib.llama_model_has_encoder(parent.raw))
            or not lib.llama_get_memory(native.raw)
        )
        self._layout = context_settings.cache_layout(self._model, values)
        self._adapters: list[tuple[Adapter, float]] = []
        if wanted:
            self.set_adapters(wanted)

    def close(self) -> None:
        super().close()
        for adapter, _ in self._adapters:
            adapter.close()
        self._model.close()

    @borrows
    def _begin_loan(self, native: Any) -> object:
        return native.raw

    @borrows
    def _end_loan(self, native: Any) -> None:
        lib.pyllama_context_resync(native)

    @property
    def model(self) -> Model:
        """A new handle on the model, which works even if the one that was given is closed."""
        return self._model.share()

    @property
    def adapters(self) -> dict[Adapter, float]:
        """New handles on the adapters that are applied, with their scales."""
        return {adapter.share(): scale for adapter, scale in self._adapters}

    @property
    def memory(self) -> Memory:
        return Memory(self)

    @property
    def can_generate(self) -> bool:
        """Whether it continues text by `decode` alone, with no encoder and not for embeddings."""
        return self._decoder_only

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
        """A larger batch is split to this size."""
        return self._n_batch

    @property
    def n_ubatch(self) -> int:
        return self._n_ubatch

    @property
    def n_threads(self) -> int:
        return self._n_threads

    @property
    @borrows
    def fingerprint(self, native: Any) -> str:
        """Names the weights and adapters. Contexts with the same one open each other's states."""
        return self._weights().hex()

    @borrows
    def decode(self, native: Any, batch: Batch, abort: Abort | None = None) -> None:
        """Add the batch's tokens to their sequences, and compute the logits it asks for."""
        rows, tokens = step.batch_rows(batch)
        lib.pyllama_step(native, rows, len(rows), tokens, flag_of(abort))

    @borrows
    def step(
        self, native: Any, batch: Batch, *samplers: Sampler, abort: Abort | None = None
    ) -> list[int]:
        """Decode and sample in one native call, with a sampler for each `add` that has logits."""
        rows, tokens = step.batch_rows(batch)
        drawn = step.run(native, rows, tokens, step.sampled_rows(rows, samplers), flag_of(abort))
        try:
            if any(each.error is not None for each in drawn):
                raise next(each.error for each in drawn if each.error is not None)
            return [each.tokens[0] for each in drawn]
        finally:
            del drawn  # or the error's traceback would hold this frame, and this frame the error

    @borrows
    def generate(
        self, native: Any, feeds: Sequence[Feed], abort: Abort | None = None
    ) -> list[Drawn]:
        """A step for several sequences, giving a `Drawn` for each feed that has a sampler.

        While every feed may go on, it decodes what it sampled and samples again, for at most
        100 ms, and only for as long as returning to Python would be a noticeable cost.
        """
        return step.run(native, *step.feed_rows(feeds), flag_of(abort))

    @borrows
    def logits(self, native: Any, index: int = -1) -> npt.NDArray[np.float32]:
        """A copy of the logits for the token at `index` in the last batch."""
        return step.read_logits(native, index, self._n_vocab)

    def logprobs(self, index: int = -1) -> npt.NDArray[np.float32]:
        return log_softmax(self.logits(index))

    @borrows
    def _sample(self, native: Any, sampler: Sampler, chain: Any, index: int) -> int:
        if not sampler._in_python:
            return lib.pyllama_sample(chain, native, step.checked_index(index))
        lib.pyllama_sampler_check(chain, native)
        return sampler._choose(chain, step.read_logits(native, index, self._n_vocab))

    @borrows
    def encode(self, native: Any, tokens: Tokens, abort: Abort | None = None) -> None:
        """Give an encoder-decoder model its input. The sequence starts again, empty."""
        ids = token_array(tokens)
        lib.pyllama_encode(native, ffi.from_buffer("llama_token[]", ids), len(ids), flag_of(abort))

    @borrows
    def embed(
        self,
        native: Any,
        texts: Sequence[Prompt],
        normalize: bool = True,
        abort: Abort | None = None,
    ) -> npt.NDArray[np.float32]:
        """A row for each text, of unit length; with `pooling="none"`, a row for each token."""
        if not self._embeds:
            raise ValueError("to embed, make the context with embeddings=True")
        if isinstance(texts, str | bytes):
            raise TypeError("embed takes a list of texts; put a single one in a list")
        normalize = flag("normalize", normalize)
        tokens, lengths = array("i"), list[int]()
        for index, text in enumerate(texts):
            is_text = isinstance(text, str | bytes)
            ids = token_array(self._model.tokenize(text) if is_text else text)  # type: ignore[arg-type]
            if not ids:
                raise ValueError(f"text {index} is empty, and has no embedding")
            if len(ids) > native.max_length:
                raise ContextFullError(
                    f"text {index} has {len(ids)} tokens, and this context embeds up to "
                    f"{native.max_length}; split it, or raise n_ctx if the model allows"
                )
            tokens += ids
            lengths.append(len(ids))
        pooled = lib.llama_pooling_type(native.raw) != lib.LLAMA_POOLING_TYPE_NONE
        width = lib.llama_model_n_embd_out(lib.llama_get_model(native.raw))
        rows = np.empty((len(lengths) if pooled else len(tokens), width), np.float32)
        source, room = (
            ffi.from_buffer("llama_token[]", tokens),
            ffi.from_buffer("float[]", rows.data),
        )
        lib.pyllama_embed(native, source, lengths, len(lengths), room, width, flag_of(abort))
        if not np.isfinite(rows).all():
            raise NativeError("the embeddings hold NaN or infinity: the model file is damaged")
        if normalize:
            rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
        return rows

    @borrows
    def set_adapters(self, native: Any, adapters: Adapters) -> None:
        """Apply these adapters and no others. Each sequence is replayed when next decoded."""
        wanted, before = scaled(adapters, self._model), self._adapters
        pointers = [adapter._native() for adapter, _ in wanted]
        scales, count = [scale for _, scale in wanted], len(wanted)
        try:
            lib.pyllama_context_set_adapters(native, pointers, scales, count)
        finally:
            self._adapters = wanted  # they are set before anything in that call can fail
        for adapter, _ in before:
            adapter.close()

    @borrows
    def performance(self, native: Any, reset: bool = False) -> Performance:
        lib.llama_synchronize(native.raw)  # which is when llama.cpp counts
        counters = lib.llama_perf_context(native.raw)
        if reset:
            lib.llama_perf_context_reset(native.raw)
        return Performance(
            counters.n_p_eval if counters.t_p_eval_ms else 0,  # it never reports fewer than one
            counters.t_p_eval_ms / 1000,
            counters.n_eval if counters.t_eval_ms else 0,
            counters.t_eval_ms / 1000,
        )

    def _require_decoder_only(self) -> None:
        if not self._decoder_only:
            raise ValueError("only a context that generates with no encoder has a state to keep")

    def _weights(self) -> bytes:
        parts = [
            each._file.fingerprint + struct.pack("<f", scale) for each, scale in self._adapters
        ]
        return xxhash.xxh3_128_digest(b"".join([self._model._file.fingerprint, *sorted(parts)]))
