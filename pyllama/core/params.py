"""Keyword parameters: their types and checks, and writing them into llama.cpp's structs.

Each parameter is declared once, in a `TypedDict`, as `Annotated[type, check]`. A type checker reads
the type. At run time, `check(name, value)` validates a value and converts it for llama.cpp:

    values = checked("Context", {"type_k": "q8_0", "n_batch": None}, CONTEXT)
    assert values == {"type_k": lib.GGML_TYPE_Q8_0}
    struct = fill(lib.llama_context_default_params(), values)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar

from pyllama._support.checks import choice, flag, integer, known_names, number
from pyllama.raw import build, ffi, lib

MAX_THREADS = 512
MAX_CONTEXT = 2**22
AGENT_CONTEXT = 32768
"""The tokens that defaults plan for. An agent's first turn has 10,000, and later ones append."""
FEWEST_DEFAULT_SEQUENCES = 8
"""What an engine gives a model that needs memory for each sequence."""
MAX_SEQUENCES = 256
MAX_BATCH = 2**16
CHECKPOINT_BYTES = 512 << 20

Check = Callable[[str, Any], Any]
Struct = TypeVar("Struct")


def _enum(prefix: str, names: str) -> Check:
    """A check that takes one of the space-separated `names`, and gives llama.cpp's enum member."""

    def check(name: str, value: Any) -> Any:
        member = getattr(lib, prefix + choice(name, value, names.split()).upper(), None)
        if member is None:
            raise ValueError(f"{name}={value!r} needs a newer llama.cpp than {build.version}")
        return member

    return check


def _flash_attention(name: str, value: Any) -> Any:
    return getattr(lib, f"LLAMA_FLASH_ATTN_TYPE_{'ENABLED' if flag(name, value) else 'DISABLED'}")


def _tensor_split(name: str, shares: Any) -> Any:
    devices = lib.llama_max_devices()
    if not isinstance(shares, list | tuple) or len(shares) > devices:
        raise TypeError(f"{name} must be a list of at most {devices} numbers, not {shares!r:.80}")
    return ffi.new(f"float[{devices}]", [number(name, share, 0, 1e9) for share in shares])


_threads = partial(integer, low=1, high=MAX_THREADS)
_cache_type = _enum("GGML_TYPE_", "f32 f16 bf16 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl")
_scaling_type = _enum("LLAMA_ROPE_SCALING_TYPE_", "none linear yarn longrope")
_Flag: TypeAlias = Annotated[bool | None, flag]
_Positive: TypeAlias = Annotated[float | None, partial(number, low=1e-6, high=1e12)]
_BatchSize: TypeAlias = Annotated[int | None, partial(integer, low=1, high=MAX_BATCH)]


class ModelParams(TypedDict, total=False):
    n_gpu_layers: Annotated[int | None, partial(integer, low=-1)]
    n_cpu_moe: Annotated[int | None, partial(integer, low=-1)]
    fit_ctx: Annotated[int | None, partial(integer, high=MAX_CONTEXT)]
    main_gpu: Annotated[int | None, integer]
    split_mode: Annotated[str | None, _enum("LLAMA_SPLIT_MODE_", "none layer row")]
    tensor_split: Annotated[Sequence[float] | None, _tensor_split]
    use_mmap: _Flag
    use_mlock: _Flag
    lazy_mode: Annotated[str | None, _enum("LLAMA_LAZY_MODE_", "off auto on")]
    vocab_only: _Flag
    check_tensors: _Flag
    use_extra_bufts: _Flag
    no_host: _Flag


class CacheParams(TypedDict, total=False):
    """The parameters that change what the cache holds for given tokens.

    A saved state has a hash of their values in this order. So adding or moving a parameter here
    makes every saved cache unusable, and those states' tokens are decoded again.
    """

    type_k: Annotated[str | None, _cache_type]
    type_v: Annotated[str | None, _cache_type]
    rope_scaling_type: Annotated[str | None, _scaling_type]
    rope_freq_base: _Positive
    rope_freq_scale: _Positive
    yarn_ext_factor: Annotated[float | None, partial(number, low=0, high=1)]
    yarn_attn_factor: _Positive
    yarn_beta_fast: _Positive
    yarn_beta_slow: _Positive
    yarn_orig_ctx: Annotated[int | None, partial(integer, low=1)]


class ComputeParams(CacheParams, total=False):
    """The parameters of a context that an `Engine` leaves to its caller."""

    n_batch: _BatchSize
    n_ubatch: _BatchSize
    n_threads_batch: Annotated[int | None, _threads]
    flash_attn: Annotated[bool | None, _flash_attention]
    offload_kqv: _Flag
    op_offload: _Flag
    max_checkpoint_bytes: Annotated[int | None, partial(integer, high=2**48)]
    moe_cache_size: Annotated[int | None, partial(integer, high=2**48)]


class ContextParams(ComputeParams, total=False):
    kv_unified: _Flag
    swa_full: _Flag
    embeddings: _Flag
    pooling: Annotated[str | None, _enum("LLAMA_POOLING_TYPE_", "none mean cls last rank")]


def _checks(params: type) -> dict[str, Check]:
    return {name: hint.__metadata__[0] for name, hint in params.__annotations__.items()}


MODEL = _checks(ModelParams)
CONTEXT: dict[str, Check] = {
    "n_ctx": partial(integer, high=MAX_CONTEXT),
    "n_seq_max": partial(integer, low=1, high=MAX_SEQUENCES),
    "n_threads": _threads,
    **_checks(ContextParams),
}
_STRUCT_FIELDS = {"flash_attn": "flash_attn_type", "pooling": "pooling_type"}


def checked(
    owner: str, given: Mapping[str, Any], checks: Mapping[str, Check], *other_names: str
) -> dict[str, Any]:
    """The `given` values as llama.cpp takes them. A value of None is left out.

    `other_names` are the remaining parameters of `owner`, which an error may suggest for a typo.
    """
    known_names(owner, given, [*checks, *other_names])
    return {name: checks[name](name, value) for name, value in given.items() if value is not None}


def with_checkpoints(params: Mapping[str, Any]) -> dict[str, Any]:
    """Sessions and engines keep checkpoints unless they are told otherwise."""
    given = params.get("max_checkpoint_bytes")
    return {**params, "max_checkpoint_bytes": CHECKPOINT_BYTES if given is None else given}


def fill(struct: Struct, values: Mapping[str, Any]) -> Struct:
    """Write checked values into one of llama.cpp's structs of parameters, and return it."""
    values = dict(values)
    # Newer versions of llama.cpp have one enum in place of these two flags.
    if hasattr(struct, "load_mode") and values.keys() & {"use_mmap", "use_mlock"}:
        parts = ["MMAP"] * values.pop("use_mmap", True) + ["MLOCK"] * values.pop("use_mlock", False)
        struct.load_mode = getattr(lib, "LLAMA_LOAD_MODE_" + ("_".join(parts) or "NONE"))
    for name, value in values.items():
        field = _STRUCT_FIELDS.get(name, name)
        if not hasattr(struct, field):
            raise ValueError(f"{name} needs a newer llama.cpp than {build.version}; leave it out")
        setattr(struct, field, value)
    return struct
