"""Fixtures for the whole suite. Imports are local, so that a test loads only what it uses."""

import gc
import json
import signal
import sys
from pathlib import Path

import pytest

from tests.components import missing, require_module
from tests.redis_server import RedisServer

REFERENCES = Path(__file__).parent / "reference"

# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Many tests run the garbage collector. Spare it the modules and tests that are now loaded."""
    gc.freeze()


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """A tiny model is quicker than any store, so a stall of the machine would make it a miss."""
    if lookups := sys.modules.get("pyllama.engine.lookups"):
        monkeypatch.setattr(lookups, "GRACE_SECONDS", 3600)


@pytest.fixture(scope="session")
def reference():
    """What transformers computes for the default model."""
    return json.loads((REFERENCES / "smollm2.json").read_bytes())


@pytest.fixture(scope="session")
def minilm_reference():
    return json.loads((REFERENCES / "minilm.json").read_bytes())


def _default_model(quantize):
    from pyllama import hub
    from pyllama.errors import ModelLoadError

    require_module("huggingface_hub")
    require_module("gguf")
    try:
        return hub.fetch(hub.DEFAULT_MODEL, quantize=quantize)
    except ModelLoadError as error:
        if "could not be fetched" not in str(error):
            raise
        missing(str(error))


@pytest.fixture(scope="session")
def f16_path():
    return _default_model("f16")


@pytest.fixture(scope="session")
def q8_path():
    return _default_model("q8_0")


@pytest.fixture(scope="session")
def minilm_path(tmp_path_factory):
    errors = require_module("huggingface_hub.errors")
    minilm = require_module("tests.minilm")
    try:
        path = minilm.write_minilm(tmp_path_factory.mktemp("minilm") / "minilm.gguf")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        missing(f"{minilm.REPO} could not be fetched: {error}")
    yield path
    path.unlink()  # pytest would keep its 90 MB for three runs


@pytest.fixture(scope="session")
def tiny_paths(tmp_path_factory):
    """A tiny model of each of `tests.models.KINDS`, by kind."""
    models = require_module("tests.models")
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: models.write_model(folder / f"{kind}.gguf", kind) for kind in models.KINDS}


@pytest.fixture(scope="session")
def vision_paths(tmp_path_factory):
    """A tiny model and its projector for each of `VISION_KINDS` and for Gemma 4, by kind."""
    from pyllama.testing.models.projector import VISION_KINDS
    from tests.pictures import write_vision_pair

    folder = tmp_path_factory.mktemp("vision")
    return {kind: write_vision_pair(folder, kind) for kind in (*VISION_KINDS, "gemma4")}


@pytest.fixture
def redis_server(tmp_path_factory):
    """A running, empty Redis for this test alone, so that the test may kill it."""
    require_module("redis")
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_of(tiny_paths):
    """Loads the tiny model of a kind."""
    import pyllama

    return lambda kind="plain", **params: pyllama.Model(tiny_paths[kind], **params)


@pytest.fixture(scope="session")
def reranker_path(tmp_path_factory):
    from tests.core.context.test_ranking_and_long_texts import FRAMED, with_head
    from tests.models import write_model

    path = tmp_path_factory.mktemp("reranker") / "reranker.gguf"
    metadata = FRAMED | {"{arch}.pooling_type": None}  # as llama.cpp's converter leaves it
    return with_head(write_model(path, "encoder", metadata=metadata))[0].path


@pytest.fixture
def tiny_with(tmp_path_factory):
    """Writes and loads a tiny model; it takes the arguments of `tests.models.write_model`."""
    import pyllama

    models = require_module("tests.models")
    return lambda *args, **changes: pyllama.Model(
        models.write_model(tmp_path_factory.mktemp("changed") / "model.gguf", *args, **changes)
    )


@pytest.fixture
def drafts(monkeypatch):
    from tests.generating import Drafts

    return Drafts(monkeypatch)


@pytest.fixture(scope="module", params=["plain", "sliding", "recurrent", "hybrid"])
def any_tiny(request, tiny_of):
    """A tiny model with each kind of cache."""
    with tiny_of(request.param) as model:
        yield model
