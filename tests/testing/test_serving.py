"""The harness on a session and an engine, whose contexts are out of a test's reach."""

import pytest

from pyllama import Engine, Session
from pyllama.testing import assert_no_leaks, assert_sendable, assert_shareable, pause_in_decode


def session_on(model):
    return Session(model, 64, n_threads=1)


def engine_on(model):
    return Engine(model, 64, 2, n_threads=1)


def test_both_are_shareable_and_left_as_they_were(tiny_model):
    with assert_no_leaks(), session_on(tiny_model) as session, engine_on(tiny_model) as engine:
        assert_shareable(session)
        session.advance([1, 2, 3])
        assert_shareable(session)
        assert_sendable(session)
        assert session.tokens == [1, 2, 3]
        expected = session.complete(4).result().tokens

        def submit(engine):
            assert engine.submit([1, 2, 3], 4).result().tokens == expected

        assert_shareable(engine)
        assert_shareable(engine, {"submit": submit})


def test_cancelling_while_the_sessions_thread_is_inside_a_decode(tiny_model):
    with session_on(tiny_model) as session:
        session.advance([1, 2, 3])
        with pause_in_decode() as pause:
            completion = session.complete(20)
            pause.wait()
            completion.cancel()
        result = completion.result()
        assert result.finish_reason == "cancelled"
        assert session.tokens == [1, 2, 3, *result.tokens]


def test_submitting_while_the_engines_thread_is_inside_a_decode(tiny_model):
    with engine_on(tiny_model) as engine:
        with pause_in_decode() as pause:
            first = engine.submit([1, 2, 3], 4)
            pause.wait()
            second = engine.submit([1, 2, 3], 4)
            with pytest.raises(TimeoutError):
                first.result(timeout=0.01)
        assert first.result().tokens == second.result().tokens
