"""A real embedding model, converted to GGUF."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
from gguf.utility import SafetensorsLocal

from tests.models import write_gguf

REPO = "sentence-transformers/all-MiniLM-L6-v2"


def write_minilm(path):
    """Download the model unless it is cached, write it in F32, and return `path`."""
    config = json.loads(_download("config.json").read_bytes())
    words = _download("vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    fields = {
        "general.name": REPO.partition("/")[2],
        "bert.context_length": config["max_position_embeddings"],
        "bert.block_count": config["num_hidden_layers"],
        "bert.embedding_length": config["hidden_size"],
        "bert.feed_forward_length": config["intermediate_size"],
        "bert.attention.head_count": config["num_attention_heads"],
        "bert.attention.layer_norm_epsilon": config["layer_norm_eps"],
        "bert.attention.causal": False,
        "bert.pooling_type": int(gguf.PoolingType.MEAN),
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": [word if word in special else _respell(word) for word in words],
        "tokenizer.ggml.token_type": [
            gguf.TokenType.CONTROL if word in special else gguf.TokenType.NORMAL for word in words
        ],
        "tokenizer.ggml.token_type_count": config["type_vocab_size"],
        "tokenizer.ggml.bos_token_id": words.index("[CLS]"),
        "tokenizer.ggml.seperator_token_id": words.index("[SEP]"),  # llama.cpp's spelling
        "tokenizer.ggml.unknown_token_id": words.index("[UNK]"),
        "tokenizer.ggml.padding_token_id": words.index("[PAD]"),
        "tokenizer.ggml.mask_token_id": words.index("[MASK]"),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    weights = {}
    for name, tensor in SafetensorsLocal(_download("model.safetensors")).tensors.items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            assert tensor.dtype == "F32"
            stem, _, suffix = name.rpartition(".")
            values = tensor.mmap_bytes().view(np.float32).reshape(tensor.shape)
            weights[f"{names[stem]}.{suffix}"] = values
    return write_gguf(path, "bert", fields, weights)


def _respell(word):
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    return word.removeprefix("##") if word.startswith("##") else f"▁{word}"


def _download(filename):
    cached = huggingface_hub.try_to_load_from_cache(REPO, filename)
    return Path(
        cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(REPO, filename)
    )
