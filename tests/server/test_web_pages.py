"""A web page cannot use a server that has no key, and everyone else still can."""

import socket

import pytest

from pyllama import Engine
from tests.components import require_module
from tests.server.serving import on_a_thread, process

create_app = require_module("pyllama.server.app").create_app
WebPageGuard = require_module("pyllama.server.web_pages").WebPageGuard

TEXT, REQUEST = "/v1/completions", {"prompt": "a", "max_tokens": 1}
PROXIED = {"X-Forwarded-For": "192.0.2.1"}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    app = create_app(engine, cors_origins=["https://ui.example"], allowed_hosts=["Mine.example"])
    with on_a_thread(app) as server:
        yield server


def status(server, headers):
    port = str(server.http.base_url.port)
    headers = {name: value.replace("PORT", port) for name, value in headers.items()}
    return server.http.post(TEXT, json=REQUEST, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "http://192.0.2.1"},
        {"Origin": "http://localhost.page.example"},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Host": "page.example:PORT"},
        {"Host": "127.0.0.1.page.example"},
        {"Host": "page.example:PORT", "Origin": "http://page.example:PORT"},
        {"Host": "page.example:PORT", **PROXIED},
        {"Host": "page.example", "Origin": "http://page.example", **PROXIED},
        {"Host": "page.example:port"},
    ],
    ids=str,
)
def test_a_page_is_refused(server, headers):
    assert status(server, headers) == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:PORT"},
        {"Host": "[::1]:PORT"},
        {"Host": "my-service:PORT"},
        {"Host": "llm.default.svc.cluster.local"},
        {"Host": "host.docker.internal:PORT"},
        {"Host": "mine.example:PORT", "Origin": "http://mine.example:PORT"},
        {"Host": "llm.example", **PROXIED},
        {"Host": "llm.example", "Origin": "https://llm.example", **PROXIED},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://ui.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "app://editor"},
    ],
    ids=str,
)
def test_an_ordinary_set_up_is_served(server, headers):
    assert status(server, headers) == 200


def test_only_health_is_open_under_a_strange_name(server):
    for path, code in {"/health": 200, "/v1/models": 403, "/metrics": 403}.items():
        assert server.http.get(path, headers={"Host": "page.example"}).status_code == code


def test_nginx_may_pass_on_its_name_and_nothing_else(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\nHost: llm.example\r\n\r\n")
        assert b" 200 " in connection.recv(100)


@pytest.mark.parametrize("kind", [None, "text/plain", "text/plain; a=application/json"])
def test_a_body_that_a_page_may_send_unasked_is_refused(server, kind):
    headers = {"Content-Type": kind} if kind else {}
    response = server.http.post(TEXT, content=b'{"prompt": "a"}', headers=headers)
    assert response.status_code == 400 and "Content-Type" in response.text


def test_a_key_takes_the_place_of_the_guard(engine):
    with on_a_thread(create_app(engine, api_key="k"), key="k") as server:
        assert status(server, {"Host": "llm.example", "Origin": "https://ui.example"}) == 200


def test_starlettes_test_client_is_served(engine):
    with require_module("starlette.testclient").TestClient(create_app(engine)) as client:
        assert client.post(TEXT, json=REQUEST).status_code == 200


def test_on_the_network_any_name_is_served_but_no_rebound_page():
    guard, host = WebPageGuard([], []), (b"host", b"llm.example:8000")
    scope = {"server": ("192.0.2.7", 8000), "headers": [host]}
    assert guard.refusal(scope) is None
    assert guard.refusal(scope | {"headers": [host, (b"origin", b"http://llm.example:8000")]})


def test_the_command_has_the_guard_and_its_option(tiny_paths):
    with process("-m", tiny_paths["plain"], "--allowed-host", "mine.example") as server:
        assert status(server, {"Host": "mine.example"}) == 200
        assert status(server, {"Host": "page.example"}) == 403
