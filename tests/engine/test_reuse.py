import pytest

from pyllama import Engine, Sampling
from pyllama.engine import preemption
from tests.engine.test_serving import hold
from tests.generating import alone, assert_greedy, random_tokens


def test_eight_requests_that_arrive_together_decode_their_system_prompt_once(tiny):
    system = random_tokens(0, 400)
    with Engine(tiny, 1024, n_threads=1) as engine:
        pause = hold(engine)
        completions = [engine.submit([*system, user, user], 4) for user in range(8)]
        pause.open()
        results = [each.result() for each in completions]
    assert [result.cached_tokens for result in results] == [0] + [400] * 7
    for user, result in enumerate(results):
        assert_greedy(tiny, [*system, user, user], result.tokens)


def test_interleaved_conversations_stay_resident(any_tiny):
    histories = [random_tokens(user, 30) for user in range(4)]
    with Engine(any_tiny, 512, max_sequences=4, n_threads=1) as engine:
        for turn in range(3):
            for history in histories:
                result = engine.submit(history, 5).result()
                assert_greedy(any_tiny, history, result.tokens)
                assert result.cached_tokens == (len(history) - 3 if turn else 0)
                history += [*result.tokens, 1, 2]


@pytest.mark.parametrize("max_parked_bytes", [2**30, 0], ids=["saved", "replayed"])
def test_requests_that_together_exceed_n_ctx_all_finish(any_tiny, max_parked_bytes):
    prompts = [random_tokens(user, 10) for user in range(6)]
    with Engine(any_tiny, 256, 4, n_threads=1, max_parked_bytes=max_parked_bytes) as engine:
        pause = hold(engine)
        completions = [engine.submit(prompt, 130) for prompt in prompts]
        pause.open()
        for prompt, completion in zip(prompts, completions, strict=True):
            assert len(completion.result().tokens) == 130
            assert_greedy(any_tiny, prompt, completion.result().tokens)
        assert engine.stats().times_parked > 0
        assert engine.stats().parked_bytes <= max_parked_bytes
        assert not engine._runner._cache.parking._pins.by_holder


def test_a_preempted_request_goes_on_with_its_sampler_and_grammar(any_tiny, monkeypatch):
    monkeypatch.setattr(preemption, "LONGEST_SLICE", 0)  # so that they swap at every step
    grammar = 'root ::= ([A-C] [0-2] "-"){12}'
    settings = [Sampling(seed=seed, grammar=grammar, repeat_penalty=1.3) for seed in range(4)]
    with Engine(any_tiny, 256, max_sequences=1, n_threads=1) as engine:
        pause = hold(engine)
        completions = [engine.submit([user], None, each) for user, each in enumerate(settings)]
        pause.open()
        for user, completion in enumerate(completions):
            assert completion.result().tokens == alone(any_tiny, [user], 99, settings[user])
        assert engine.stats().times_parked >= 4
