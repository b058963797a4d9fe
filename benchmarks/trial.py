"""The terms in which `benchmarks.plan` says what is measured, and what is compared with what.

A *trial* is one piece of work, such as "stream". Its *contenders* are the programs that do the
work: there, a `Session`, plain C and llama-cpp-python. A contender has a command for each of its
*settings*, such as flash attention on and off. The command for the `Session` is like this:

    python -m benchmarks.ours stream '{"model": "model.gguf", "threads": 2, "count": 128}'

It prints its *figures* as JSON, here only "seconds". A *comparison* sets one figure of two
contenders side by side, and becomes a row of the table.
"""

import json
import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads as work

# Models that the Makefile converts.
SMOLLM2_LARGE, SMOLLM3 = "smollm2-1.7b-instruct-q8_0", "smollm3-3b-q4_k_m"
SMOLVLM, EMBEDDER = "smolvlm-256m-instruct-f16", "all-minilm-l6-v2-f16"

Command = list[str]
Contender = dict[str, Command]
"""A command for each setting. All of a contender's figures are those of its fastest setting."""


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: str
    rival: str | None
    target: float | None
    """How many times better than the rival we should be. With no rival, a bound on the figure.

    A miss is reported on standard error. Targets are not part of the table.
    """
    figure: str = "seconds"
    rival_figure: str | None = None
    """The rival's figure, where it has another name than ours."""


@dataclass(frozen=True)
class Trial:
    name: str
    contenders: dict[str, Contender]
    comparisons: list[Comparison]
    rounds: int = 1


@dataclass(frozen=True)
class Setup:
    """The programs and models at hand, from which the contenders' commands are made.

    A contender whose program or model is missing gets no commands, and so is not measured.
    """

    model: str
    models: Path | None
    threads: int
    scale: float
    floor_program: str
    server_program: str | None
    peer_python: str | None
    wheel_python: str | None = None

    def converted(self, name: str) -> str | None:
        return str(self.models.absolute() / f"{name}.gguf") if self.models else None

    def scaled(self, size: int) -> int:
        return math.ceil(size * self.scale)

    def ours(self, case: str, module: str = "ours", **arguments: object) -> Contender:
        """A case that runs in process, by default on the default model and all the threads."""
        arguments = {"model": self.model, "threads": self.threads} | arguments
        return {"default": command(module, case, **arguments)} if arguments["model"] else {}

    def floor(self, users: int, length: int, count: int, *settings: str) -> Contender:
        sizes = [self.threads, work.cells(users, length + count), users, length, count]
        start = [self.floor_program, self.model, *map(str, sizes)]
        return {each: start + each.split() for each in settings}

    def serve(self, module: str, case: str, *settings: str, **arguments: object) -> Contender:
        """A case that starts `pyllama serve`. Each setting is a line of its options."""
        arguments = {"model": self.model, "threads": self.threads} | arguments
        return {
            each or "default": command(module, case, options=shlex.split(each), **arguments)
            for each in settings or [""]
            if arguments["model"]
        }

    def server(self, module: str, case: str, *settings: str, **arguments: object) -> Contender:
        """The same for llama-server."""
        program = self.server_program
        return self.serve(module, case, *settings, program=program, **arguments) if program else {}

    def peer(self, *flash: bool, **arguments: object) -> Contender:
        arguments = {"model": self.model, "threads": self.threads} | arguments
        return {
            f"flash_attn={on}": command("peer", "stream", self.peer_python, flash=on, **arguments)
            for on in flash
            if self.peer_python
        }


def command(module: str, case: str, python: str = sys.executable, **arguments: object) -> Command:
    return [python, "-m", f"benchmarks.{module}", case, json.dumps(arguments)]
