import pytest

from tests.model_fixtures import f16, tiny  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="session")
def long_path(tmp_path_factory):
    """The tiny model, with a trained length that it takes minutes to reach."""
    from tests.models import write_model

    path = tmp_path_factory.mktemp("long") / "long.gguf"
    return write_model(path, metadata={"{arch}.context_length": 2**16})


@pytest.fixture(scope="session")
def tides(tmp_path_factory):
    """`pyllama serve` on the scripted model of tide_model.py."""
    from tests.server.serving import process
    from tests.server.tide_model import write_tide_model

    with process("-m", write_tide_model(tmp_path_factory.mktemp("tides") / "tides.gguf")) as server:
        yield server
