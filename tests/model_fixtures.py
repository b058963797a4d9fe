"""Loaded models, for the tests of Session and Engine."""

import pytest

from pyllama import Model


@pytest.fixture(scope="module")
def tiny(tiny_paths):
    with Model(tiny_paths["plain"]) as model:
        yield model


@pytest.fixture(scope="module")
def f16(f16_path):
    with Model(f16_path) as model:
        yield model
