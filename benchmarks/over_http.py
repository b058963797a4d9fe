"""`pyllama serve` and llama-server, both measured with the same client of OpenAI's API."""

import contextlib
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks import server as rival
from benchmarks import workloads as work
from benchmarks.workloads import Ask, Figures, prompt

WAVES = 5


def _asking(port: int) -> Ask:
    async def ask(tokens: list[int], count: int) -> AsyncIterator[int]:
        request = {"prompt": tokens, "max_tokens": count, "temperature": 0, "top_k": 1}
        request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        generated = None
        async with contextlib.aclosing(rival.events(port, "/v1/completions", request)) as events:
            async for event in events:
                generated = (event.get("usage") or {}).get("completion_tokens", generated)
                yield 0  # a placeholder, since OpenAI's events have no token ids
        assert generated == count

    return ask


def running(
    model: str, threads: int, options: list[str], program: str | None = None
) -> contextlib.AbstractContextManager[rival.Client]:
    """Start the llama-server at `program`, or `pyllama serve` if there is none."""
    if program:
        return rival.running(program, model, threads, options)
    command = [sys.executable, "-m", "pyllama", "serve", "--threads", str(threads)]
    return rival.listening([*command, *options, *([] if model in options else ["-m", model])])


def users(users: int, length: int, count: int, **server: Any) -> Figures:
    with running(**server) as client:
        return work.serve_users(_asking(client.port), users, length, count)


def crowd(users: int, length: int, count: int, **server: Any) -> Figures:
    """The server's resident memory after the first and the last of several waves of clients.

    The run fails if any client gets fewer tokens than it asked for.
    """
    seconds, resident = [], []
    with running(**server) as client:
        for wave in range(WAVES):
            prompts = [[200 + wave, 300 + user, *prompt(user, length - 2)] for user in range(users)]
            seconds.append(work.at_once(_asking(client.port), prompts, count))
            status = Path(f"/proc/{client.pid}/status").read_text()
            resident.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024)
    return {"seconds": sum(seconds), "bytes": resident[-1], "bytes_after_first": resident[0]}


if __name__ == "__main__":
    work.main(users, crowd)
