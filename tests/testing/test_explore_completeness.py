"""A search that calls itself complete reaches every outcome that trying all orders gives.

Small random programs are run by `explore`, and also interpreted here in every possible order.
"""

import asyncio
import functools
import os
import random
import threading
from types import SimpleNamespace

import pytest

from pyllama.testing import explore

PROGRAMS = int(os.environ.get("PYLLAMA_TEST_RUNS", "12"))
# Each way to keep a variable: how to read it, and how to write it.
PLACES = {
    "x": ("it.x", "it.x = {}"),
    "y": ("it.table.get('y', 0)", "it.table['y'] = {}"),
    "z": ("it.items[-1]", "it.items.append({})"),
    # Two members of one set. An odd value takes one out, and a read says whether both are out.
    "a": ("not it.members", "(it.members.discard if {} % 2 else it.members.add)('a')"),
    "b": ("0 if it.members else 1", "(it.members.discard if {} % 2 else it.members.add)('b')"),
}


def draw_worker(rng, is_async, places, values):
    """A list of (operation, place, value). "maybe" writes only if the worker has read all 0."""
    steps = [
        (rng.choice(["read", "read", "write", "write", "maybe"]), rng.choice(places), next(values))
        for _ in range(rng.randint(1, 3))
    ]
    if rng.random() < 0.4:
        start = rng.randrange(len(steps))
        steps.insert(rng.randint(start + 1, len(steps)), ("release", None, None))
        steps.insert(start, ("acquire", None, None))
    for _ in range(rng.randint(0, 2) * is_async):
        steps.insert(rng.randint(1, len(steps)), ("await", None, None))
    return tuple(steps)


def compiled(number, is_async, steps):
    lines = [f"{'async ' * is_async}def worker(it):", "seen = ()"]
    lock = "it.async_lock" if is_async else "it.lock"
    for operation, place, value in steps:
        read, write = PLACES.get(place, ("", ""))
        code = {
            "read": f"seen += ({read},)",
            "write": write.format(value),
            "maybe": f"if not any(seen): {write.format(value)}",
            "await": "await asyncio.sleep(0)",
            "acquire": f"{'await ' * is_async}{lock}.acquire()",
            "release": f"{lock}.release()",
        }
        lines.append(code[operation])
    exec("\n    ".join([*lines, f"it.seen[{number}] = seen"]), names := {"asyncio": asyncio})
    return names["worker"]


def all_outcomes(workers):
    """Tasks switch only where they wait, and their lock serves them in the order they came.

    A task whose release has woken another is the `waker`. Once it waits, that other goes first.
    """

    @functools.cache
    def outcomes(positions, memory, seen, is_locked, queue, waker, on_loop):
        found = set()
        for number, (is_async, steps) in enumerate(workers):
            if positions[number] == len(steps) or (is_async and on_loop not in (None, number)):
                continue
            if number == waker and on_loop is None:
                continue
            operation, place, value = steps[positions[number]]
            at, values, log, locked, line = (
                list(positions),
                dict(memory),
                list(seen),
                is_locked,
                queue,
            )
            at[number] += 1
            waits, woke = operation == "await", waker
            if operation == "read":
                log[number] += (values["a"] & values["b"] if place in "ab" else values[place],)
            elif operation in ("write", "maybe"):
                value = value % 2 if place in "ab" else value
                values[place] = (
                    values[place] if operation == "maybe" and any(log[number]) else value
                )
            elif operation != "await" and not is_async:
                if operation == "acquire" and is_locked:
                    continue
                locked = operation == "acquire"
            elif operation == "release":
                line, woke = queue[1:], number if queue[1:] else None
            elif operation == "acquire" and number not in queue:
                line, waits = (*queue, number), bool(queue)
                at[number] -= waits
            elif operation == "acquire" and queue[0] != number:
                continue
            elif operation == "acquire":
                woke = None
            running = None if waits or at[number] == len(steps) else number
            state = tuple(at), tuple(values.items()), tuple(log), locked, line, woke
            found |= outcomes(*state, running if is_async else on_loop)
        return found or {(seen, tuple(value for _, value in memory))}

    start = (0,) * len(workers), tuple(dict.fromkeys(PLACES, 0).items()), ((),) * len(workers)
    return outcomes(*start, False, (), None, None)


@pytest.mark.parametrize("places", ["xxyz", "ab"])
@pytest.mark.parametrize("kinds", ["tt", "ttt", "aa", "aaa", "aat"])
def test_no_outcome_is_missed_and_none_is_made_up(kinds, places):
    def setup():
        locks = {"lock": threading.Lock(), "async_lock": asyncio.Lock()}
        variables = {"x": 0, "table": {}, "items": [0], "members": {"a", "b"}}
        return SimpleNamespace(seen=[()] * len(kinds), **variables, **locks)

    def note(it):
        are_out = (each not in it.members for each in "ab")
        found.add((tuple(it.seen), (it.x, it.table.get("y", 0), it.items[-1], *are_out)))

    for seed in range(PROGRAMS):
        rng, values, found = random.Random(seed), iter(range(1, 100)), set()
        workers = [(kind == "a", draw_worker(rng, kind == "a", places, values)) for kind in kinds]
        functions = [compiled(number, *worker) for number, worker in enumerate(workers)]
        assert explore(setup, *functions, check=note, seed=seed, runs=5000).complete
        assert found == all_outcomes(workers), (seed, workers)
