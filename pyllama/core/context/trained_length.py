"""The longest sequence that a model can read. Past it, answers get worse, with no error.

That is usually the `context_length` in the model's file. But a file with a `context_length` of
32,768 may also have YaRN switched on, with an original length of 32,768 and a factor of 4. Such a
model reads 131,072 tokens.
"""

from collections.abc import Mapping
from typing import Any

from pyllama.core.model.native import NativeModel
from pyllama.raw import lib

_DEFAULT_ROPE_BASE = 10_000.0
_SCALING_KEYS = ("rope.scaling.factor", "rope.scale_linear", "rope.freq_base")


def trained_length(model: NativeModel, context_params: Mapping[str, Any]) -> int | None:
    """None if the file gives no length, or if the caller has scaled RoPE in order to pass it."""
    if not model.n_ctx_train or _scaling_was_asked_for(model, context_params):
        return None
    # In most files, n_ctx_train already includes the file's own RoPE scaling. But where YaRN was
    # switched on after training, as Qwen advises, n_ctx_train is still the original length.
    original = int(model.setting("rope.scaling.original_context_length") or 0)
    if (context_params.get("rope_scaling_type") or model.setting("rope.scaling.type")) == "none":
        return model.n_ctx_train
    scaled = round(original / lib.llama_model_rope_freq_scale_train(model.raw))
    return max(model.n_ctx_train, scaled)


def _scaling_was_asked_for(model: NativeModel, params: Mapping[str, Any]) -> bool:
    """Only settings that stretch positions count: a smaller frequency scale, or a larger base."""
    if lib.llama_model_rope_type(model.raw) == lib.LLAMA_ROPE_TYPE_NONE:
        return False
    if any(model.overrides.get(f"{model.architecture}.{key}", 1) != 1 for key in _SCALING_KEYS):
        return True
    trained_base = float(model.setting("rope.freq_base") or _DEFAULT_ROPE_BASE)
    if (params.get("rope_freq_base") or 0) > trained_base:
        return True
    scale = params.get("rope_freq_scale")
    if scale is None or params.get("rope_scaling_type") == "none":
        return False
    return bool(scale < lib.llama_model_rope_freq_scale_train(model.raw))
