"""pyllama's side of the trials that run in process.

Where the rival decodes every token, so does pyllama (`speculate=False`). Greedy answers to these
prompts repeat themselves, and prompt lookup would hide the cost that the trial is to show.
"""

from collections.abc import AsyncIterator

from benchmarks import conversations
from benchmarks import workloads as work
from benchmarks.workloads import Ask, Figures, prompt, timed
from pyllama import Context, Embedder, Engine, Model, Mutex, Sampling, Session

GREEDY = Sampling(temperature=0, ignore_eos=True)
REQUESTS = {
    "code": ("Write a Python function that merges two sorted lists. Give only the code.", GREEDY),
    "poem": (
        "Write a surreal poem in free verse, with rare words.",
        Sampling(temperature=1.2, seed=0, ignore_eos=True),
    ),
}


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
    session = Session(Model(model), work.N_CTX, n_threads=threads, speculate=False)
    with work.busy(neighbour), session:
        _stream(session, work.WARM_UP_USER, 8)
        return {"seconds": timed(lambda: _stream(session, 0, count))}


def users(model: str, threads: int, users: int, length: int, count: int) -> Figures:
    cells = work.cells(users, length + count)
    with Engine(Model(model), cells, n_threads=threads, speculate=False) as engine:
        return work.serve_users(_asking(engine), users, length, count)


def chats(model: str, threads: int, count: int) -> Figures:
    loaded = Model(model)
    with Engine(loaded, conversations.N_CTX, n_threads=threads, speculate=False) as engine:
        figures = conversations.play(_asking(engine), conversations.script(loaded, count))
        return figures | {"cached_tokens": engine.stats().cached_tokens}


def idle(model: str, threads: int, others: int, length: int, count: int) -> Figures:
    """Time one stream while the cache still holds `others` finished requests of the same size."""
    with Engine(Model(model), 2 * work.N_CTX, n_threads=threads, speculate=False) as engine:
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


def drafted(model: str, threads: int, text: str, count: int, draft: str | None) -> Figures:
    loaded, (request, sampling) = Model(model), REQUESTS[text]
    drafter = Model(draft) if draft else False
    with Session(loaded, work.N_CTX, n_threads=threads, speculate=drafter) as session:
        session.set_context(prompt(work.WARM_UP_USER, 4))
        session.complete(4, GREEDY).result()
        session.set_context(loaded.chat_prompt([{"role": "user", "content": request}]))
        return {"seconds": timed(lambda: session.complete(count, sampling).result())}


def embed(model: str, threads: int, count: int) -> Figures:
    return work.on_documents(Context(Model(model), n_threads=threads, embeddings=True).embed, count)


def embed_threads(model: str, threads: int, callers: int, count: int, locked: bool) -> Figures:
    """Each of `callers` threads embeds one short text after another."""
    if not locked:
        embedder = Embedder(Model(model), n_threads=threads)
        return work.on_threads(lambda text: embedder.embed([text]), work.queries(count), callers)
    mutex = Mutex(Context(Model(model), n_threads=threads, embeddings=True))

    def embed_one(text: str) -> None:
        with mutex.lock() as context:
            context.embed([text])

    return work.on_threads(embed_one, work.queries(count), callers)


def rank(model: str, threads: int, count: int) -> Figures:
    ctx = Context(Model(model), n_threads=threads, embeddings=True, pooling="rank")
    return work.on_documents(lambda documents: ctx.rank(work.QUERY, documents), count)


def pictures(model: str, mmproj: str, threads: int, count: int) -> Figures:
    def answer(messages: list[dict[str, object]]) -> str:
        return engine.chat(messages, max_tokens=work.PICTURE_ANSWER, sampling=GREEDY).result().text

    loaded = Model(model, mmproj=mmproj)
    with Engine(loaded, work.N_CTX, n_threads=threads, speculate=False) as engine:
        return work.about_pictures(answer, count)


if __name__ == "__main__":
    work.main(stream, users, chats, idle, schema, drafted, embed, embed_threads, rank, pictures)
