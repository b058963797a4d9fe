"""Whether a context, or the logits of a batch, fit in the memory that is still free.

The check for a context has two steps, because measuring is slow:

1. Estimate its size from the model's metadata. SmolLM2-135M has 30 layers, each with 3 key heads
   and 3 value heads of width 64. In f16, its cache for 4,096 cells takes
   4096 * 30 * 2 * 3 * 64 * 2 bytes, or 90 MB. If the whole estimate fits four times over, that is
   the end of the check.
2. Otherwise measure the size by a dry run (see `core/model/footprint.py`), and compare each part
   with the free memory of the host or the GPU that it would lie in.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Generator
from typing import Any

from pyllama._support.block import block, holding
from pyllama._support.system.fork import PerProcess
from pyllama.core.model.footprint import Buffers, Place, dry_run, gpus, host, megabytes
from pyllama.core.model.gguf_file import open_gguf
from pyllama.core.model.native import NativeModel
from pyllama.errors import ModelLoadError, NativeError
from pyllama.raw import lib

CACHE_PADDING = 256
_FLOAT = 4
_SMALL = 64 << 20  # bytes that are not worth a lock, or a look at the free memory
_ESTIMATE_MARGIN = 4  # for layers that are wider than the metadata says
_STATE_PER_WIDTH = 1024 * _FLOAT  # a generous size for a recurrent layer's state, per n_embd
_RECORD_PER_CELL = 64  # the bytes in which llama.cpp notes a cell's position and sequences

# Two threads that each make a large context must not both count on the same free memory.
allocating = PerProcess(threading.RLock)


class Footprint:
    """The memory that a context with these settings takes. With an `n_ctx` of 0, there is none."""

    def __init__(self, model: NativeModel, values: dict[str, Any]) -> None:
        self._model, self._values = model, values
        self.n_ctx: int = values["n_ctx"]
        self.cache_estimate = _attention_estimate(model, values)
        self.cache_estimate += _recurrent_estimate(model, values)
        flash = values.get("flash_attn") != lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.host_compute = 0 if model.on_gpu else _compute_estimate(model, values, flash)
        """The size of the compute buffers in the host's memory: an estimate, until it is measured.

        Nothing is written to those before the first decode, so the kernel still counts them as
        free, and the context has to record them as reserved.
        """
        self._records = _cells(values) * _RECORD_PER_CELL
        others = _compute_estimate(model, values, False) + _output_size(model, values)
        self._at_most = (self.cache_estimate + self._records + others) * _ESTIMATE_MARGIN
        self._measured: list[Buffers] | None = None
        self._is_measured = False

    def check(self) -> None:
        """Raise unless it fits."""
        for place in self._tight_places(lambda place: place.free):
            # An estimate that may be too high must not refuse a context.
            cache, compute = self.size_in(place, _cache_estimate_is_exact(self._model))
            if cache + compute > place.free:
                raise NativeError(
                    f"cannot create a context: a cache of {_cells(self._values)} cells takes "
                    f"{megabytes(cache)} and computing takes {megabytes(compute)}, but only "
                    f"{place}; {_advice(self._model, self._values, place, cache > compute)}"
                )

    def fits_in_place_of(self, old: "Footprint", share: float, beside: int = 0) -> bool:
        """Whether it fits in this share of the memory that is available once `old` is freed.

        `beside` is how many more bytes the host has to hold meanwhile.
        """

        def room(place: Place, freed: int = 0) -> float:
            return (place.free + freed) * share - (beside if place.gpu is None else 0)

        return all(
            sum(self.size_in(place)) <= room(place, sum(old.size_in(place)))
            for place in self._tight_places(room)
        )

    def _tight_places(self, room: Callable[[Place], float]) -> list[Place]:
        """Where it does not clearly fit. A dry run reads the vocabulary, so it is only for them."""
        model = self._model
        places = [host(), *(gpus() if model.on_gpu else ())]
        if len(places) > 2 and not model.params.get("tensor_split"):
            # llama.cpp divides layers among GPUs by their free memory, which has changed since the
            # load. So the dry run's shares are not the real ones, and a full GPU must refuse by
            # itself.
            del places[1:]
        return [place for place in places if self._at_most > room(place)]

    def buffers(self) -> list[Buffers] | None:
        """Those of the model and the context, by a dry run that is made once. None if it fails."""
        if not self._is_measured:
            self._measured, self._is_measured = _measure(self._model, self._values), True
        return self._measured

    def size_in(self, place: Place, trust_estimate: bool = True) -> tuple[int, int]:
        """The bytes of cache and of compute buffers that lie there."""
        if not self.n_ctx:
            return 0, 0
        known = self.cache_estimate if trust_estimate and not self._model.on_gpu else 0
        measured = self.buffers() or [Buffers(None, False, 0, known, self.host_compute)]
        self.host_compute = sum(buffers.compute for buffers in measured if buffers.gpu is None)
        own = [buffers for buffers in measured if place.holds(buffers)]
        cache, compute = sum(each.cache for each in own), sum(each.compute for each in own)
        if place.gpu is not None:
            return cache, compute
        outputs = _output_size(self._model, self._values, sum(each.compute for each in measured))
        return cache + self._records, compute + outputs


@block
def room_for_context(model: NativeModel, values: dict[str, Any]) -> Generator[int, None, None]:
    """Raise unless the context fits. Make it inside this block, which gives its `host_compute`."""
    footprint = Footprint(model, values)
    is_large = footprint.cache_estimate > _SMALL
    with holding(allocating.get()) if is_large else contextlib.nullcontext():
        footprint.check()
        yield footprint.host_compute


def _advice(model: NativeModel, values: dict[str, Any], place: Place, mostly_cache: bool) -> str:
    if not mostly_cache:
        lower = "n_ubatch or n_ctx"
    elif model.is_recurrent or not values["kv_unified"]:
        lower = "n_ctx or n_seq_max"
    else:
        lower = "n_ctx"
    if place.gpu is None:
        return f"lower {lower}, or close other contexts and models"
    return f"lower {lower}, or the model's n_gpu_layers"


def _measure(model: NativeModel, values: dict[str, Any]) -> list[Buffers] | None:
    """The context's buffers, by a dry run. None if that fails, or the model's file has changed."""
    # llama.cpp reserves room for the logits of a whole micro-batch, but most batches ask for one
    # row a sequence and never write to the rest. So we measure for that many rows, and
    # `check_logits_fit` checks each batch that asks for more.
    generates = model.causal and not values.get("embeddings")
    if generates and hasattr(lib.llama_context_default_params(), "n_outputs_max"):
        values = values | {"n_outputs_max": values["n_seq_max"]}
    with contextlib.suppress(OSError, ModelLoadError), open_gguf(model.absolute_path) as file:
        if file.sizes == model.file_sizes:
            return dry_run(file, model.params, model.overrides, values)
    return None


def check_logits_fit(n_vocab: int, n_ubatch: int, rows: int, rows_before: int) -> None:
    """Raise unless there is memory for a batch with this many rows of logits.

    `rows_before` is the most rows that the context has computed so far. It has their memory.
    """

    def held(count: int) -> int:
        # All rows go to the output buffer. Those of one micro-batch are in the compute buffer too.
        return count + min(count, n_ubatch)

    shape = held(rows) - held(rows_before), n_vocab
    advice = "ask for fewer in one batch, or lower n_batch"
    check_array_fits(f"the logits of {rows} tokens", shape, advice)


def check_array_fits(subject: str, shape: tuple[int, ...], advice: str) -> None:
    """Raise unless there is memory for an array of floats."""
    needed = math.prod(shape) * _FLOAT
    if needed > _SMALL and needed > (place := host()).free:
        raise NativeError(f"{subject} take {megabytes(needed)}, but only {place}; {advice}")


def _output_size(model: NativeModel, values: dict[str, Any], compute: float = math.inf) -> int:
    """The size of the buffer that results are copied to. `compute` is that of compute buffers."""
    if not values.get("embeddings"):
        return int(values["n_seq_max"] * model.vocabulary.size * _FLOAT)
    embeddings = _micro_batch(values) * lib.llama_model_n_embd_out(model.raw) * _FLOAT
    # Some graphs give logits as well as embeddings. If the compute buffers are too small to hold
    # the logits, this graph is not one of them.
    logits = _micro_batch(values) * model.vocabulary.size * _FLOAT
    return embeddings + (logits if logits <= compute else 0)


def _cache_estimate_is_exact(model: NativeModel) -> bool:
    """It is if every layer keeps the same number of keys and values, for every cell."""
    unusual = model.is_recurrent or model.sliding_window or model.setting("attention.kv_lora_rank")
    heads = model.setting("attention.head_count") and model.setting("attention.head_count_kv")
    return bool(heads) and not unusual


def _cells(values: dict[str, Any]) -> int:
    least = 0 if values["kv_unified"] else values["n_seq_max"] * CACHE_PADDING
    return int(max(values["n_ctx"], least))


def _micro_batch(values: dict[str, Any]) -> int:
    return int(min(values["n_ubatch"], values["n_batch"], values["n_ctx"]))


def cell_size(model: NativeModel) -> int:
    """About how many bytes of cache a token takes, in f16."""
    return _attention_estimate(model, {"n_ctx": 1, "kv_unified": True})


def _attention_estimate(model: NativeModel, values: dict[str, Any]) -> int:
    """The bytes of the KV cache, as if every layer kept keys and values for every cell."""
    if not model.causal:
        return 0
    n_embd = lib.llama_model_n_embd(model.raw)
    heads = max(int(model.setting("attention.head_count") or 1), 1)
    kv_heads = int(model.setting("attention.head_count_kv") or heads)
    size = 0
    for length, kind in (("attention.key_length", "type_k"), ("attention.value_length", "type_v")):
        width = int(model.setting(length) or n_embd // heads) * kv_heads
        if not model.setting("attention.head_count"):  # the file has a count for each layer
            width = max(width, n_embd)
        element = values.get(kind, lib.GGML_TYPE_F16)
        size += _cells(values) * width * lib.ggml_type_size(element) // lib.ggml_blck_size(element)
    return size * lib.llama_model_n_layer(model.raw)


def _recurrent_estimate(model: NativeModel, values: dict[str, Any]) -> int:
    if not model.is_recurrent:
        return 0
    widths = lib.llama_model_n_embd(model.raw) * lib.llama_model_n_layer(model.raw)
    return int(values["n_seq_max"] * widths * _STATE_PER_WIDTH)


def _compute_estimate(model: NativeModel, values: dict[str, Any], flash: bool) -> int:
    """One layer's activations for a micro-batch, its attention mask, and its attention scores."""
    n_embd = lib.llama_model_n_embd(model.raw)
    feed_forward = int(model.setting("feed_forward_length") or 4 * n_embd)
    heads = 0 if flash else int(model.setting("attention.head_count") or n_embd // 64)
    attended = _cells(values) if model.causal else _micro_batch(values)
    per_token = (3 * feed_forward + 4 * n_embd + heads * attended) * _FLOAT + 2 * attended
    return _micro_batch(values) * per_token
