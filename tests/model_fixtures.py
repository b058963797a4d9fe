"""Loaded models, for the tests of Session and Engine."""

import pytest

from pyllama import Model
from tests.models import GENERATING_KINDS


@pytest.fixture(scope="module")
def tiny(tiny_paths):
    with Model(tiny_paths["plain"]) as model:
        yield model


@pytest.fixture(scope="module", params=GENERATING_KINDS)
def any_tiny(request, tiny_paths):
    with Model(tiny_paths[request.param]) as model:
        yield model


@pytest.fixture(scope="module")
def f16(f16_path):
    with Model(f16_path) as model:
        yield model
