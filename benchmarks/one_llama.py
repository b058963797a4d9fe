"""One program for llama-cpp-python and for `pyllama.llama_cpp`, in either's environment."""

import contextlib
import importlib
import threading

from benchmarks import workloads as work
from benchmarks.workloads import Figures

_SUBJECTS = ["lighthouse", "railway", "orchard", "library", "harbour", "glacier", "market", "mine"]


def completions(
    model: str,
    threads: int,
    package: str,
    callers: int,
    requests: int,
    count: int,
    repeat_penalty: float,
    **options: bool,
) -> Figures:
    """Threads ask one `Llama` to continue essays, which start differently, by `count` tokens.

    They sample as the defaults say. Greedy answers would repeat themselves, and so favour whoever
    drafts by prompt lookup. An answer may end early, so the figures are for one token.
    """
    llama = importlib.import_module(package).Llama(
        model,
        n_threads=threads,
        n_threads_batch=threads,
        verbose=False,
        **options,
    )
    lock = threading.Lock() if package == "llama_cpp" else contextlib.nullcontext()
    lengths = []

    def complete(number: int) -> None:
        subject = _SUBJECTS[number % len(_SUBJECTS)]
        prompt = (
            f"{chr(ord('A') + number)}. A history of the old {subject}\n\nFor three hundred years, "
            f"the {subject} has shaped the lives of the people who live near it. It began when"
        )
        with lock:
            answer = llama(prompt, max_tokens=count, seed=number + 1, repeat_penalty=repeat_penalty)
        lengths.append(answer["usage"]["completion_tokens"])

    seconds = work.on_threads(complete, list(range(1 + requests)), callers)["seconds"]
    tokens = sum(lengths[1:])  # without the warm-up
    return {"seconds": seconds / tokens, "tokens_per_second": tokens / seconds, "tokens": tokens}


if __name__ == "__main__":
    work.main(completions)
