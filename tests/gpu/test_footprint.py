"""Which of the host's and the GPU's memory a model and a context are checked against."""

import pytest

from pyllama import Context, ContextFullError, Model, ModelLoadError, NativeError, Session
from pyllama.core.model import footprint
from pyllama.raw import lib

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

MB = 1 << 20
PLENTY = 1 << 40
LARGE_CACHE = {"n_ctx": 1 << 19, "n_ubatch": 1}  # 128 MB, and little to compute with


@pytest.fixture
def limit(monkeypatch):
    [(device, _)] = footprint.gpus()
    if lib.ggml_backend_dev_type(device) != lib.GGML_BACKEND_DEVICE_TYPE_GPU:
        pytest.skip("an integrated GPU has no memory of its own")

    def limit(host=PLENTY, gpu=PLENTY):
        for module in ("pyllama.core.model.footprint", "pyllama.core.context.footprint"):
            monkeypatch.setattr(f"{module}.host", lambda: footprint.Place(None, host))
            monkeypatch.setattr(f"{module}.gpus", lambda: [footprint.Place(device, gpu)])

    return limit


@pytest.mark.parametrize(("layers", "params"), [(0, {}), (-1, {"offload_kqv": False})])
def test_a_cache_on_the_host(tiny_of, limit, layers, params):
    model = tiny_of(n_gpu_layers=layers)
    limit(gpu=100 * MB)  # it may compute with a copy of one layer's cache
    Context(model, **LARGE_CACHE, **params).close()
    limit(host=50 * MB)
    with pytest.raises(NativeError, match="50 MB of memory is available"):
        Context(model, **LARGE_CACHE, **params)


def test_a_cache_on_the_gpu(tiny_of, limit):
    model = tiny_of(n_gpu_layers=-1)
    limit(host=50 * MB)
    Context(model, **LARGE_CACHE).close()
    limit(gpu=50 * MB)
    with pytest.raises(NativeError, match=r"50 MB is free on .*n_gpu_layers"):
        Context(model, **LARGE_CACHE)


def test_a_cache_that_is_divided(tiny_of, limit):
    model = tiny_of(n_gpu_layers=2)  # the output, and one of the two layers
    limit(host=110 * MB, gpu=110 * MB)
    Context(model, **LARGE_CACHE).close()
    for place in ("host", "gpu"):
        limit(**{place: 50 * MB})
        with pytest.raises(NativeError, match="only 50 MB"):
            Context(model, **LARGE_CACHE)


def test_a_cache_grows_only_as_far_as_the_gpu_has_room(tiny_with, limit):
    model = Model(tiny_with(metadata={"{arch}.context_length": 1 << 20}).path, n_gpu_layers=-1)
    with Session(model, n_ubatch=1) as session:
        limit(gpu=10 * MB)
        with pytest.raises(ContextFullError, match=r"not fit in [23]\d{4}, .* memory"):
            session.advance([1] * 100_000)


def test_weights(tiny_of, limit):
    half = tiny_of().size // 2
    limit(gpu=half)
    tiny_of(n_gpu_layers=0)
    with pytest.raises(ModelLoadError, match="lower n_gpu_layers"):
        tiny_of(n_gpu_layers=-1)
    limit(host=half)
    tiny_of(n_gpu_layers=-1)
    with pytest.raises(ModelLoadError, match="use_mmap=True"):
        tiny_of(n_gpu_layers=0)
