"""Whether something fits in memory, known before it is made.

The kernel grants more memory than it has, and kills the process once that is written to. So an
allocation that succeeds proves nothing, and what llama.cpp will need is measured by a *dry run*:
llama.cpp loads the model and makes a context without allocating their buffers, and reports how
large each buffer would be.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pyllama._support.system.memory import available_memory
from pyllama.core import params as parameters
from pyllama.core.model.gguf_file import GgufFile
from pyllama.core.model.overrides import Overrides, native_overrides
from pyllama.errors import ModelLoadError
from pyllama.raw import ffi, lib
from pyllama.raw.types import ggml_backend_device_p

_MOST_BUFFER_TYPES = 64
_SMALLEST_CONTEXT = {"n_ctx": 256, "n_batch": 32, "n_ubatch": 32}


class Buffers(NamedTuple):
    """The bytes that llama.cpp allocates in one type of buffer."""

    gpu: ggml_backend_device_p | None
    mappable: bool
    """Whether weights lie there as they do in the file, so that they can be mapped from it."""
    weights: int
    cache: int
    compute: int


class Place(NamedTuple):
    """Where buffers lie, and the bytes free there. With `gpu=None` it is the host's memory."""

    gpu: ggml_backend_device_p | None
    free: int

    def holds(self, buffers: Buffers) -> bool:
        if self.gpu is None and buffers.gpu is not None:
            return is_integrated(buffers.gpu)  # its buffers take up the host's memory
        return buffers.gpu == self.gpu

    def __str__(self) -> str:
        if self.gpu is None:
            return f"{megabytes(self.free)} of memory is available"
        name = str(ffi.string(lib.ggml_backend_dev_name(self.gpu)), errors="replace")
        return f"{megabytes(self.free)} is free on {name}"


def megabytes(size: int) -> str:
    return f"{round(size / 2**20)} MB"


def host() -> Place:
    """The host's available memory, less what contexts have allocated and not yet written to."""
    return Place(None, max(available_memory() - lib.pyllama_query_reserved_memory(), 0))


def gpus() -> Iterator[Place]:
    """The memory of each GPU, except the GPUs that do not report theirs."""
    lib.pyllama_start_backends()
    free, total = ffi.new("size_t *"), ffi.new("size_t *")
    for device in map(lib.ggml_backend_dev_get, range(lib.ggml_backend_dev_count())):
        if _is_gpu(device):
            lib.ggml_backend_dev_memory(device, free, total)
            if total[0]:
                yield Place(device, free[0])


def _is_gpu(device: ggml_backend_device_p) -> bool:
    kinds = lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU
    return bool(device) and lib.ggml_backend_dev_type(device) in kinds


def is_integrated(gpu: ggml_backend_device_p | None) -> bool:
    return gpu is not None and lib.ggml_backend_dev_type(gpu) == lib.GGML_BACKEND_DEVICE_TYPE_IGPU


def dry_run(
    file: GgufFile, params: Mapping[str, Any], overrides: Overrides, context: Mapping[str, Any]
) -> list[Buffers] | None:
    """What a model and one context of it would allocate. None if llama.cpp cannot make them."""
    unmapped = {**params, "use_mmap": False, "use_mlock": False}
    loading = parameters.fill(lib.llama_model_default_params(), unmapped)
    loading.kv_overrides = _entries = native_overrides(overrides)  # `_entries` keeps them alive
    settings = parameters.fill(lib.llama_context_default_params(), context)
    rows = ffi.new("struct pyllama_buffers[]", _MOST_BUFFER_TYPES)
    count = lib.pyllama_dry_run(file.names[0], loading, settings, rows, len(rows))
    return [
        Buffers(
            row.device if _is_gpu(row.device) else None,
            row.mappable,
            row.weights,
            row.cache,
            row.compute,
        )
        for row in rows[0:count]
    ] or None


def check_weights_fit(file: GgufFile, params: Mapping[str, Any], overrides: Overrides) -> None:
    """Raise unless the weights that would be copied into memory fit there.

    Weights that are mapped from the file need no room, because the kernel can drop their pages and
    read them again.
    """
    places, size = [host(), *gpus()], sum(file.sizes)
    # A dry run reads the vocabulary, which is slow, so a model that clearly fits gets none. The
    # factor of two allows for tensors that llama.cpp holds twice.
    if params.get("vocab_only") or all(2 * size <= place.free for place in places):
        return
    maps = params.get("lazy_mode") or (params["use_mmap"] and not params.get("use_mlock"))
    measured = dry_run(file, params, overrides, _SMALLEST_CONTEXT) or []
    copied = [buffers for buffers in measured if not (maps and buffers.mappable)]
    for place in places:
        needed = sum(buffers.weights for buffers in copied if place.holds(buffers))
        if needed > place.free:
            raise ModelLoadError(
                f"cannot load {file.path}: its weights need {megabytes(needed)}, but only {place}; "
                + _advice(params, place)
            )


def _advice(params: Mapping[str, Any], place: Place) -> str:
    if place.gpu is not None:
        return "lower n_gpu_layers (--gpu-layers on the command line), or leave it out to fit them"
    unlocked = ", and without use_mlock" if params.get("use_mlock") else ""
    return (
        "use a smaller model, or run this one from its file with use_mmap=True and "
        f"use_extra_bufts=False (--mmap on the command line){unlocked}"
    )


def check_file_fits(file: GgufFile, on_gpu: bool) -> None:
    """Raise unless an adapter or a projector, which is read whole, fits in the host's memory.

    A GPU needs no check, because there an allocation that does not fit fails at once.
    """
    if not on_gpu and (size := sum(file.sizes)) > (place := host()).free:
        raise ModelLoadError(
            f"cannot load {file.path}: it needs {megabytes(size)}, but only {place}; "
            "close other models or contexts, or use a smaller file"
        )
