"""Tiny random-weight models of each kind that llama.cpp treats differently, and adapters."""

from pathlib import Path

import gguf
import numpy as np

from pyllama.testing.models import vocabulary
from pyllama.testing.models.architectures import ARCHITECTURES
from pyllama.testing.models.architectures import ENCODER_LENGTH as ENCODER_LENGTH
from pyllama.testing.models.architectures import WINDOW as WINDOW
from pyllama.testing.models.llama import (
    LAYERS,
    WIDTH,
    RandomWeights,
    llama_shape,
    llama_weights,
)

_INNER, _STATE, _KERNEL, _STEP_RANK = 2 * WIDTH, 16, 4, 4
_SSM_SHAPE = {
    "ssm.conv_kernel": _KERNEL,
    "ssm.inner_size": _INNER,
    "ssm.state_size": _STATE,
    "ssm.time_step_rank": _STEP_RANK,
}


def write_model(path, kind="plain", seed=0, metadata=None, *, sentencepiece=False, nan=False):
    """Write a model of one of `KINDS`, and return its path.

    `metadata` adds or replaces GGUF keys, and None as a value removes one. "{arch}" in a key
    stands for the architecture: {"{arch}.rope.freq_base": -1.0, "tokenizer.chat_template": None}.
    `sentencepiece` swaps in a vocabulary of the same size with byte fallback and a space prefix.
    `nan=True` makes every logit NaN; `nan=TOKEN` spoils only that token's embedding, and so the
    sequences that hold it.
    """
    architecture, shape, weights = _BUILDERS[kind](RandomWeights(seed))
    fields = {
        "general.name": f"tiny {kind}",
        **{f"{architecture}.{key}": value for key, value in shape.items()},
        **vocabulary.vocabulary_metadata(),
    }
    if kind == "encoder":
        fields["tokenizer.ggml.token_type_count"] = 2
    if sentencepiece:
        fields |= _sentencepiece_vocabulary()
    fields |= {key.format(arch=architecture): value for key, value in (metadata or {}).items()}
    if nan is not False:
        weights["token_embd.weight"][slice(None) if nan is True else nan] = np.nan
    return write_gguf(path, architecture, fields, weights)


def write_deep_model(path, layers, feed_forward, experts=0):
    """Write a llama with many wide layers, or a mixture of experts, and return its path."""
    random = RandomWeights(0)
    shape = llama_shape() | {"block_count": layers, "feed_forward_length": feed_forward}
    shape["context_length"] = 2**17
    weights = _without(llama_weights(random), "blk.")
    wide, narrow = (feed_forward, WIDTH), (WIDTH, feed_forward)
    for layer in range(layers):
        own = {
            name.removeprefix("blk.0."): tensor
            for name, tensor in llama_weights(random).items()
            if name.startswith(("blk.0.attn_", "blk.0.ffn_norm"))
        }
        for name, size in {"ffn_gate": wide, "ffn_up": wide, "ffn_down": narrow}.items():
            if experts:
                own[f"{name}_exps.weight"] = np.stack(
                    [random.matrix(*size) for _ in range(experts)]
                )
            else:
                own[f"{name}.weight"] = random.matrix(*size)
        if experts:
            own["ffn_gate_inp.weight"] = random.matrix(experts, WIDTH)
        weights |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    if experts:  # all are used, so that rounding cannot change which
        shape |= {"expert_count": experts, "expert_used_count": experts}
    fields = {f"llama.{key}": value for key, value in shape.items()}
    return write_gguf(path, "llama", fields | vocabulary.vocabulary_metadata(), weights)


def write_lora(path, base_path, seed=0, *, merged_path=None, scale=1.0):
    """Write an adapter for a tiny model that has attention, and return its path.

    `merged_path` also gets the base model with the adapter added in at `scale`.
    """
    rank, alpha = 4, 8.0  # unequal, so that a forgotten alpha / rank shows
    random = RandomWeights(seed)
    architecture, fields, weights = read_gguf(base_path)
    factors = {}
    for name, weight in weights.items():
        if name.endswith(("attn_q.weight", "attn_v.weight", "ffn_down.weight")):
            down = factors[f"{name}.lora_a"] = random.matrix(rank, weight.shape[1])
            up = factors[f"{name}.lora_b"] = random.matrix(weight.shape[0], rank, gain=0.25)
            weight += scale * alpha / rank * (up @ down)
    if merged_path is not None:
        write_gguf(merged_path, architecture, fields, weights)
    adapter = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    return write_gguf(path, architecture, adapter, factors)


def write_split(path):
    """Write a model again beside itself, in three parts, and return their paths."""
    architecture, fields, tensors = read_gguf(path)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=8)
    for field in gguf.GGUFReader(path).fields.values():
        if field.name in fields:
            writer.add_key_value(field.name, field.contents(), *field.types)
    _finish(writer, tensors)
    return sorted(path.parent.glob(f"{path.stem}-*-of-*.gguf"))


def write_gguf(path, architecture, fields, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in fields.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)  # llama.cpp wants its counts and ids unsigned
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    _finish(writer, tensors)
    return Path(path)


def _finish(writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path):
    """The arguments of `write_gguf`: architecture, fields and (copies of the) tensors."""
    reader = gguf.GGUFReader(path)
    fields = {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    return fields.pop("general.architecture"), fields, tensors


def _sentencepiece_vocabulary():
    # Byte and control tokens keep their ids; "<unk>" and these words take those of the merges.
    words = ["▁", "a", "d", "e", "h", "i", "l", "n", "o", "t", "é", "th", "the", "▁the"]
    words += ["an", "and", "▁and", "▁a", "in", "ll", "ell", "ello", "hello", "▁hello"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["<unk>", *words, *vocabulary.CONTROL]
    assert len(tokens) == vocabulary.N_VOCAB
    types = [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.UNKNOWN]
    types += [gguf.TokenType.NORMAL] * len(words)
    types += [gguf.TokenType.CONTROL] * len(vocabulary.CONTROL)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.unknown_token_id": tokens.index("<unk>"),
        "tokenizer.ggml.add_space_prefix": True,
    }


def _plain(random):
    return "llama", *ARCHITECTURES["llama"](random)


def _sliding(random):
    return "gemma3", *ARCHITECTURES["gemma3"](random)


def _recurrent(random):
    """Mamba."""
    shape = llama_shape() | _SSM_SHAPE
    shape |= {"feed_forward_length": 0, "attention.head_count": 0, "attention.head_count_kv": 0}
    weights = _without(llama_weights(random), "blk.")
    for layer in range(LAYERS):
        weights |= _mamba_layer(random, layer)
    return "mamba", shape, weights


def _hybrid(random):
    """Jamba: layer 0 is recurrent, and layer 1 has attention."""
    shape = llama_shape() | _SSM_SHAPE | {"attention.head_count_kv": [0, 1]}
    weights = _without(llama_weights(random), "blk.0.attn_") | _mamba_layer(random, 0)
    weights |= {
        "blk.0.ssm_dt_norm.weight": random.norm(_STEP_RANK),
        "blk.0.ssm_b_norm.weight": random.norm(_STATE),
        "blk.0.ssm_c_norm.weight": random.norm(_STATE),
    }
    return "jamba", shape, weights


def _mamba_layer(random, layer):
    weights = {
        "attn_norm.weight": random.norm(),
        "ssm_in.weight": random.matrix(2 * _INNER, WIDTH),
        "ssm_conv1d.weight": random.matrix(_INNER, _KERNEL),
        "ssm_conv1d.bias": random.normal(_INNER, scale=0.1),
        "ssm_x.weight": random.matrix(_STEP_RANK + 2 * _STATE, _INNER),
        "ssm_dt.weight": random.matrix(_INNER, _STEP_RANK, gain=0.5),
        "ssm_dt.bias": random.normal(_INNER, scale=0.1) - 2,
        # Slow decay, so that the state remembers hundreds of tokens.
        "ssm_a": -np.exp(random.normal(_INNER, _STATE) - 2),
        "ssm_d": random.norm(_INNER),
        "ssm_out.weight": random.matrix(WIDTH, _INNER),
    }
    return {f"blk.{layer}.{name}": tensor for name, tensor in weights.items()}


def _encoder(random):
    return "bert", *ARCHITECTURES["bert"](random)


def _t5(random):
    return "t5", *ARCHITECTURES["t5"](random)


def _without(weights, prefix):
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}


_BUILDERS = {
    "plain": _plain,
    "sliding": _sliding,
    "recurrent": _recurrent,
    "hybrid": _hybrid,
    "encoder": _encoder,
    "t5": _t5,
}
KINDS = tuple(_BUILDERS)
GENERATING_KINDS = ("plain", "sliding", "recurrent", "hybrid")
