import gc

import pytest

from pyllama.testing.fixtures import other_thread, tiny_model, tiny_model_path  # noqa: F401


@pytest.fixture
def collector_off():
    gc.disable()
    yield
    gc.enable()
