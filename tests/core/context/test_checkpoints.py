"""Caches that cannot go back by themselves do so to a checkpoint."""

import pytest

from pyllama import Engine, Session, State, StateError
from pyllama.engine.layout import choose_layout
from pyllama.stores import MemoryStore
from tests.core.support import assert_continues, context, feed, noise
from tests.generating import assert_greedy

PLENTY = 2**30


@pytest.fixture(params=["sliding", "recurrent", "hybrid"])
def model(request, tiny_of):
    return tiny_of(request.param)


def restored(model, state, **params):
    """Through bytes, which for a window keeps nothing that has left it."""
    ctx = context(model, 1024, **params)
    ctx.memory.restore(State.from_bytes(state.to_bytes()))
    return ctx


@pytest.mark.parametrize(("length", "kept"), [(295, 292), (291, 228), (228, 228), (227, 0)])
def test_a_prompt_has_checkpoints_before_its_end(model, length, kept):
    ctx = context(model, 1024, max_checkpoint_bytes=PLENTY)
    feed(ctx, noise(300))
    ctx = restored(model, ctx.memory.save(), max_checkpoint_bytes=PLENTY)
    ctx.memory.remove(0, length)
    assert kept <= ctx.memory.cached() <= length
    assert_continues(ctx, noise(300)[:length])


def test_checkpoints_are_bounded_and_the_oldest_go_first(tiny_of):
    model = tiny_of("recurrent")
    ctx = context(model, 1024)
    feed(ctx, [1])
    one = ctx.memory.size()
    ctx = context(model, 1024, 3, max_checkpoint_bytes=int(3.5 * one))
    for seq in range(3):
        feed(ctx, noise(100, seq), seq=seq)
    extra = [ctx.memory.save(seq).size - ctx.memory.size(seq) for seq in range(3)]
    assert [size // one for size in extra] == [0, 1, 2]


def test_a_state_with_no_checkpoints_is_in_the_first_format(model):
    versions = []
    for budget in (0, PLENTY):
        ctx = context(model, max_checkpoint_bytes=budget)
        feed(ctx, noise(100))
        data = ctx.memory.save().to_bytes()
        assert len(data) == State.from_bytes(data).size
        versions.append(data[8])
    assert versions == [1, 2]
    with pytest.raises(StateError):
        State.from_bytes(data[:-40])


def test_a_context_without_checkpoints_opens_a_state_with_them(model):
    ctx = context(model, 1024, max_checkpoint_bytes=PLENTY)
    feed(ctx, noise(100))
    ctx = restored(model, ctx.memory.save())
    assert ctx.memory.cached() == 100
    assert_continues(ctx, noise(100))


@pytest.mark.parametrize("stored", [False, True], ids=["resident", "stored"])
@pytest.mark.parametrize(("asked", "answered", "rewritten"), [(260, 40, 44), (60, 240, 5)])
def test_a_second_turn_reuses_a_history_whose_end_is_rewritten(
    model, stored, asked, answered, rewritten
):
    store = MemoryStore(PLENTY)
    first = Engine(model, 2048, store=store, n_threads=1)
    history = noise(asked) + first.submit(noise(asked), answered, None, (), "a").result().tokens
    if stored:
        first.close()
    prompt = history[:-rewritten] + noise(60, 1)
    with Engine(model, 2048, store=store, n_threads=1) if stored else first as engine:
        result = engine.submit(prompt, 5, conversation="a").result()
    assert result.cached_tokens >= 0.7 * len(history)
    assert_greedy(model, prompt, result.tokens)


def test_a_session_reuses_a_history_whose_end_is_rewritten(model):
    with Session(model, 1024, n_threads=1) as session:
        session.advance(noise(260))
        session.complete(40).result()
        session.restore(State.from_bytes(session.save().to_bytes()))
        session.truncate(256)
        result = session.complete(5).result()
    assert result.cached_tokens >= 252
    assert_greedy(model, noise(256), result.tokens)


def test_a_system_prompt_is_shared_once_two_prompts_have_parted_after_it(model):
    with Engine(model, 2048, n_threads=1) as engine:
        for user in range(12):
            prompt = [*noise(200), user, *noise(150, user)]
            result = engine.submit(prompt, 5).result()
            assert_greedy(model, prompt, result.tokens)
            assert user < 2 or result.cached_tokens == 200


def test_an_engines_windowed_layers_are_not_full_size(tiny_with):
    model = tiny_with("sliding", metadata={"{arch}.attention.sliding_window": 1024})
    assert choose_layout(model, 32768, None) == (8, 9, False)
    assert choose_layout(model, 4096, None) == (64, 128, True)  # where it would save nothing
