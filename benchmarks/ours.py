"""pyllama's side of each trial, with its default settings. compare.py runs it."""

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import conversations
from benchmarks import workloads as work
from benchmarks.startup import TIMED
from benchmarks.workloads import Ask, Figures, prompt, timed
from pyllama import Context, Engine, Model, Sampling, Session, checked, raw
from pyllama.raw import lib
from pyllama.stores import MemoryStore

GREEDY = Sampling(temperature=0, ignore_eos=True)
PASSAGE = (
    "The lighthouse at Karn Point was built in 1871, after three ships were lost on the reef in a "
    "single winter. Its first keeper, a retired cooper, lit the lamp every evening for thirty-one "
    "years and recorded the weather in a ledger that is still kept in the village hall. The tower "
    "is forty metres tall and is painted with a broad red band, so that sailors can tell it from "
    "the one at Ness. Since 1984 the light has run by itself, and the keeper's cottage is rented "
    "to people who come to watch the seabirds."
)
REQUESTS = {
    "quote": (f"Repeat this text word for word:\n\n{PASSAGE}", GREEDY),
    "story": (f"{PASSAGE}\n\nWrite a short story about a fox.", Sampling(seed=0, ignore_eos=True)),
    "code": ("Write a Python function that merges two sorted lists. Give only the code.", GREEDY),
    "poem": (
        "Write a surreal poem in free verse, with rare words.",
        Sampling(temperature=1.2, seed=0, ignore_eos=True),
    ),
}
# For `second_turn`, in tokens: the history, the answer that ends it, and the end of the first
# prompt that the template writes differently the second time.
HISTORY, FIRST_ANSWER, REWRITTEN = 300, 30, 4


def _stream(session: Session, user: int, count: int) -> None:
    session.set_context(prompt(user))
    completion = session.complete(count, GREEDY)
    assert "".join(completion) and len(completion.result().tokens) == count


def _asking(engine: Engine) -> Ask:
    async def ask(tokens: list[int], count: int) -> AsyncIterator[int]:
        completion = engine.submit(tokens, count, GREEDY)
        async for token in completion.stream_tokens():
            yield token.id
        assert len((await completion).tokens) == count

    return ask


def stream(model: str, threads: int | None, count: int, neighbour: str | None = None) -> Figures:
    with work.busy(neighbour), Session(Model(model), work.N_CTX, n_threads=threads) as session:
        _stream(session, work.WARM_UP_USER, 8)
        return {"seconds": timed(lambda: _stream(session, 0, count))}


def users(model: str, threads: int, users: int, length: int, count: int) -> Figures:
    with Engine(Model(model), work.cells(users, length + count), n_threads=threads) as engine:
        return work.serve_users(_asking(engine), users, length, count)


def chats(model: str, threads: int, count: int) -> Figures:
    loaded = Model(model)
    with Engine(loaded, conversations.N_CTX, n_threads=threads) as engine:
        figures = conversations.play(_asking(engine), conversations.script(loaded, count))
        return figures | {"cached_tokens": engine.stats().cached_tokens}


def idle(model: str, threads: int, others: int, length: int, count: int) -> Figures:
    """Time one stream while the cache still holds `others` finished requests of the same size."""
    with Engine(Model(model), 2 * work.N_CTX, n_threads=threads) as engine:
        work.warm_up(_asking(engine))
        for user in range(others):
            engine.submit(prompt(1 + user, length + count), 1, GREEDY).result()
        resident = engine.stats().cells_used
        seconds = work.at_once(_asking(engine), [prompt(0, length)], count)
        return {"seconds": seconds, "idle_cells": resident}


def schema(model: str, threads: int, shown: bool) -> Figures:
    loaded = Model(model)

    def answer(tokens: list[int]) -> tuple[str, int]:
        sampling = Sampling(temperature=0, json_schema=work.SCHEMA)
        result = engine.submit(tokens, None, sampling).result()
        return result.text, len(result.tokens)

    with Engine(loaded, work.N_CTX, n_threads=threads) as engine:
        return work.classify_tickets(loaded.chat_prompt, answer, shown)


def speculation(model: str, threads: int, text: str, count: int, speculate: bool | str) -> Figures:
    """`speculate` may be the path of a draft model."""
    loaded, (request, sampling) = Model(model), REQUESTS[text]
    drafter = Model(speculate) if isinstance(speculate, str) else speculate
    with Session(loaded, work.N_CTX, n_threads=threads, speculate=drafter) as session:
        session.set_context(prompt(work.WARM_UP_USER, 4))
        session.complete(4, GREEDY).result()
        session.set_context(loaded.chat_prompt([{"role": "user", "content": request}]))
        return {"seconds": timed(lambda: session.complete(count, sampling).result())}


def embed(model: str, threads: int, count: int) -> Figures:
    return work.on_documents(Context(Model(model), n_threads=threads, embeddings=True).embed, count)


def rank(model: str, threads: int, count: int) -> Figures:
    ctx = Context(Model(model), n_threads=threads, embeddings=True, pooling="rank")
    return work.on_documents(lambda documents: ctx.rank(work.QUERY, documents), count)


def pictures(model: str, mmproj: str, threads: int, count: int) -> Figures:
    def answer(messages: list[dict[str, object]]) -> str:
        return engine.chat(messages, max_tokens=work.PICTURE_ANSWER, sampling=GREEDY).result().text

    with Engine(Model(model, mmproj=mmproj), work.N_CTX, n_threads=threads) as engine:
        return work.about_pictures(answer, count)


def second_turn(kind: str, stored: bool) -> Figures:
    """The share of a chat's history that its second turn takes from the cache.

    As templates do, the second prompt changes the first answer and the few tokens before it. With
    `stored`, a new engine runs the second turn, and has to read the history from a store.
    """
    from tests.models import write_model  # only this case needs the tests' dependencies

    first = prompt(0, HISTORY - FIRST_ANSWER)
    second = first[:-REWRITTEN] + prompt(1, REWRITTEN + FIRST_ANSWER) + prompt(2, 20)
    store, name = (MemoryStore(1 << 28), "chat") if stored else (None, None)
    with TemporaryDirectory() as folder, Model(write_model(Path(folder, "m.gguf"), kind)) as model:
        engine = Engine(model, work.N_CTX, store=store, n_threads=1)
        engine.submit(first, FIRST_ANSWER, GREEDY, conversation=name).result()
        if stored:
            engine.close()
            engine = Engine(model, work.N_CTX, store=store, n_threads=1)
        with engine:
            result = engine.submit(second, 1, GREEDY, conversation=name).result()
    return {"reused": result.cached_tokens / HISTORY}


def safe_call(model: str) -> Figures:
    """Time the cheapest safe calls, where the ownership check is the largest share of the cost."""
    ctx = Context(Model(model), n_threads=1)
    calls = {
        "raw_method": "lib.llama_memory_seq_pos_max(raw_memory, 0)",
        "method": "memory.length(0)",
        "raw_property": "lib.llama_n_ctx(raw_ctx)",
        "property": "ctx.n_ctx",
    }
    with ctx.pointer() as raw_ctx, ctx.memory.pointer() as raw_memory:
        names = dict(lib=lib, ctx=ctx, memory=ctx.memory, raw_ctx=raw_ctx, raw_memory=raw_memory)  # noqa: C408
        return _best_times(
            {name: timeit.Timer(each, globals=names) for name, each in calls.items()}
        )


def checked_call(model: str) -> Figures:
    """What the checked API adds to the raw one, on the same objects."""
    path, calls = os.fsencode(model), checked.lib
    weights = calls.llama_model_load_from_file(path, calls.llama_model_default_params())
    ctx = calls.llama_init_from_model(weights, calls.llama_context_default_params())
    one, other = calls.llama_sampler_init_greedy(), calls.llama_sampler_init_greedy()
    handles = {"weights": weights, "ctx": ctx, "one": one, "other": other}
    statements = {
        "bound": "lib.llama_n_ctx(ctx)",
        "shared": "lib.llama_model_n_layer(weights)",
        "two": "lib.llama_sampler_copy(one, other)",
    }
    ours = {"lib": calls, **handles}
    bare = {"lib": lib, **{name: checked.bare(each) for name, each in handles.items()}}
    times = _best_times(
        {
            f"{api} {name}": timeit.Timer(statement, globals=names)
            for name, statement in statements.items()
            for api, names in (("checked", ours), ("raw", bare))
        }
    )
    extra = {name: times[f"checked {name}"] - times[f"raw {name}"] for name in statements}
    after_raw = "import pyllama.raw\n" + TIMED.format("from pyllama.checked import lib")
    imports = (subprocess.check_output([sys.executable, "-c", after_raw]) for _ in range(7))
    return extra | {"import": min(map(float, imports))}


def checked_loop(model: str) -> Figures:
    """The median time of a step of a C-style loop. The two APIs take turns on one context."""
    calls, params = checked.lib, lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    weights = calls.llama_model_load_from_file(os.fsencode(model), lib.llama_model_default_params())
    ctx, vocab = calls.llama_init_from_model(weights, params), calls.llama_model_get_vocab(weights)
    chain = calls.llama_sampler_chain_init(calls.llama_sampler_chain_default_params())
    for stage in (calls.llama_sampler_init_top_k(40), calls.llama_sampler_init_dist(0)):
        calls.llama_sampler_chain_add(chain, stage)

    def step(api: Any, token: int, piece: Any) -> int:
        tokens = api.ffi.new("llama_token[]", [token])
        assert api.lib.llama_decode(ctx, api.lib.llama_batch_get_one(tokens, 1)) == 0
        token = api.lib.llama_sampler_sample(chain, ctx, -1)
        api.ffi.unpack(piece, api.lib.llama_token_to_piece(vocab, token, piece, 256, 0, True))
        return token

    token, piece = 1, checked.ffi.new("char[]", 256)
    times: dict[str, list[float]] = {"checked": [], "raw": []}
    for turn in range(800):
        if turn % 100 == 0:
            lib.llama_memory_clear(lib.llama_get_memory(ctx), False)
        name, api = ("checked", checked) if turn % 4 in (0, 3) else ("raw", raw)
        start = timeit.default_timer()
        token = step(api, token, piece)
        times[name].append(timeit.default_timer() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def _best_times(timers: dict[str, timeit.Timer]) -> Figures:
    """The best time of a single call, for each timer.

    The timers take turns, so that a spell of load on the machine does not slow only one of them.
    """
    rounds = [{name: each.timeit(10_000) for name, each in timers.items()} for _ in range(30)]
    return {name: min(each[name] for each in rounds) / 10_000 for name in timers}


if __name__ == "__main__":
    generating = (stream, users, chats, idle, schema, speculation, second_turn, pictures)
    work.main(*generating, embed, rank, safe_call, checked_call, checked_loop)
