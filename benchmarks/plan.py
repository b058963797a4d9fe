"""Who is measured on what, and what each ratio should reach."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks import workloads as work

Command = list[str]
Contender = dict[str, Command]
"""Its command for each of its settings. Whichever has the best median stands for it."""


@dataclass(frozen=True)
class Setup:
    model: str
    tiny_model: str
    threads: int
    floor: str
    peer_python: str
    server: str
    server_python: str
    """A Python with pyllama built on the prefix that has `server`."""


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: str
    rival: str
    target: float | None
    figure: str = "seconds"
    rival_figure: str | None = None
    unit: str = "x"
    """"x" is the rival's time over ours. Any other is ours less the rival's, times `scale`."""
    scale: float = 1


@dataclass(frozen=True)
class Trial:
    name: str
    contenders: dict[str, Contender]
    comparisons: list[Comparison] = field(default_factory=list)
    rounds: int = 5


def _python(python: str, module: str, case: str, **arguments: object) -> Command:
    return [python, "-m", f"benchmarks.{module}", case, json.dumps(arguments)]


def trials(setup: Setup) -> Iterator[Trial]:
    common = {"model": setup.model, "threads": setup.threads}

    def ours(case: str, python: str = sys.executable, **arguments: object) -> Contender:
        return {"default": _python(python, "ours", case, **arguments)}

    def peer(case: str, **arguments: object) -> Contender:
        return {
            f"flash_attn={flash}": _python(
                setup.peer_python, "peer", case, flash=flash, **arguments
            )
            for flash in (True, False)
        }

    def floor(users: int, new: int, sampling: str, layout: str, tiny: bool = False) -> Contender:
        model, threads = (setup.tiny_model, 1) if tiny else (setup.model, setup.threads)
        sizes = map(str, [threads, work.N_CTX, users, work.PROMPT, new])
        command = [setup.floor, model, *sizes, sampling, layout]
        # Without flash attention, many users in a unified cache take twice as long.
        kinds = ["flash"] if users > 1 and layout == "unified" else ["flash", "plain"]
        return {attention: [*command, attention] for attention in kinds}

    def server(case: str, *settings: str) -> Contender:
        return {
            each: _python(
                sys.executable, "server", case, program=setup.server, options=each.split(), **common
            )
            for each in settings
        }

    for sampling in ("greedy", "default"):
        title = f"One stream, {sampling} sampling"
        yield Trial(
            f"stream-{sampling}",
            {
                "Session": ours("session", sampling=sampling, **common),
                "Context": ours("core", sampling=sampling, **common),
                "C floor": floor(1, work.ONE_STREAM, sampling, "unified"),
                "llama-cpp-python": peer("session", sampling=sampling, **common),
            },
            [
                Comparison(title, "Session", "C floor", 0.98),
                Comparison(title, "Session", "llama-cpp-python", 1),
                Comparison(f"{title}, by hand", "Context", "C floor", 0.95),
                Comparison(f"{title}: memory", "Context", "C floor", 60, "megabytes", unit="MB"),
            ],
            rounds=9,
        )
    yield Trial(
        "users",
        {
            "Engine": ours("users", **common),
            "C floor": floor(work.USERS, work.EACH_USER, "greedy", "unified"),
            "C floor, a cache per sequence": floor(work.USERS, work.EACH_USER, "greedy", "split"),
            "llama-cpp-python": peer("users", **common),
        },
        [
            Comparison("32 users", "Engine", "C floor", 0.95),
            Comparison("32 users", "Engine", "C floor, a cache per sequence", None),
            Comparison("32 users", "Engine", "llama-cpp-python", 2.2),
            Comparison("32 users: memory", "Engine", "C floor", 100, "megabytes", unit="MB"),
        ],
        rounds=3,
    )
    yield Trial(
        "users-server",
        {
            "Engine": ours("users", setup.server_python, **common),
            "llama-server": server("users", "-np 32 -c 4096 -kvu", "-np 32 -c 8192 -no-kvu"),
        },
        [Comparison("32 users", "Engine", "llama-server", 1)],
        rounds=3,
    )
    yield Trial(
        "crowd",
        {
            "Engine": ours("crowd", setup.server_python, **common),
            "llama-server": server("crowd", "-np 8 -c 4096 -no-kvu", "-np 32 -c 16384 -no-kvu"),
        },
        [
            Comparison("300 users, one system prompt", "Engine", "llama-server", 1),
            Comparison("300 users: median first token", "Engine", "llama-server", 1, "median"),
            Comparison("300 users: 99th percentile", "Engine", "llama-server", 1, "p99"),
        ],
        rounds=1,  # of several minutes
    )
    busy = {
        f"{who} beside a {neighbour}": make("beside", model=setup.model, neighbour=neighbour)
        for who, make in (("Session", ours), ("llama-cpp-python", peer))
        for neighbour in ("thread", "process")
    }
    yield Trial(
        "busy",
        busy,
        [
            Comparison(
                f"{who} beside a busy thread",
                f"{who} beside a thread",
                f"{who} beside a process",
                target,
            )
            for who, target in (("Session", 0.85), ("llama-cpp-python", None))
        ],
        rounds=3,
    )
    yield Trial(
        "turns",
        {
            "Engine": ours("turns", **common),
            "llama-cpp-python": peer("turns", ram_cache=False, **common),
            "llama-cpp-python, RAM cache": peer("turns", ram_cache=True, **common),
        },
        [
            Comparison("Later turns of 4 conversations", "Engine", "llama-cpp-python", 5),
            Comparison(
                "Later turns of 4 conversations", "Engine", "llama-cpp-python, RAM cache", 2.5
            ),
        ],
        rounds=3,
    )
    for text, title, target in (("quote", "a quoting answer", 1.5), ("other", "other text", 0.95)):
        yield Trial(
            f"speculation-{text}",
            {
                f"speculate={on}": ours("speculation", text=text, speculate=on, **common)
                for on in (True, False)
            },
            [Comparison(f"Speculation, {title}", "speculate=True", "speculate=False", target)],
            rounds=7,
        )
    per_token = 1e6 / (work.USERS * work.EACH_USER)
    yield Trial(
        "overhead",
        {
            "Engine": ours("users", model=setup.tiny_model, threads=1),
            "C floor": floor(work.USERS, work.EACH_USER, "greedy", "unified", tiny=True),
        },
        [Comparison("Own cost a token", "Engine", "C floor", 20, unit="µs", scale=per_token)],
        rounds=9,
    )
    yield Trial(
        "plumbing",
        {"pyllama": ours("plumbing", **common), "llama-cpp-python": peer("plumbing", **common)},
        [
            Comparison("Tokenize 100 KB", "pyllama", "llama-cpp-python", 1, "tokenize"),
            Comparison("Detokenize 100 KB", "pyllama", "llama-cpp-python", 1, "detokenize"),
            Comparison("Save and restore 256 tokens", "pyllama", "llama-cpp-python", 5, "state"),
            Comparison(
                "The same through bytes",
                "pyllama",
                "llama-cpp-python",
                None,
                "state_bytes",
                "state",
            ),
        ],
        rounds=3,
    )
    yield Trial(
        "call",
        {"raw call": ours("checked_call", model=setup.tiny_model)},
        [
            Comparison(f"A checked {kind}", "raw call", "raw call", 1 / 3, kind, f"raw_{kind}")
            for kind in ("method", "property")
        ],
    )
