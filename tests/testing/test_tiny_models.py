"""The test models' own promises, as far as their files show them."""

import subprocess
import sys

import numpy as np
import pytest

from pyllama.testing.models.llama import write_tiny_model
from pyllama.testing.models.projector import VISION_KINDS
from tests.components import require_module
from tests.pictures import Oracle, picture

models = require_module("tests.models")


def test_our_writer_and_the_gguf_package_write_the_same_model(tmp_path):
    theirs = models.write_model(tmp_path / "theirs", seed=3, metadata={"general.name": "tiny"})
    assert write_tiny_model(tmp_path / "ours", seed=3).read_bytes() == theirs.read_bytes()


def test_the_seed_decides_the_weights(tmp_path):
    first, second = (
        models.read_gguf(write_tiny_model(tmp_path / str(seed), seed))[2] for seed in (0, 1)
    )
    assert not any(np.array_equal(first[name], second[name]) for name in first)


def test_the_tiny_model_needs_no_extra(tmp_path):
    script = """
import sys
sys.modules["gguf"] = None
from pyllama.testing.models.llama import write_tiny_model
write_tiny_model(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "tiny.gguf"], check=True)
    assert (tmp_path / "tiny.gguf").stat().st_size < 500_000


@pytest.mark.parametrize("kind", VISION_KINDS)
def test_the_logits_tell_pictures_apart(vision_paths, kind):
    with Oracle(*vision_paths[kind]) as oracle:
        first, again, second = (oracle.logits([[1], picture(seed), [2]]) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert np.abs(first - second).max() > 0.1
