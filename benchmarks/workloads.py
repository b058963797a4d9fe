"""The work that every contender is given.

This module needs only the standard library, because llama-cpp-python's environment imports it too.
"""

import asyncio
import contextlib
import json
import pydoc_data.topics
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any

PROMPT, ONE_STREAM, N_CTX = 32, 128, 4096
WARM_UP_USER = 88
QUERY, PICTURE_ANSWER = "Was I charged twice?", 32

Figures = dict[str, float]
Ask = Callable[[list[int], int], AsyncIterator[int]]
"""`ask(prompt, count)` streams a greedy answer of exactly `count` tokens."""

SCHEMA_FIELDS = {
    "overall_customer_sentiment": ["very_positive", "somewhat_positive", "clearly_negative"],
    "responsible_support_department": ["billing_and_payments", "shipping_and_returns", "repairs"],
    "urgency_of_the_response": ["within_one_hour", "within_one_day", "no_response_needed"],
    "preferred_contact_channel": ["electronic_mail", "telephone_call", "text_message"],
    "recommended_next_action": ["issue_a_full_refund", "send_a_replacement", "close_the_ticket"],
}
SCHEMA = {
    "type": "object",
    "properties": {key: {"enum": values} for key, values in SCHEMA_FIELDS.items()},
    "required": list(SCHEMA_FIELDS),
    "additionalProperties": False,
}
TICKETS = [
    "The kettle came a day early and works well. Thank you!",
    "I was charged twice for one order. Please call me today.",
    "My parcel has not moved for two weeks. Where is it?",
    "After a month the left speaker has started to crackle.",
]


def prompt(user: int, length: int = PROMPT) -> list[int]:
    """Token ids that are low enough for any model. In the default model they are ASCII characters.

    Users 0 to 88 all get a different first token, so their prompts share no prefix.
    """
    return [20 + (user * 7 + position * 13) % 89 for position in range(length)]


def english() -> Iterator[str]:
    """The words of Python's language reference, which ships with the standard library."""
    return iter(re.findall(r"[A-Za-z]+[,.]?", " ".join(pydoc_data.topics.topics.values())))


def cells(users: int, length: int) -> int:
    """An `n_ctx` that holds `length` tokens for each user, in a unified or a split cache.

    llama.cpp rounds each sequence's part of a split cache up to a multiple of 256.
    """
    return users * (length // 256 + 1) * 256


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def at_once(ask: Ask, prompts: list[list[int]], count: int) -> float:
    """Send all the prompts at once, and return the seconds until the last answer has ended."""

    async def user(tokens: list[int]) -> None:
        async for _ in ask(tokens, count):
            pass

    async def everyone() -> None:
        await asyncio.gather(*map(user, prompts))

    return timed(lambda: asyncio.run(everyone()))


def warm_up(ask: Ask) -> None:
    at_once(ask, [prompt(WARM_UP_USER)], 8)


def serve_users(ask: Ask, users: int, length: int, count: int) -> Figures:
    warm_up(ask)
    return {"seconds": at_once(ask, [prompt(user, length) for user in range(users)], count)}


def classify_tickets(
    chat_prompt: Callable[[list[dict[str, str]]], list[int]],
    answer: Callable[[list[int]], tuple[str, int]],
    shown: bool,
) -> Figures:
    """The mean time and length of an answer. The first ticket is a warm-up, and is not counted.

    `answer` returns a text that follows `SCHEMA`, and its number of tokens. `shown` says whether
    the prompt includes the schema.
    """
    seconds, lengths = [], []
    task = f"Classify as JSON with the schema {json.dumps(SCHEMA)}" if shown else "Classify as JSON"
    for ticket in TICKETS:
        tokens = chat_prompt([{"role": "user", "content": f"{task}: {ticket}"}])
        start = time.perf_counter()
        text, length = answer(tokens)
        seconds.append(time.perf_counter() - start)
        lengths.append(length)
        fields = json.loads(text)
        assert all(fields[key] in values for key, values in SCHEMA_FIELDS.items()), text
    return {"seconds": statistics.mean(seconds[1:]), "tokens": statistics.mean(lengths[1:])}


def documents(count: int) -> list[str]:
    """Texts of about 15 to 200 tokens, all different."""
    return [
        f"Case {number}. " + " ".join((TICKETS * 5)[number % 4 :][: 1 + number * 7 % 14])
        for number in range(count)
    ]


def on_documents(work: Callable[[list[str]], Sized], count: int) -> Figures:
    work(TICKETS)  # a warm-up
    start = time.perf_counter()
    assert len(work(documents(count))) == count
    return {"seconds": time.perf_counter() - start}


def queries(count: int) -> list[str]:
    """Texts of about 10 tokens, all different."""
    return [f"Case {number}. {QUERY}" for number in range(count)]


def on_threads(work: Callable[[Any], object], items: list[Any], threads: int) -> Figures:
    """The time that a pool of threads takes over the items. The first is only a warm-up."""
    with ThreadPoolExecutor(threads) as pool:
        pool.submit(work, items[0]).result()
        return {"seconds": timed(lambda: list(pool.map(work, items[1:])))}


def about_pictures(answer: Callable[[list[dict[str, Any]]], str], count: int) -> Figures:
    """Each user asks about a circle of another colour."""
    from tests.pictures import circle, data_url  # only this work needs the tests' dependencies

    def ask(user: int) -> float:
        url = data_url(circle((220, 40 * user, 20)))
        content = [{"type": "image_url", "image_url": {"url": url}}]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]
        return timed(lambda: answer(messages))

    ask(count)  # a warm-up, with a picture that no user has
    with ThreadPoolExecutor(count) as pool:
        waits: list[float] = []
        seconds = timed(lambda: waits.extend(pool.map(ask, range(count))))
    return {"seconds": seconds, "mean_wait": sum(waits) / count}


@contextlib.contextmanager
def busy(kind: str | None) -> Iterator[None]:
    """Keep a Python loop spinning in a "thread" or in another "process". None does nothing."""
    if kind is None:
        yield
        return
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


def main(*cases: Callable[..., Figures]) -> None:
    """Run the case that the command line names, and print its figures."""
    case = {case.__name__: case for case in cases}[sys.argv[1]]
    print(json.dumps(case(**json.loads(sys.argv[2]))))
