"""Clients that leave or stall, failures, overload, mounting, and the life of the process."""

import contextlib
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from pyllama import Engine, Model, Sampling
from pyllama.cli.program import program
from tests.components import require_module
from tests.generating import PATIENCE
from tests.server.serving import events, metric, on_a_thread, openai, process
from tests.waiting import eventually

create_app = require_module("pyllama.server.app").create_app

TEXT = "/v1/completions"
N_CTX = 60_000  # the tiny model takes minutes to fill this
ENDLESS = {"prompt": "a", "max_tokens": -1, "temperature": 0}
SHORT = ENDLESS | {"max_tokens": 4}


@pytest.fixture
def engine(long_path):
    with Engine(Model(long_path), N_CTX, n_threads=1) as engine:
        yield engine


@contextlib.contextmanager
def never_reading(server, request):
    body = json.dumps(request)
    head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_all_its_choices(engine, stream):
    with on_a_thread(create_app(engine)) as server:
        with never_reading(server, ENDLESS | {"stream": stream, "n": 3}):
            eventually(lambda: engine.stats().running == 3)
        eventually(lambda: not engine.stats().running)
    assert engine.stats().generated_tokens < N_CTX // 2


def test_a_client_that_takes_nothing_is_dropped(engine, monkeypatch):
    monkeypatch.setattr("pyllama.server.middleware.CLIENT_TIMEOUT", 0.2)
    request = ENDLESS | {"stream": True, "logprobs": 20, "n": 16}
    with on_a_thread(create_app(engine)) as server, never_reading(server, request):
        eventually(lambda: engine.stats().finished == 16)
    assert engine.stats().generated_tokens < N_CTX


@pytest.mark.parametrize(("requests", "queued"), [(1, 9), (9, 0)])
def test_a_full_server_says_when_to_come_back(long_path, requests, queued):
    with (
        Engine(Model(long_path), N_CTX, 1, max_queued=queued, n_threads=1) as engine,
        on_a_thread(create_app(engine, max_requests=requests)) as server,
    ):
        with never_reading(server, ENDLESS):
            eventually(lambda: engine.stats().running)
            refused = server.http.post(TEXT, json=SHORT | {"stream": True})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
        eventually(lambda: server.http.post(TEXT, json=SHORT).status_code == 200)
        engine.close()
        assert server.http.post(TEXT, json=SHORT).status_code == 503
        assert server.http.get("/health").status_code == 503


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # openai's completions.create
def test_a_failure_is_a_500_or_an_event_and_only_the_detailed_log_has_its_words(engine, caplog):
    caplog.set_level("DEBUG", "pyllama.requests")
    path = "/secret/path"

    def failing(candidates, tokens):
        if len(tokens) > 3:
            raise OSError(path)
        return ord("x")

    with on_a_thread(create_app(engine, sampling=Sampling(custom=failing))) as server:
        whole = server.http.post(TEXT, json=ENDLESS)
        streamed = server.http.post(TEXT, json=ENDLESS | {"stream": True})
        with pytest.raises(openai.APIError, match="OSError"):
            list(server.openai.completions.create(model="", stream=True, **ENDLESS))
    first, *_, last = events(streamed.iter_lines())
    assert (whole.status_code, first["choices"][0]["text"], last) == (500, "x", whole.json())
    assert "secret" not in whole.text
    assert {each.levelname for each in caplog.records if "/secret" in each.message} == {"DEBUG"}
    assert "in failing" in caplog.text


def test_a_slow_start_holds_up_no_one_else(engine, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slow(*args):
        entered.set()
        assert release.wait(PATIENCE)
        raise ValueError("done")

    monkeypatch.setattr("pyllama.chat.format.prepare", slow)
    with on_a_thread(create_app(engine)) as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.http.post, "/v1/chat/completions", json={"messages": [{}]})
        assert entered.wait(PATIENCE)
        assert server.http.post(TEXT, json=SHORT).status_code == 200
        release.set()
        assert waiting.result().status_code == 400


def test_it_can_be_mounted_and_has_cors_only_if_asked(engine):
    outer, origin = require_module("fastapi").FastAPI(), "https://example.org"
    outer.mount("/llm", create_app(engine, api_key="k", cors_origins=[origin]))
    outer.mount("/plain", create_app(engine))
    preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    with on_a_thread(outer, "wrong") as server:
        assert server.http.get("/llm/health").status_code == 200
        assert server.http.post(f"/llm{TEXT}", json=SHORT).status_code == 401
        assert server.http.post(f"/plain{TEXT}", json=SHORT).status_code == 200
        for prefix, allowed in (("/llm", origin), ("/plain", None)):
            headers = server.http.options(prefix + TEXT, headers=preflight).headers
            assert headers.get("Access-Control-Allow-Origin") == allowed


@pytest.mark.parametrize("place", ["folder", "redis"])
def test_sigterm_lets_requests_finish_and_flushes_the_store(long_path, tmp_path, place, request):
    store = tmp_path if place == "folder" else request.getfixturevalue("redis_server").url
    options = ["-m", long_path, "-c", N_CTX, "--store", store, "--shutdown-timeout", 3]
    turn = {"prompt": "xy" * 50, "max_tokens": 400, "temperature": 0}
    with (
        process(*options) as server,
        server.http.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as endless,
        server.http.stream("POST", TEXT, json=turn | {"stream": True}) as short,
    ):
        server.process.terminate()
        assert list(events(short.iter_lines()))[-1] == "[DONE]"
        assert list(events(endless.iter_lines()))[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(PATIENCE) == 0
    assert not [line for line in server.log if " WARNING " in line or " ERROR " in line]
    with process(*options) as server:
        usage = server.http.post(TEXT, json=turn | {"max_tokens": 1}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
        assert metric(server, "store_hits_total") == 1
        assert f'_count{{route="{TEXT}",status="200"}} 1' in server.http.get("/metrics").text


def test_an_embedder_alone_with_a_key_from_the_environment(tiny_paths):
    environment = os.environ | {"PYLLAMA_API_KEY": "k"}
    with process("--embedder", tiny_paths["encoder"], key="k", env=environment) as server:
        assert len(server.openai.embeddings.create(model="", input="a").data) == 1
        assert server.http.post(TEXT, json=SHORT).status_code == 404
        assert server.http.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_it_binds_to_loopback_and_warns_if_it_is_open_with_no_key(tiny_paths, monkeypatch):
    bound = []
    monkeypatch.setattr(
        "pyllama.server.listening.serve", lambda _, at, *more: bound.append(at.getsockname()[0])
    )
    arguments = ["serve", "-m", str(tiny_paths["plain"]), "--port", "0"]
    assert CliRunner().invoke(program, arguments).exit_code == 0
    with pytest.warns(UserWarning, match="--api-key"):
        CliRunner().invoke(program, [*arguments, "--host", "0.0.0.0"])
    assert bound == ["127.0.0.1", "0.0.0.0"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = CliRunner().invoke(program, ["serve", "--port", str(taken.getsockname()[1])])
    assert "cannot listen on 127.0.0.1" in refused.stderr
