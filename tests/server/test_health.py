"""/health fails while a model fails every request, and never for one bad request."""

import pytest

from pyllama import Context, Engine, Model, ModelLoadError, NativeError, Sampling
from tests.components import require_module
from tests.server.serving import on_a_thread

create_app = require_module("pyllama.server.app").create_app

WORK = {
    "generate": ("/v1/completions", {"prompt": "xy", "max_tokens": 2}),
    "embed": ("/v1/embeddings", {"input": "xy"}),
    "rank": ("/v1/rerank", {"query": "x", "documents": ["y"]}),
}


@pytest.fixture
def server(tiny, tiny_of, reranker_path):
    embedder = Context(tiny_of("encoder"), n_threads=1, embeddings=True)
    reranker = Context(Model(reranker_path), n_threads=1, embeddings=True, pooling="rank")
    with (
        Engine(tiny, n_threads=1) as engine,
        on_a_thread(create_app(engine, embedder=embedder, reranker=reranker)) as server,
    ):
        yield server


def status(server, path, request=None):
    return server.http.request("POST" if request else "GET", path, json=request).status_code


@pytest.mark.parametrize("kind", [NativeError, ModelLoadError])
@pytest.mark.parametrize("method", WORK)
def test_it_fails_for_as_long_as_the_fault_lasts(server, monkeypatch, method, kind):
    def fail(*args, **options):
        raise kind("/secret/path")

    with monkeypatch.context() as patch:
        patch.setattr(Context, method, fail)
        assert status(server, *WORK[method]) == 500
        for _ in range(2):
            health = server.http.get("/health")
            assert (health.status_code, health.json()["error"]["code"]) == (503, "model_failed")
            assert kind.__name__ in health.text and "secret" not in health.text
    assert status(server, "/health") == status(server, *WORK[method]) == 200


def test_a_model_that_gives_only_nan_fails_it(tiny_with):
    with (
        Engine(tiny_with(nan=True), n_threads=1) as engine,
        on_a_thread(create_app(engine)) as server,
    ):
        assert status(server, *WORK["generate"]) == 500
        assert status(server, "/health") == 503


@pytest.mark.parametrize("letter", "xa1")  # the last two are what the check itself tries
def test_nan_from_one_prompt_does_not(tiny_with, letter):
    embedder = Context(tiny_with("encoder", nan=ord(letter)), n_threads=1, embeddings=True)
    with (
        Engine(tiny_with(nan=ord(letter)), n_threads=1) as engine,
        on_a_thread(create_app(engine, embedder=embedder)) as server,
    ):
        for _ in range(3):
            assert status(server, "/v1/completions", {"prompt": letter}) == 500
            assert status(server, "/v1/embeddings", {"input": letter}) == 500
            assert engine.fault is None and status(server, "/health") == 200


def test_a_callback_that_raises_and_a_full_context_do_not(tiny):
    def custom(candidates, tokens):
        raise NativeError("the user's own")

    with Engine(tiny, 32, n_threads=1) as engine, on_a_thread(create_app(engine)) as server:
        with pytest.raises(NativeError):
            engine.submit([1] * 31, sampling=Sampling(custom=custom)).result()
        assert engine.fault is None
        assert engine.submit([1], sampling=Sampling(ignore_eos=True)).result().tokens
        assert status(server, "/v1/completions", {"prompt": [1] * 99}) == 400
        assert status(server, "/health") == 200
