import logging
import re
import shutil

import pytest

from pyllama import Model, NativeError
from pyllama.core.context import cache_size
from pyllama.core.context.settings import resolve
from pyllama.core.model.model import native_model
from pyllama.testing.tiny_model import HEAD_SIZE, LAYERS, WIDTH, RandomWeights
from tests.core.support import context
from tests.models import read_gguf, write_gguf

CELLS = 1 << 15


@pytest.fixture(scope="module")
def paths(tiny_paths, tmp_path_factory):
    """With a model of latent attention (MLA), as DeepSeek has."""
    _, fields, weights = read_gguf(tiny_paths["plain"])
    random, heads, rank, rope = RandomWeights(0), WIDTH // HEAD_SIZE, 64, HEAD_SIZE // 2
    shape = {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rope,
        "attention.value_length": rank,
        "attention.key_length_mla": HEAD_SIZE,
        "attention.value_length_mla": HEAD_SIZE,
        "rope.dimension_count": rope,
        "leading_dense_block_count": LAYERS,
        "expert_feed_forward_length": WIDTH,
        "expert_shared_count": 0,
    }
    fields = {key.replace("llama.", "deepseek2."): value for key, value in fields.items()}
    fields |= {f"deepseek2.{key}": value for key, value in shape.items()}
    for layer in range(LAYERS):
        del weights[f"blk.{layer}.attn_k.weight"], weights[f"blk.{layer}.attn_v.weight"]
        weights |= {
            f"blk.{layer}.attn_kv_a_norm.weight": random.norm(rank),
            f"blk.{layer}.attn_kv_a_mqa.weight": random.matrix(rank + rope, WIDTH),
            f"blk.{layer}.attn_k_b.weight": random.normal(heads, rank, HEAD_SIZE - rope),
            f"blk.{layer}.attn_v_b.weight": random.normal(heads, HEAD_SIZE, rank),
        }
    path = tmp_path_factory.mktemp("latent") / "latent.gguf"
    return {**tiny_paths, "latent": write_gguf(path, "deepseek2", fields, weights)}


def limit_memory(monkeypatch, size):
    monkeypatch.setattr(cache_size, "usable_memory", lambda: size)
    monkeypatch.setattr(cache_size, "_ALWAYS_FITS", 0)


@pytest.mark.parametrize("layout", [{}, {"kv_unified": False}])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("plain", {}),
        ("plain", {"type_k": "q8_0", "type_v": "q4_0"}),
        ("sliding", {"swa_full": True}),
        ("sliding", {"swa_full": False}),
        ("recurrent", {}),
        ("hybrid", {}),
        ("latent", {}),
    ],
)
def test_the_limit_is_what_llama_cpp_allocates(paths, kind, params, layout, caplog, monkeypatch):
    model = Model(paths[kind])
    if native_model(model).on_gpu:
        pytest.skip("a GPU's memory is not checked")
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(model, CELLS, 32, **params, **layout).close()
    buffers = re.findall(r"(?:KV|RS) buffer size = *([\d.]+) MiB", caplog.text)
    logged, rounding = int(sum(map(float, buffers)) * 2**20), 2**20 // 50
    assert logged > 10 * rounding

    limit_memory(monkeypatch, logged + rounding)
    context(model, CELLS, 32, **params, **layout).close()
    limit_memory(monkeypatch, logged - rounding)
    with pytest.raises(NativeError, match=f"{CELLS} cells takes .* lower n_ctx"):
        context(model, CELLS, 32, **params, **layout)


def test_a_cache_larger_than_the_memory_is_refused(f16, monkeypatch):
    monkeypatch.setattr(cache_size, "usable_memory", lambda: 100 << 20)
    with pytest.raises(NativeError, match=r"8192 cells takes 180 MB.*100 MB"):
        context(f16, 8192)
    with pytest.raises(NativeError, match="8192 cells"):
        context(f16, 256, 32, kv_unified=False)
    assert context(f16, 8192, type_k="q4_0", type_v="q4_0").n_ctx == 8192


def test_a_small_context_needs_no_dry_run(any_tiny, caplog):
    with caplog.at_level(logging.DEBUG, "pyllama"):
        resolve(native_model(any_tiny), {"n_ctx": 4096})
    assert "llama_model_loader" not in caplog.text


@pytest.mark.parametrize("replaced", [False, True])
def test_the_estimate_serves_once_the_file_is_gone(paths, tmp_path, monkeypatch, replaced):
    path = shutil.copy(paths["plain"], tmp_path / "model.gguf")
    model = Model(path)
    size = cache_size.measured_size(
        native_model(model), resolve(native_model(model), {"n_ctx": CELLS})
    )
    path.unlink()
    if replaced:
        shutil.copy(paths["recurrent"], path)
    limit_memory(monkeypatch, size)
    context(model, CELLS).close()
    limit_memory(monkeypatch, size * 9 // 10)
    with pytest.raises(NativeError, match="lower n_ctx"):
        context(model, CELLS)
