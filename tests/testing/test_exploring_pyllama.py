"""pyllama under `explore` and `explore_interrupts`. PYLLAMA_TEST_RUNS makes it go further."""

import asyncio
import contextlib
import gc
import os
from types import SimpleNamespace

import pytest

from pyllama import BusyError, ClosedError, Embedder, Engine, Mutex, Sampling, Session
from pyllama.testing import Actor, assert_no_leaks, explore, explore_interrupts
from tests.ownership.toys import Tally
from tests.testing.defences import DEFENCES, send_against_close

RUNS = int(os.environ.get("PYLLAMA_TEST_RUNS", "80"))
PROMPT = [1, 2, 3]

# An interrupt can land between making a coroutine and starting it.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def run(setup, *threads, check, runs=RUNS):
    with assert_no_leaks():
        print(report := explore(setup, *threads, check=check, runs=runs, seed=0))
    # A late run can still show a new race, so a short search may leave a few.
    tried, known = report.single_preemptions
    assert tried > known / 2, report
    assert not report.diverged, report


def run_to_the_end(setup, *threads, check):
    with assert_no_leaks():
        print(report := explore(setup, *threads, check=check, runs=100_000, seed=0))
    assert report.complete, report


EXHAUSTIVE = [pytest.mark.exhaustive, pytest.mark.timeout(7200)]
at_two_lengths = pytest.mark.parametrize(
    "search", [run, pytest.param(run_to_the_end, marks=EXHAUSTIVE)]
)


@pytest.mark.parametrize("race", [*DEFENCES, send_against_close])
def test_the_ownership_layer(race):
    setup, threads, check = race()
    run(setup, *threads, check=check, runs=max(RUNS, 300))


def session_at_prompt(model):
    session = Session(model, 256, n_threads=1)
    session.advance(PROMPT)
    return session


@pytest.fixture
def answer(tiny_model):
    with session_at_prompt(tiny_model) as session:
        return session.complete(3).result().tokens


def assert_answers(session, answer):
    session.set_context(PROMPT)
    assert session.complete(3).result().tokens == answer
    session.close()


@at_two_lengths
def test_lock_against_cancel(tiny_model, answer, search):
    def setup():
        session = session_at_prompt(tiny_model)
        return SimpleNamespace(session=session, completion=session.complete(3))

    def edit(it):
        with contextlib.suppress(BusyError):
            it.session.truncate(2)

    def cancel(it):
        it.completion.cancel()
        tokens = it.completion.result().tokens
        assert tokens == answer[: len(tokens)]

    search(setup, edit, cancel, check=lambda it: assert_answers(it.session, answer))


@at_two_lengths
def test_submit_against_close(tiny_model, answer, search):
    def submit(engine):
        with contextlib.suppress(ClosedError):
            result = engine.submit(PROMPT, 3).result()
            assert result.tokens == answer or result.finish_reason == "cancelled"

    def setup():
        return Engine(tiny_model, 256, n_threads=1)

    search(setup, submit, Engine.close, check=lambda engine: engine.closed)


@at_two_lengths
def test_drop_against_the_step(tiny_model, answer, search):
    def setup():
        engine = Engine(tiny_model, 256, n_threads=1)
        stepwise = Sampling(temperature=0, custom=lambda *_: None)
        return SimpleNamespace(engine=engine, dropped=engine.submit(PROMPT, 3, stepwise))

    def read(it):
        assert it.engine.submit(PROMPT, 3).result().tokens == answer

    search(setup, lambda it: delattr(it, "dropped"), read, check=lambda it: it.engine.close())


@pytest.mark.parametrize("rival", ["close", "cancel"])
def test_embed_against(tiny_model, rival):
    def setup():
        return Embedder(tiny_model, n_ctx=256, n_threads=1)

    def embed(embedder):
        try:
            assert embedder.embed([PROMPT]) == pytest.approx(wanted, abs=1e-3)
        except ClosedError:
            assert rival == "close"

    def give_up(embedder):
        async def cancelled():
            begun(embedder.embed_async(["a"]))

        asyncio.run(cancelled())

    with setup() as alone:
        wanted = alone.embed([PROMPT])
    run(setup, embed, Embedder.close if rival == "close" else give_up, check=Embedder.close)


def entered(manager):
    with manager:
        pass


SESSION_CALLS = {
    "tokens": lambda session: session.tokens,
    "memory_size": lambda session: session.memory_size,
    "n_ctx": lambda session: session.n_ctx,
    "closed": lambda session: session.closed,
    "advance": lambda session: session.advance([4]),
    "set_context": lambda session: session.set_context([1, 4]),
    "logits": Session.logits,
    "truncate": lambda session: session.truncate(1),
    "remove": lambda session: session.remove(2),
    "save": Session.save,
    "score": lambda session: session.score([[4, 5]]),
    "score_async": lambda session: begun(session.score_async([[4, 5]])),
    "restore": lambda session: session.restore(session.save()),
    "deep_copy": Session.deep_copy,
    "complete": lambda session: session.complete(1) and None,
    "chat": lambda session: session.chat([{"role": "user", "content": "a"}], max_tokens=1) and None,
    "advance_async": lambda session: begun(session.advance_async([4])),
    "set_context_async": lambda session: begun(session.set_context_async([1, 4])),
    "save_async": lambda session: begun(session.save_async()),
    "restore_async": lambda session: begun(session.restore_async(session.save())),
    "close": Session.close,
}


STARTED = []


def begun(coroutine):
    """Its part on the calling thread, up to where it waits."""
    STARTED.append(coroutine)
    with contextlib.closing(coroutine), contextlib.suppress(StopIteration):
        coroutine.send(None)


def in_a_loop(*arguments):
    async def main():
        return explore_interrupts(*arguments)

    points = asyncio.run(main())
    STARTED.clear()
    gc.collect()  # the coroutines that were never started, or they would warn during a later test
    return points


def test_every_method_is_listed():
    public = {name for name in dir(Session) if not name.startswith("_")}
    assert public == SESSION_CALLS.keys()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("deep_copy", "chat") else ())
        for name in SESSION_CALLS
    ],
)
def test_interrupts_in_a_session(tiny_model, answer, name):
    def is_free_and_right(session):
        # An interrupt in `begun` itself leaves the call going, and it could act at any later time.
        while STARTED:
            STARTED.pop().close()
        if name == "close":
            return other.do(session.close)
        other.do(session.set_context, PROMPT)
        return session.complete(3).result().tokens == answer

    with session_at_prompt(tiny_model) as session, Actor() as other:
        setup = (lambda: session_at_prompt(tiny_model)) if name == "close" else (lambda: session)
        print(points := in_a_loop(setup, SESSION_CALLS[name], is_free_and_right))
    assert points > 0


@pytest.mark.parametrize(
    "call",
    [lambda mutex: entered(mutex.lock()), lambda mutex: begun(mutex.run(Tally.add)), Mutex.close],
    ids=["lock", "run", "close"],
)
def test_interrupts_in_a_mutex(call):
    with Actor() as other:
        print(points := in_a_loop(lambda: Mutex(Tally()), call, lambda it: other.do(it.close)))
    assert points > 0
