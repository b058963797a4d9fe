"""The memory check, against what llama.cpp logs of its real buffers."""

import gc
import logging
import re
import shutil

import pytest

import pyllama
from pyllama import Adapter, Model, ModelLoadError, NativeError
from pyllama.core.model.model import native_model
from pyllama.raw import lib
from pyllama.testing.models.llama import HEAD_SIZE, LAYERS, WIDTH, RandomWeights
from tests.core.support import assert_continues, context, feed, noise
from tests.models import read_gguf, write_gguf, write_lora

MB = 1 << 20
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


@pytest.fixture
def limit_memory(monkeypatch, plain):
    """Leaves this many bytes available, beside what other tests' contexts have reserved."""
    if native_model(plain).on_gpu:
        pytest.skip("tests/gpu has these for a GPU")

    def limit(size):
        gc.collect()
        size += lib.pyllama_query_reserved_memory()
        monkeypatch.setattr("pyllama.core.model.footprint.available_memory", lambda: size)

    return limit


def logged_size(caplog, kinds):
    sizes = re.findall(rf"(?:{kinds}) buffer size = *([\d.]+) MiB", caplog.text)
    return int(sum(map(float, sizes)) * MB)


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
def test_the_limit_is_what_llama_cpp_allocates(paths, kind, params, layout, caplog, limit_memory):
    model = Model(paths[kind])
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(model, CELLS, 32, **params, **layout).close()
    logged = logged_size(caplog, "KV|RS|compute|output")
    assert logged > MB

    limit_memory(logged + 3 * MB)  # the log leaves out llama.cpp's record of the cells
    context(model, CELLS, 32, **params, **layout).close()
    limit_memory(logged - MB)
    with pytest.raises(NativeError, match=f"{CELLS} cells takes .* lower n_"):
        context(model, CELLS, 32, **params, **layout)


def test_a_cache_larger_than_the_free_memory_is_refused(f16, limit_memory):
    limit_memory(170 * MB)
    with pytest.raises(NativeError, match=r"8192 cells takes 18\d MB.*170 MB.*lower n_ctx"):
        context(f16, 8192)
    with pytest.raises(NativeError, match="8192 cells"):
        context(f16, 256, 32, kv_unified=False)
    assert context(f16, 8192, type_k="q4_0", type_v="q4_0").n_ctx == 8192


def test_compute_buffers_count(plain, tiny_of, limit_memory):
    limit_memory(100 * MB)
    context(plain, 8192, n_ubatch=64, flash_attn=False)
    with pytest.raises(NativeError, match="lower n_ubatch"):
        context(plain, 8192, n_ubatch=8192, flash_attn=False)
    limit_memory(MB)
    with pytest.raises(NativeError, match="lower n_ubatch"):
        context(tiny_of("encoder"), 8192, embeddings=True)


def test_the_unwritten_compute_buffers_of_other_contexts_count(plain, caplog, limit_memory):
    settings = {"n_ctx": 8192, "n_ubatch": 512, "flash_attn": False}
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(plain, **settings).close()
    limit_memory(logged_size(caplog, "KV|compute") * 3 // 2)
    first = context(plain, **settings)
    with pytest.raises(NativeError, match="close other contexts"):
        context(plain, **settings)
    first.close()
    second = context(plain, **settings)
    feed(second, noise(512))  # from now on the system counts its buffer
    context(plain, **settings)


def test_an_embedder_needs_room_for_logits_only_if_it_computes_them(f16, caplog, limit_memory):
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(f16, 512, embeddings=True).close()
    if (logged := logged_size(caplog, "KV|compute")) > 512 * f16.n_vocab * 4:
        pytest.skip("this llama.cpp computes them")
    limit_memory(logged + 4 * MB)
    context(f16, 512, embeddings=True)


def test_logits_that_do_not_fit_are_refused(f16, limit_memory):
    ctx = context(f16, 512)
    feed(ctx, [1, 2, 3])
    limit_memory(100 * MB)
    with pytest.raises(NativeError, match=r"logits of 400 tokens take 150 MB.*100 MB"):
        feed(ctx, noise(400), logits="all")
    assert_continues(ctx, [1, 2, 3])


def test_weights_count_unless_they_stay_in_their_file(plain, limit_memory):
    limit_memory(plain.size * 11 // 10)
    Model(plain.path)
    limit_memory(plain.size * 9 // 10)
    with pytest.raises(ModelLoadError, match=r"weights need .*use_mmap=True"):
        Model(plain.path)
    with pytest.raises(ModelLoadError, match="without use_mlock"):
        Model(plain.path, use_mmap=True, use_mlock=True)
    limit_memory(0)
    Model(plain.path, use_mmap=True, use_extra_bufts=False)
    Model(plain.path, vocab_only=True)


def test_repacked_weights_count_even_if_the_file_is_mapped(plain, tmp_path, caplog, limit_memory):
    path = pyllama.quantize(plain.path, tmp_path / "q4.gguf", "q4_0")
    with caplog.at_level(logging.DEBUG, "pyllama"):
        Model(path, use_mmap=True)
    if not logged_size(caplog, "REPACK model|AMX model"):
        pytest.skip("this CPU repacks nothing")
    limit_memory(1000)
    with pytest.raises(ModelLoadError, match="use_extra_bufts=False"):
        Model(path, use_mmap=True)
    Model(path, use_mmap=True, use_extra_bufts=False)


def test_adapters_and_projectors_count(plain, vision_paths, tmp_path, limit_memory):
    model, projector = next(iter(vision_paths.values()))
    limit_memory(1000)
    with pytest.raises(ModelLoadError, match=r"lora\.gguf: it needs"):
        Adapter(plain, write_lora(tmp_path / "lora.gguf", plain.path))
    with pytest.raises(ModelLoadError, match=r"mmproj.*: it needs"):
        Model(model, mmproj=projector, use_mmap=True, use_extra_bufts=False)


def test_a_small_context_needs_no_dry_run(any_tiny, caplog):
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(any_tiny, 4096)
    assert "llama_model_loader" not in caplog.text


@pytest.mark.parametrize("replaced", [False, True])
def test_estimates_serve_once_the_file_is_gone(paths, tmp_path, caplog, limit_memory, replaced):
    path = shutil.copy(paths["plain"], tmp_path / "model.gguf")
    model = Model(path)
    with caplog.at_level(logging.DEBUG, "pyllama"):
        context(model, CELLS, n_ubatch=1).close()
    logged = logged_size(caplog, "KV|compute")
    path.unlink()
    if replaced:
        shutil.copy(paths["recurrent"], path)
    limit_memory(logged + 3 * MB)
    context(model, CELLS, n_ubatch=1).close()
    limit_memory(logged - MB)
    with pytest.raises(NativeError, match="lower n_ctx"):
        context(model, CELLS, n_ubatch=1)
