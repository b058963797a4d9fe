"""Conversion, of a toy in SmolLM2's layout. The real model is checked where it is run."""

import json
import math
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pyllama._support.file_lock import locked_file
from pyllama.errors import ModelLoadError
from pyllama.hub import fetch
from tests.components import require_module
from tests.interrupts import each_interrupt

gguf = require_module("gguf")
require_module("huggingface_hub")
create_once = require_module("pyllama.hub.snapshot").create_once

REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
HEAD = 32
TENSORS = {
    "model.embed_tokens.weight": ("token_embd.weight", (6, 64)),
    "model.norm.weight": ("output_norm.weight", (64,)),
    "model.layers.0.self_attn.q_proj.weight": ("blk.0.attn_q.weight", (2 * HEAD, 64)),
    "model.layers.0.self_attn.k_proj.weight": ("blk.0.attn_k.weight", (HEAD, 64)),
    "model.layers.0.self_attn.v_proj.weight": ("blk.0.attn_v.weight", (HEAD, 64)),
    # Larger than what is converted at once, and no multiple of it.
    "model.layers.0.mlp.up_proj.weight": ("blk.0.ffn_up.weight", (1056, 64)),
}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 6,
    "max_position_embeddings": 128,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 1056,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "rope_scaling": None,
}
TOKENIZER = {
    "added_tokens": [
        {"id": 0, "content": "<|endoftext|>", "special": True},
        {"id": 1, "content": "<|im_end|>", "special": True},
        {"id": 5, "content": "<plain>", "special": False},
    ],
    "model": {
        "vocab": {"ab": 4, "a": 2, "b": 3, "<|endoftext|>": 0, "<|im_end|>": 1},
        "merges": ["a b"],
    },
}
TOKENIZER_CONFIG = {
    "bos_token": "<|endoftext|>",
    "unk_token": "<|endoftext|>",
    "eos_token": "<|im_end|>",
    "chat_template": "{{ messages }}",
}


@pytest.fixture
def weights(hub):
    """Publishes the toy, and gives its weights under their GGUF names."""
    random = np.random.RandomState(0)
    weights, header, data = {}, {}, b""
    for source, (name, shape) in TENSORS.items():
        weights[name] = (random.randint(-127, 128, shape) / 128).astype("<f4")  # exact in BF16
        offsets = [len(data), len(data) + 2 * math.prod(shape)]
        header[source] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += weights[name].view("<u2")[..., 1::2].tobytes()
    head = json.dumps(header).encode()
    hub.repos[REPO] = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "tokenizer_config.json": json.dumps(TOKENIZER_CONFIG).encode(),
        "model.safetensors": struct.pack("<Q", len(head)) + head + data,
    }
    return weights


@pytest.mark.parametrize(("quantize", "tolerance"), [("f16", 0), ("q8_0", 0.005)])
def test_weights_are_kept_and_rotary_rows_are_paired(weights, quantize, tolerance):
    tensors = gguf.GGUFReader(fetch(REPO, quantize=quantize)).tensors
    assert {tensor.name for tensor in tensors} == set(weights)
    for tensor in tensors:
        expected = weights[tensor.name]
        assert tensor.tensor_type.name == (quantize.upper() if expected.ndim == 2 else "F32")
        if tensor.name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
            pairs = [
                (row, row + HEAD // 2) for row in range(len(expected)) if row % HEAD < HEAD // 2
            ]
            expected = expected[np.ravel(pairs)]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance)


def test_the_tokenizer_and_shape_are_carried_over(weights):
    fields = gguf.GGUFReader(fetch(REPO)).fields
    normal, control = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    expected = {
        "llama.attention.head_count_kv": 1,
        "llama.rope.freq_base": 100000,
        "tokenizer.ggml.tokens": ["<|endoftext|>", "<|im_end|>", "a", "b", "ab", "<plain>"],
        "tokenizer.ggml.token_type": [control] * 2 + [normal] * 3 + [gguf.TokenType.USER_DEFINED],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": "{{ messages }}",
    }
    assert {key: fields[key].contents() for key in expected} == expected


def test_once_fetched_either_type_is_made_with_no_request(hub, weights, capfd):
    path = fetch(REPO)
    capfd.readouterr()
    hub.requests.clear()
    assert fetch(REPO, quantize="f16") != path == fetch(REPO)
    assert hub.requests == []
    assert capfd.readouterr() == ("", "")


def test_the_conversion_outlives_its_sources(hub, weights, tmp_path):
    path = fetch(REPO)
    (tmp_path / "hub").rename(tmp_path / "elsewhere")
    hub.stop()
    assert fetch(REPO) == path


def test_processes_that_convert_at_once_get_the_same_bytes_as_one_alone(weights):
    command = [sys.executable, "-c", f"from pyllama.hub import fetch; print(fetch({REPO!r}))"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (line,) = {process.communicate()[0] for process in processes}
    path = Path(line.strip())
    theirs = path.read_bytes()
    path.unlink()
    assert fetch(REPO).read_bytes() == theirs


@pytest.mark.parametrize(
    ("filename", "damage"),
    [
        ("model.safetensors", lambda data: data[:-64]),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"F16" ')),
        ("model.safetensors", lambda data: data.replace(b"v_proj", b"x_proj")),
        ("tokenizer.json", lambda data: data[:-1]),
        ("config.json", lambda data: data.replace(b"null", b'{"factor": 2}')),
    ],
    ids=["cut off", "other type", "unknown tensor", "broken JSON", "scaled positions"],
)
def test_files_that_cannot_be_converted_leave_no_model(hub, weights, tmp_path, filename, damage):
    hub.repos[REPO][filename] = damage(hub.repos[REPO][filename])
    with pytest.raises(ModelLoadError, match="cannot convert SmolLM2-360M-Instruct"):
        fetch(REPO)
    assert [*tmp_path.rglob("*.gguf"), *tmp_path.rglob("*.partial")] == []


def test_a_filename_is_refused_before_any_download(hub, weights):
    with pytest.raises(FileNotFoundError, match="leave filename out"):
        fetch(REPO, "model.safetensors")
    assert hub.downloads == []


def test_a_file_is_hidden_and_locked_while_it_is_written_and_written_once(tmp_path):
    path = tmp_path / "model.gguf"
    (tmp_path / "model.gguf.partial").write_text("what a killed writer left")
    writing, finish = threading.Event(), threading.Event()

    def write_slowly(partial):
        partial.write_text("first")
        writing.set()
        finish.wait()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(create_once, path, write_slowly)
        writing.wait()
        try:
            assert not path.exists()
            with pytest.raises(TimeoutError), locked_file(tmp_path / f"{path.name}.lock", 0):
                pass
            second = pool.submit(create_once, path, lambda file: file.write_text("second"))
        finally:
            finish.set()
        first.result()
        second.result()
    assert path.read_text() == "first"
    assert list(tmp_path.glob("*.partial")) == []


def test_an_interrupted_writer_leaves_the_lock_free_and_no_half_file(tmp_path):
    path = tmp_path / "file"
    for _ in each_interrupt(lambda: create_once(path, lambda it: it.write_text("whole"))):
        with locked_file(tmp_path / "file.lock", 0):
            assert not path.exists() or path.read_text() == "whole"
        path.unlink(missing_ok=True)
