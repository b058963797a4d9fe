"""Connections that send nothing, the limit on open files, and requests that outlast SIGTERM."""

import asyncio
import contextlib
import errno
import gc
import http.client
import json
import socket
import struct
import subprocess
import sys
import threading
import weakref

import pytest

from pyllama import Context
from tests.components import require_module
from tests.generating import PATIENCE
from tests.server.serving import process
from tests.waiting import eventually

create_app = require_module("pyllama.server.app").create_app
connections = require_module("pyllama.server.connections")
listening = require_module("pyllama.server.listening")

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


def post(path, request):
    body = json.dumps(request)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def reply(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())


def ask(client, request=HEALTH):
    client.sendall(request)
    return reply(client)[0]


def is_closed(client):
    """Waits for the server to close it."""
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=["asyncio", "uvloop"])
def start(request, tiny_of, monkeypatch, stack):
    """Starts the command's server on a thread, on each event loop that uvicorn may choose."""
    new_loop = require_module(request.param).new_event_loop

    def start(files=1024, grace=0):
        monkeypatch.setattr(listening, "open_file_limit", lambda: files)
        app = create_app(embedder=Context(tiny_of("encoder"), n_threads=1, embeddings=True))
        listener = stack.enter_context(listening.listen("127.0.0.1", 0))
        server, address = (
            listening._Server(app, listener, None, grace, False),
            listener.getsockname(),
        )

        def run():
            with asyncio.Runner(loop_factory=new_loop) as runner:
                runner.run(server.serve())

        thread = threading.Thread(target=run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        server.connect = lambda: stack.enter_context(socket.create_connection(address, PATIENCE))
        return server

    return start


def test_only_a_connection_between_requests_outlasts_the_header_timeout(start, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT", 0.5)
    server = start()
    kept = server.connect()
    assert ask(kept) == 200
    second_unfinished, pipelined = server.connect(), server.connect()
    assert ask(second_unfinished) == ask(pipelined, HEALTH + HEALTH[:-2]) == 200
    second_unfinished.sendall(HEALTH[:-2])
    body_unfinished = server.connect()
    assert ask(body_unfinished, HEALTH[:-2] + b"Content-Length: 9\r\n\r\n") == 200
    silent, trickling = server.connect(), server.connect()
    trickling.sendall(HEALTH[:-2] + b"A: ")
    with pytest.raises(ConnectionError):
        eventually(lambda: trickling.sendall(b"a"))
    assert all(map(is_closed, [silent, second_unfinished, pipelined, body_unfinished]))
    assert ask(kept) == 200


def with_header(request, line):
    return request.replace(b"\r\n", b"\r\n" + line + b"\r\n", 1)


def test_headers_have_a_limit_and_bodies_do_not_count(start, caplog):
    caplog.set_level("INFO", "pyllama.access")
    server, request = start(), post("/v1/embeddings", {"input": "a", "user": "a" * 300_000})
    room = (64 << 10) - len(with_header(request, b"A: ").partition(b"{")[0])
    client = server.connect()
    for _ in range(2):
        assert ask(client, with_header(request, b"A: " + b"a" * room)) == 200
    for too_long in (
        with_header(request, b"A: " + b"a" * (room + 1)),
        with_header(request, b"A: a\r\n" * 1_000_000 + b"A: a"),
        b"GET /" + b"a" * 100_000,
    ):
        client = server.connect()
        assert ask(client, too_long) == 431 and is_closed(client)
    assert caplog.messages.count("127.0.0.1 - - 431 error=headers_too_large") == 3


def test_trailers_have_the_limit_too(start):
    client, head = start().connect(), post("/v1/embeddings", {}).partition(b"Content-Length")[0]
    with contextlib.suppress(ConnectionError):
        client.sendall(head + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"a" * 200_000)
    with contextlib.suppress(ConnectionResetError):
        assert reply(client)[0] == 431
    assert is_closed(client)


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01",
        b"CONNECT a:1 HTTP/1.1\r\n\r\n",
        post("/v1/embeddings", {"input": "a"}) + b"}",
    ],
    ids=["tls", "tunnel", "longer-than-declared"],
)
def test_what_is_not_a_request_gets_a_400(start, sent):
    client = start().connect()
    assert ask(client, sent) == 400 and is_closed(client)


def test_a_request_that_offers_an_upgrade_keeps_its_body(start, caplog):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk"
    client = start().connect()
    for size in (1, 300_000, 1):
        request = post("/v1/embeddings", {"input": "a", "model": "a" * size})
        assert ask(client, with_header(request, offer)) == 200
    assert "upgrade" not in caplog.text


def test_a_connection_that_is_reset_is_freed(start):
    server = start()
    client = server.connect()
    assert ask(client) == 200
    (connection,) = map(weakref.ref, server.server_state.connections)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    eventually(lambda: gc.collect() >= 0 and connection() is None)


def test_blank_lines_do_not_keep_an_idle_connection(start, monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_TIMEOUT", 0.2)
    client = start().connect()
    assert ask(client) == 200
    with pytest.raises(ConnectionError):
        eventually(lambda: client.sendall(b"\r\n"))


def test_a_client_that_does_not_take_a_whole_answer_is_dropped(start, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_TIMEOUT", 0.1)
    server = start()
    server._connections._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    client = server.connect()
    client.sendall(post("/v1/embeddings", {"input": ["a"] * 2048}))
    client.recv(1, socket.MSG_PEEK)
    eventually(lambda: not server.server_state.connections)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        reply(client)


def test_idle_connections_make_room_and_open_requests_keep_theirs(start, monkeypatch):
    monkeypatch.setattr(connections, "_LEAST_WAIT", 0.2)
    server, request = start(files=16), post("/v1/embeddings", {"input": "a"})
    busy = server.connect()
    busy.sendall(request[:-1])
    idle = [server.connect() for _ in range(20)]
    assert ask(server.connect()) == 200
    assert all(map(is_closed, idle[:10]))
    assert ask(idle[-1]) == ask(busy, request[-1:]) == 200


def test_with_no_descriptors_it_pauses_and_logs_once(start, monkeypatch, caplog):
    tries = []

    def accept(listener):
        tries.append(connections.time.monotonic())
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", accept)
        client = start().connect()
        eventually(lambda: len(tries) >= 3)
    assert ask(client) == 200
    assert tries[2] - tries[0] > connections._PAUSE
    assert caplog.text.count("Too many open files") == 1


def test_unanswered_requests_get_a_503_when_the_time_is_over(start, monkeypatch):
    server, aborts, request = start(), [], post("/v1/embeddings", {"input": "a"})

    def until_aborted(context, texts, normalize, abort):
        aborts.append(abort)
        eventually(abort.is_set)
        return embed(context, texts, normalize, abort)

    embed = Context.embed
    monkeypatch.setattr(Context, "embed", until_aborted)
    running, waiting, uploading = clients = [server.connect() for _ in range(3)]
    running.sendall(request), waiting.sendall(request), uploading.sendall(request[:-1])
    eventually(lambda: aborts and len(server.server_state.tasks) == 3)
    server.should_exit = True
    for status, body in map(reply, clients):
        assert (status, body["error"]["code"]) == (503, "shutting_down")
    eventually(aborts[0].is_set)


def test_a_request_may_finish_within_the_time(start):
    server, request = start(grace=PATIENCE), post("/v1/embeddings", {"input": "a"})
    client, idle = server.connect(), server.connect()
    client.sendall(request[:-1])
    assert ask(idle) == 200
    server.should_exit = True
    assert is_closed(idle) and ask(client, request[-1:]) == 200


def test_the_limit_on_open_files_is_raised_or_the_requests_are_fewer():
    script = (
        "import resource; from pyllama.server.listening import fit_open_files\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))\n"
        "print(fit_open_files(500), resource.getrlimit(resource.RLIMIT_NOFILE)[0])\n"
        "print(fit_open_files(1024))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["500", "1000", "500"]
    assert done.stderr.count("raise the hard limit to 2048") == done.stderr.count("Warning") == 1


def test_the_command_says_when_it_takes_fewer_requests(tiny_paths):
    with process("--embedder", tiny_paths["encoder"], "--max-requests", 2**31 - 1) as server:
        assert "raise the hard limit" in "".join(server.log)
        assert server.http.get("/health").status_code == 200
