"""pytest fixtures. Enable them with `pytest_plugins = ["pyllama.testing.fixtures"]`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pyllama.testing import Actor, assert_no_leaks, write_tiny_model

if TYPE_CHECKING:
    from pyllama import Model


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A GGUF file of 0.4 MB with random weights."""
    return write_tiny_model(tmp_path_factory.mktemp("pyllama") / "tiny.gguf")


@pytest.fixture
def tiny_model(tiny_model_path: Path) -> Iterator["Model"]:
    """That model, loaded for this test alone, which may close it."""
    from pyllama import Model

    with Model(tiny_model_path) as model:
        yield model


@pytest.fixture
def other_thread() -> Iterator[Actor]:
    """An `Actor` that ends with the test."""
    with Actor("other") as actor:
        yield actor


@pytest.fixture
def no_leaks() -> Iterator[None]:
    """Fails if a native object outlives the test. Name it before the fixtures it should watch."""
    with assert_no_leaks():
        yield
