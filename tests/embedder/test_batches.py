"""Who shares a batch, and that those who share one cannot harm each other."""

import asyncio

import numpy as np
import pytest

from pyllama import Abort, AbortedError, ClosedError, Context, Embedder, NativeError
from pyllama.embedder import runner
from tests.generating import PATIENCE
from tests.models import ENCODER_LENGTH


@pytest.fixture
def alone(tiny_of):
    """The row that the text of `Stepper.call` gets in a context of its own."""
    context, embed = Context(tiny_of("encoder"), n_threads=1, embeddings=True), Context.embed
    return lambda letter: pytest.approx(embed(context, [[ord(letter)] * 3])[0], abs=1e-3)


def test_calls_that_wait_share_a_batch(embedder, alone, batches):
    calls = {"a": batches.call(embedder, "a")}
    assert batches.running() == "a"
    calls |= {letter: batches.call(embedder, letter) for letter in "bcdefg"}
    assert batches.step(2) == "bcde fg"
    batches.finish()
    for letter, call in calls.items():
        assert call.result(PATIENCE)[0] == alone(letter)


def test_small_calls_go_next_however_many_large_ones_wait(embedder, batches):
    calls = [batches.call(embedder, "A", 36)]
    assert batches.running() == "A"
    calls += [batches.call(embedder, letter, 36) for letter in "CDEFGH"]
    calls += [batches.call(embedder, "B", 20)]
    assert batches.step(3) == "B A B"
    calls += [batches.call(embedder, letter) for letter in "xy"]
    assert batches.step(4) == "xy A B A"
    batches.finish()
    assert [len(call.result(PATIENCE)) for call in calls] == [*[36] * 7, 20, 1, 1]


def test_small_calls_cannot_starve_a_large_one(embedder, batches):
    batches.call(embedder, "A", 20)
    assert batches.running() == "A"
    for _ in range(12):
        batches.call(embedder, "x", 3)
    assert batches.step(10) == "x x x x x x x x A x"


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_each_call_of_a_batch_has_its_own_rows_and_options(tiny_of, pooling, request):
    params = {"n_threads": 1, "pooling": pooling}
    context = Context(tiny_of("encoder"), embeddings=True, **params)
    cases = [("b", 2, True), ("c", 0, True), ("d", 1, False), ("e", 3, True)]
    wanted = [context.embed([[ord(letter)] * 3] * n, unit) for letter, n, unit in cases]
    with Embedder(tiny_of("encoder"), **params) as embedder:
        batches = request.getfixturevalue("batches")
        batches.call(embedder, "a"), batches.running()
        calls = [batches.call(embedder, letter, n, normalize=unit) for letter, n, unit in cases]
        assert batches.step() == "bde"
        batches.finish()
        for call, rows in zip(calls, wanted, strict=True):
            np.testing.assert_allclose(call.result(PATIENCE), rows, atol=2e-3)
            assert call.result().flags.owndata


@pytest.mark.parametrize(("letter", "error"), [("x", NativeError), ("\uffff", ValueError)])
def test_one_calls_failure_leaves_the_others_of_its_batch(tiny_with, alone, batches, letter, error):
    with Embedder(tiny_with("encoder", nan=ord("x")), n_threads=1) as embedder:
        batches.call(embedder, "a"), batches.running()
        before, bad, after = (batches.call(embedder, each) for each in f"b{letter}c")
        assert batches.step() == f"b{letter}c"
        batches.finish()
        assert isinstance(bad.exception(PATIENCE), error)
        assert before.result(PATIENCE)[0] == alone("b") and after.result(PATIENCE)[0] == alone("c")
        assert embedder.fault is None


def test_a_model_that_always_fails_has_a_fault(tiny_with):
    with Embedder(tiny_with("encoder", nan=True), n_threads=1) as embedder:
        with pytest.raises(NativeError):
            embedder.embed(["a"])
        assert isinstance(embedder.fault, NativeError)


@pytest.mark.parametrize("all_leave", [False, True])
def test_a_batch_stops_only_when_all_its_callers_have_left(embedder, alone, batches, all_leave):
    aborts = Abort(), Abort()
    batches.call(embedder, "a"), batches.running()
    first, second = (
        batches.call(embedder, x, abort=abort) for x, abort in zip("bc", aborts, strict=True)
    )
    assert batches.step() == "bc"
    aborts[0].set()
    assert isinstance(first.exception(PATIENCE), AbortedError)
    if all_leave:
        aborts[1].set()
        assert isinstance(second.exception(PATIENCE), AbortedError)
    assert batches.aborts[-1].is_set() == all_leave
    later = batches.call(embedder, "d")
    assert batches.step() == "d"
    batches.finish()
    assert later.result(PATIENCE)[0] == alone("d")
    assert all_leave or second.result(PATIENCE)[0] == alone("c")


def test_cancelling_a_task_stops_its_batch_and_drops_the_rest(embedder, batches):
    async def cancel_two():
        tasks = []
        for letter in "AB":
            tasks.append(asyncio.create_task(embedder.embed_async([[ord(letter)] * 3] * 12)))
            await asyncio.to_thread(batches.submitted.get, timeout=PATIENCE)
        assert batches.running() == "A"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(cancel_two())
    assert batches.aborts[0].is_set()
    batches.call(embedder, "C", 40)
    assert batches.step(3) == "C C C"


def test_closing_ends_the_calls_that_run_and_that_wait(embedder, batches):
    running = batches.call(embedder, "a")
    batches.running()
    waiting = batches.call(embedder, "b")

    async def close():
        closing = asyncio.create_task(embedder.aclose())
        await asyncio.sleep(0)  # the task runs up to its first wait
        assert embedder.closed and batches.aborts[0].is_set()
        batches.finish()
        await closing

    asyncio.run(close())
    for call in (running, waiting):
        assert isinstance(call.exception(PATIENCE), ClosedError)


@pytest.mark.parametrize(("slow", "first_batch"), [(False, "abcdefgh"), (True, "ab")])
def test_a_slow_model_gets_smaller_batches(tiny_of, monkeypatch, batches, slow, first_batch):
    if slow:
        monkeypatch.setattr(runner, "_PARAMETERS_TIMES_TOKENS_PER_THREAD_SECOND", 1)
    texts = [[letter] * (ENCODER_LENGTH // 2) for letter in b"abcdefghijkl"]
    with Embedder(tiny_of("encoder"), n_threads=1) as embedder:
        batches.finish()
        embedder.embed(texts)
    assert batches.running() == first_batch
