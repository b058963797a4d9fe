"""What `n_cpu_moe` and `fit_ctx` do with no GPU. `tests/gpu` has the rest."""

import logging
import re

import pytest

from pyllama import Model
from pyllama.core.model import footprint, placement
from pyllama.core.model.gguf_file import open_gguf
from pyllama.raw import lib
from tests.core.support import assert_close, fresh, noise
from tests.models import KINDS, write_deep_model


def test_the_experts_of_the_first_layers_and_no_other_tensors(tmp_path, caplog):
    path = write_deep_model(tmp_path / "mixture.gguf", 12, 32, experts=2)
    with caplog.at_level(logging.DEBUG, "pyllama"):
        model = Model(path, n_cpu_moe=2, fit_ctx=512)
    names = {f"blk.{layer}.ffn_{part}_exps" for layer in (0, 1) for part in ("gate", "up", "down")}
    assert set(re.findall(r"tensor (\S+)\.weight .* overridden", caplog.text)) == names
    assert_close(fresh(model, noise(20)), fresh(Model(path), noise(20)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_measures_every_kind_of_model(tiny_of, monkeypatch, caplog, kind):
    """The pinned llama.cpp has no GPU in CI, so it is shown one on which nothing will lie."""
    cpu = lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)
    real = list(footprint.gpus())
    monkeypatch.setattr(placement, "gpus", lambda: real or [footprint.Place(cpu, 1 << 40)])
    with caplog.at_level(logging.INFO, "pyllama"):
        tiny_of(kind)
    assert "layers fit on the GPU" in caplog.text


def test_a_model_with_no_experts_warns(tiny_of):
    with pytest.warns(UserWarning, match="n_cpu_moe .* not a mixture of experts"):
        tiny_of(n_cpu_moe=-1)


@pytest.mark.parametrize("params", [{"n_cpu_moe": -2}, {"n_cpu_moe": True}, {"fit_ctx": -1}])
def test_bad_values(tiny_of, params):
    with pytest.raises((TypeError, ValueError), match=next(iter(params))):
        tiny_of(**params)


def test_counts_before_the_load(tiny_paths, tmp_path):
    keys = "block_count", "context_length", "rope.freq_base", "absent"
    with open_gguf(tiny_paths["plain"]) as file:
        assert file.counts(keys, {"llama.context_length": 300}) == [2, 300, 0, 0]
    (damaged := tmp_path / "damaged.gguf").write_bytes(tiny_paths["plain"].read_bytes()[:100])
    with open_gguf(damaged) as file:
        assert file.counts(keys, {}) == [0] * 4
