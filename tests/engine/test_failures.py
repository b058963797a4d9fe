"""Whatever fails, every completion ends, and one request's trouble is its own."""

import dataclasses

import pytest

from pyllama import ClosedError, Engine, Memory, Sampling, Session
from pyllama.core.context.shared_cache import SharedCache
from pyllama.engine.scheduler import Scheduler
from pyllama.generation.stops import StopFilter
from tests.engine.test_serving import hold
from tests.generating import PATIENCE, assert_greedy, random_tokens


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str = "over budget"


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __repr__(self):
        raise TypeError

    __str__ = __copy__ = __repr__


class OddNotes(Exception):
    __notes__ = "not a list"


def raiser(kind):
    def fail(*args, **kwargs):
        raise kind()

    return fail


odd_errors = pytest.mark.parametrize("kind", [Frozen, Falsy, Unprintable, OddNotes])
callbacks = pytest.mark.parametrize("callback", ["custom", "drafter"])


def assert_raises_twice(completion, kind):
    for _ in range(2):
        with pytest.raises(kind):
            completion.result(PATIENCE)


@odd_errors
@callbacks
def test_any_exception_reaches_a_sessions_reader(tiny, kind, callback):
    sampling = Sampling(custom=raiser(kind)) if callback == "custom" else None
    with Session(tiny, 50, n_threads=1, speculate=callback == "drafter" and raiser(kind)) as chat:
        chat.advance([1])
        assert_raises_twice(chat.complete(8, sampling), kind)
        assert chat.tokens[0] == 1


@odd_errors
@callbacks
def test_any_exception_ends_its_request_alone(tiny, kind, callback):
    def draft(tokens, count):
        return raiser(kind)() if tokens[0] == 2 else []

    sampling = Sampling(custom=raiser(kind)) if callback == "custom" else None
    with Engine(tiny, n_threads=1, speculate=callback == "drafter" and draft) as engine:
        sound, failing = engine.submit([1], 200), engine.submit([2], 8, sampling)
        assert_raises_twice(failing, kind)
        assert len(sound.result(PATIENCE).tokens) == 200


def test_a_failure_in_building_the_result_reaches_the_reader(tiny, monkeypatch):
    monkeypatch.setattr(StopFilter, "push", raiser(MemoryError))
    with Session(tiny, 50, n_threads=1) as session, Engine(tiny, n_threads=1) as engine:
        session.advance([1])
        for completion in (session.complete(0), engine.submit([1], 0)):
            assert_raises_twice(completion, MemoryError)


@pytest.mark.parametrize("broken", [(Scheduler, "remove"), (Memory, "clear")], ids=str)
def test_an_engine_that_cannot_recover_ends_every_completion_and_closes(tiny, monkeypatch, broken):
    with Engine(tiny, max_sequences=1, n_threads=1) as engine:
        pause = hold(engine, max_tokens=None)
        completions = [pause.completion, *(engine.submit([token]) for token in range(5))]
        monkeypatch.setattr(Scheduler, "schedule", raiser(MemoryError))
        monkeypatch.setattr(*broken, raiser(MemoryError))
        pause.open()
        for completion in completions:
            assert_raises_twice(completion, MemoryError)
        engine._thread.join(PATIENCE)
        with pytest.raises(ClosedError):
            engine.submit([1])


@pytest.mark.parametrize("method", ["save_page", "load"])
def test_a_parked_cache_that_is_lost_is_computed_again(tiny, monkeypatch, caplog, method):
    monkeypatch.setattr(SharedCache, method, raiser(MemoryError))
    prompts = [random_tokens(user, 10) for user in range(4)]
    with Engine(tiny, 256, 4, n_threads=1) as engine:
        pause = hold(engine)
        completions = [engine.submit(prompt, 130) for prompt in prompts]
        pause.open()
        for prompt, completion in zip(prompts, completions, strict=True):
            assert len(completion.result(PATIENCE).tokens) == 130
            assert_greedy(tiny, prompt, completion.result().tokens)
    assert "computed again" in caplog.text
