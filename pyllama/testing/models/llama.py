"""A llama of 0.4 MB with random weights, for tests that need a model but no download."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllama.testing.models.gguf_file import Value, gguf_bytes
from pyllama.testing.models.vocabulary import FIRST_CONTROL, N_VOCAB, vocabulary_metadata

__all__ = ["write_tiny_model"]

# Every row is a multiple of 32 long, as quantised weights and caches need.
WIDTH, HEAD_SIZE, FEED_FORWARD = 64, 32, 96
LAYERS = 2

# With sharper attention or larger logits, a wrong cache changes the logits more. But so does the
# rounding of an F16 cache, and tests need that to stay far smaller than the effect of a fault.
QUERY_GAIN = 1.5
LOGIT_GAIN = 0.5


def write_tiny_model(path: str | os.PathLike[str], seed: int = 0) -> Path:
    """Write the model and return its path. The same seed always gives the same file.

    Its text is noise, but its logits depend on every earlier token and its position. Any text
    survives tokenizing, and greedy decoding never ends by itself.
    """
    weights = llama_weights(RandomWeights(seed))
    return write_model(Path(path), "tiny", "llama", llama_shape(), weights, vocabulary_metadata())


def write_model(
    path: Path,
    name: str,
    architecture: str,
    shape: Mapping[str, Value],
    weights: dict[str, NDArray[np.float32]],
    vocabulary: Mapping[str, Value],
) -> Path:
    metadata: dict[str, Value] = {
        "general.architecture": architecture,
        "general.name": name,
        **{f"{architecture}.{key}": value for key, value in shape.items()},
        **vocabulary,
    }
    path.write_bytes(gguf_bytes(metadata, weights))
    return path


class RandomWeights:
    def __init__(self, seed: int) -> None:
        # Unlike default_rng, its stream is promised not to change with NumPy's version.
        self._random = np.random.RandomState(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> NDArray[np.float32]:
        return (scale * self._random.standard_normal(shape)).astype(np.float32)

    def matrix(self, rows: int, columns: int, gain: float = 1.0) -> NDArray[np.float32]:
        """A matrix that multiplies the typical size of its input by `gain`."""
        return self.normal(rows, columns, scale=gain / math.sqrt(columns))

    def norm(self, size: int = WIDTH) -> NDArray[np.float32]:
        return 1 + self.normal(size, scale=0.1)

    def output(self) -> NDArray[np.float32]:
        matrix = self.matrix(N_VOCAB, WIDTH, LOGIT_GAIN)
        # Control tokens get a logit of 0, so they can be sampled but are never the greedy choice.
        matrix[FIRST_CONTROL:] = 0
        return matrix


def llama_shape() -> dict[str, Value]:
    return {
        "context_length": 4096,
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "feed_forward_length": FEED_FORWARD,
        "attention.head_count": WIDTH // HEAD_SIZE,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
    }


def llama_weights(random: RandomWeights) -> dict[str, NDArray[np.float32]]:
    weights = {
        "token_embd": random.normal(N_VOCAB, WIDTH),
        "output_norm": random.norm(),
        "output": random.output(),
    }
    for layer in range(LAYERS):
        weights |= {
            f"blk.{layer}.attn_norm": random.norm(),
            f"blk.{layer}.attn_q": random.matrix(WIDTH, WIDTH, QUERY_GAIN),
            f"blk.{layer}.attn_k": random.matrix(HEAD_SIZE, WIDTH),
            f"blk.{layer}.attn_v": random.matrix(HEAD_SIZE, WIDTH),
            f"blk.{layer}.attn_output": random.matrix(WIDTH, WIDTH),
            f"blk.{layer}.ffn_norm": random.norm(),
            f"blk.{layer}.ffn_gate": random.matrix(FEED_FORWARD, WIDTH),
            f"blk.{layer}.ffn_up": random.matrix(FEED_FORWARD, WIDTH),
            f"blk.{layer}.ffn_down": random.matrix(WIDTH, FEED_FORWARD),
        }
    return {f"{name}.weight": tensor for name, tensor in weights.items()}
