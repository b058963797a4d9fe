"""Named conversations, which move between engines through a store."""

import logging
import queue
import threading
from types import SimpleNamespace

import pytest

from pyllama import Engine, Model, Session
from pyllama._support.threads import Workers
from pyllama.engine import store_io
from pyllama.engine.job import JobState
from pyllama.engine.lookups import Lookups
from pyllama.stores import DirectoryStore, MemoryStore, RedisStore
from tests.core.model.test_fingerprint import as_earlier_releases, padded
from tests.engine.jobs import make_job
from tests.generating import PATIENCE, assert_greedy, random_tokens
from tests.models import write_model

HISTORY = random_tokens(0, 40)


def turn(model, store, prompt, name="ada", **params):
    """One turn on an engine of its own. Returns the next prompt, the result and the statistics."""
    with Engine(model, 256, 2, store, n_threads=1, **params) as engine:
        result = engine.submit(prompt, 5, conversation=name).result(PATIENCE)
    assert len(result.tokens) == 5
    assert_greedy(model, prompt, result.tokens)
    return [*prompt, *result.tokens, 1, 2], result, engine.stats()


class FakeStore:
    def __init__(self, get=lambda key: None, put=lambda key, data: None):
        self.get, self.put, self.delete = get, put, lambda key: None


@pytest.fixture(params=["memory", "directory", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return RedisStore(request.getfixturevalue("redis_server").url)
    return MemoryStore(2**24) if request.param == "memory" else DirectoryStore(tmp_path)


def test_the_next_turn_skips_the_history_on_another_engine(any_tiny, store):
    prompt, _, first = turn(any_tiny, store, HISTORY)
    _, result, second = turn(any_tiny, store, prompt)
    assert result.cached_tokens == 44
    assert (first.store_misses, first.store_writes, second.store_hits) == (1, 1, 1)


def test_an_entry_under_the_sampled_fingerprint_opens(tiny_paths, tmp_path):
    path, store = padded(tiny_paths["plain"], tmp_path / "model.gguf"), MemoryStore(2**24)
    with as_earlier_releases():
        prompt, _, _ = turn(Model(path), store, HISTORY)
    model = Model(path)
    prompt, result, stats = turn(model, store, prompt)
    assert (stats.store_hits, stats.store_errors) == (1, 0)
    assert result.cached_tokens >= len(HISTORY)
    assert turn(model, store, prompt)[1].cached_tokens == 51


def test_a_stale_entry_costs_no_answer(any_tiny):
    store = MemoryStore(2**24)
    turn(any_tiny, store, HISTORY)
    _, result, _ = turn(any_tiny, store, HISTORY[:20] + [255] * 5)
    if not any_tiny.sliding_window:  # whether a state keeps what left the window is up to llama.cpp
        assert result.cached_tokens == (0 if any_tiny.is_recurrent else 20)


def test_any_text_is_a_name_of_its_own(tiny, tmp_path):
    names = ["", "../up", "a\0b", "a", "A", "\ud800", "x" * 10**5]
    store = DirectoryStore(tmp_path)
    for name in names:
        prompt, result, _ = turn(tiny, store, HISTORY, name)
        assert result.cached_tokens == 0
    assert [turn(tiny, store, prompt, name)[1].cached_tokens for name in names] == [44] * len(names)


def test_the_key_format_is_kept():
    key = store_io.store_key(b"\x00\xff", "ada")
    assert key == "00ff-fdee430d40bd57deeac186cd9790033d0f06f909a8806e7ce6e717ab7c7d5029"


def test_two_models_share_a_store_without_meeting(tiny, tmp_path):
    store = MemoryStore(2**24)
    prompt, _, _ = turn(tiny, store, HISTORY)
    turn(Model(write_model(tmp_path / "other.gguf", seed=1)), store, HISTORY)
    assert turn(tiny, store, prompt)[1].cached_tokens == 44


def _fail(*args):
    raise OSError("the disk is on fire")


@pytest.mark.parametrize("trouble", ["down", "rubbish", "text", "foreign"])
def test_a_bad_store_costs_a_warning_and_no_answer(tiny, tmp_path, caplog, trouble):
    with Session(Model(write_model(tmp_path / "other.gguf", seed=1)), n_threads=1) as other:
        other.advance(HISTORY[:30])
        foreign = other.save().to_bytes()
    answers = {"rubbish": b"rubbish", "text": "text", "foreign": foreign}
    store = (
        FakeStore(_fail, _fail) if trouble == "down" else FakeStore(lambda key: answers[trouble])
    )
    with caplog.at_level(logging.WARNING, "pyllama.engine"):
        _, result, stats = turn(tiny, store, HISTORY)
    assert result.cached_tokens == 0
    assert stats.store_errors >= 1
    assert "the store" in caplog.text


def test_a_store_that_never_answers_costs_only_its_timeout(tiny):
    release = threading.Event()
    store = FakeStore(lambda key: release.wait(PATIENCE) and None)
    with Engine(tiny, store=store, store_timeout=0.2, n_threads=1) as engine:
        for user in range(8):
            assert engine.submit([user], 1, conversation=str(user)).result(PATIENCE).tokens
        assert engine.stats().store_errors == store_io.READERS  # later ones did not wait at all
        release.set()


def test_pending_writes_are_bounded_and_close_finishes_them(tiny, monkeypatch):
    monkeypatch.setattr(store_io, "MAX_PENDING_BYTES", 100_000)
    release, written = threading.Event(), []
    store = FakeStore(put=lambda key, data: release.wait(PATIENCE) and written.append(key))
    with Engine(tiny, store=store, n_threads=1) as engine:
        for user in range(20):
            engine.submit(random_tokens(user, 40), 1, conversation=str(user)).result()
            assert engine._store_io._pending_bytes <= 100_000
        release.set()
    assert 1 < len(written) < 20
    assert written[-1].endswith(store_io.store_key(b"", "19"))


def test_a_write_past_the_bound_displaces_only_another_such(tiny, monkeypatch):
    monkeypatch.setattr(store_io, "MAX_PENDING_BYTES", 100_000)
    release, written = threading.Event(), []
    store = FakeStore(put=lambda key, data: release.wait(PATIENCE) and written.append(key))
    lengths = {"first": 10, "second": 10, "large": 900, "larger": 1000, "last": 10}
    with Engine(tiny, store=store, n_threads=1) as engine:
        for user, (name, length) in enumerate(lengths.items()):
            engine.submit(random_tokens(user, length), 1, conversation=name).result()
        engine.submit([1], 1).result()  # by now the last write has been queued
        release.set()
    kept = [store_io.store_key(b"", name) for name in lengths if name != "large"]
    assert [key[key.index("-") :] for key in written] == kept


def test_redis_killed_in_mid_run(tiny, redis_server):
    store = RedisStore(redis_server.url)
    prompt, _, _ = turn(tiny, store, HISTORY)
    with Engine(tiny, 256, 2, store, n_threads=1) as engine:
        prompts = [random_tokens(user, 20) for user in range(12)]
        completions = [engine.submit(each, 60, conversation=str(each)) for each in prompts]
        completions[0].result()
        redis_server.kill()
        prompts.append(prompt)
        completions.append(engine.submit(prompt, 60, conversation="ada"))
        for each, completion in zip(prompts, completions, strict=True):
            assert_greedy(tiny, each, completion.result(PATIENCE).tokens)
    assert engine.stats().store_errors > 0
    redis_server.start()
    prompt, _, _ = turn(tiny, store, prompt)
    assert turn(tiny, store, prompt)[1].cached_tokens == len(prompt) - 3


def test_closing_gives_up_on_a_store_whose_writes_only_time_out(tiny, monkeypatch):
    monkeypatch.setattr(store_io, "CLOSE_PATIENCE", 0.2)
    closed, attempts = threading.Event(), []

    def time_out(key, data):
        attempts.append(key)
        closed.wait(0.05)
        raise TimeoutError

    with Session(tiny, n_threads=1) as session:
        state = session.save()
    pending = store_io.StoreIO(FakeStore(put=time_out))
    for key in range(200):
        pending.write(str(key), state)
    pending.flush()
    closed.set()
    assert len(attempts) < 200


def test_a_stuck_store_delays_neither_unnamed_nor_resident_conversations(tiny):
    stuck, release = threading.Event(), threading.Event()
    store = FakeStore(lambda key: (stuck.is_set() and release.wait(PATIENCE) and None) or None)
    with Engine(tiny, 512, 2, store, n_threads=1, store_timeout=3600) as engine:
        history = HISTORY + engine.submit(HISTORY, 5, conversation="ada").result(PATIENCE).tokens
        stuck.set()
        waiting = [engine.submit([user], 1, conversation=str(user)) for user in range(64)]
        assert engine.submit([1], 1).result(PATIENCE / 2).tokens
        resident = engine.submit([*history, 1], 1, conversation="ada")
        assert resident.result(PATIENCE / 2).cached_tokens == 44
        assert not any(each.done for each in waiting)
        release.set()
        assert all(each.result(PATIENCE).tokens for each in waiting)


SMALL_CACHE = SimpleNamespace(cells=100, max_cells=100)


def test_a_queue_waits_for_a_failing_store_once_and_not_once_each():
    answers = queue.SimpleQueue()
    failing = store_io.StoreIO(FakeStore(_fail))
    lookups = Lookups(failing, answers.put, lambda job: None, 5, SMALL_CACHE)
    first, second = (make_job([1, 2], 9, "key") for _ in range(2))
    lookups.update([first], set(), now=0)
    answers.get(timeout=PATIENCE)()
    lookups.update([second], set(), now=4)
    assert lookups.next_deadline == 5


def test_a_conversation_that_is_evicted_while_its_job_waits_is_read_once():
    answers, done = queue.SimpleQueue(), []
    lookups = Lookups(store_io.StoreIO(FakeStore()), answers.put, done.append, 5, SMALL_CACHE)
    job = make_job([1, 2], 9, "key")
    lookups.update([job], {"key"}, now=0)
    assert job.state is JobState.WAITING
    lookups.update([job], set(), now=0)
    assert job.state is JobState.WAITING_FOR_STORE
    answers.get(timeout=PATIENCE)()
    lookups.update([job], set(), now=0)
    assert (job.state, done, lookups.misses) == (JobState.WAITING, [job], 1)


def test_a_refused_store_thread_costs_a_warning_and_no_answer(tiny, monkeypatch, caplog):
    def refuse(*args):
        raise RuntimeError("can't start new thread")

    with Engine(tiny, store=MemoryStore(2**24), n_threads=1) as engine:
        monkeypatch.setattr(Workers, "start", refuse)
        completions = [engine.submit([1], 50), engine.submit([2], 5, conversation="ada")]
        assert [len(each.result(PATIENCE).tokens) for each in completions] == [50, 5]
    assert "no thread to read with" in caplog.text


def test_a_name_with_no_store_is_not_silently_ignored(tiny):
    with Engine(tiny, n_threads=1) as engine, pytest.warns(UserWarning, match="no store"):
        assert engine.submit([1], 1, conversation="ada").result().tokens
