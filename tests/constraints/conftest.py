import pytest

import pyllama


@pytest.fixture(scope="package")
def tiny(tiny_paths):
    """Its token N is byte N."""
    with pyllama.Model(tiny_paths["plain"]) as model:
        yield model


@pytest.fixture(scope="package")
def real(q8_path):
    with pyllama.Model(q8_path) as model:
        yield model
