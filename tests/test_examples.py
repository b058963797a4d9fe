"""Every file in examples/ runs, and does what it says."""

import asyncio
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pyllama import Model, Session
from tests.components import require_module
from tests.waiting import eventually

EXAMPLES = Path(__file__).parent.parent / "examples"
GENERATORS = ["ctypes_handle.py", "generate_ctypes.py", "generate_raw.py", "generate_safe.py"]


def output_of(name, model_path):
    return subprocess.check_output([sys.executable, EXAMPLES / name, model_path]).decode()


def test_no_example_goes_untested():
    present = {each.name for each in EXAMPLES.iterdir()} - {"__pycache__"}
    assert present == {*GENERATORS, "code_completion.py", "fastapi_server.py"}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_prints_the_reference(name, f16_path, reference):
    assert output_of(name, f16_path) == reference["continuations"][0]["greedy_text"] + "\n"


def test_code_completion_reuses_its_session(tiny_paths):
    reused = re.findall(
        r"(\d+) of \d+ tokens", output_of("code_completion.py", tiny_paths["plain"])
    )
    assert len(reused) == 3
    assert all(int(count) > 40 for count in reused[1:])


def test_code_completion_cancels_stale_requests_and_fills_in_the_middle(tiny_paths):
    suggester_class = runpy.run_path(EXAMPLES / "code_completion.py")["Suggester"]

    async def type_twice(suggester):
        stale = suggester.suggest("a = 1\n" * 500, "end")  # more than fits
        await asyncio.sleep(0)
        text, *_ = await suggester.suggest("b = ", "end")
        assert stale.cancelled()
        return text

    with Model(tiny_paths["plain"]) as model, Session(model, 512, n_threads=1) as session:
        text = asyncio.run(type_twice(suggester_class(model, session)))
        prompt = model.infill_prompt("b = ", "end")
        assert session.tokens[: len(prompt)] == prompt
        session.set_context(prompt)
        assert text == session.complete(32, stop="\n").result().text


def test_the_server_streams_refuses_and_cancels(f16_path, reference):
    httpx = require_module("httpx")
    require_module("fastapi")
    require_module("uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, EXAMPLES / "fastapi_server.py", f16_path, str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            if hasattr(os, "sched_setaffinity"):  # one thread: more crawl on a busy machine
                os.sched_setaffinity(server.pid, {min(os.sched_getaffinity(0))})
            assert any(b"Uvicorn running" in line for line in server.stderr)
            case = reference["continuations"][2]  # it lists the days of the week without end
            request = {"prompt": case["prompt"], "max_tokens": 16, "temperature": 0}
            assert client.post("/complete", json=request).text == case["greedy_text"]
            assert client.post("/complete", json=request | {"max_tokens": -1}).status_code == 400

            with client.stream("POST", "/complete", json=request | {"max_tokens": 4000}) as reply:
                pieces = reply.iter_text()
                next(pieces)
                assert client.get("/stats").json()["running"] == 1
            eventually(lambda: not client.get("/stats").json()["running"])
            assert client.get("/stats").json()["generated_tokens"] < 500
        finally:
            server.kill()
