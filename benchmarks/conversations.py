"""Chats that arrive over time. `script` draws them from a seed, and `play` times the answers."""

import asyncio
import math
import random
import time
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.workloads import Ask, Figures, english, warm_up
from pyllama import Model

CHATS = 24
LONGEST_CHAT = 2048
N_CTX = 8 * LONGEST_CHAT
_SYSTEM_WORDS = 400
_SECONDS_BETWEEN_ARRIVALS = 0.5


@dataclass(frozen=True)
class Turn:
    pause: float
    """The seconds since the previous answer ended, or since the start."""
    tokens: list[int]
    """What this turn adds to the history: the user's message, with the template's markup."""
    answer_length: int


def script(model: Model, chats: int) -> list[list[Turn]]:
    """The turns of each chat. Most questions are short, and a few are long."""
    rng = random.Random(0)
    words = english()

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(next(words) for _ in range(length))}

    def length(median: int, spread: float, most: int) -> int:
        return min(math.ceil(rng.lognormvariate(math.log(median), spread)), most)

    system, arrival, everyone = message("system", _SYSTEM_WORDS), 0.0, []
    for _ in range(chats):
        messages, known, turns = [system], [], []
        for _ in range(rng.randint(2, 4)):
            messages.append(message("user", length(35, 1, 300)))
            tokens = model.chat_prompt(messages)
            assert tokens[: len(known)] == known, "this template rewrites the history"
            pause = rng.uniform(1, 3) if turns else arrival
            turns.append(Turn(pause, tokens[len(known) :], length(32, 0.6, 128)))
            messages.append(message("assistant", 0))  # the contender's own answer goes here
            known = tokens
        assert len(known) + sum(turn.answer_length for turn in turns) < LONGEST_CHAT
        everyone.append(turns)
        arrival += rng.expovariate(1 / _SECONDS_BETWEEN_ARRIVALS)
    return everyone


def play(ask: Ask, chats: list[list[Turn]]) -> Figures:
    first_token_waits: list[float] = []
    gaps: list[float] = []

    async def chat(turns: list[Turn]) -> None:
        history: list[int] = []
        for turn in turns:
            await asyncio.sleep(turn.pause)
            history += turn.tokens
            times = [time.perf_counter()]
            async for token in ask(history.copy(), turn.answer_length):
                times.append(time.perf_counter())
                history.append(token)
            first, *later = (after - before for before, after in pairwise(times))
            first_token_waits.append(first)
            gaps.extend(later)

    async def everyone() -> None:
        await asyncio.gather(*map(chat, chats))

    warm_up(ask)
    start = time.perf_counter()
    asyncio.run(everyone())
    seconds = time.perf_counter() - start
    generated = sum(turn.answer_length for turns in chats for turn in turns)
    return {
        "seconds": seconds,
        "tokens_per_second": generated / seconds,
        "first_token_median": _percentile(first_token_waits, 50),
        "first_token_p99": _percentile(first_token_waits, 99),
        "gap_median": _percentile(gaps, 50),
        "gap_p99": _percentile(gaps, 99),
    }


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
