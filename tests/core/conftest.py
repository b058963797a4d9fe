import pytest

import pyllama


@pytest.fixture
def plain(tiny_of):
    """Its token N is byte N."""
    return tiny_of("plain")


@pytest.fixture(params=["plain", "sliding", "recurrent", "hybrid"])
def each_kind(request, tiny_of):
    return tiny_of(request.param)


@pytest.fixture(params=[True, False], ids=["unified", "separate"])
def unified(request):
    return request.param


@pytest.fixture(scope="module")
def f16(f16_path):
    with pyllama.Model(f16_path) as model:
        yield model
