"""Prefixes that move between engines through a store, and stores that are slow or broken."""

import hashlib
import itertools
import logging
import struct
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from pyllama import Engine, Model, Sampling, Session, State
from pyllama._support.threads import Workers
from pyllama.core.context.pages import PAGE_TOKENS, Saved
from pyllama.core.context.state import seal
from pyllama.engine import lookups, store_io, stored
from pyllama.engine.cache import CacheManager
from pyllama.stores import DirectoryStore, MemoryStore, RedisStore
from tests.core.model.test_fingerprint import as_earlier_releases, padded
from tests.engine.test_serving import hold
from tests.generating import PATIENCE, assert_greedy, random_tokens
from tests.models import write_model
from tests.waiting import eventually

HISTORY = random_tokens(0, 40)
SYSTEM = random_tokens(1, 700)
GREEDY = Sampling(temperature=0, ignore_eos=True)


def turn(model, store, prompt, name=None, salt=None, n_ctx=2048, **params):
    """One turn on an engine of its own. Returns the next prompt, the result and the statistics."""
    with Engine(model, n_ctx, 2, store, n_threads=1, **params) as engine:
        result = engine.submit(prompt, 5, conversation=name, cache_salt=salt).result(PATIENCE)
    assert len(result.tokens) == 5
    assert_greedy(model, prompt, result.tokens)
    return [*prompt, *result.tokens, 1, 2], result, engine.stats()


def cached(*args, **kwargs):
    return turn(*args, **kwargs)[1].cached_tokens


def fake_store(get=lambda key: None, put=lambda key, data: None):
    return SimpleNamespace(get=get, put=put, delete=lambda key: None)


class PlainStore:
    """A store with only the three required methods, whose entries and calls a test can see."""

    def __init__(self):
        self.entries, self.gets, self.written = {}, [], Counter()

    def get(self, key):
        self.gets.append(key)
        return self.entries.get(key)

    def put(self, key, data):
        self.entries[key] = data
        self.written[key] += len(data)

    def delete(self, key):
        self.entries.pop(key, None)

    def keys(self, kind):
        return [key for key in self.entries if f"-{kind}" in key]

    def page_bytes(self):
        return sum(self.written[key] for key in self.keys("page"))


class TouchedStore(PlainStore):
    def touch(self, key):
        return key in self.entries


@pytest.fixture(params=["memory", "directory", "redis", "plain"])
def store(request, tmp_path):
    if request.param == "redis":
        return RedisStore(request.getfixturevalue("redis_server").url)
    if request.param == "directory":
        return DirectoryStore(tmp_path)
    return MemoryStore(2**24) if request.param == "memory" else PlainStore()


def test_the_next_turn_skips_the_history_on_another_engine(any_tiny, store):
    prompt, _, first = turn(any_tiny, store, SYSTEM)
    _, result, second = turn(any_tiny, store, prompt + HISTORY)
    assert result.cached_tokens == 704
    assert (first.store_misses, first.store_writes, second.store_hits) == (1, 1, 1)
    assert first.store_errors == second.store_errors == 0


def test_a_new_chat_skips_a_system_prompt_that_other_engines_stored(any_tiny):
    """A model that needs snapshots has one there as soon as two chats have parted at that place."""
    store = PlainStore()
    chats = [[*SYSTEM, user, *random_tokens(user, 100)] for user in range(4)]
    second = 0 if any_tiny.is_recurrent or any_tiny.sliding_window else 700
    assert [cached(any_tiny, store, each) for each in chats] == [0, second, 700, 700]


def test_one_chat_is_enough_to_store_its_system_prompt(any_tiny):
    store, found = PlainStore(), []
    system = {"role": "system", "content": "Be brief. " * 70}
    for question in ("x" * 200, "z" * 200):
        messages = [system, {"role": "user", "content": question}]
        with Engine(any_tiny, 2048, 2, store, n_threads=1) as engine:
            result = engine.chat(messages, max_tokens=5).result(PATIENCE)
        assert_greedy(any_tiny, prompt := any_tiny.chat_prompt(messages), result.tokens)
        found.append(result.cached_tokens)
    assert found == [0, pytest.approx(prompt.index(ord("z")), abs=1)]


@pytest.mark.parametrize("kind", [PlainStore, TouchedStore])
def test_each_token_is_written_once(tiny, kind):
    store, tokens = kind(), 700
    turn(tiny, store, SYSTEM)
    per_token = store.page_bytes() / 704
    for user in range(5):
        prompt = [*SYSTEM, user]
        for number in range(3):
            prompt, *_ = turn(tiny, store, prompt + random_tokens(number, 60))
        tokens += len(prompt) - 700
    assert store.page_bytes() == pytest.approx(per_token * tokens, rel=0.05)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_search_takes_a_trip_for_each_bit_of_the_length(tiny, is_stored):
    store, prompt = PlainStore(), random_tokens(3, 1800)
    for length in range(100, 1800, 100) if is_stored else ():
        turn(tiny, store, prompt[:length])
    store.gets.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CacheManager, "write", lambda *args, **kwargs: None)
        assert cached(tiny, store, prompt) >= 1700 * is_stored
    assert 0 < sum("-index" in key for key in store.gets) <= len(prompt).bit_length()


def test_many_short_turns_take_few_reads(any_tiny):
    store, history = TouchedStore(), HISTORY.copy()
    with Engine(any_tiny, 2048, 2, store, n_threads=1) as engine:
        while len(history) < 3 * PAGE_TOKENS:
            history += engine.submit(history, 5, GREEDY).result(PATIENCE).tokens + HISTORY[:15]
        history += engine.submit(history, 5, GREEDY).result(PATIENCE).tokens
    store.gets.clear()
    assert cached(any_tiny, store, history) == len(history) - 1
    assert sum("-page" in key for key in store.gets) <= 2 * 3 + 2


def test_what_was_read_when_time_ran_out_is_used(tiny, monkeypatch):
    store = PlainStore()
    turn(tiny, store, SYSTEM)
    store.gets.clear()
    monkeypatch.setattr(
        lookups._Lookup, "may_go_on", lambda _: not any("-page" in key for key in store.gets)
    )
    assert cached(tiny, store, SYSTEM) == PAGE_TOKENS


def test_only_what_the_memory_lacks_is_read(tiny):
    store = PlainStore()
    mine, theirs = SYSTEM + random_tokens(4, 60), SYSTEM + random_tokens(5, 60)
    with Engine(tiny, 2048, 2, store, n_threads=1) as engine:
        engine.submit(mine, 1).result(PATIENCE)
        turn(tiny, store, theirs)
        store.gets.clear()
        assert engine.submit([*theirs, 1], 1).result(PATIENCE).cached_tokens >= len(theirs)
    assert [key for key in store.gets if "-page0" in key] == []


def test_a_store_serves_an_engine_that_may_park_nothing(any_tiny):
    store = MemoryStore(2**24)
    prompt, _, stats = turn(any_tiny, store, SYSTEM, max_parked_bytes=0)
    assert cached(any_tiny, store, prompt, max_parked_bytes=0) == 704
    assert stats.parked_bytes == 0


def test_a_smaller_engine_uses_the_pages_that_fit_it(tiny):
    store = MemoryStore(2**24)
    turn(tiny, store, long := random_tokens(2, 1500))
    assert cached(tiny, store, long[:600], n_ctx=768) == PAGE_TOKENS
    assert cached(tiny, store, long[:100], n_ctx=256) == 0


def test_salts_keep_tenants_apart_in_the_store(tiny):
    store, salts = MemoryStore(2**24), [None, "", "a", "A", "../up", "\ud800", "x" * 10**5]
    assert [cached(tiny, store, HISTORY, salt=each) for each in salts] == [0] * len(salts)
    assert [cached(tiny, store, HISTORY, salt=each) for each in salts] == [39] * len(salts)


@pytest.mark.parametrize("params", [{"flash_attn": False}, {"type_k": "f32"}, {}])
def test_other_weights_and_layouts_share_a_store_without_meeting(tiny, tmp_path, params):
    store = MemoryStore(2**24)
    other = tiny if params else Model(write_model(tmp_path / "other.gguf", seed=1))
    turn(tiny, store, HISTORY)
    _, result, stats = turn(other, store, HISTORY, **params)
    assert (result.cached_tokens, stats.store_errors) == (0, 0)
    assert cached(tiny, store, HISTORY) == cached(other, store, HISTORY, **params) == 39


def test_a_short_text_goes_through_the_store_only_if_it_is_named(tiny):
    store = PlainStore()
    prompt, _, _ = turn(tiny, store, HISTORY[:5])
    assert (store.entries, store.gets) == ({}, [])
    turn(tiny, store, HISTORY[:5], "ada")
    assert cached(tiny, store, prompt, "ada") == 9


@pytest.mark.parametrize("kind", [PlainStore, TouchedStore])
@pytest.mark.parametrize("lost", ["page0", "page512", "snapshot", "index"])
@pytest.mark.parametrize("how", ["forgotten", "damaged"])
def test_the_next_write_mends_what_the_store_has_lost(tiny_of, kind, lost, how):
    store, model = kind(), tiny_of("hybrid")
    prompt, _, _ = turn(model, store, SYSTEM)
    for key in store.keys(lost):
        store.entries[key] = store.entries[key][:-1]
        if how == "forgotten":
            del store.entries[key]
    prompt, result, stats = turn(model, store, prompt + HISTORY)
    assert (result.cached_tokens, bool(stats.store_errors)) == (0, how == "damaged")
    assert cached(model, store, prompt + HISTORY) == len(prompt) - 3


def test_a_page_that_llama_cpp_refuses_is_written_again(tiny, caplog):
    store = TouchedStore()
    turn(tiny, store, HISTORY)
    [key] = store.keys("page")
    data, tokens = stored.unseal(stored._label(key), store.entries[key])
    store.entries[key] = seal(stored._label(key), data[:-100], tokens)
    assert cached(tiny, store, HISTORY) == 0
    assert "cannot be used" in caplog.text
    assert cached(tiny, store, HISTORY) == 39


def test_a_full_store_keeps_a_system_prompt_that_is_built_on_but_never_read(any_tiny):
    store, chats = MemoryStore(1_200_000), [[*SYSTEM, n, *random_tokens(n, 200)] for n in range(60)]
    with Engine(any_tiny, 1024, 1, store, n_threads=1) as engine:
        for each in chats:
            engine.submit(each, 1).result(PATIENCE)
            engine.submit([1] * 1000, 1, cache_salt="it clears the context").result(PATIENCE)
    assert cached(any_tiny, store, [*SYSTEM, 99]) == 700
    assert cached(any_tiny, store, chats[5]) == 700  # so the store has been full


def test_a_full_store_forgets_the_end_of_a_text_first(tiny):
    store, texts = MemoryStore(1_000_000), [random_tokens(seed, 2000) for seed in (1, 2)]
    for each in texts:
        turn(tiny, store, each)
    assert PAGE_TOKENS <= cached(tiny, store, texts[0]) < 1999


def put_as_earlier_releases(model, store, tokens):
    with Session(model, 2048, n_threads=1) as session:
        session.advance(tokens)
        state = session.save()
    store.put(stored.conversation_key(state.__native__()[0], "ada"), state.to_bytes())


def test_the_key_of_a_named_entry_is_kept():
    key = stored.conversation_key(b"\x00\xff", "ada")
    assert key == "00ff-fdee430d40bd57deeac186cd9790033d0f06f909a8806e7ce6e717ab7c7d5029"


def test_the_keys_of_a_prefix_are_as_the_manual_specifies(tiny):
    turn(tiny, store := PlainStore(), HISTORY, salt="a")
    with Session(tiny, 2048, n_threads=1) as session:
        weights, layout, *_ = session.save().__native__()
    scope = weights + hashlib.sha256(b"a").digest() + layout + b"\0"
    [page] = store.keys("page")
    tokens = State.from_bytes(store.entries[page]).tokens

    def hashed(length):
        return hashlib.sha256(scope + struct.pack(f"<{length}q", *tokens[:length])).hexdigest()

    anchors = {f"prefix1-index-{hashed(length)}" for length in (1, 2, 4, 8, 16, 32)}
    assert set(store.entries) == {f"prefix1-page0-{hashed(44)}", *anchors}


def test_a_named_entry_is_used_and_then_needs_its_name_no_more(any_tiny):
    store = MemoryStore(2**24)
    put_as_earlier_releases(any_tiny, store, HISTORY)
    assert cached(any_tiny, store, [*HISTORY, 1], "ada", salt="a tenant") == 0
    prompt, result, _ = turn(any_tiny, store, [*HISTORY, 1], "ada")
    assert (result.cached_tokens, cached(any_tiny, store, prompt)) == (40, 45)


def test_a_named_entry_under_the_sampled_fingerprint_opens(tiny_paths, tmp_path):
    path, store = padded(tiny_paths["plain"], tmp_path / "model.gguf"), MemoryStore(2**24)
    with as_earlier_releases():
        put_as_earlier_releases(Model(path), store, HISTORY)
    _, result, stats = turn(Model(path), store, [*HISTORY, 1], "ada")
    assert (result.cached_tokens, stats.store_hits, stats.store_errors) == (40, 1, 0)


def test_a_stale_named_entry_costs_no_answer(any_tiny):
    store = MemoryStore(2**24)
    put_as_earlier_releases(any_tiny, store, HISTORY)
    found = cached(any_tiny, store, HISTORY[:20] + [255] * 5, "ada")
    if not any_tiny.sliding_window:  # whether a state keeps what left the window is up to llama.cpp
        assert found == (0 if any_tiny.is_recurrent else 20)


def _fail(*args):
    raise OSError("the disk is on fire")


@pytest.mark.parametrize("trouble", ["down", "rubbish", "text", "foreign", "another key's"])
def test_a_bad_store_costs_a_warning_and_no_answer(tiny, tmp_path, caplog, trouble):
    with Session(Model(write_model(tmp_path / "other.gguf", seed=1)), n_threads=1) as other:
        other.advance(HISTORY[:30])
        answers = {"rubbish": b"rubbish", "text": "text", "foreign": other.save().to_bytes()}
    turn(tiny, good := PlainStore(), HISTORY)
    answers["another key's"] = good.entries[good.keys("page")[0]]
    store = (
        fake_store(_fail, _fail) if trouble == "down" else fake_store(lambda _: answers[trouble])
    )
    with caplog.at_level(logging.WARNING, "pyllama.engine"):
        _, result, stats = turn(tiny, store, HISTORY, "ada")
    assert result.cached_tokens == 0
    assert stats.store_errors >= 1
    assert "the store" in caplog.text


@pytest.fixture
def stuck():
    """A store that answers nothing until the test has called `release`."""
    released = threading.Event()
    store = fake_store(lambda key: released.wait(PATIENCE * 2) and None)
    store.release = released.set
    yield store
    store.release()


def test_no_request_waits_for_a_lookup_longer_than_computing_takes(tiny, stuck, monkeypatch):
    monkeypatch.setattr(lookups, "GRACE_SECONDS", 0.01)
    with Engine(tiny, store=stuck, store_timeout=3600, n_threads=1) as engine:
        for user in range(8):
            assert engine.submit(random_tokens(user, 40), 1).result(PATIENCE).tokens
        stats = engine.stats()
        stuck.release()
    assert stats.store_misses == 8


def test_store_timeout_bounds_the_wait_of_a_slow_model(tiny, stuck, monkeypatch):
    monkeypatch.setattr("pyllama.engine.runner.likely_speed", lambda *_: 1e-6)
    with Engine(tiny, store=stuck, store_timeout=0.01, n_threads=1) as engine:
        assert engine.submit(HISTORY, 1).result(PATIENCE).tokens
        stuck.release()


def test_a_store_that_was_late_is_used_again_once_it_answers(tiny, monkeypatch):
    store, answers = PlainStore(), threading.Event()
    turn(tiny, store, SYSTEM)
    late = fake_store(lambda key: answers.wait(PATIENCE) and store.get(key))
    with Engine(tiny, 2048, 2, late, n_threads=1) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(lookups, "GRACE_SECONDS", 0.01)
            assert engine.submit(HISTORY, 1).result(PATIENCE).cached_tokens == 0
        answers.set()
        seeds = itertools.count(2)

        def has_recovered():
            engine.submit(random_tokens(next(seeds), 40), 1).result(PATIENCE)
            return not engine._runner.lookups._is_late

        eventually(has_recovered)
        assert engine.submit(SYSTEM, 1).result(PATIENCE).cached_tokens == 699


def test_a_stuck_store_delays_neither_short_prompts_nor_those_at_hand(tiny, stuck):
    with Engine(tiny, 512, 2, stuck, n_threads=1, store_timeout=3600) as engine:
        history = HISTORY[:30] + engine.submit(HISTORY[:30], 20, GREEDY).result(PATIENCE).tokens
        waiting = [engine.submit(random_tokens(user + 9, 40), 1) for user in range(64)]
        assert engine.submit([1], 1).result(PATIENCE / 2).tokens
        assert engine.submit([*history, 1], 1).result(PATIENCE / 2).cached_tokens == 49
        assert not any(each.done for each in waiting)
        stuck.release()
        assert all(each.result(PATIENCE).tokens for each in waiting)


def test_a_long_queue_is_not_read_ahead_of_the_engine(tiny, monkeypatch):
    store, prompts = MemoryStore(2**26), [random_tokens(user, 200) for user in range(30)]
    with Engine(tiny, 256, 1, store, n_threads=1) as engine:
        for each in prompts:
            engine.submit(each, 1).result(PATIENCE)
    held, arrived = [], lookups.Lookups._arrived

    def count(*args):
        arrived(*args)
        held.append(sum(bool(each.fetched) for each in engine._runner.scheduler.waiting))

    monkeypatch.setattr(lookups.Lookups, "_arrived", count)
    with Engine(tiny, 256, 1, store, n_threads=1, max_parked_bytes=0) as engine:
        pause = hold(engine)
        completions = [engine.submit(each, 20, GREEDY) for each in prompts]
        pause.open()
        assert [each.result(PATIENCE).cached_tokens for each in completions] == [199] * 30
    assert max(held) <= 3  # twice the cache, and one more


def test_pending_writes_are_bounded_and_close_finishes_them(tiny, monkeypatch):
    monkeypatch.setattr(store_io, "MIN_PENDING_BYTES", 100_000)
    store, released = PlainStore(), threading.Event()
    slow = fake_store(store.get, lambda *entry: released.wait(PATIENCE) and store.put(*entry))
    prompts = [random_tokens(user, 40) for user in range(20)]
    with Engine(tiny, store=slow, n_threads=1, max_parked_bytes=0) as engine:
        for each in prompts:
            engine.submit(each, 1).result()
            assert engine._store_io._pending.bytes <= 100_000
        engine.submit([1], 1).result()  # by now the last write has been queued
        released.set()
    assert 1 < len(store.keys("page")) < 20
    assert cached(tiny, store, prompts[-1]) == 39


def test_pending_writes_of_one_prompt_are_bounded_too(stuck, caplog):
    pending = store_io.StoreIO(stuck, b"", needs_snapshots=False)
    for _ in range(2 * store_io.MAX_PENDING):
        pending.write(pending.text(b"", HISTORY), Saved(40), 0)
    assert len(pending._pending.by_holder) <= store_io.MAX_PENDING
    assert "is behind with its writes" in caplog.text


def test_redis_killed_in_mid_run(tiny, redis_server):
    store = RedisStore(redis_server.url)
    prompt, _, _ = turn(tiny, store, HISTORY)
    with Engine(tiny, 256, 2, store, n_threads=1) as engine:
        prompts = [random_tokens(user, 40) for user in range(12)]
        completions = [engine.submit(each, 60) for each in prompts]
        completions[0].result()
        redis_server.kill()
        prompts.append(prompt)
        completions.append(engine.submit(prompt, 60))
        for each, completion in zip(prompts, completions, strict=True):
            assert_greedy(tiny, each, completion.result(PATIENCE).tokens)
    assert engine.stats().store_errors > 0
    redis_server.start()
    prompt, _, _ = turn(tiny, store, prompt)
    assert cached(tiny, store, prompt) == len(prompt) - 3


def test_closing_gives_up_on_a_store_whose_writes_only_time_out(monkeypatch):
    monkeypatch.setattr(store_io, "CLOSE_PATIENCE", 0.2)
    closed, attempts = threading.Event(), []

    def time_out(key):
        attempts.append(key)
        closed.wait(0.05)
        raise TimeoutError

    pending = store_io.StoreIO(fake_store(time_out), b"", needs_snapshots=False)
    for token in range(200):
        pending.write(pending.text(b"", [token]), Saved(1), 0)
    pending.flush()
    closed.set()
    assert len(attempts) < 200


def test_a_refused_store_thread_costs_a_warning_and_no_answer(tiny, monkeypatch, caplog):
    def refuse(*args):
        raise RuntimeError("can't start new thread")

    with Engine(tiny, store=MemoryStore(2**24), n_threads=1) as engine:
        monkeypatch.setattr(Workers, "start", refuse)
        completions = [engine.submit([1], 50), engine.submit(HISTORY, 5)]
        assert [len(each.result(PATIENCE).tokens) for each in completions] == [50, 5]
    assert "no thread to read with" in caplog.text


def test_a_name_with_no_store_is_not_silently_ignored(tiny):
    with Engine(tiny, n_threads=1) as engine, pytest.warns(UserWarning, match="no store"):
        assert engine.submit([1], 1, conversation="ada").result().tokens
