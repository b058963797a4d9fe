"""Variations on the tiny llama.

Each function returns a *shape*, which is the architecture's GGUF metadata without its prefix, and
the weights by tensor name.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyllama.testing.models.gguf_file import Value
from pyllama.testing.models.llama import (
    FEED_FORWARD,
    HEAD_SIZE,
    LAYERS,
    QUERY_GAIN,
    WIDTH,
    RandomWeights,
    llama_shape,
    llama_weights,
)
from pyllama.testing.models.vocabulary import N_VOCAB, control_token

WINDOW = 8
ENCODER_LENGTH = 64
_BUCKETS = 32
_MEAN_POOLING = 1

_Model = tuple[dict[str, Value], dict[str, NDArray[np.float32]]]
# M-RoPE divides a head's pairs of dimensions between time, row and column. Only the first pairs
# rotate fast enough for a wrong position to show in the logits, so each of the three gets some.
_MROPE: dict[str, Value] = {"rope.dimension_sections": [2, 2, 12, 0]}


def _llama(random: RandomWeights) -> _Model:
    return llama_shape(), llama_weights(random)


def _gemma3(random: RandomWeights) -> _Model:
    """Layer 0 sees the last `WINDOW` tokens, and layer 1 sees all."""
    shape, weights = _llama(random)
    shape |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
    weights["token_embd.weight"] /= WIDTH**0.5  # Gemma multiplies by this
    for layer in range(LAYERS):
        weights |= {
            f"blk.{layer}.attn_q_norm.weight": random.norm(HEAD_SIZE) * QUERY_GAIN,
            f"blk.{layer}.attn_k_norm.weight": random.norm(HEAD_SIZE),
            f"blk.{layer}.post_attention_norm.weight": random.norm() / 2,
            f"blk.{layer}.post_ffw_norm.weight": random.norm() / 2,
        }
    return shape, weights


def _qwen2vl(random: RandomWeights) -> _Model:
    shape, weights = _llama(random)
    for layer in range(LAYERS):
        for name, size in (("q", WIDTH), ("k", HEAD_SIZE), ("v", HEAD_SIZE)):
            weights[f"blk.{layer}.attn_{name}.bias"] = random.normal(size, scale=0.1)
    return shape | _MROPE, weights


def _qwen35(random: RandomWeights) -> _Model:
    """Layer 0 is a gated delta net, and layer 1 has attention with M-RoPE."""
    heads, kernel = WIDTH // HEAD_SIZE, 4
    shape, llama = _llama(random)
    shape |= {
        "rope.dimension_sections": [6, 5, 5, 0],  # interleaved
        "full_attention_interval": 2,
        "ssm.conv_kernel": kernel,
        "ssm.inner_size": WIDTH,
        "ssm.state_size": HEAD_SIZE,
        "ssm.time_step_rank": heads,
        "ssm.group_count": heads,
    }
    replaced = tuple(f"blk.0.attn_{name}." for name in ("q", "k", "v", "output"))
    weights = {
        name.replace("ffn_norm", "post_attention_norm"): tensor
        for name, tensor in llama.items()
        if not name.startswith(replaced)
    }
    return shape, weights | {
        "blk.0.attn_qkv.weight": random.matrix(3 * WIDTH, WIDTH),
        "blk.0.attn_gate.weight": random.matrix(WIDTH, WIDTH),
        "blk.0.ssm_conv1d.weight": random.matrix(3 * WIDTH, kernel),
        "blk.0.ssm_dt.bias": random.normal(heads, scale=0.1) - 2,
        "blk.0.ssm_a": -np.exp(random.normal(heads, scale=0.1) - 3),  # a slow decay
        "blk.0.ssm_beta.weight": random.matrix(heads, WIDTH),
        "blk.0.ssm_alpha.weight": random.matrix(heads, WIDTH, gain=0.5),
        "blk.0.ssm_norm.weight": random.norm(HEAD_SIZE),
        "blk.0.ssm_out.weight": random.matrix(WIDTH, WIDTH),
        "blk.1.attn_q.weight": random.matrix(2 * WIDTH, WIDTH),  # queries and their gates
        "blk.1.attn_q_norm.weight": random.norm(HEAD_SIZE) * QUERY_GAIN,
        "blk.1.attn_k_norm.weight": random.norm(HEAD_SIZE),
    }


def _bert(random: RandomWeights) -> _Model:
    """An encoder with mean pooling."""
    shape = llama_shape() | {
        "context_length": ENCODER_LENGTH,
        "attention.head_count_kv": WIDTH // HEAD_SIZE,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.causal": False,
        "pooling_type": _MEAN_POOLING,
    }
    weights = {
        "token_embd.weight": random.normal(N_VOCAB, WIDTH),
        "token_types.weight": random.normal(2, WIDTH, scale=0.1),
        "position_embd.weight": random.normal(ENCODER_LENGTH, WIDTH, scale=0.5),
    }
    norms = ["token_embd_norm"]
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_output_norm", f"blk.{layer}.layer_output_norm"]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            weights[f"blk.{layer}.{name}.weight"] = random.matrix(WIDTH, WIDTH)
        weights[f"blk.{layer}.ffn_up.weight"] = random.matrix(FEED_FORWARD, WIDTH)
        weights[f"blk.{layer}.ffn_down.weight"] = random.matrix(WIDTH, FEED_FORWARD)
    for name in norms:
        weights[f"{name}.weight"] = random.norm()
        weights[f"{name}.bias"] = random.normal(WIDTH, scale=0.1)
    return shape, weights


def _t5(random: RandomWeights) -> _Model:
    """One encoder layer and one decoder layer. Decoding starts from BOS."""
    heads = WIDTH // HEAD_SIZE
    shape = llama_shape() | {
        "context_length": 512,
        "block_count": 1,
        "attention.head_count_kv": heads,
        "attention.relative_buckets_count": _BUCKETS,
        "decoder_start_token_id": control_token("<s>"),
    }
    weights = {"token_embd": random.normal(N_VOCAB, WIDTH), "output": random.output()}
    for side in ("enc", "dec"):
        weights |= {
            f"{side}.output_norm": random.norm(),
            f"{side}.blk.0.attn_rel_b": random.normal(_BUCKETS, heads),
            f"{side}.blk.0.ffn_norm": random.norm(),
            f"{side}.blk.0.ffn_up": random.matrix(FEED_FORWARD, WIDTH),
            f"{side}.blk.0.ffn_down": random.matrix(WIDTH, FEED_FORWARD),
        }
    for attention in ("enc.blk.0.attn", "dec.blk.0.attn", "dec.blk.0.cross_attn"):
        weights[f"{attention}_norm"] = random.norm()
        # T5 does not scale its attention scores, so the queries do.
        weights[f"{attention}_q"] = random.matrix(WIDTH, WIDTH, QUERY_GAIN / HEAD_SIZE**0.5)
        for part in "kvo":
            weights[f"{attention}_{part}"] = random.matrix(WIDTH, WIDTH)
    return shape, {f"{name}.weight": tensor for name, tensor in weights.items()}


ARCHITECTURES: dict[str, Callable[[RandomWeights], _Model]] = {
    "llama": _llama,
    "gemma3": _gemma3,
    "qwen2vl": _qwen2vl,
    "qwen35": _qwen35,
    "bert": _bert,
    "t5": _t5,
}
