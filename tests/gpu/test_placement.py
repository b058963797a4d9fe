"""Fitting a model to the GPUs' free memory, and experts on the CPU."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

from pyllama import Context, Model, NativeError
from pyllama.cli.program import program
from pyllama.core.model import footprint, placement
from tests.gpu.test_gpu import ON_CPU, PROMPT, TOLERANCE, all_logits
from tests.models import KINDS, write_deep_model

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

MB = 1 << 20
PLENTY = 1 << 20
LAYERS = 8
# A layer's cache for this many tokens takes 4 MB, and its weights 6 MB, or 24 MB with experts.
DEFAULT_CONTEXT = 32768


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_deep_model(tmp_path_factory.mktemp("dense") / "model.gguf", LAYERS, 8192)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_deep_model(tmp_path_factory.mktemp("moe") / "model.gguf", LAYERS, 2048, experts=16)


@pytest.fixture
def free(monkeypatch):
    """Have each GPU report so many MB beside the margin."""
    devices = [place.gpu for place in footprint.gpus()]

    def report(*sizes):
        if len(sizes) != len(devices):
            pytest.skip(f"this needs {len(sizes)} GPUs, and there are {len(devices)}")
        sizes = [placement._MARGIN + int(size * MB) for size in sizes]
        places = list(map(footprint.Place, devices, sizes))
        monkeypatch.setattr(placement, "gpus", lambda: places)

    return report


class Loaded(NamedTuple):
    model: Model
    layers: int
    cpu_experts: set[int]
    megabytes: list[float]
    """What the model and a context have allocated on each GPU."""


@pytest.fixture
def load(caplog):
    """Load a model and make a context. What went where is read from llama.cpp's own log."""
    names = [str(place).split()[-1] for place in footprint.gpus()]

    def logged(make):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "pyllama"):
            made = make()
        return made, caplog.text

    def load(path, n_ctx=DEFAULT_CONTEXT, **params):
        model, log = logged(lambda: Model(path, **params))
        log = log.rpartition("loaded meta data")[2]  # dry runs come before
        layers = len(re.findall(r"layer +\d+ assigned to device (?!CPU)", log))
        experts = set(map(int, re.findall(r"blk\.(\d+)\.ffn_up_exps.* overridden", log)))
        log += logged(lambda: Context(model, n_ctx).close())[1].rpartition("constructing")[2]
        sizes = [re.findall(rf"{name} +\w+ buffer size = +([\d.]+)", log) for name in names]
        return Loaded(model, layers, experts, [sum(map(float, own)) for own in sizes])

    return load


def assert_computes_right(model, prompt=PROMPT[:2]):
    expected = all_logits(Model(model.path, n_gpu_layers=0), prompt, **ON_CPU)
    np.testing.assert_allclose(all_logits(model, prompt), expected, atol=TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_is_fitted(tiny_paths, free, caplog, kind):
    total = Model(tiny_paths[kind]).n_layer + 1
    for room, layers in ((PLENTY, total), (0, 0)):
        free(room)
        with caplog.at_level(logging.INFO, "pyllama"):
            Model(tiny_paths[kind])
        assert f"{layers} of {total} layers fit" in caplog.text


def test_as_many_layers_as_leave_room_for_a_context(dense, free, load):
    room = load(dense, n_gpu_layers=-1).megabytes[0] - 35
    free(room)
    fitted = load(dense)
    assert 0 < fitted.layers < LAYERS
    assert fitted.megabytes[0] <= room < load(dense, n_gpu_layers=fitted.layers + 1).megabytes[0]
    assert_computes_right(fitted.model)
    assert load(dense, 256, fit_ctx=256).layers == LAYERS + 1
    assert load(dense, 256, fit_ctx=0).layers < fitted.layers


def test_by_the_memory_that_the_gpu_really_reports(tmp_path, load):
    [(_, memory), *others] = footprint.gpus()
    if others or memory > 4096 * MB:
        pytest.skip("this needs one small GPU")
    n_ctx = 1 << 19  # a cache of 64 MB for each layer
    path = write_deep_model(tmp_path / "model.gguf", memory // (64 * MB), 32)
    with pytest.raises(NativeError, match="is free on"):
        Context(Model(path, n_gpu_layers=-1), n_ctx)
    fitted = load(path, n_ctx, fit_ctx=n_ctx)
    assert fitted.layers > 1 and fitted.megabytes[0] * MB <= memory - placement._MARGIN


def test_a_full_gpu_is_not_used(dense, free, load):
    free(0)
    fitted = load(dense)
    assert not fitted.layers and not any(fitted.megabytes)
    assert_computes_right(fitted.model)


def test_given_layers_are_obeyed(dense, free, load):
    free(0)
    assert load(dense, n_gpu_layers=5).layers == 5
    with pytest.warns(UserWarning, match="fit_ctx"):
        assert load(dense, n_gpu_layers=-1, fit_ctx=256).layers == LAYERS + 1


def test_experts_leave_the_gpu_before_layers_do(mixture, free, load):
    room = load(mixture, n_gpu_layers=-1).megabytes[0] - 60
    free(room)
    fitted = load(mixture)
    assert fitted.layers == LAYERS + 1 and 0 < len(fitted.cpu_experts) < LAYERS
    one_more = load(mixture, n_gpu_layers=-1, n_cpu_moe=len(fitted.cpu_experts) - 1)
    assert fitted.megabytes[0] <= room < one_more.megabytes[0]
    assert_computes_right(fitted.model)

    held = load(mixture, n_cpu_moe=1)
    assert held.cpu_experts == {0} and held.layers <= LAYERS and held.megabytes[0] <= room


@pytest.mark.parametrize(("given", "count"), [(0, 0), (3, 3), (-1, LAYERS), (99, LAYERS)])
def test_given_experts_stay_on_the_cpu(mixture, free, load, given, count):
    free(PLENTY)
    fitted = load(mixture, n_cpu_moe=given)
    assert (fitted.layers, fitted.cpu_experts) == (LAYERS + 1, set(range(count)))
    assert_computes_right(fitted.model)


def test_a_large_batch_takes_experts_from_the_cpu(tmp_path):
    path = write_deep_model(tmp_path / "model.gguf", 2, 64, experts=2)
    assert_computes_right(Model(path, n_cpu_moe=-1), PROMPT)


def test_a_projector_gets_its_room_first(dense, free, load, vision_paths, tmp_path, caplog):
    projector = tmp_path / "mmproj.gguf"
    projector.write_bytes(vision_paths["idefics3"][1].read_bytes() + bytes(10 * MB))
    free(load(dense, n_gpu_layers=-1).megabytes[0] + 1)
    assert load(dense, mmproj=projector).layers < load(dense).layers == LAYERS + 1
    for room, on_cpu in ((PLENTY, False), (10, True)):
        free(room)
        with caplog.at_level(logging.INFO, "pyllama"):
            Model(dense, mmproj=projector)
        assert (re.findall(r"using (\w+) backend", caplog.text)[-1] == "CPU") == on_cpu


def test_the_command_line(dense, mixture, free, load, caplog):
    def log_of(path, *options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "pyllama"):
            line = ["run", "a", "-n", "1", "-m", str(path), *options]
            assert CliRunner().invoke(program, line, catch_exceptions=False).exit_code == 0
        return caplog.text

    free(load(dense, n_gpu_layers=-1).megabytes[0] - 20)
    assert "9 of 9 layers fit" in log_of(dense, "-c", "256")
    assert "9 of 9 layers fit" not in log_of(dense)
    free(PLENTY)
    assert "the experts of 3 layers stay" in log_of(mixture, "--n-cpu-moe", "3")


@pytest.mark.parametrize("kind", ["dense", "mixture"])
@pytest.mark.parametrize("rooms", [(500, 500), (100, 110), (60, 240), (270, 300)], ids=str)
def test_two_gpus(request, free, load, kind, rooms):
    free(*rooms)
    fitted = load(request.getfixturevalue(kind))
    assert all(used <= room for used, room in zip(fitted.megabytes, rooms, strict=False))
    if rooms == (500, 500):
        assert (fitted.layers, fitted.cpu_experts) == (LAYERS + 1, set())
    if min(rooms) > 200:
        assert all(fitted.megabytes[:2]) and len(fitted.cpu_experts) < LAYERS
    assert_computes_right(fitted.model)


def test_two_gpus_hold_more_than_one(dense, free, load):
    free(0, 120)
    alone = load(dense)
    assert alone.layers and not alone.megabytes[0]
    free(120, 120)
    assert load(dense).layers > alone.layers


def test_two_gpus_are_divided_as_the_caller_says(dense, free, load):
    free(PLENTY, 120)
    for params in ({"tensor_split": [0, 1]}, {"split_mode": "none", "main_gpu": 1}):
        fitted = load(dense, **params)
        assert 0 < fitted.layers <= LAYERS and fitted.megabytes[1] <= 120
