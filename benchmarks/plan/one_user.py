"""One request at a time: drafts, busy neighbours, and what the binding itself costs."""

from collections.abc import Iterator

from benchmarks import workloads as work
from benchmarks.trial import SMOLLM2_LARGE, Comparison, Contender, Setup, Trial, command


def _idle(setup: Setup) -> Iterator[Trial]:
    sizes = {"length": setup.scaled(256), "count": setup.scaled(work.ONE_STREAM)}
    yield Trial(
        "idle",
        {
            "Engine": setup.ours("idle", others=10, **sizes),
            "an empty engine": setup.ours("idle", others=0, **sizes),
        },
        [Comparison("One stream, ten times as many idle cells", "Engine", "an empty engine", 0.8)],
        rounds=3,
    )


def _schema(setup: Setup) -> Iterator[Trial]:
    setting = f"-np 1 -c {work.N_CTX} -fa on -cram 0"  # it is 12% slower without flash attention
    for name, shown, title in (
        ("schema-shown", True, "An answer under a JSON schema that the prompt shows"),
        ("schema-hidden", False, "An answer under a JSON schema that it does not"),
    ):
        yield Trial(
            name,
            {
                "Engine": setup.ours("schema", shown=shown),
                "llama-server": setup.server("server", "schema", setting, shown=shown),
            },
            [Comparison(title, "Engine", "llama-server", 1.5)],
            rounds=2,
        )


def _drafts(setup: Setup) -> Iterator[Trial]:
    large = {"model": setup.converted(SMOLLM2_LARGE), "count": setup.scaled(64)}
    for name, title, text, target in (
        ("draft-code", "The 135M drafting for the 1.7B: code", "code", 1.3),
        ("draft-bad", "The 135M drafting for the 1.7B: bad drafts", "poem", 0.95),
    ):
        yield Trial(
            name,
            {
                "Session": setup.ours("drafted", text=text, draft=setup.model, **large),
                "plain decoding": setup.ours("drafted", text=text, draft=None, **large),
            },
            [Comparison(title, "Session", "plain decoding", target)],
            rounds=8,
        )


def _busy(setup: Setup) -> Iterator[Trial]:
    count = setup.scaled(work.ONE_STREAM)

    def beside(neighbour: str, threads: int | None) -> Contender:
        return setup.ours("stream", threads=threads, count=count, neighbour=neighbour)

    counts = sorted({max(setup.threads // 2, 1), max(setup.threads - 1, 1), setup.threads})
    fixed = {f"n_threads={threads}": beside("process", threads)["default"] for threads in counts}
    yield Trial(
        "busy-core",
        {"Session": beside("process", None), "the best n_threads": fixed},
        [Comparison("Default settings beside a busy core", "Session", "the best n_threads", 0.85)],
        rounds=3,
    )
    title = "One stream beside a busy Python thread"
    yield Trial(
        "busy-thread",
        {
            "Session": beside("thread", 1),
            "the same beside a process": beside("process", 1),
            "llama-cpp-python": setup.peer(True, threads=1, count=count, neighbour="thread"),
        },
        [
            Comparison(title, "Session", "the same beside a process", 0.85),
            Comparison(title, "Session", "llama-cpp-python", 1),
        ],
        rounds=2,
    )


def _stream(setup: Setup) -> Iterator[Trial]:
    count = setup.scaled(work.ONE_STREAM)
    yield Trial(
        "stream",
        {
            "Session": setup.ours("stream", count=count),
            "plain C": setup.floor(1, work.PROMPT, count, "split flash 512", "split plain 512"),
            "llama-cpp-python": setup.peer(True, False, count=count),
        },
        [
            Comparison("One stream", "Session", "plain C", 0.98),
            Comparison("One stream", "Session", "llama-cpp-python", 1),
        ],
        rounds=15,
    )


def _calls(setup: Setup) -> Iterator[Trial]:
    call, loop = "the raw call", "the raw loop"
    cases = {call: "safe_call", "checked": "checked_call", loop: "checked_loop"}
    extra = "Extra time of"
    yield Trial(
        "call",
        {
            name: {"default": command("calls", case, model=setup.model)}
            for name, case in cases.items()
        },
        [
            Comparison("A safe method", call, call, 1 / 3, "safe", "raw"),
            Comparison(f"{extra} a checked call: one handle", "checked", None, 1.5e-6, "one"),
            Comparison(f"{extra} a checked call: two handles", "checked", None, 1.5e-6, "two"),
            Comparison(f"{extra} importing the checked API", "checked", None, 0.05, "import"),
            Comparison("A checked decoding loop", loop, loop, 0.98, "checked", "raw"),
        ],
        rounds=3,
    )


def _wheel(setup: Setup) -> Iterator[Trial]:
    sizes = {"users": 8, "length": setup.scaled(256), "count": setup.scaled(32)}
    python = setup.wheel_python
    yield Trial(
        "wheel",
        {
            "the wheel": setup.ours("users", python=python, **sizes) if python else {},
            "the native build": setup.ours("users", **sizes),
        },
        [Comparison("The portable wheel: 8 users", "the wheel", "the native build", 0.95)],
        rounds=5,
    )


GROUPS = (_idle, _schema, _drafts, _busy, _stream, _calls, _wheel)
