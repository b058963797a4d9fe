"""The arguments of `Llama(...)`, and what they come to for a `Model` and its contexts."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pyllama import Drafter, checked
from pyllama.llama_cpp.llama_speculative import LlamaPromptLookupDecoding

RANDOM_SEED = 0xFFFFFFFF
_MICRO_BATCH = 512
# Arguments of earlier releases and of other libraries, which llama-cpp-python also ignores.
_OBSOLETE = {"device", "f16_kv", "hf_tokenizer_path", "low_vram", "mul_mat_q", "n_gqa", "n_parts"}
# Contexts take these as they are.
_SAME = ("offload_kqv", "op_offload", "flash_attn", "rope_freq_base", "rope_freq_scale")
_YARN = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow", "yarn_orig_ctx")
# For each argument that is a C enum: the prefix of its members, and those that pyllama takes.
_CACHE_TYPES = "GGML_TYPE_", "f32 f16 bf16 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl"
_ENUMS = {
    "split_mode": ("LLAMA_SPLIT_MODE_", "none layer row"),
    "rope_scaling_type": ("LLAMA_ROPE_SCALING_TYPE_", "none linear yarn longrope"),
    "pooling_type": ("LLAMA_POOLING_TYPE_", "none mean cls last rank"),
    "type_k": _CACHE_TYPES,
    "type_v": _CACHE_TYPES,
}


@dataclass(frozen=True)
class Settings:
    """llama-cpp-python's arguments, with its defaults but for `use_mmap`."""

    model_path: str
    n_gpu_layers: int = 0
    split_mode: int = 1
    main_gpu: int = 0
    tensor_split: Sequence[float] | None = None
    vocab_only: bool = False
    use_mmap: bool | None = None  # pyllama's default, so that the file may change afterwards
    use_mlock: bool = False
    kv_overrides: Mapping[str, bool | int | float | str] | None = None
    seed: int = RANDOM_SEED
    n_ctx: int = 512
    n_batch: int = 512
    n_ubatch: int = 512
    n_threads: int | None = None
    n_threads_batch: int | None = None
    rope_scaling_type: int = -1
    pooling_type: int = -1
    attention_type: int = -1
    rope_freq_base: float = 0.0
    rope_freq_scale: float = 0.0
    yarn_ext_factor: float = -1.0
    yarn_attn_factor: float = 1.0
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_orig_ctx: int = 0
    logits_all: bool = False
    embedding: bool = False
    offload_kqv: bool = True
    flash_attn: bool = False
    op_offload: bool | None = None
    last_n_tokens_size: int = 64
    lora_path: str | None = None
    lora_scale: float = 1.0
    chat_format: str | None = None
    chat_handler: Callable[..., Any] | None = None
    draft_model: Callable[..., Any] | None = None
    tokenizer: Any = None
    type_k: int | None = None
    type_v: int | None = None
    spm_infill: bool = False
    # These cannot change an answer, and are only kept.
    lora_base: str | None = None
    no_perf: bool = False
    numa: bool | int = False
    swa_full: bool | None = None
    verbose: bool = True

    @classmethod
    def of(cls, model_path: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Self:
        """Unknown names are ignored, as in llama-cpp-python, but with a warning."""
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := sorted(arguments.keys() - known - _OBSOLETE):
            warnings.warn(f"Llama() has no use for {', '.join(unknown)}", stacklevel=3)
        given = {name: arguments[name] for name in known if arguments.get(name) is not None}
        return cls(os.fspath(model_path), **given)

    def model_params(self) -> dict[str, Any]:
        params = self._changed("main_gpu", "split_mode", "tensor_split", "kv_overrides")
        params |= {name: bool(getattr(self, name)) for name in ("vocab_only", "use_mmap")}
        params |= {"use_mlock": bool(self.use_mlock), "n_gpu_layers": max(self.n_gpu_layers, -1)}
        return params | {"mmproj": getattr(self.chat_handler, "clip_model_path", None)}

    def context_params(self) -> dict[str, Any]:
        """What every context takes. `flash_attn=False` and small batches would only cost time."""
        params = self._changed(*_SAME, *_YARN, "rope_scaling_type", "type_k", "type_v")
        for name in ("n_threads", "n_threads_batch"):
            if (getattr(self, name) or 0) > 0:
                params[name] = getattr(self, name)
        for name in params.keys() & {"offload_kqv", "op_offload", "flash_attn"}:
            params[name] = bool(params[name])
        if (size := min(self.n_batch, self.n_ubatch)) > _MICRO_BATCH:
            params["n_ubatch"] = size
        return params

    def pooling(self) -> str | None:
        return self._changed("pooling_type").get("pooling_type")

    def speculate(self) -> bool | Drafter:
        draft = self.draft_model
        if draft is None or type(draft) is LlamaPromptLookupDecoding:
            return True
        if not callable(draft):
            raise TypeError(f"draft_model must be a LlamaDraftModel, not {draft!r:.80}")
        return lambda tokens, _: [int(token) for token in draft(np.array(tokens, np.intc))]

    def _changed(self, *names: str) -> dict[str, Any]:
        """Those of the settings that are not at their defaults, with each enum as its name."""
        values = {name: getattr(self, name) for name in names}
        return {
            name: _member(name, value) if name in _ENUMS else value
            for name, value in values.items()
            if value != getattr(Settings, name)
        }


def constructor_signature() -> inspect.Signature:
    """What `Llama.__init__` takes, for wrappers that choose their options by it."""
    path, *others = inspect.signature(Settings).parameters.values()
    own = inspect.Parameter("self", path.kind)
    rest = inspect.Parameter("kwargs", path.VAR_KEYWORD)
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in others]
    return inspect.Signature([own, path, *keywords, rest])


def _member(argument: str, value: object) -> str:
    prefix, names = _ENUMS[argument]
    members = {getattr(checked.lib, prefix + name.upper()): name for name in names.split()}
    if value not in members:
        choices = ", ".join(prefix + name.upper() for name in members.values())
        raise ValueError(f"{argument}={value!r} is not supported; use one of {choices}")
    return members[value]
