"""llama-server's side of the trials. It is started on a loopback port for each measurement."""

import asyncio
import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from benchmarks import conversations
from benchmarks import workloads as work
from benchmarks.workloads import Figures
from pyllama import Model

_HOST = "127.0.0.1"
_START_SECONDS, _ANSWER_SECONDS = 60, 600
_HTTP_THREADS = 64  # more than there are users, since each stream holds one
_GREEDY = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": True}


class Client:
    def __init__(self, port: int, process: "subprocess.Popen[bytes]") -> None:
        self.port, self.pid, self._process = port, process.pid, process
        self.cached_tokens = 0

    def stop(self) -> None:
        """Stop the server as a service manager does, which lets it save what it wants to."""
        self._process.terminate()
        self._process.wait()

    def call(self, path: str, request: dict[str, Any] | None = None) -> Any:
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=_ANSWER_SECONDS)
        with contextlib.closing(connection):
            body, headers = request and json.dumps(request), {"Content-Type": "application/json"}
            connection.request("POST" if request else "GET", path, body, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"the server answered {response.read()!r}")
            return json.load(response)

    async def ask(self, tokens: list[int], count: int) -> AsyncIterator[int]:
        request = {"prompt": tokens, "n_predict": count, "stream": True, "ignore_eos": True}
        event = {}
        async for event in events(self.port, "/completion", request | _GREEDY):
            for token in () if event["stop"] else event["tokens"]:
                yield token
        assert event.get("tokens_predicted") == count, event
        self.cached_tokens += event["timings"]["cache_n"]


async def events(port: int, path: str, request: dict[str, Any]) -> AsyncGenerator[Any, None]:
    """Post a request, and yield the JSON of each server-sent event.

    This uses a bare socket, because an HTTP library would take more CPU time from the server.
    """
    body = json.dumps(request)
    head = f"POST {path} HTTP/1.1\r\nHost: {_HOST}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(_HOST, port, limit=1 << 20)
    with contextlib.closing(writer):
        writer.write((head + body).encode())
        async for line in reader:
            if line == b"0\r\n":  # the last chunk
                return
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def running(
    program: str, model: str, threads: int, options: list[str]
) -> contextlib.AbstractContextManager[Client]:
    command = [program, "-m", model, "-t", str(threads), "--offline", "--log-disable"]
    return listening([*command, "--threads-http", str(_HTTP_THREADS), *options])


@contextlib.contextmanager
def listening(command: list[str]) -> Iterator[Client]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", _HOST, "--port", str(port)]
    env = os.environ | {
        "PYTHONDONTWRITEBYTECODE": ""
    }  # an installed pyllama starts from .pyc files
    with subprocess.Popen([*command, *address], stdout=subprocess.DEVNULL, env=env) as server:
        try:
            client = Client(port, server)
            _wait_until_ready(server, client)
            yield client
        finally:
            server.kill()


def _wait_until_ready(server: "subprocess.Popen[bytes]", client: Client) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            client.call("/health")
            return
        time.sleep(0.02)
    raise RuntimeError(f"the server did not start: {server.args}")


def users(users: int, length: int, count: int, **server: Any) -> Figures:
    with running(**server) as client:
        return work.serve_users(client.ask, users, length, count)


def chats(count: int, **server: Any) -> Figures:
    with Model(server["model"]) as model:
        script = conversations.script(model, count)
    with running(**server) as client:
        return conversations.play(client.ask, script) | {"cached_tokens": client.cached_tokens}


def schema(shown: bool, **server: Any) -> Figures:
    def answer(tokens: list[int]) -> tuple[str, int]:
        reply = client.call("/completion", {"prompt": tokens, "json_schema": work.SCHEMA} | _GREEDY)
        return reply["content"], reply["tokens_predicted"]

    with Model(server["model"]) as model, running(**server) as client:
        return work.classify_tickets(model.chat_prompt, answer, shown)


def embed(count: int, options: list[str], **server: Any) -> Figures:
    def vectors(texts: list[str]) -> Any:
        return client.call("/v1/embeddings", {"input": texts, "encoding_format": "base64"})["data"]

    with running(options=[*options, "--embeddings"], **server) as client:
        return work.on_documents(vectors, count)


def rank(count: int, options: list[str], **server: Any) -> Figures:
    def scores(documents: list[str]) -> Any:
        return client.call("/v1/rerank", {"query": work.QUERY, "documents": documents})["results"]

    with running(options=[*options, "--reranking"], **server) as client:
        return work.on_documents(scores, count)


def pictures(count: int, mmproj: str, options: list[str], **server: Any) -> Figures:
    def answer(messages: list[dict[str, Any]]) -> Any:
        request = {"messages": messages, "max_tokens": work.PICTURE_ANSWER, "ignore_eos": True}
        return client.call("/v1/chat/completions", request | _GREEDY)["choices"][0]["message"]

    with running(options=[*options, "--mmproj", mmproj], **server) as client:
        return work.about_pictures(answer, count)


if __name__ == "__main__":
    work.main(users, chats, schema, embed, rank, pictures)
