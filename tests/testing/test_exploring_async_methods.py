"""Each async method, cancelled at every point, and the calls that may meet on one object."""

import asyncio
import contextlib
import inspect
from types import SimpleNamespace

import pytest

import pyllama
from pyllama import Abort, Context, Embedder, Engine, Model, Mutex, Session
from pyllama.errors import AbortedError, BusyError, ClosedError
from pyllama.generation.completion import DeltaStream, TokenStream
from pyllama.generation.stream import Stream
from pyllama.ownership.resource import unfreed
from pyllama.testing import ExplorationFailure
from tests.ownership.toys import Tally
from tests.testing.defences import take_out
from tests.testing.exploring import SlowWork, cancel_everywhere, interleave, settled

PROMPT, LONGER, LENGTH = [1, 2, 3], [1, 2, 3, 4], 4
CONTINUATIONS = [[4, 5], [5, 6]]


def close_to(wanted):
    return pytest.approx(wanted, abs=1e-3)


@pytest.fixture
def alone(tiny_model):
    """What a session gives when nothing disturbs it."""
    with Session(tiny_model, 256, n_threads=1) as session:
        session.advance(LONGER)
        state, logits = session.save(), {tuple(LONGER): session.logits()}
        session.set_context(PROMPT)
        logits[tuple(PROMPT)], scores = session.logits(), session.score(CONTINUATIONS)
        result = session.complete(LENGTH).result()
    return SimpleNamespace(state=state, logits=logits, scores=scores, result=result)


class Batches:
    """Makes a context's batches slow, and counts those that begin after `watch` and still end."""

    def __init__(self, monkeypatch):
        self.work, self.is_watched, self.late = None, False, 0
        for name in "decode", "embed", "rank":
            monkeypatch.setattr(Context, name, self._slowed(getattr(Context, name)))

    def slow_down(self):
        self.work, self.is_watched, self.late = SlowWork(), False, 0

    def watch(self):
        self.work, self.is_watched = None, True

    def _slowed(self, method):
        def compute(*arguments, **named):
            if work := self.work:
                work.step()
            is_late = self.is_watched
            result = method(*arguments, **named)
            self.late += is_late
            return result

        return compute


@pytest.fixture
def batches(monkeypatch):
    return Batches(monkeypatch)


# Mutex


def test_cancelling_a_mutexs_run():
    async def setup():
        return SimpleNamespace(mutex=Mutex(Tally()), work=SlowWork())

    async def call(it):
        assert await it.mutex.run(Tally.add, 1, it.work.step) == 1

    async def check(it):
        with it.mutex.lock() as tally:  # By now it has either run, or never will.
            total = tally.add(0)
        assert await it.mutex.run(Tally.add) == total + 1 == it.work.steps + 1
        it.mutex.close()

    cancel_everywhere(setup, call, check, preempted=40)


def test_two_tasks_and_a_thread_on_a_mutex():
    async def run(mutex):
        await mutex.run(Tally.add)

    def lock(mutex):
        with mutex.lock() as tally:
            tally.add()

    async def check(mutex):
        assert await mutex.run(Tally.add) == 4

    interleave(lambda: Mutex(Tally()), run, run, lock, check=check, runs=40)


# Session


def session_at_prompt(model):
    session = Session(model, 256, n_threads=1)
    session.advance(PROMPT)
    return session


async def advance_async(session, alone):
    await session.advance_async([4])


async def set_context_async(session, alone):
    assert await session.set_context_async(LONGER) == len(PROMPT)


async def restore_async(session, alone):
    await session.restore_async(alone.state)


async def score_async(session, alone):
    assert await session.score_async(CONTINUATIONS) == close_to(alone.scores)


async def save_async(session, alone):
    assert (await session.save_async()).tokens == PROMPT


EDITS = [advance_async, set_context_async, restore_async]
SESSION_CALLS = [*EDITS, score_async, save_async]


@pytest.mark.parametrize("call", SESSION_CALLS)
def test_cancelling_a_sessions_call(tiny_model, alone, batches, call):
    async def setup():
        session = session_at_prompt(tiny_model)
        batches.slow_down()
        return session

    async def check(session):
        batches.watch()
        tokens = session.tokens
        await settled()
        assert not batches.late
        assert session.tokens == tokens in ([PROMPT, LONGER] if call in EDITS else [PROMPT])
        assert session.logits() == close_to(alone.logits[tuple(tokens)])
        session.close()

    cancel_everywhere(setup, lambda session: call(session, alone), check)


def test_two_tasks_on_a_session(tiny_model, alone):
    async def advance(session):
        with contextlib.suppress(BusyError):
            await session.advance_async([4])

    async def complete(session):
        completion = session.complete(1)
        logits = alone.logits[tuple(completion.prompt)]
        assert (await completion).tokens == [logits.argmax()]

    def check(session):
        with session:
            token, other = (alone.logits[tuple(each)].argmax() for each in (PROMPT, LONGER))
            assert session.tokens in ([*LONGER, other], [*PROMPT, token], [*PROMPT, token, 4])

    interleave(lambda: session_at_prompt(tiny_model), advance, complete, check=check, runs=20)


def test_a_sessions_call_against_close(tiny_model, alone):
    async def score(session):
        with contextlib.suppress(ClosedError):
            await score_async(session, alone)

    def setup():
        return session_at_prompt(tiny_model)

    interleave(setup, score, Session.close, check=lambda session: session.closed, runs=20)


# Completion


async def wait(completion, result):
    assert (await completion).tokens == result.tokens


async def read_text(completion, result):
    assert "".join([piece async for piece in completion]) == result.text


async def read_tokens(completion, result):
    assert [token.id async for token in completion.stream_tokens()] == result.tokens


async def read_deltas(completion, result):
    assert "".join([delta.content async for delta in completion.stream_deltas()]) == result.text


async def leave_the_block(completion, result):
    async with completion:
        await settled()  # and not on the completion, which would cancel it too


READERS = {
    wait: ["Completion.__await__"],
    read_text: ["Completion.__anext__"],
    read_tokens: ["TokenStream.__anext__"],
    read_deltas: ["DeltaStream.__anext__"],
    leave_the_block: ["Completion.__aenter__", "Completion.__aexit__"],
}


def start(source, sampling=None):
    if isinstance(source, Engine):
        return source.submit(PROMPT, LENGTH, sampling)
    source.set_context(PROMPT)
    return source.complete(LENGTH, sampling)


def cancel_a_reader(model, result, kind, read):
    async def setup():
        return SimpleNamespace(source=kind(model, 256, n_threads=1), work=SlowWork())

    async def call(it):
        it.completion = start(it.source, it.work.sampling())  # kept, as dropping it would cancel it
        await read(it.completion, result)

    async def check(it):
        steps = it.work.steps
        assert (await start(it.source)).tokens == result.tokens
        tokens = (await it.completion).tokens
        assert tokens == result.tokens[: len(tokens)]
        assert it.work.steps <= steps + 1, "it went on generating"
        if kind is Engine:
            stats = it.source.stats()
            assert (stats.queued, stats.running, stats.parked, stats.finished) == (0, 0, 0, 2)
        it.source.close()

    cancel_everywhere(setup, call, check)


@pytest.mark.parametrize("kind", [Session, Engine])
@pytest.mark.parametrize("read", READERS)
def test_cancelling_a_completions_reader(tiny_model, alone, kind, read):
    cancel_a_reader(tiny_model, alone.result, kind, read)


def test_a_completion_that_outlives_its_reader_would_be_found(tiny_model, alone, monkeypatch):
    take_out(monkeypatch, Stream, "wait_async", "self.cancel()", "pass")
    with pytest.raises(ExplorationFailure, match="it went on generating"):
        cancel_a_reader(tiny_model, alone.result, Engine, wait)


def test_two_readers_of_a_completion(tiny_model, alone):
    async def setup():
        engine = Engine(tiny_model, 256, n_threads=1)
        return SimpleNamespace(engine=engine, completion=start(engine, SlowWork().sampling()))

    async def tokens(it):
        await read_tokens(it.completion, alone.result)

    async def text(it):
        await read_text(it.completion, alone.result)

    interleave(setup, tokens, text, check=lambda it: it.engine.aclose(), runs=15)


# Embedder


class SlowTexts(list):
    """Too many to be tokenized on the event loop. The first few each take a step of `work`."""

    def __init__(self, work):
        super().__init__("abc" * 6)
        self._work = work

    def __iter__(self):
        for index, text in enumerate(super().__iter__()):
            if index < 3:
                self._work.step()
            yield text


def embed_async(embedder, texts):
    return embedder.embed_async(texts)


def rank_async(embedder, texts):
    return embedder.rank_async("q", texts)


@pytest.fixture(params=[embed_async, rank_async])
def retrieval(request, tiny_model_path, reranker_path):
    """A way to make an embedder, its async call, and the right rows for "a", "b" and "c"."""
    ranks = request.param is rank_async
    with Model(reranker_path if ranks else tiny_model_path) as model:

        def embedder():
            return Embedder(model, n_ctx=256, n_seq_max=9, n_threads=1)

        with embedder() as alone:
            rows = alone.rank("q", [*"abc"]) if ranks else alone.embed([*"abc"])
        yield SimpleNamespace(embedder=embedder, call=request.param, rows=rows)


def test_cancelling_an_embedders_call(retrieval, batches):
    async def setup():
        batches.slow_down()
        return SimpleNamespace(embedder=retrieval.embedder(), tokenizing=SlowWork())

    async def call(it):
        rows = await retrieval.call(it.embedder, SlowTexts(it.tokenizing))
        assert rows[-3:] == close_to(retrieval.rows)

    async def check(it):
        steps = it.tokenizing.steps
        batches.watch()
        assert await retrieval.call(it.embedder, [*"abc"]) == close_to(retrieval.rows)
        await settled()
        assert it.tokenizing.steps <= steps + 1, "it went on tokenizing"
        assert batches.late == 1, "it went on computing"
        it.embedder.close()

    cancel_everywhere(setup, call, check)


@pytest.mark.parametrize("error", [AbortedError, ClosedError])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_abort_or_a_close_stops_the_tokenizing_too(tiny_model, error, is_async):
    def step():
        steps.append(abort.set() if error is AbortedError else embedder.close())

    steps, abort, texts = [], Abort(), SlowTexts(SimpleNamespace(step=step))
    with Embedder(tiny_model, n_ctx=256, n_threads=1) as embedder, pytest.raises(error):
        if is_async:
            asyncio.run(embedder.embed_async(texts, abort=abort))
        else:
            embedder.embed(texts, abort=abort)
    assert len(steps) == 1


def test_a_cancelled_call_takes_nothing_from_one_in_the_same_batch(retrieval):
    async def stay(embedder):
        assert await retrieval.call(embedder, [*"ab"]) == close_to(retrieval.rows[:2])

    async def leave(embedder):
        task = asyncio.create_task(retrieval.call(embedder, ["c"]))
        await asyncio.sleep(0)
        task.cancel()

    interleave(retrieval.embedder, stay, leave, check=Embedder.aclose, runs=20)


def test_an_embedders_call_against_aclose(retrieval):
    async def call(embedder):
        with contextlib.suppress(ClosedError):
            rows = await retrieval.call(embedder, SlowTexts(SlowWork()))
            assert rows[-3:] == close_to(retrieval.rows)

    interleave(retrieval.embedder, call, Embedder.aclose, check=lambda it: it.closed, runs=15)


# Closing


async def aclose(source):
    await source.aclose()


async def async_with(source):
    async with source:
        await asyncio.sleep(0)


CLOSERS = {aclose: ["aclose"], async_with: ["__aenter__", "__aexit__"]}


@pytest.mark.parametrize("kind", [Engine, Embedder])
@pytest.mark.parametrize("close", CLOSERS)
def test_cancelling_a_close(tiny_model_path, kind, close):
    def setup():
        before = unfreed.copy()
        with Model(tiny_model_path) as model:
            return SimpleNamespace(source=kind(model, n_ctx=256, n_threads=1), before=before)

    async def check(it):
        assert it.source.closed
        await settled()
        assert not [each.kind for each in unfreed - it.before], "it is not freed"

    cancel_everywhere(setup, lambda it: close(it.source), check)


def test_a_completion_against_two_acloses(tiny_model, alone):
    async def read(engine):
        with contextlib.suppress(ClosedError):
            result = await start(engine)
            assert result.tokens == alone.result.tokens or result.finish_reason == "cancelled"

    def setup():
        return Engine(tiny_model, 256, n_threads=1)

    interleave(setup, read, aclose, aclose, check=lambda engine: engine.closed, runs=20)


def test_every_async_method_is_explored():
    public = [getattr(pyllama, name) for name in pyllama.__all__]
    found = {
        f"{kind.__name__}.{name}"
        for kind in filter(inspect.isclass, [*public, TokenStream, DeltaStream])
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name.endswith("__") or not name.startswith("_")
        if inspect.iscoroutinefunction(method)
        or inspect.isasyncgenfunction(method)
        or name == "__await__"
    }
    assert found == {
        "Mutex.run",
        *(f"Session.{call.__name__}" for call in SESSION_CALLS),
        *(name for names in READERS.values() for name in names),
        *(f"Embedder.{call.__name__}" for call in (embed_async, rank_async)),
        *(f"Engine.{name}" for names in CLOSERS.values() for name in names),
        *(f"Embedder.{name}" for names in CLOSERS.values() for name in names),
    }
