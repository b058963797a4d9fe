"""Whether pyllama's own time and memory stay flat as work grows: `python -m benchmarks.scaling`."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.workloads import prompt
from pyllama import Completion, Context, Engine, Model, Session
from pyllama.testing.models.llama import write_tiny_model

ANSWER = 32


class LlamaTime:
    """The time that llama.cpp itself counts, collected from each context as it is closed."""

    def __init__(self) -> None:
        self.seconds = 0.0
        close = Context.close

        def collecting(context: Context) -> None:
            if not context.closed:
                counters = context.performance()
                self.seconds += counters.prompt_seconds + counters.generated_seconds
            close(context)

        Context.close = collecting  # type: ignore[method-assign, assignment]

    def overhead(self, work: Callable[[], int]) -> float:
        """Microseconds outside llama.cpp for each token that `work` generates; best of three."""
        costs = []
        for _ in range(3):
            self.seconds, start = 0.0, time.perf_counter()
            tokens = work()
            costs.append((time.perf_counter() - start - self.seconds) / tokens * 1e6)
        return min(costs)


def megabytes() -> float:
    """This process's peak resident memory."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def stream(model: Model, length: int, times: int) -> int:
    with Session(model, n_threads=1) as session:
        for _ in range(times):
            session.set_context(prompt(0))
            assert len(session.complete(length).result().tokens) == length
    return length * times


def serve(model: Model, requests: int, at_once: int) -> int:
    with Engine(model, n_threads=1) as engine:
        open_: deque[Completion] = deque()
        for user in range(requests):
            if len(open_) == at_once:
                open_.popleft().result()
            open_.append(engine.submit([user % 251, user // 251, *prompt(user, 6)], ANSWER))
        while open_:
            open_.popleft().result()
        return engine.stats().generated_tokens


def main() -> None:
    with TemporaryDirectory() as folder:
        model = Model(write_tiny_model(Path(folder, "tiny.gguf")))
    clock = LlamaTime()

    def report(title: str, work: Callable[[], int]) -> None:
        print(f"| {title} | {clock.overhead(work):.1f} µs | {megabytes():.0f} MB |", flush=True)

    print("| Work | Outside llama.cpp, a token | Peak memory so far |\n| --- | --- | --- |")
    report("Session, 200 tokens at a time", lambda: stream(model, 200, 20))
    report("Session, 2,000 tokens at a time", lambda: stream(model, 2000, 2))
    report("Engine, 300 requests queued", lambda: serve(model, 300, 300))
    report("Engine, 10,000 requests, 300 at a time", lambda: serve(model, 10_000, 300))
    report("Engine, 3,000 requests queued", lambda: serve(model, 3000, 3000))


if __name__ == "__main__":
    main()
