"""Where a model's weights go: as much on the GPUs as leaves room for a context.

Take a model of 32 layers. Its output counts as a 33rd, and llama.cpp offloads the last layers
first. Each step below is judged by a dry run (see `footprint.py`):

1. Divide all layers among the GPUs by their free memory, say as (11, 22). If that fits, stop.
2. In a mixture of experts, keep all experts on the CPU and try again. They are most of the weights
   and a token uses few of them, so they lose least there.
3. If that does not fit either, fill the GPUs one by one from the last, by bisection. That may give
   (6, 15), which leaves layers 0 to 11 on the CPU.
4. Give each GPU back the experts of as many of its layers as fit.
"""

import bisect
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pyllama._support.logs import logger
from pyllama.core.model.footprint import Place, dry_run, gpus, is_integrated
from pyllama.core.model.gguf_file import GgufFile, PathLike
from pyllama.core.model.overrides import Overrides
from pyllama.core.params import AGENT_CONTEXT, FEWEST_DEFAULT_SEQUENCES, MAX_CONTEXT
from pyllama.errors import NativeError
from pyllama.raw import ffi, lib

_MARGIN = 512 << 20  # left free on each GPU, for the driver's kernels and scratch buffers
_EXPERT_TENSORS = r"ffn_(gate|up|gate_up|down)_(ch)?exps"


class Placement(NamedTuple):
    params: dict[str, Any]
    """The model's parameters, as llama.cpp takes them."""
    projector_on_gpu: bool


def place(
    file: GgufFile, given: Mapping[str, Any], overrides: Overrides, mmproj: PathLike | None
) -> Placement:
    """Decide what the caller's checked parameters leave open."""
    params = dict(given)
    n_ctx, n_cpu_moe = params.pop("fit_ctx", None), params.pop("n_cpu_moe", None)
    if params.get("vocab_only"):
        return Placement(params, projector_on_gpu=False)

    rooms = [Place(gpu, free - _MARGIN) for gpu, free in gpus()]
    projector_on_gpu = params.get("n_gpu_layers") != 0
    if mmproj is not None and rooms and projector_on_gpu:
        projector_on_gpu = _reserve_for_projector(rooms, mmproj)
    # With split rows, a dry run cannot tell on which GPU the weights lie.
    by_rows = params.get("split_mode") == lib.LLAMA_SPLIT_MODE_ROW
    fits = bool(rooms) and "n_gpu_layers" not in params and not by_rows
    if not fits and not n_cpu_moe:
        return Placement(params, projector_on_gpu)  # reading the header takes time

    shape = _Shape.of(file, overrides)
    cpu_experts = None
    if n_cpu_moe is not None or not shape.has_experts:
        layers = range(shape.layers if shape.has_experts else 0)
        cpu_experts = frozenset(layers if n_cpu_moe == -1 else layers[:n_cpu_moe])
    params |= _experts_on_cpu(cpu_experts or ())
    if fits:
        context = _context(n_ctx, shape)
        params = _Fitter(file, params, overrides, context, rooms).fit(shape.layers + 1, cpu_experts)
    return Placement(params, projector_on_gpu)


class _Shape(NamedTuple):
    layers: int
    trained_length: int
    has_experts: bool
    is_t5: bool

    @classmethod
    def of(cls, file: GgufFile, overrides: Overrides) -> "_Shape":
        keys = "block_count", "context_length", "expert_count", "attention.relative_buckets_count"
        layers, trained_length, experts, buckets = file.counts(keys, overrides)
        # A damaged file may claim billions of layers. llama.cpp refuses it, if we get that far.
        return cls(min(layers, 4096), trained_length, experts > 0, buckets > 0)


def _reserve_for_projector(rooms: list[Place], mmproj: PathLike) -> bool:
    """Take a projector's memory out of the room on its GPU, if it fits there."""
    size = 2 * os.stat(mmproj).st_size  # mtmd has no dry run, so its compute buffer is a guess
    # mtmd takes the first GPU, and an integrated one only if there is no other.
    index = min(range(len(rooms)), key=lambda index: is_integrated(rooms[index].gpu))
    gpu, free = rooms[index]
    if size <= free:
        rooms[index] = Place(gpu, free - size)
    return size <= free


def _context(n_ctx: int | None, shape: _Shape) -> dict[str, Any]:
    """The settings of the context to leave room for. As there, 0 is the trained length."""
    trained = min(shape.trained_length or AGENT_CONTEXT, MAX_CONTEXT)
    return {
        "n_ctx": min(trained, AGENT_CONTEXT) if n_ctx is None else n_ctx or trained,
        "n_seq_max": 1 if shape.is_t5 else FEWEST_DEFAULT_SEQUENCES + 1,  # and the spare one
        "kv_unified": not shape.is_t5,  # T5 asserts on a unified cache
        # A size that the caller names must fit in a session too, which keeps all cells in every
        # layer. For the default that would push much of a sliding-window model off the GPU.
        "swa_full": n_ctx is not None,
        "pooling": lib.LLAMA_POOLING_TYPE_NONE,
    }


def _experts_on_cpu(layers: Collection[int]) -> dict[str, Any]:
    """The parameter that keeps the experts of these layers in the host's memory."""
    if not layers:
        return {}
    numbers = "|".join(map(str, sorted(layers)))
    pattern = ffi.new("char[]", rf"^blk\.({numbers})\.{_EXPERT_TENSORS}".encode())
    entries: Any = ffi.new("struct llama_model_tensor_buft_override[2]")  # a null entry ends it
    entries[0].pattern, entries[0].buft = pattern, lib.ggml_backend_cpu_buffer_type()
    # The array only points to the pattern, so its destructor is made to keep that alive.
    return {"tensor_buft_overrides": ffi.gc(entries, lambda _: pattern)}


class _Plan(NamedTuple):
    layers: tuple[int, ...]
    """How many layers each GPU gets. If the caller divides them, this is only their sum."""
    cpu_experts: frozenset[int]
    """The layers whose experts stay on the CPU."""

    def with_layers(self, gpu: int, count: int) -> "_Plan":
        return self._replace(layers=(*self.layers[:gpu], count, *self.layers[gpu + 1 :]))

    def with_experts_of(self, layers: range, count: int) -> "_Plan":
        """With the experts of the first `count` of these layers back on their GPU."""
        return self._replace(cpu_experts=self.cpu_experts.difference(layers[:count]))


class _Unmeasurable(Exception):
    """A dry run failed, or used a GPU that does not report its memory."""


class _Fitter:
    """Searches for the plan that puts most on the GPUs."""

    def __init__(
        self,
        file: GgufFile,
        params: dict[str, Any],
        overrides: Overrides,
        context: Mapping[str, Any],
        rooms: list[Place],
    ) -> None:
        self._params, self._rooms = params, rooms
        self._shared_by: list[Place] = []  # the GPUs among which we divide the layers, if several
        self._dry_run = functools.partial(dry_run, file, overrides=overrides, context=context)

    def fit(self, total: int, cpu_experts: frozenset[int] | None) -> dict[str, Any]:
        """The parameters for `total` layers. With `cpu_experts=None` the experts are placed too."""
        try:
            if len(self._rooms) > 1 and "tensor_split" not in self._params:
                # llama.cpp passes over some GPUs, such as an integrated one beside a discrete one.
                self._shared_by = list(self._needs(self._params))
            plan = self._search(total, cpu_experts)
        except (_Unmeasurable, NativeError):
            return self._params  # if the file or the settings are at fault, the load will say so
        logger.info("%d of %d layers fit on the GPU", sum(plan.layers), total)
        if plan.cpu_experts:
            logger.info("the experts of %d layers stay on the CPU", len(plan.cpu_experts))
        return self._params_for(plan)

    def _search(self, total: int, cpu_experts: frozenset[int] | None) -> _Plan:
        plan = _Plan(self._divide(total), cpu_experts or frozenset())
        if self._fits(plan):
            return plan
        if cpu_experts is not None:
            return self._fill(plan, total)
        plan = plan._replace(cpu_experts=frozenset(range(total - 1)))
        return self._return_experts(plan if self._fits(plan) else self._fill(plan, total), total)

    def _divide(self, total: int) -> tuple[int, ...]:
        if len(self._shared_by) < 2:
            return (total,)
        sums = list(itertools.accumulate(max(room.free, 1) for room in self._shared_by))
        ends = [round(total * each / sums[-1]) for each in sums]
        return tuple(end - start for start, end in itertools.pairwise([0, *ends]))

    def _fill(self, plan: _Plan, total: int) -> _Plan:
        plan = plan._replace(layers=(0,) * len(plan.layers))
        for gpu in reversed(range(len(plan.layers))):
            plan = self._largest(functools.partial(plan.with_layers, gpu), total - sum(plan.layers))
        return plan

    def _return_experts(self, plan: _Plan, total: int) -> _Plan:
        starts = itertools.accumulate(plan.layers, initial=total - sum(plan.layers))
        for own in itertools.starmap(range, itertools.pairwise(starts)):
            plan = self._largest(functools.partial(plan.with_experts_of, own), len(own))
        return plan

    def _largest(self, plan_of: Callable[[int], _Plan], most: int) -> _Plan:
        """The plan of the largest count up to `most` that fits. That of 0 is taken to fit."""
        counts = range(1, most + 1)
        return plan_of(bisect.bisect(counts, False, key=lambda n: not self._fits(plan_of(n))))

    def _fits(self, plan: _Plan) -> bool:
        return all(need <= room.free for room, need in self._needs(self._params_for(plan)).items())

    def _needs(self, params: Mapping[str, Any]) -> dict[Place, int]:
        """The bytes that the model and the context take on each GPU that they use."""
        measured, on_gpus = self._dry_run(params=params), Counter[Any]()
        for own in measured or ():
            on_gpus[own.gpu] += own.weights + own.cache + own.compute
        known = {None, *(room.gpu for room in self._rooms)}  # None is the host
        if not measured or not known.issuperset(+on_gpus):
            raise _Unmeasurable
        return {room: on_gpus[room.gpu] for room in self._rooms if on_gpus[room.gpu]}

    def _params_for(self, plan: _Plan) -> dict[str, Any]:
        params = self._params | _experts_on_cpu(plan.cpu_experts)
        params["n_gpu_layers"] = sum(plan.layers)
        # The first GPU also computes large batches for the weights on the CPU, in a buffer of its
        # own. So a GPU that has no room for any layer must not be in llama.cpp's list at all.
        if not any(plan.layers):
            params |= {"split_mode": lib.LLAMA_SPLIT_MODE_NONE, "main_gpu": -1}  # an empty list
        elif len(plan.layers) > 1:
            counts = zip(self._shared_by, plan.layers, strict=True)
            shares = {room.gpu: count for room, count in counts if count}
            params["devices"] = ffi.new("ggml_backend_dev_t[]", [*shares, ffi.NULL])
            split = f"float[{lib.llama_max_devices()}]"
            params["tensor_split"] = ffi.new(split, list(shares.values()))
        return params
