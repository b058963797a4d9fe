"""Converts a Whisper from Hugging Face to whisper.cpp's format. `make test-whisper` runs it.

The file is little-endian, and has no padding: a magic number, the model's sizes, the mel filters,
the vocabulary, and then tensors until it ends.
"""

import argparse
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MAGIC = 0x67676D6C
F32, F16 = 0, 1
SIZES = [
    "vocab_size",
    *["max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"],
    *["max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"],
    "num_mel_bins",
]
# whisper.cpp wants OpenAI's names. These replacements are made in order.
RENAMED = {
    "model.": "",
    "layers": "blocks",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def vocabulary(ids: dict[str, int]) -> Iterator[bytes]:
    # In vocab.json a visible byte stands for itself, and the others are numbered from U+0100.
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    to_latin1 = dict(enumerate(hidden, 0x100))
    yield integers(len(ids))
    for token in sorted(ids, key=ids.get):
        text = token.translate(to_latin1).encode("latin-1")
        yield integers(len(text)) + text


def tensor(name: str, values: np.ndarray) -> Iterator[bytes]:
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    half = values.ndim > 1 and "positional" not in name
    if "conv" in name and values.ndim == 1:
        values = values[:, None]  # a convolution's bias is a column
    yield integers(values.ndim, len(name), F16 if half else F32, *reversed(values.shape))
    yield name.encode()
    yield values.astype("<f2" if half else "<f4").tobytes()


def converted(repo: str) -> Iterator[bytes]:
    config, features, ids = (
        json.loads(Path(hf_hub_download(repo, f"{name}.json")).read_bytes())
        for name in ["config", "preprocessor_config", "vocab"]
    )
    yield integers(MAGIC, *(config[size] for size in SIZES), F16)
    filters = np.array(features["mel_filters"], "<f4")
    yield integers(*filters.shape) + filters.tobytes()
    yield from vocabulary(ids)
    for name, values in load_file(hf_hub_download(repo, "model.safetensors")).items():
        yield from tensor(name, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("repo", help="one that lists its mel filters, as openai/whisper-tiny does")
    options = parser.parse_args()

    options.output.parent.mkdir(parents=True, exist_ok=True)
    partial = options.output.with_suffix(".partial")  # make must not take half a file for done
    with partial.open("wb") as file:
        file.writelines(converted(options.repo))
    partial.replace(options.output)


if __name__ == "__main__":
    main()
