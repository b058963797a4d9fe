"""Hazards of context settings and model files."""

import contextlib
import os
import shutil

import pytest

from pyllama import Model, ModelLoadError, NativeError, Sampler
from tests.core.support import assert_close, assert_continues, context, feed, fresh, holding, noise

TEXT = noise(20)


@pytest.mark.parametrize("sizes", [{"n_batch": 2}, {"n_ubatch": 1}, {"n_ctx": 2}])
def test_n_batch_is_raised_to_the_number_of_sequences(each_kind, sizes):
    """llama.cpp aborts, as it does for an n_batch of 0."""
    with pytest.raises(ValueError, match="n_batch must be from 1"):
        context(each_kind, n_batch=0)
    warns = pytest.warns(UserWarning, match="batch has no effect here: it is raised to 8")
    with contextlib.nullcontext() if "n_ctx" in sizes else warns:
        ctx = holding(each_kind, TEXT, n_seq_max=8, **sizes)
    assert_continues(ctx, TEXT)


def test_sizes_are_read_back(plain):
    """llama.cpp rounds and divides what was asked for, and takes any thread count."""
    assert context(plain, 0).n_ctx == plain.n_ctx_train
    assert context(plain, 300).n_ctx == 512
    assert context(plain, 1024, 4).max_length == 1024
    assert context(plain, 1024, 4, kv_unified=False).max_length == 256
    for count in (0, -1, 513):
        with pytest.raises(ValueError, match="n_threads must be from 1 to 512"):
            context(plain, n_threads=count)


def test_settings_that_cannot_be_met_are_refused_with_the_reason(plain):
    """llama.cpp returns NULL, and gives the reason only in its log."""
    with pytest.raises(ValueError, match="n_ctx must be from 0 to 4194304"):
        context(plain, 2**31)
    with pytest.raises(ValueError, match="n_seq_max must be from 1 to 256"):
        context(plain, n_seq_max=257)
    with pytest.raises(NativeError, match=r"llama\.cpp: .*flash_attn"):
        context(plain, type_v="q8_0", flash_attn=False)
    assert_continues(context(plain), [])


@pytest.mark.parametrize("kind", ["i32", "q8_1", 99])
def test_a_cache_type_that_cannot_work_is_refused(plain, kind):
    """llama.cpp crashes, for some only at the first decode."""
    with pytest.raises(ValueError, match="type_k must be one of f32"):
        context(plain, type_k=kind)


@pytest.mark.parametrize("kind", ["f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"])
def test_an_approximate_remove_works_with_every_cache_type(plain, kind):
    """Older versions crash when they shift keys that are neither f16 nor f32."""
    ctx = holding(plain, TEXT, type_k=kind, type_v=kind, flash_attn=True)
    ctx.memory.remove(0, 18, 19, approximate=True)
    assert ctx.memory.cached() == (19 if kind == "f32" else 18)
    assert abs(feed(ctx, [7]) - fresh(plain, ctx.memory.tokens())).max() < 0.7


def test_yarn_leaves_the_model_alone(plain):
    """A YaRN context overwrites the shared model's trained length."""
    context(plain, rope_scaling_type="yarn", rope_freq_scale=0.25, yarn_orig_ctx=512)
    assert plain.n_ctx_train == context(plain, 0).n_ctx == 4096


def test_a_context_with_no_weights_is_refused(tiny_of):
    """llama.cpp makes the context, and its first decode aborts."""
    model = tiny_of(vocab_only=True)
    with pytest.raises(ValueError, match="vocab_only"):
        context(model)
    assert model.detokenize(model.tokenize("hello")) == "hello"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"<html>" + data, "not a GGUF"),
        (lambda data: data[:4] + bytes(range(256)), "llama.cpp: "),
        (lambda data: data[:500], "llama.cpp: "),
        (lambda data: data[:-500], "corrupted or incomplete"),
    ],
)
def test_a_file_that_is_no_model_is_refused_with_the_reason(tiny_paths, tmp_path, spoil, cause):
    """llama.cpp returns NULL."""
    path = tmp_path / "bad.gguf"
    with pytest.raises(FileNotFoundError, match=r"bad\.gguf"):
        Model(path)
    path.write_bytes(spoil(tiny_paths["plain"].read_bytes()))
    with pytest.raises(ModelLoadError, match=rf"bad\.gguf.*{cause}"):
        Model(path)


@pytest.mark.parametrize("count", [0, 100_000])
def test_an_absurd_block_count_is_refused(tiny_with, count):
    """llama.cpp aborts while loading."""
    with pytest.raises(ModelLoadError, match=r"model\.gguf"):
        tiny_with(metadata={"{arch}.block_count": count})
    assert tiny_with().n_layer == 2


@pytest.mark.parametrize("key", ["rope.freq_base", "attention.layer_norm_rms_epsilon"])
def test_a_negative_rope_base_or_epsilon_is_refused(tiny_with, key):
    """The logits are NaN, or a compute thread aborts."""
    with pytest.raises(ModelLoadError, match=r"RoPE base|epsilon"):
        tiny_with(metadata={"{arch}." + key: -1.0})


@pytest.mark.parametrize("flash_attn", [False, True])
@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent", "hybrid"])
def test_nan_from_damaged_weights_is_an_error(tiny_with, kind, flash_attn):
    """The logits are NaN, and a sampler picks from them anyway."""
    model = tiny_with(kind, nan=200)
    ctx = context(model, flash_attn=flash_attn)
    with pytest.raises(NativeError, match="NaN"):
        feed(ctx, [1, 200, 2, 3, 4, 5])
    with pytest.raises(NativeError, match="NaN"):
        Sampler(model).sample(ctx)
    with pytest.raises(ModelLoadError, match="invalid data"):
        Model(model.path, check_tensors=True)
    ctx.memory.clear()
    assert_continues(ctx, [])


def test_a_model_survives_a_change_to_its_file(tiny_paths, tmp_path):
    """Cutting a mapped file is SIGBUS, so a file is mapped only if the caller asks for that."""
    path = shutil.copy(tiny_paths["plain"], tmp_path / "model.gguf")
    mapped = Model(path, use_mmap=True)
    expected = fresh(mapped, TEXT)
    os.replace(shutil.copy(tiny_paths["sliding"], tmp_path / "new.gguf"), path)
    assert_close(fresh(mapped, TEXT), expected)

    model = Model(shutil.copy(tiny_paths["plain"], path))
    os.truncate(path, 0)
    assert_close(fresh(model, TEXT), expected)
