"""llama-server's turn: it is started on a loopback port, and every user streams from it."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import workloads as work
from benchmarks.workloads import Figures, prompt

_HOST = "127.0.0.1"
_START_SECONDS, _ANSWER_SECONDS = 60, 1800


@contextlib.contextmanager
def _running(program: str, model: str, threads: int, options: list[str]) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [program, "-m", model, "-t", str(threads), "--host", _HOST, "--port", str(port)]
    command += ["--offline", "--threads-http", str(work.CROWD + 8), "--log-disable", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(port)
            yield port
        finally:
            server.kill()


def _wait_until_ready(port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.closing(_connect(port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise TimeoutError("llama-server did not start")


def _connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(_HOST, port, timeout=_ANSWER_SECONDS)


def _ask(port: int, tokens: list[int], count: int) -> float:
    """Stream an answer, and give the time at which its first token came."""
    request = {"prompt": tokens, "n_predict": count, "stream": True, "ignore_eos": True}
    request |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": True}
    with contextlib.closing(_connect(port)) as connection:
        connection.request("POST", "/completion", json.dumps(request))
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.strip()]
    last = json.loads(events[-1][1].removeprefix(b"data: "))
    assert last.get("tokens_predicted") == count, last
    return events[0][0]


def _serve(port: int, prompts: list[list[int]], count: int) -> Figures:
    _ask(port, prompt(88), 8)
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        firsts = list(pool.map(lambda tokens: _ask(port, tokens, count), prompts))
    return work.crowd_figures(time.perf_counter() - start, [first - start for first in firsts])


def users(program: str, model: str, threads: int, options: list[str]) -> Figures:
    with _running(program, model, threads, options) as port:
        return _serve(port, [prompt(user) for user in range(work.USERS)], work.EACH_USER)


def crowd(program: str, model: str, threads: int, options: list[str]) -> Figures:
    with _running(program, model, threads, options) as port:
        return _serve(port, work.crowd_prompts(), work.ANSWER)


if __name__ == "__main__":
    work.main({"users": users, "crowd": crowd})
