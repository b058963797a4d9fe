"""Warnings for settings that ask for something and do not get it.

A value that describes what happens anyway (`swa_full=True`, all layers on any GPU) gets none.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from pyllama._support.no_effect import warn_no_effect
from pyllama.core.model.native import NativeModel
from pyllama.raw import lib

Settings: TypeAlias = Mapping[str, Any]
Findings: TypeAlias = Iterator[tuple[list[str], str]]  # the settings, and why they do nothing

_YARN_RAMP = ["yarn_beta_fast", "yarn_beta_slow", "yarn_orig_ctx"]


def check_context(model: NativeModel, given: Settings, used: Settings) -> None:
    for names, reason in (*_of_sizes(given, used), *_of_cache(model, used), *_of_rope(model, used)):
        for name in filter(given.__contains__, names):
            warn_no_effect(name, f"here: {reason}")


def _of_sizes(given: Settings, used: Settings) -> Findings:
    for name in ("n_batch", "n_ubatch"):
        if given.get(name, used[name]) < used[name] == used["n_seq_max"]:
            yield [name], f"it is raised to {used[name]}, the number of sequences"
        elif given.get(name, used[name]) != used[name]:
            yield [name], "a context for embeddings goes by n_ubatch"
    if given.get("n_ubatch", 0) > used["n_batch"]:
        yield ["n_ubatch"], f"it is lowered to n_batch, which is {used['n_batch']}"
    if given["n_seq_max"] > used["n_seq_max"]:
        yield ["n_seq_max"], "an encoder-decoder model has one sequence"
    if used.get("embeddings") and used["kv_unified"] and given.get("kv_unified") is False:
        yield ["kv_unified"], "a context for embeddings always shares its cells"


def _of_cache(model: NativeModel, used: Settings) -> Findings:
    recurrent = lib.llama_model_is_recurrent(model.raw)
    if recurrent or not model.causal:
        types = [name for name in ("type_k", "type_v") if used.get(name) != lib.GGML_TYPE_F16]
        yield types, "this model caches no keys and values"
    flash = used.get("flash_attn") == lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
    if flash and (recurrent or model.architecture in ("grok", "t5", "t5encoder")):
        yield ["flash_attn"], "this model cannot use flash attention"
    if used.get("swa_full") is False and not model.sliding_window:
        yield ["swa_full"], "this model has no sliding window"
    if used.get("moe_cache_size") and not (
        model.on_gpu and int(model.setting("expert_count") or 0)
    ):
        yield ["moe_cache_size"], "it is for a mixture of experts on a GPU"


def _of_rope(model: NativeModel, used: Settings) -> Findings:
    kind = lib.llama_model_rope_type(model.raw)
    # These two report a RoPE type that they never apply.
    if kind == lib.LLAMA_ROPE_TYPE_NONE or model.architecture in ("bert", "starcoder"):
        yield (
            [name for name in used if name.startswith(("rope_", "yarn_"))],
            "this model has no RoPE",
        )
        return
    trained = model.setting("rope.scaling.type") or "linear"
    default = getattr(lib, f"LLAMA_ROPE_SCALING_TYPE_{trained.upper()}", None)
    scaling = used.get("rope_scaling_type", default)
    trained_scale = lib.llama_model_rope_freq_scale_train(model.raw)
    scaled = used.get("rope_freq_scale", trained_scale) != 1
    if scaling == lib.LLAMA_ROPE_SCALING_TYPE_NONE:
        yield ["rope_freq_scale"] * scaled, 'rope_scaling_type is "none"'
        scaled = False
    elif not scaled and trained != "longrope":
        yield ["rope_scaling_type"], "nothing is scaled; set rope_freq_scale"
    if used.get("yarn_ext_factor", scaling == lib.LLAMA_ROPE_SCALING_TYPE_YARN):
        yield ["yarn_attn_factor"], "with YaRN, llama.cpp works it out from rope_freq_scale"
        if not scaled:
            yield [*_YARN_RAMP, "yarn_ext_factor"], "nothing is scaled; set rope_freq_scale"
    else:
        yield _YARN_RAMP, 'YaRN is off; it needs rope_scaling_type="yarn" and rope_freq_scale'
