"""Who owns llama.cpp's handles. All else about the checked API follows from the signatures."""

from typing import Literal, NamedTuple


class HandleType(NamedTuple):
    sharing: Literal["shared", "thread-bound", "part"]
    """Which threads may use it. A *part* comes from another handle, as a context's memory does,
    and has that handle's owner and lifetime."""
    freed_by: str = ""
    """The functions that free it, separated by spaces. A given llama.cpp may lack some of them."""
    keeps: str = ""
    """Handle types, separated by spaces. The object points to the arguments of these types that it
    was made from, so those must not be freed before it is."""
    freed_with_kept: bool = False
    """Whether it is freed along with the object that it keeps, as an adapter is with its model."""
    internal: bool = False
    """Whether llama.cpp also makes these for itself, and passes them in callbacks and fields."""


def _bound(freed_by: str, keeps: str = "", internal: bool = False) -> HandleType:
    return HandleType("thread-bound", freed_by, keeps, internal=internal)


HANDLE_TYPES = {
    "llama_model": HandleType("shared", "llama_model_free llama_free_model"),
    "llama_vocab": HandleType("part"),
    "llama_adapter_lora": HandleType("shared", "llama_adapter_lora_free", "llama_model", True),
    "llama_context": _bound("llama_free", "llama_model"),
    "llama_memory_i": HandleType("part"),
    "llama_batch_ext": _bound("llama_batch_ext_free", "llama_context"),
    "llama_sampler": _bound("llama_sampler_free", "llama_vocab llama_model", internal=True),
    "mtmd_context": _bound("mtmd_free", "llama_model"),
    "mtmd_bitmap": _bound("mtmd_bitmap_free"),
    "mtmd_input_chunks": _bound("mtmd_input_chunks_free"),
    "mtmd_input_chunk": _bound("mtmd_input_chunk_free"),
    "mtmd_image_tokens": HandleType("part"),
    "mtmd_batch": _bound("mtmd_batch_free", "mtmd_context"),
    "mtmd_audio_stream": _bound("mtmd_audio_stream_free", "mtmd_context"),
    "mtmd_gen_state": _bound("mtmd_gen_state_free", "mtmd_context"),
    "mtmd_helper_resampler": _bound("mtmd_helper_resampler_free"),
    "mtmd_helper_video": _bound("mtmd_helper_video_free", "mtmd_context"),
    "mtmd_helper_gen_audio": _bound("mtmd_helper_gen_audio_free", "llama_context mtmd_context"),
    "gguf_context": _bound("gguf_free"),
    "ggml_context": _bound("ggml_free", internal=True),
    "ggml_cgraph": HandleType("part"),
    "ggml_gallocr": _bound("ggml_gallocr_free"),
    "ggml_backend": _bound("ggml_backend_free", internal=True),
    "ggml_backend_buffer": _bound("ggml_backend_buffer_free", internal=True),
    "ggml_backend_event": _bound("ggml_backend_event_free"),
    "ggml_backend_sched": _bound("ggml_backend_sched_free", "ggml_backend", internal=True),
    "ggml_threadpool": _bound("ggml_threadpool_free", internal=True),
    "ggml_opt_context": _bound("ggml_opt_free", internal=True),
    "ggml_opt_dataset": _bound("ggml_opt_dataset_free"),
    "ggml_opt_result": _bound("ggml_opt_result_free", internal=True),
}

MAKERS = r"_(init|new|load|create|clone|copy|alloc|buffer_from|get_placeholder|get_voice)(_|$)"
"""If the name of a function that returns a handle matches this, the handle is a new object that the
caller has to free. Any other function returns an object that exists already."""

MOVES = {
    # "adopts": the first handle takes the second over, and will free it.
    # "releases": it gives up an object that it had adopted, and returns that.
    "llama_sampler_chain_add": "adopts",
    "llama_sampler_chain_remove": "releases",
    # "keeps": the first handle points to the other handles from now on.
    # "replaces": the same, but it lets go of those from the function's previous call.
    "llama_set_sampler": "keeps",
    "mtmd_batch_add_chunk": "keeps",
    "llama_set_adapters_lora": "replaces",
    "llama_set_ctx_state_src": "replaces",
    "llama_attach_threadpool": "replaces",
    "ggml_backend_cpu_set_threadpool": "replaces",
}

CLEARS = {
    # The function frees the parts of its argument of this type, so pointers to them go stale.
    "mtmd_tokenize": "mtmd_input_chunks",
    "mtmd_tokenize_from_parts": "mtmd_input_chunks",
    "llama_sampler_chain_remove": "llama_sampler",
    "ggml_reset": "ggml_context",
}

NULLABLE = {
    # A regex of function names, and the handle type that may be null in those functions. With `:n`
    # that holds only for the argument in position n. A function that frees always accepts null.
    "llama_memory_.*": "llama_memory_i",
    "llama_set_sampler|llama_sampler_chain_get": "llama_sampler",
    "llama_set_ctx_state_src:1": "llama_context",
    "mtmd_init_from_file": "llama_model",
    "mtmd_decode_use_non_causal": "mtmd_input_chunk",
    "mtmd_gen_audio_process": "mtmd_gen_state",
    "mtmd_helper_(model_can_chat|get_capabilities)": "mtmd_context",
    "llama_attach_threadpool|ggml_graph_plan|ggml_backend_cpu_set_threadpool": "ggml_threadpool",
    "(llama|ggml)_opt_epoch|ggml_opt_eval": "ggml_opt_result",
    "ggml_graph_dump_dot:1": "ggml_cgraph",
}
