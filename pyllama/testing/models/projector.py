"""Vision models with random weights: a projector, and a text model that fits it."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllama.testing.models.architectures import ARCHITECTURES
from pyllama.testing.models.gguf_file import Value, gguf_bytes
from pyllama.testing.models.llama import WIDTH, RandomWeights, write_model
from pyllama.testing.models.vocabulary import vocabulary_metadata

__all__ = ["VISION_KINDS", "write_tiny_projector", "write_tiny_vision_model"]

_QWEN_MARKERS = ("<|vision_start|>", "<|vision_end|>")
# For each kind: the text architecture, the projector's type, and the tokens around a picture.
_KINDS = {
    # Causal. A picture is 2 or 4 tiles and an overview, of 4 cells each, with text between them.
    "idefics3": ("llama", "idefics3", ("<fake_token_around_image>", "<global-img>")),
    # Non-causal, with a sliding window. A picture is 9 cells.
    "gemma3": ("gemma3", "gemma3", ("<start_of_image>", "<end_of_image>")),
    # M-RoPE. A cell is 8 by 8 pixels, and a picture is scaled to between 4 and 30 of them.
    "qwen2vl": ("qwen2vl", "qwen2vl_merger", _QWEN_MARKERS),
    # The same, with a recurrent layer.
    "qwen35": ("qwen35", "qwen2vl_merger", _QWEN_MARKERS),
}
VISION_KINDS = tuple(_KINDS)
# Non-causal, and a larger picture takes more cells. It is not listed, because mtmd scales even the
# smallest picture to 70 cells or more, which is too many for small contexts.
_KINDS["gemma4"] = ("gemma3", "gemma4v", ("<|image>", "<image|>"))

_VISION_WIDTH, _VISION_FEED_FORWARD = 32, 64
_PATCH, _MERGE = 4, 2  # a cell is 2 by 2 patches of 4 by 4 pixels
_CELL = _PATCH * _MERGE


def write_tiny_vision_model(path: str | os.PathLike[str], kind: str, seed: int = 0) -> Path:
    """Write the text model for a projector of one of `VISION_KINDS`, and return its path."""
    architecture, _, markers = _KINDS[kind]
    shape, weights = ARCHITECTURES[architecture](RandomWeights(seed))
    vocabulary = vocabulary_metadata(markers)
    return write_model(Path(path), f"tiny {kind}", architecture, shape, weights, vocabulary)


def write_tiny_projector(path: str | os.PathLike[str], kind: str, seed: int = 0) -> Path:
    """Write an mmproj file of one of `VISION_KINDS`, and return its path."""
    projector = _KINDS[kind][1]
    random = RandomWeights(seed)
    shape, weights = _PROJECTORS[projector](random)
    shape |= {
        "embedding_length": _VISION_WIDTH,
        "feed_forward_length": _VISION_FEED_FORWARD,
        "block_count": 1,
        "projection_dim": WIDTH,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-5,
        "patch_size": _PATCH,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata: dict[str, Value] = {
        "general.architecture": "clip",
        "general.name": f"tiny {kind} projector",
        "clip.projector_type": projector,
        "clip.has_vision_encoder": True,
        **{f"clip.vision.{key}": value for key, value in shape.items()},
    }
    path = Path(path)
    path.write_bytes(gguf_bytes(metadata, _vision_transformer(random) | weights))
    return path


_Part = tuple[dict[str, Value], dict[str, NDArray[np.float32]]]


def _patch_kernel(random: RandomWeights) -> NDArray[np.float32]:
    return random.matrix(_VISION_WIDTH, 3 * _PATCH**2, gain=2).reshape(-1, 3, _PATCH, _PATCH)


def _vision_transformer(random: RandomWeights) -> dict[str, NDArray[np.float32]]:
    layers = {f"attn_{name}": (_VISION_WIDTH, _VISION_WIDTH) for name in ("q", "k", "v", "out")}
    layers["ffn_up"] = (_VISION_FEED_FORWARD, _VISION_WIDTH)
    layers["ffn_down"] = (_VISION_WIDTH, _VISION_FEED_FORWARD)
    weights = {"v.patch_embd.weight": _patch_kernel(random)}
    for name, (rows, columns) in layers.items():
        weights[f"v.blk.0.{name}.weight"] = random.matrix(rows, columns, gain=0.5)
        weights[f"v.blk.0.{name}.bias"] = random.normal(rows, scale=0.1)
    for name in ("blk.0.ln1", "blk.0.ln2", "post_ln"):
        weights[f"v.{name}.weight"] = random.norm(_VISION_WIDTH)
        weights[f"v.{name}.bias"] = random.normal(_VISION_WIDTH, scale=0.1)
    return weights


def _square(random: RandomWeights, cells_per_side: int) -> _Part:
    """The shape and the position embeddings of an encoder for square pictures of a fixed size."""
    patches = (cells_per_side * _MERGE) ** 2
    return (
        {"image_size": cells_per_side * _CELL, "projector.scale_factor": _MERGE},
        {"v.position_embd.weight": random.normal(patches, _VISION_WIDTH, scale=0.2)},
    )


def _idefics3(random: RandomWeights) -> _Part:
    shape, weights = _square(random, 2)
    shape["preproc_image_size"] = 4 * _CELL
    weights["mm.model.fc.weight"] = random.matrix(WIDTH, _VISION_WIDTH * _MERGE**2)
    return shape, weights


def _gemma3(random: RandomWeights) -> _Part:
    shape, weights = _square(random, 3)
    weights["mm.soft_emb_norm.weight"] = random.norm(_VISION_WIDTH)
    weights["mm.input_projection.weight"] = random.matrix(WIDTH, _VISION_WIDTH).T
    return shape, weights


def _gemma4(random: RandomWeights) -> _Part:
    shape, weights = _square(random, 3)
    # A table for each axis, with a row for each patch of the longest picture.
    weights["v.position_embd.weight"] = random.normal(2, 1120 * _MERGE, _VISION_WIDTH, scale=0.2)
    weights["mm.input_projection.weight"] = random.matrix(WIDTH, _VISION_WIDTH)
    return shape, weights


def _qwen2vl(random: RandomWeights) -> _Part:
    merged = _VISION_WIDTH * _MERGE**2
    shape: dict[str, Value] = {
        "image_size": 4 * _CELL,
        "image_min_pixels": 4 * _CELL**2,
        "image_max_pixels": 30 * _CELL**2,
    }
    return shape, {
        "v.patch_embd.weight.1": _patch_kernel(random),
        "mm.0.weight": random.matrix(merged, merged),
        "mm.0.bias": random.normal(merged, scale=0.1),
        "mm.2.weight": random.matrix(WIDTH, merged, gain=1.5),
        "mm.2.bias": random.normal(WIDTH, scale=0.1),
    }


_PROJECTORS = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "qwen2vl_merger": _qwen2vl,
}
