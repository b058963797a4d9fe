"""Work that repeats earlier work, as chat front ends and agents send it to either server.

Every request goes to /v1/chat/completions with its whole history, and names no conversation. An
answer has a fixed number of tokens, so both servers do the same work whatever they write. Beside
"seconds", each case gives the tokens that the timed requests read and found cached, which show
that the prompts were equal and where the time went.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import workloads as work
from benchmarks.over_http import running
from benchmarks.server import Client
from benchmarks.workloads import Figures
from pyllama import Model

Message = dict[str, str]
FOLDER = "FOLDER"  # among a server's options, this stands for an empty temporary folder

FUNCTION = '''def summarize_orders(orders, tax_rate):
    """Add up the paid orders of each customer."""
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            price -= min(price, order["coupon"]["amount"])
        name = order["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + price * (1 + tax_rate)
    report = []
    for name, total in sorted(totals.items()):
        line = f"{name:<20} {total:>10.2f}"
        if total > LARGE_ACCOUNT:
            line += " (large account)"
        report.append(line)
    if not report:
        raise ValueError("there are no paid orders to summarize")
    logger.info("summarized the orders of %d customers", len(report))
    return report
'''
STORIES = ("a fox who keeps a lighthouse", "two rivals on a night train", "the last apple tree")


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def prose(model: str, *lengths: int) -> list[str]:
    """Passages that have these numbers of tokens, and nothing in common."""
    with Model(model, vocab_only=True) as loaded:
        words = " ".join(itertools.islice(work.english(), sum(lengths)))
        tokens = iter(loaded.tokenize(words))
        return [loaded.detokenize(list(itertools.islice(tokens, each))).strip() for each in lengths]


def repeated(answer: str, earlier: str) -> float:
    """The share of the answer's runs of four words that stand in `earlier`, or earlier in it."""

    def runs(text: str) -> list[tuple[str, ...]]:
        words = text.split()
        return [tuple(words[at : at + 4]) for at in range(len(words) - 3)]

    written = runs(answer)
    return 1 - len(set(written) - set(runs(earlier))) / max(len(written), 1)


class Chatter:
    """Asks for answers, and adds up what they took."""

    def __init__(self) -> None:
        self.figures: Figures = {"seconds": 0, "prompt_tokens": 0, "cached_tokens": 0}

    def ask(self, client: Client, messages: list[Message], count: int, **fields: Any) -> Message:
        """An answer of exactly `count` tokens, by default greedy."""
        request = {"messages": messages, "max_tokens": count, "ignore_eos": True, "temperature": 0}
        start = time.perf_counter()
        reply = client.call("/v1/chat/completions", request | fields)
        self.figures["seconds"] += time.perf_counter() - start
        usage = reply["usage"]
        assert usage["completion_tokens"] == count, usage
        self.figures["prompt_tokens"] += usage["prompt_tokens"]
        self.figures["cached_tokens"] += usage["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["message"]

    def answer(self, client: Client, messages: list[Message], count: int, **fields: Any) -> Message:
        """The same, as a client keeps it for the next turn: without the reasoning."""
        content = self.ask(client, messages, count, **fields)["content"]
        return {"role": "assistant", "content": content or ""}

    def edit(self, client: Client, messages: list[Message], name: str, count: int) -> Message:
        """`FUNCTION` under a new name. The client begins the answer, as a small model needs."""
        start = f"```python\ndef {name}(orders,"
        begun = [*messages, {"role": "assistant", "content": start}]
        fields = {"continue_final_message": True, "add_generation_prompt": False}
        content = self.ask(client, begun, count, **fields)["content"]
        return {"role": "assistant", "content": start + content.removeprefix(start)}


def warm_up(client: Client) -> None:
    """The system prompt is its own, so that the timed requests find nothing of it in a cache."""
    Chatter().ask(client, [{"role": "system", "content": "Be brief."}, user("Hello")], 8)


@contextlib.contextmanager
def with_folder(server: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with TemporaryDirectory() as folder:
        options = [folder if each == FOLDER else each for each in server["options"]]
        yield server | {"options": options}


def returning(chats: int, length: int, **server: Any) -> Figures:
    """The second turns of more chats than either server keeps in its context."""
    histories = [[user(text)] for text in prose(server["model"], *[length] * chats)]
    timed = Chatter()
    with running(**server) as client:
        for history in histories:
            history += [Chatter().answer(client, history, 16), user("Say that more briefly.")]
        for history in histories:
            timed.ask(client, history, 16)
    return timed.figures


def restart(length: int, **server: Any) -> Figures:
    """The first token of a new chat, in the first request that a restarted server gets."""
    system = {"role": "system", "content": prose(server["model"], length)[0]}
    timed = Chatter()
    with with_folder(server) as server:
        with running(**server) as client:
            Chatter().ask(client, [system, user("What is an assertion?")], 16)
            client.stop()
        with running(**server) as client:
            timed.ask(client, [system, user("How do I assign to a list?")], 1)
    return timed.figures


def edit(count: int, **server: Any) -> Figures:
    request = f"```python\n{FUNCTION}```\n\nRename this function to bill_customers."
    timed = Chatter()
    with running(**server) as client:
        warm_up(client)
        answer = timed.edit(client, [user(request)], "bill_customers", count)
    return timed.figures | {"repeated": repeated(answer["content"], request)}


def fresh(count: int, **server: Any) -> Figures:
    """Stories. They are sampled, because a small model's greedy answer goes round in circles."""
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 0}
    timed = Chatter()
    with running(**server) as client:
        warm_up(client)
        stories = [
            timed.answer(client, [user(f"Write a long story about {each}.")], count, **sampling)
            for each in STORIES
        ]
    return timed.figures | {"repeated": repeated(" ".join(each["content"] for each in stories), "")}


def pause(thinking: int, count: int, seconds: float, **server: Any) -> Figures:
    """The first token of a second turn, whose prompt has the first answer without its reasoning."""
    history = [user("Explain at length how a refrigerator works.")]
    budget = {"reasoning_budget_tokens" if server.get("program") else "reasoning_budget": thinking}
    timed = Chatter()
    with running(**server) as client:
        first = Chatter().ask(client, history, thinking + count, **budget)
        assert first.get("reasoning_content") and first["content"], first
        history += [{"role": "assistant", "content": first["content"]}, user("And a freezer?")]
        time.sleep(seconds)
        timed.ask(client, history, 1, **budget)
    return timed.figures


def agent(length: int, by_hand: bool = False, **server: Any) -> Figures:
    """A coding agent's run. Stopping the server and starting it again count towards its time.

    With `by_hand`, the client has llama-server save its slots before it stops, and restore them.
    """
    task = f"```python\n{FUNCTION}```\n\nFind a better name for this function, and test it."
    with Model(server["model"], vocab_only=True) as model:
        rest = max(length - len(model.tokenize(task)), 1)
    instructions, *results = prose(server["model"], rest, *[24] * 10)
    history = [{"role": "system", "content": instructions}, user(task)]
    timed, edits = Chatter(), []

    def tool_turn(client: Client, turn: int) -> None:
        history.append(user(f"Tool result: {results[turn]}"))
        if turn % 3 == 2:
            history.append(timed.edit(client, history, f"bill_customers_{turn}", 150))
            edits.append(repeated(history[-1]["content"], task))
        else:
            history.append(timed.answer(client, history, 24))

    with with_folder(server) as server:
        with running(**server) as client:
            start = time.perf_counter()
            history.append(timed.answer(client, history, 24))
            timed.ask(client, [user(f"Write a short title for this task:\n\n{task}")], 12)
            for turn in range(5):
                tool_turn(client, turn)
            stopping = time.perf_counter()
            slots = [each["id"] for each in client.call("/slots")] if by_hand else []
            for slot in slots:
                client.call(f"/slots/{slot}?action=save", {"filename": str(slot)})
            client.stop()
        with running(**server) as client:
            for slot in slots:
                client.call(f"/slots/{slot}?action=restore", {"filename": str(slot)})
            restarted = time.perf_counter()
            for turn in range(5, 10):
                tool_turn(client, turn)
            seconds = time.perf_counter() - start
    extra = {"restart": restarted - stopping, "repeated": sum(edits) / len(edits)}
    return timed.figures | {"seconds": seconds} | extra


if __name__ == "__main__":
    work.main(returning, restart, edit, fresh, pause, agent)
