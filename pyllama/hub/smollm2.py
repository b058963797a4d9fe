"""SmolLM2's safetensors and tokenizer, written as the GGUF that llama.cpp expects."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from pyllama.errors import ModelLoadError

SOURCES = ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")

_TYPES = {
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_VALUES_AT_ONCE = 1 << 16


def convert(name: str, sources: Mapping[str, Path], quantize: str, target: Path) -> None:
    """Write the model to `target`, one tensor at a time.

    The same sources must give the same bytes in every release, because a saved state knows its
    model by a hash of the file.
    """
    matrix_type, file_type = _TYPES[quantize]
    try:
        config, tokenizer_config, tokenizer = (
            json.loads(sources[source].read_bytes()) for source in SOURCES[:3]
        )
        with contextlib.closing(gguf.GGUFWriter(target, "llama")) as writer:
            writer.add_name(name)
            writer.add_file_type(file_type)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            _add_hyperparameters(writer, config)
            _add_vocabulary(writer, tokenizer, tokenizer_config)
            _write_weights(writer, config, sources["model.safetensors"], matrix_type)
    except (KeyError, ValueError) as error:
        raise ModelLoadError(
            f"cannot convert {name}: its files are damaged, or not laid out as SmolLM2's are "
            f"({error!r}). Delete {sources['config.json'].parents[2]} to fetch them again, "
            "or use llama.cpp's convert_hf_to_gguf.py"
        ) from error


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("not a llama with plain rotary positions")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def _head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: dict[str, Any], tokenizer_config: dict[str, Any]
) -> None:
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    texts = {token_id: text for text, token_id in ids.items()}
    types = [gguf.TokenType.NORMAL] * len(texts)
    for token in added:
        special = token["special"]
        types[token["id"]] = gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
    merges = tokenizer["model"]["merges"]  # "a b" in older files, ["a", "b"] in newer ones

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[token_id] for token_id in range(len(texts))])
    writer.add_token_types(types)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(ids[tokenizer_config["bos_token"]])
    writer.add_eos_token_id(ids[tokenizer_config["eos_token"]])
    writer.add_unk_token_id(ids[tokenizer_config["unk_token"]])
    writer.add_add_bos_token(tokenizer_config.get("add_bos_token", False))
    writer.add_add_space_prefix(False)
    # Only the -Instruct models have a padding token and a chat template.
    if padding := tokenizer_config.get("pad_token"):
        writer.add_pad_token_id(ids[padding])
    if template := tokenizer_config.get("chat_template"):
        writer.add_chat_template(template)


def _write_weights(
    writer: gguf.GGUFWriter,
    config: dict[str, Any],
    safetensors: Path,
    matrix_type: gguf.GGMLQuantizationType,
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # A GGUF file describes all its tensors before the data of the first, so this takes two passes.
    tensors = []
    for source_name, tensor in SafetensorsLocal(safetensors).tensors.items():
        name = names[source_name.removesuffix(".weight")]
        # The tensors with one dimension are norm weights, which llama.cpp needs in F32.
        kind = matrix_type if len(tensor.shape) == 2 else gguf.GGMLQuantizationType.F32
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(
            f"{name}.weight", byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind
        )
        tensors.append((name, tensor, kind))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor, kind in tensors:
        rows = _encode(tensor, kind)
        if name.endswith(("attn_q", "attn_k")):
            rows = _permute_for_rope(rows, _head_size(config))
        writer.write_tensor_data(rows)


def _encode(tensor: LocalTensor, kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    """The tensor's rows as bytes of the type `kind`.

    The conversion goes through F32. It is done a piece at a time, so that there is never an F32
    copy of the whole tensor in memory.
    """
    if tensor.dtype != "BF16":
        raise ValueError(f"weights are {tensor.dtype}, not BF16")
    rows = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    unfilled = rows.reshape(-1)
    count = math.prod(tensor.shape)
    with tensor.data_range.filename.open("rb") as file:
        file.seek(tensor.data_range.offset)
        for start in range(0, count, _VALUES_AT_ONCE):
            size = 2 * min(_VALUES_AT_ONCE, count - start)
            data = file.read(size)
            if len(data) != size:
                raise ValueError("the weights are cut off")
            values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType.BF16)
            piece = gguf.quantize(values, kind).view(np.uint8)
            unfilled[: piece.size] = piece
            unfilled = unfilled[piece.size :]
    return rows


def _permute_for_rope(rows: NDArray[np.uint8], head_size: int) -> NDArray[np.uint8]:
    """Reorder the rows of a query or key matrix for llama.cpp's rotary position embedding.

    RoPE rotates a head's dimensions in pairs. transformers pairs row i with row i + head_size / 2,
    and llama.cpp pairs neighbours. So a head of 6 rows is put in the order 0, 3, 1, 4, 2, 5.
    """
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    heads = rows.reshape(-1, head_size, rows.shape[1])
    return heads[:, within_head].reshape(rows.shape)
