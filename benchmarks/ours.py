"""pyllama's turn at each workload, with its default settings."""

import asyncio
import time
import timeit
from typing import Any

from benchmarks import workloads as work
from benchmarks.workloads import Figures, best_of, prompt, timed
from pyllama import Batch, Context, Engine, Model, Sampler, Sampling, Session, State
from pyllama.raw import lib

PASSAGE = (
    "The lighthouse at Karn Point was built in 1871, after three ships were lost on the reef in a "
    "single winter. Its first keeper, a retired cooper, lit the lamp every evening for thirty-one "
    "years and recorded the weather in a ledger that is still kept in the village hall. The tower "
    "is forty metres tall and is painted with a broad red band, so that sailors can tell it from "
    "the one at Ness. Since 1984 the light has run by itself, and the keeper's cottage is rented "
    "to people who come to watch the seabirds."
)


def _sampling(kind: str, seed: int = 0) -> Sampling:
    return Sampling(temperature=0 if kind == "greedy" else 0.8, seed=seed, ignore_eos=True)


def _stream(session: Session, user: int, count: int, sampling: str) -> None:
    session.set_context(prompt(user))
    completion = session.complete(count, _sampling(sampling))
    assert "".join(completion) and len(completion.result().tokens) == count


def session(model: str, threads: int, sampling: str) -> Figures:
    with Session(Model(model), work.N_CTX, n_threads=threads) as session:
        _stream(session, 1, 8, sampling)
        return {"seconds": timed(lambda: _stream(session, 0, work.ONE_STREAM, sampling))}


def core(model: str, threads: int, sampling: str) -> Figures:
    """The loop that a user writes by hand, with two checked calls for each token."""
    loaded, batch = Model(model), Batch(work.PROMPT)
    ctx = Context(loaded, work.N_CTX, n_threads=threads)

    def generate(count: int) -> None:
        ctx.memory.clear()
        sampler, tokens = Sampler(loaded, _sampling(sampling)), prompt(0)
        for _ in range(count):
            batch.clear()
            batch.add(tokens)
            ctx.decode(batch)
            tokens = [sampler.sample(ctx, -1)]
            loaded.detokenize(tokens)

    generate(8)
    return {"seconds": timed(lambda: generate(work.ONE_STREAM))}


def beside(model: str, neighbour: str) -> Figures:
    with Session(Model(model), work.N_CTX, n_threads=1) as session:
        _stream(session, 1, 8, "greedy")
        with work.busy(neighbour):
            return {"seconds": timed(lambda: _stream(session, 0, work.ONE_STREAM, "greedy"))}


def _serve(engine: Engine, prompts: list[list[int]], count: int) -> Figures:
    """Every user streams its answer in a task of its own, as in a server."""

    async def user(tokens: list[int]) -> float:
        completion = engine.submit(tokens, count, greedy)
        await anext(completion.stream_tokens())
        waited = time.perf_counter() - start
        async for _ in completion:
            pass
        assert len(completion.result().tokens) == count
        return waited

    async def everyone() -> list[float]:
        return await asyncio.gather(*map(user, prompts))

    greedy = _sampling("greedy")
    engine.submit(prompt(88), 8, greedy).result()
    start = time.perf_counter()
    waits = asyncio.run(everyone())
    return work.crowd_figures(time.perf_counter() - start, waits)


def users(model: str, threads: int, **params: Any) -> Figures:
    with Engine(Model(model), work.N_CTX, work.USERS, n_threads=threads, **params) as engine:
        return _serve(engine, [prompt(user) for user in range(work.USERS)], work.EACH_USER)


def crowd(model: str, threads: int, **params: Any) -> Figures:
    with Engine(Model(model), n_threads=threads, **params) as engine:
        return _serve(engine, work.crowd_prompts(), work.ANSWER)


def turns(model: str, threads: int) -> Figures:
    greedy = _sampling("greedy")
    with Engine(Model(model), work.N_CTX, n_threads=threads) as engine:
        return work.later_turns(
            lambda user, history: engine.submit(history, work.TURN, greedy).result().tokens
        )


def speculation(model: str, threads: int, text: str, speculate: bool) -> Figures:
    loaded = Model(model)
    request, sampling = {
        "quote": (f"Repeat this text word for word:\n\n{PASSAGE}", _sampling("greedy")),
        "other": (f"{PASSAGE}\n\nWrite a short story about a fox.", _sampling("default")),
    }[text]
    with Session(loaded, work.N_CTX, n_threads=threads, speculate=speculate) as session:
        _stream(session, 1, 8, "greedy")
        session.set_context(loaded.chat_prompt([{"role": "user", "content": request}]))
        return {"seconds": timed(lambda: session.complete(100, sampling).result())}


def plumbing(model: str, threads: int) -> Figures:
    loaded, text = Model(model), work.prose(100_000)
    tokens = loaded.tokenize(text)
    session = Session(loaded, work.N_CTX, n_threads=threads)
    session.advance(prompt(0, work.SAVED_TOKENS))
    return {
        "tokenize": best_of(5, lambda: loaded.tokenize(text)),
        "detokenize": best_of(5, lambda: loaded.detokenize(tokens)),
        "state": best_of(5, lambda: session.restore(session.save())),
        "state_bytes": best_of(
            5, lambda: session.restore(State.from_bytes(session.save().to_bytes()))
        ),
    }


def checked_call(model: str) -> Figures:
    """The cheapest calls there are, where the check weighs most."""
    ctx = Context(Model(model), n_threads=1)
    calls = {
        "raw_method": "lib.llama_memory_seq_pos_max(raw_memory, 0)",
        "method": "memory.length(0)",
        "raw_property": "lib.llama_n_ctx(raw_ctx)",
        "property": "ctx.n_ctx",
    }
    with ctx.pointer() as raw_ctx, ctx.memory.pointer() as raw_memory:
        names = dict(lib=lib, ctx=ctx, memory=ctx.memory, raw_ctx=raw_ctx, raw_memory=raw_memory)  # noqa: C408
        rounds = [
            {
                name: timeit.timeit(call, globals=names, number=10_000)
                for name, call in calls.items()
            }
            for _ in range(30)
        ]
    return {name: min(each[name] for each in rounds) / 10_000 for name in calls}


if __name__ == "__main__":
    cases = [session, core, beside, users, crowd, turns, speculation, plumbing, checked_call]
    work.main({case.__name__: case for case in cases})  # type: ignore[attr-defined, misc]
