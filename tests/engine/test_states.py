import pytest

from pyllama import (
    Adapter,
    BusyError,
    ClosedError,
    ContextFullError,
    Engine,
    Sampling,
    Session,
    State,
    StateError,
)
from tests.generating import assert_greedy, random_tokens
from tests.models import write_lora

PROMPT = random_tokens(0, 100)


def test_another_engine_goes_on_from_a_saved_prefix(any_tiny):
    with Engine(any_tiny, n_threads=1) as first, Engine(any_tiny, n_threads=1) as second:
        assert first.save(PROMPT) is None
        first.submit(PROMPT, 1).result()
        second.restore(State.from_bytes(first.save(PROMPT).to_bytes()))
        assert second.stats().cached_tokens >= 90
        result = second.submit([*PROMPT, 5], 4).result()
    assert result.cached_tokens == 100
    assert_greedy(any_tiny, [*PROMPT, 5], result.tokens)


@pytest.mark.parametrize("limit", ["max_length", "n_ctx"])
def test_a_state_as_long_as_a_request_may_be_is_restored(any_tiny, limit):
    tokens = random_tokens(0, 256)
    with Session(any_tiny) as session, Engine(any_tiny, n_threads=1, **{limit: 256}) as engine:
        session.advance(tokens)
        engine.restore(session.save())
        assert engine.stats().cached_tokens >= 240
        result = engine.submit(tokens[:-1], 1).result()
    assert result.cached_tokens >= 240
    assert_greedy(any_tiny, tokens[:-1], result.tokens)


@pytest.mark.parametrize(
    ("limit", "advice"), [("max_length", "max_length; .*raise that$"), ("n_ctx", "raise n_ctx$")]
)
def test_a_longer_state_is_refused_with_advice_that_can_be_taken(tiny, limit, advice):
    with Session(tiny) as session, Engine(tiny, n_threads=1, **{limit: 99}) as engine:
        session.advance(PROMPT)
        with pytest.raises(ContextFullError, match=f"the state has 100 tokens.*{advice}") as caught:
            engine.restore(session.save())
    assert "max_input_tokens" not in caught.value.arguments


def test_a_state_has_nothing_but_the_prompt(any_tiny):
    with Engine(any_tiny, n_threads=1) as engine:
        engine.submit(PROMPT, 20, Sampling(ignore_eos=True)).result()
        engine.submit([*PROMPT, *PROMPT], 1, cache_salt="other").result()
        tokens = engine.save([*PROMPT[:97], *PROMPT]).tokens
    assert 90 <= len(tokens) <= 97 and tokens == PROMPT[: len(tokens)]


def test_states_go_by_the_engines_own_adapters(tiny, tmp_path):
    adapter = Adapter(tiny, write_lora(tmp_path / "lora.gguf", tiny.path))
    with Engine(tiny, n_threads=1) as engine, Session(tiny, adapters=[adapter]) as adapted:
        engine.submit(PROMPT, 1).result()
        engine.submit(PROMPT, 1, adapters=[adapter]).result()
        with Session(tiny) as session:
            session.restore(engine.save(PROMPT))
        adapted.advance(PROMPT)
        with pytest.raises(StateError, match="other adapters"):
            engine.restore(adapted.save())


def test_it_never_waits_for_itself_or_for_a_closed_engine(tiny):
    with Engine(tiny, n_threads=1) as engine:
        saving = Sampling(logits_processors=[lambda *_: engine.save(PROMPT)])
        with pytest.raises(BusyError):
            engine.submit(PROMPT, 1, saving).result()
    with pytest.raises(ClosedError):
        engine.save(PROMPT)
