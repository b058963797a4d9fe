"""Keyword parameters, checked and written into llama.cpp's parameter structs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pyllama._checks import choice, flag, integer, known_names, number
from pyllama.raw import build, ffi, lib

MAX_THREADS = 512
MAX_CONTEXT = 2**22
MAX_SEQUENCES = 256
MAX_BATCH = 2**16

Check = Callable[[str, Any], Any]


def _enum(prefix: str, *names: str) -> Check:
    def check(name: str, value: Any) -> Any:
        member = getattr(lib, prefix + choice(name, value, names).upper(), None)
        if member is None:
            raise ValueError(f"{name}={value!r} needs a newer llama.cpp than {build.version}")
        return member

    return check


def _flash_attention(name: str, value: Any) -> Any:
    mode = "AUTO" if value is None else "ENABLED" if flag(name, value) else "DISABLED"
    return getattr(lib, f"LLAMA_FLASH_ATTN_TYPE_{mode}")


def _tensor_split(name: str, shares: Any) -> Any:
    devices = lib.llama_max_devices()
    if not isinstance(shares, list | tuple) or len(shares) > devices:
        raise TypeError(f"{name} must be a list of at most {devices} numbers, not {shares!r:.80}")
    return ffi.new(f"float[{devices}]", [number(name, share, 0, 1e9) for share in shares])


_positive = partial(number, low=1e-6, high=1e12)
_threads = partial(integer, low=1, high=MAX_THREADS)
_batch_size = partial(integer, low=1, high=MAX_BATCH)
_cache_type = _enum(
    "GGML_TYPE_", "f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"
)

MODEL: dict[str, Check] = {
    "n_gpu_layers": partial(integer, low=-1),
    "main_gpu": integer,
    "split_mode": _enum("LLAMA_SPLIT_MODE_", "none", "layer", "row"),
    "tensor_split": _tensor_split,
    "use_mmap": flag,
    "use_mlock": flag,
    "lazy_mode": _enum("LLAMA_LAZY_MODE_", "off", "auto", "on"),
    "vocab_only": flag,
    "check_tensors": flag,
    "use_extra_bufts": flag,
    "no_host": flag,
}

# Those that change what the cache holds for given tokens.
CACHE_LAYOUT: dict[str, Check] = {
    "type_k": _cache_type,
    "type_v": _cache_type,
    "rope_scaling_type": _enum("LLAMA_ROPE_SCALING_TYPE_", "none", "linear", "yarn", "longrope"),
    "rope_freq_base": _positive,
    "rope_freq_scale": _positive,
    "yarn_ext_factor": partial(number, low=0, high=1),
    "yarn_attn_factor": _positive,
    "yarn_beta_fast": _positive,
    "yarn_beta_slow": _positive,
    "yarn_orig_ctx": partial(integer, low=1),
}

CONTEXT: dict[str, Check] = {
    "n_ctx": partial(integer, high=MAX_CONTEXT),
    "n_seq_max": partial(integer, low=1, high=MAX_SEQUENCES),
    "n_batch": _batch_size,
    "n_ubatch": _batch_size,
    "n_threads": _threads,
    "n_threads_batch": _threads,
    "flash_attn": _flash_attention,
    "kv_unified": flag,
    "swa_full": flag,
    "offload_kqv": flag,
    "op_offload": flag,
    "moe_cache_size": partial(integer, high=2**48),
    "embeddings": flag,
    "pooling": _enum("LLAMA_POOLING_TYPE_", "none", "mean", "cls", "last"),
    **CACHE_LAYOUT,
}

_FIELDS = {"flash_attn": "flash_attn_type", "pooling": "pooling_type"}


def checked(
    owner: str, given: Mapping[str, Any], checks: Mapping[str, Check], *also: str
) -> dict[str, Any]:
    """The values as llama.cpp takes them, less those that are None."""
    known_names(owner, given, [*checks, *also])
    return {name: checks[name](name, value) for name, value in given.items() if value is not None}


def fill(struct: Any, values: Mapping[str, Any]) -> Any:
    values = dict(values)
    if hasattr(struct, "load_mode") and values.keys() & {"use_mmap", "use_mlock"}:
        parts = ["MMAP"] * values.pop("use_mmap", True) + ["MLOCK"] * values.pop("use_mlock", False)
        struct.load_mode = getattr(lib, "LLAMA_LOAD_MODE_" + ("_".join(parts) or "NONE"))
    for name, value in values.items():
        field = _FIELDS.get(name, name)
        if not hasattr(struct, field):
            raise ValueError(f"{name} needs a newer llama.cpp than {build.version}; leave it out")
        setattr(struct, field, value)
    return struct
