"""Prefixes that have left the context, and are found again in memory."""

import pytest

from pyllama import Engine, Model, NativeError, Sampling
from pyllama.core.context import shared_cache
from pyllama.engine import parking
from tests.engine.test_serving import hold
from tests.generating import PATIENCE, assert_greedy, random_tokens
from tests.models import write_model

GREEDY = Sampling(temperature=0, ignore_eos=True)


def take_turns(model, engine, histories, **options):
    """One more turn of each chat. Returns how many of its tokens each had to decode."""
    decoded = []
    for history in histories:
        result = engine.submit(history, 5, **options).result(PATIENCE)
        assert_greedy(model, history, result.tokens)
        decoded.append(result.prompt_tokens - result.cached_tokens)
        history += [*result.tokens, 1, 2]
    return decoded


def chats(count, length, system=0):
    return [
        [*random_tokens(99, system), user, *random_tokens(user, length)] for user in range(count)
    ]


@pytest.mark.parametrize("saves_whole", [False, True], ids=["pages", "whole"])
def test_chats_that_have_left_the_context_go_on_with_no_name(any_tiny, monkeypatch, saves_whole):
    if saves_whole:
        monkeypatch.setattr(shared_cache, "_can_copy_ranges", lambda native: False)
    histories = chats(4, 599)
    with Engine(any_tiny, 768, n_threads=1) as engine:
        assert take_turns(any_tiny, engine, histories) == [600] * 4
        assert take_turns(any_tiny, engine, histories) == [3] * 4
        assert take_turns(any_tiny, engine, histories) == [3] * 4


def test_a_cache_that_grows_parks_too(tiny):
    histories = chats(12, 599)
    with Engine(tiny, n_threads=1) as engine:
        take_turns(tiny, engine, histories)
        assert take_turns(tiny, engine, histories) == [3] * 12
        assert engine.stats().cells < 12 * 600


def test_a_system_prompt_is_parked_once_and_stays_shared_in_the_context(tiny):
    histories = chats(12, 99, system=600)
    with Engine(tiny, 1024, n_threads=1) as engine:
        take_turns(tiny, engine, histories)
        assert take_turns(tiny, engine, histories) == [3] * 12
        tokens = sum(len(page.tokens) for page in engine._runner._cache.parking._children.values())
        assert 600 + 8 * 100 < tokens <= 600 + 12 * 111
        pause = hold(engine)
        completions = [engine.submit(each, 2, GREEDY) for each in histories[1:4]]
        pause.open()
        assert all(each.result(PATIENCE).cached_tokens > 700 for each in completions)
        assert engine.stats().times_parked == 0


def test_the_end_of_a_parked_chat_may_be_rewritten(any_tiny):
    first, other = chats(2, 599)
    with Engine(any_tiny, 768, n_threads=1) as engine:
        take_turns(any_tiny, engine, [first, other])
        [decoded] = take_turns(any_tiny, engine, [first[:596] + [7] * 20])
    assert decoded <= 24


def test_the_least_recently_used_chat_is_dropped_at_the_limit(tiny):
    histories = chats(6, 599)
    with Engine(tiny, 768, n_threads=1, max_parked_bytes=600_000) as engine:  # three chats
        take_turns(tiny, engine, histories)
        assert 500_000 < engine.stats().parked_bytes <= 600_000
        assert take_turns(tiny, engine, [histories[3], histories[0]]) == [3, 607]


def test_the_default_limit_follows_the_available_memory(tiny, monkeypatch):
    monkeypatch.setattr(parking, "_SECONDS_BETWEEN_LOOKS", 0)
    with Engine(tiny, 768, n_threads=1) as engine:
        take_turns(tiny, engine, chats(6, 599))
        before = engine.stats().parked_bytes
        monkeypatch.setattr(parking, "available_memory", lambda: 0)
        take_turns(tiny, engine, chats(1, 599, system=1))
        assert engine.stats().parked_bytes <= before / 4


@pytest.mark.parametrize("n_ctx", [768, 4096], ids=["parked", "resident"])
def test_salts_keep_tenants_apart(tiny, n_ctx):
    with Engine(tiny, n_ctx, n_threads=1) as engine:
        for expected in (600, 1):
            for salt in (None, "", "a", "b"):
                assert take_turns(tiny, engine, chats(1, 599), cache_salt=salt) == [expected]
        with pytest.raises(TypeError, match="cache_salt"):
            engine.submit([1], cache_salt=7)


def test_where_a_checkpoint_lies_tells_nothing_of_another_tenants_text(any_tiny):
    secret, found = random_tokens(1, 300), []
    guess = secret[:101] + random_tokens(2, 300)
    for others in ([], [secret]):
        with Engine(any_tiny, 2048, n_threads=1, n_ubatch=512) as engine:
            for each in others:
                engine.submit(each, 1, cache_salt="a").result(PATIENCE)
            engine.submit(guess, 1, cache_salt="b").result(PATIENCE)
            again = engine.submit(guess[:120] + [7] * 50, 1, cache_salt="b").result(PATIENCE)
            found.append(again.cached_tokens)
    assert 101 not in found


def test_tenants_that_arrive_together_share_a_batch_and_no_prefix(tiny):
    messages = [{"role": "user", "content": "a" * 100}]
    with Engine(tiny, 2048, n_threads=1) as engine:
        pause = hold(engine)
        completions = [engine.chat(messages, max_tokens=1, cache_salt=each) for each in "abab"]
        pause.open()
        shared = [each.result(PATIENCE).cached_tokens > 0 for each in completions]
    assert shared == [False, False, True, True]


def test_a_parked_prefix_that_gives_nan_is_not_used_again(tmp_path):
    model = Model(write_model(tmp_path / "nan.gguf", nan=255))
    first, other = ([token % 255 for token in each] for each in chats(2, 599))
    with Engine(model, 768, n_threads=1) as engine:
        take_turns(model, engine, [first, other])
        with pytest.raises(NativeError):
            engine.submit([*first, 255], 5).result(PATIENCE)
        assert take_turns(model, engine, [first, other]) == [607, 3]
