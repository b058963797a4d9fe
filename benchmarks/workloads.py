"""The work that every contender is given. Standard library only: rivals import it too."""

import contextlib
import json
import pydoc_data.topics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

PROMPT, ONE_STREAM, USERS, EACH_USER = 32, 128, 32, 64
N_CTX = 4096
CONVERSATIONS, HISTORY, LATER_TURNS, TURN = 4, 512, 2, 16
CROWD, SYSTEM_PROMPT, QUESTION, ANSWER = 300, 400, 4, 8
SAVED_TOKENS = 256

Figures = dict[str, float]


def prompt(user: int, length: int = PROMPT) -> list[int]:
    """Ids that any model has, ASCII in the default one. No two of 89 users start alike."""
    return [20 + (user * 7 + position * 13) % 89 for position in range(length)]


def crowd_prompts() -> list[list[int]]:
    system = prompt(0, SYSTEM_PROMPT)
    return [[*system, 1000 + user, *prompt(user, QUESTION - 1)] for user in range(CROWD)]


def prose(size: int) -> str:
    """English text: the start of Python's own language reference."""
    return " ".join(pydoc_data.topics.topics.values()).encode()[:size].decode(errors="ignore")


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_of(count: int, work: Callable[[], object]) -> float:
    return min(timed(work) for _ in range(count))


def later_turns(answer: Callable[[int, list[int]], list[int]]) -> Figures:
    """Conversations take turns, each sending its whole history. First turns are not timed."""
    histories = [prompt(user, HISTORY) for user in range(CONVERSATIONS)]

    def one_round() -> None:
        for user, history in enumerate(histories):
            answered = answer(user, history)
            assert len(answered) == TURN
            history += answered + prompt(len(history), TURN)

    one_round()
    return {"seconds": sum(timed(one_round) for _ in range(LATER_TURNS))}


def crowd_figures(seconds: float, first_token_waits: list[float]) -> Figures:
    waits = sorted(first_token_waits)
    return {
        "seconds": seconds,
        "median": waits[len(waits) // 2],
        "p99": waits[len(waits) * 99 // 100],
    }


@contextlib.contextmanager
def busy(kind: str) -> Iterator[None]:
    """A Python loop that never sleeps, in a "thread" or in another "process"."""
    if kind == "process":
        loop = "print(flush=True)\nwhile True: pass"
        with subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
            try:
                yield
            finally:
                process.kill()
        return
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


def megabytes(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with "VmRSS" its present one."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def main(cases: Mapping[str, Callable[..., Figures]]) -> None:
    """Run the case that the command line names, and print its figures."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps({**cases[name](**arguments), "megabytes": megabytes()}))
