import pytest

from pyllama import Adapter, BusyError, ClosedError, Engine, Sampling, Session, State, StateError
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
