"""Actors and pauses put threads exactly where a test wants them."""

import threading

import numpy as np
import pytest

from pyllama import Abort, AbortedError, BusyError, ClosedError, Model
from pyllama.testing import Actor, Pause, pause_in_decode
from tests.ownership.test_native import batch_of, context


def test_an_actor_is_one_thread_that_ends_with_its_block():
    with Actor("name") as actor:
        thread = actor.do(threading.current_thread)
        with pytest.raises(ZeroDivisionError):
            actor.do(divmod, 1, 0)
        assert actor.start(threading.current_thread).result() is thread
    assert thread.name == "name" and not thread.is_alive()
    with pytest.raises(ClosedError):
        actor.do(print)


def test_being_stuck_fails_the_test_and_does_not_hang_it():
    actor = Actor("slow", timeout=0.01)
    with Pause() as pause:
        with pytest.raises(AssertionError, match="no other thread reached"):
            pause.wait(0.01)
        for call in (lambda: actor.do(pause), actor.close):
            with pytest.raises(AssertionError, match="'slow' is stuck"):
                call()


def test_a_pause_stops_only_the_first_other_thread(other_thread):
    with Actor() as second, Pause() as pause:
        pause()
        first = other_thread.start(pause)
        pause.wait()
        second.do(pause)
        assert not first.done()
    assert first.result() is None


def test_a_pause_inside_loading(tiny_model_path, other_thread):
    with Pause() as pause:
        loading = other_thread.start(Model, tiny_model_path, progress=pause)
        pause.wait()
        with Model(tiny_model_path) as meanwhile:
            tokens = meanwhile.tokenize("the end")
        assert not loading.done()
    assert loading.result().tokenize("the end") == tokens


def test_a_paused_decode_goes_on_to_the_right_answer(tiny_model, other_thread):
    theirs, ours = other_thread.do(context, tiny_model), context(tiny_model)
    with pause_in_decode() as pause:
        decoding = other_thread.start(theirs.decode, batch_of(1, 2, 3))
        pause.wait()
        ours.decode(batch_of(1, 2, 3))
        assert not decoding.done()
    assert np.array_equal(other_thread.do(theirs.logits), ours.logits())


def test_the_pause_is_inside_the_graph_and_abort_works_then_and_after(tiny_model, other_thread):
    ctx, abort = other_thread.do(context, tiny_model), Abort()
    for _ in range(2):
        other_thread.do(ctx.decode, batch_of(1))
        abort.clear()
        with pause_in_decode() as pause:
            decoding = other_thread.start(ctx.decode, batch_of(2), abort)
            pause.wait()
            abort.set()
        assert isinstance(decoding.exception(), AbortedError)
        with pytest.raises(IndexError, match="did not finish"):  # so llama.cpp had begun
            other_thread.do(ctx.logits)
    assert other_thread.do(lambda: ctx.memory.tokens()) == [1, 1]


def test_one_pause_in_decode_at_a_time():
    with pause_in_decode(), pytest.raises(BusyError), pause_in_decode():
        pass
