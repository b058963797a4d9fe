"""A setting works, or is refused, or gets a warning; and an error's advice can be followed."""

import warnings

import numpy as np
import pytest

import pyllama
from pyllama import Adapter, ContextFullError, Engine, Model, Session
from pyllama.raw import lib
from tests.core.support import assert_close, context, fresh, gap, noise
from tests.models import WIDTH, read_gguf, write_gguf, write_lora

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
no_gpu = pytest.mark.skipif(lib.llama_supports_gpu_offload(), reason="there may be a GPU")

TEXT = noise(60)
YARN = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25}


@pytest.mark.parametrize(
    ("kind", "others", "name", "value"),
    [
        ("plain", {}, "swa_full", False),
        ("plain", {"n_batch": 8}, "n_ubatch", 16),
        ("plain", {"n_seq_max": 4}, "n_batch", 2),
        ("recurrent", {}, "rope_freq_base", 10),
        ("hybrid", {}, "rope_freq_scale", 0.25),
        ("recurrent", {}, "type_k", "q4_0"),
        ("recurrent", {}, "yarn_beta_fast", 4),
    ],
)
def test_an_unused_setting_is_named_and_changes_nothing(tiny_of, kind, others, name, value):
    model = tiny_of(kind)
    with pytest.warns(UserWarning, match=f"^{name} has no effect"):
        logits = fresh(model, TEXT, **others, **{name: value})
    assert_close(logits, fresh(model, TEXT, **others))


@pytest.mark.parametrize(
    ("others", "name", "value"),
    [
        ({}, "rope_freq_base", 10),
        ({}, "rope_freq_scale", 0.25),
        ({}, "yarn_attn_factor", 3),
        (YARN, "yarn_orig_ctx", 16),
        (YARN, "yarn_beta_fast", 1000),
        ({"rope_freq_scale": 0.25}, "yarn_ext_factor", 1),
    ],
)
def test_a_setting_that_works_gets_no_warning(plain, others, name, value):
    assert gap(fresh(plain, TEXT, **others, **{name: value}), fresh(plain, TEXT, **others)) > 0.05


@pytest.mark.parametrize(
    ("kind", "params", "name"),
    [
        ("encoder", {"kv_unified": False}, "kv_unified"),
        ("encoder", {"rope_freq_base": 10}, "rope_freq_base"),
        ("encoder", {"n_batch": 32, "n_ubatch": 64}, "n_batch"),
        ("encoder", {"n_ubatch": 8}, "n_ubatch"),
        ("t5", {"n_seq_max": 2}, "n_seq_max"),
    ],
)
def test_unused_settings_for_embeddings(tiny_of, kind, params, name):
    with pytest.warns(UserWarning, match=f"^{name} has no effect"):
        context(tiny_of(kind), embeddings=True, **params)


@no_gpu
@pytest.mark.parametrize(
    "params",
    [
        {"n_gpu_layers": 1},
        {"main_gpu": 1},
        {"tensor_split": [1, 1]},
        {"check_tensors": True, "vocab_only": True},
        {"use_mlock": True, "vocab_only": True},
    ],
)
def test_unused_settings_of_a_model(tiny_of, params):
    with pytest.warns(UserWarning, match=f"^{next(iter(params))} has no effect"):
        tiny_of(**params)


@no_gpu
def test_a_lock_that_the_system_refused(tiny_of, monkeypatch):
    monkeypatch.setattr("pyllama.core.model.native.lockable_memory", lambda: 0)
    with pytest.warns(UserWarning, match="use_mlock has no effect.*ulimit"):
        tiny_of(use_mlock=True)


def test_an_adapter_listed_twice(plain, tmp_path):
    adapter = Adapter(plain, write_lora(tmp_path / "lora.gguf", plain.path))
    with pytest.warns(UserWarning, match="adapter twice"):
        context(plain, adapters=[adapter, adapter])


@pytest.mark.parametrize("make", [pyllama.Context, Session, Engine])
def test_only_the_callers_settings_warn_and_at_the_callers_line(each_kind, make):
    model = Model(each_kind.path, n_gpu_layers=-1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        make(model, 256, n_threads=1, n_batch=2048, n_ubatch=4096).close()
    assert [(str(w.message).split()[0], w.filename) for w in caught] == [("n_ubatch", __file__)]


def test_settings_whose_meaning_is_clear_are_followed(plain, tiny_with):
    assert context(plain, 4096, n_ubatch=2304).n_ubatch == 2304
    assert context(plain, n_seq_max=4, embeddings=True).n_seq_max == 4
    unscaled = tiny_with(metadata={"{arch}.rope.scaling.type": "none"})
    assert_close(*(fresh(model, TEXT, rope_freq_scale=0.25) for model in (unscaled, plain)))


def test_a_cross_encoder_does_not_embed(tiny_with, tmp_path):
    labelled = {"{arch}.pooling_type": None, "{arch}.classifier.output_labels": ["LABEL_0"]}
    headless = tiny_with("encoder", metadata=labelled)
    assert context(headless, embeddings=True).embed(["a"]).shape == (1, WIDTH)
    architecture, fields, tensors = read_gguf(headless.path)
    tensors["cls.output.weight"] = np.ones((1, WIDTH), np.float32)
    ranker = Model(write_gguf(tmp_path / "ranker.gguf", architecture, fields, tensors))
    with pytest.raises(ValueError, match="classification head"):
        context(ranker, embeddings=True)


@pytest.mark.parametrize(
    ("kind", "params", "advice"),
    [
        ("plain", {}, "split it, pass truncate=True, or raise n_ctx"),
        ("plain", {"n_ubatch": 64}, "split it, pass truncate=True, or raise n_ubatch"),
        ("plain", {"n_batch": 256}, "split it, pass truncate=True, or raise n_ctx and n_batch"),
        ("encoder", {}, "split it, or pass truncate=True"),
    ],
)
def test_a_long_text_is_told_which_size_is_in_the_way(tiny_of, kind, params, advice):
    with pytest.raises(ContextFullError, match=f"; {advice}$"):
        context(tiny_of(kind), embeddings=True, **params).embed([noise(300)])


def test_a_long_text_is_told_of_an_n_ctx_that_was_padded(tiny_of):
    with pytest.raises(ContextFullError, match=r"or raise n_ctx$") as caught:
        context(tiny_of("plain"), embeddings=True, n_ctx=4140).embed([noise(4141)])
    assert (caught.value.remedies, caught.value.arguments) == (("split it",), ("truncate", "n_ctx"))


def test_an_engine_on_an_encoder_decoder_model(tiny_of):
    with pytest.raises(ValueError, match="no Engine can batch it; use a Session"):
        Engine(tiny_of("t5"), 256, n_threads=1)
