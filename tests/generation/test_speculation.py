import random

import pytest

from pyllama import Context, Engine, Model, Sampling, Session
from pyllama.generation.speculation.drafters import FunctionProposer, NgramDrafter
from tests.generating import alone, assert_greedy, warns_if_recurrent

PROMPT = [1, 2, 3]


@pytest.fixture(params=["session", "engine"])
def complete(request):
    def complete(model, speculate, *args, **kwargs):
        if request.param == "engine":
            with Engine(model, 256, n_threads=1, speculate=speculate) as engine:
                return engine.submit(PROMPT, *args, **kwargs).result()
        with Session(model, 256, n_threads=1, speculate=speculate) as session:
            session.advance(PROMPT)
            result = session.complete(*args, **kwargs).result()
            assert session.tokens == PROMPT + result.tokens
            return result

    return complete


@pytest.fixture
def drafts(monkeypatch):
    """The length of every draft that reaches the context."""
    lengths, generate = [], Context.generate

    def spy(context, feeds, abort):
        lengths.extend(len(feed.draft) for feed in feeds if feed.draft)
        return generate(context, feeds, abort)

    monkeypatch.setattr(Context, "generate", spy)
    return lengths


def knowing(answer, wrong_at=()):
    whole = PROMPT + [token ^ (index in wrong_at) for index, token in enumerate(answer)]
    return lambda tokens, count: whole[len(tokens) : len(tokens) + count]


def test_lookup_continues_the_latest_match():
    assert NgramDrafter()([5, 6, 7, 8, 1, 5, 6, 9, 2, 5, 6], 3) == [9, 2, 5]
    assert NgramDrafter()([1, 2, 3], 3) == ()


def test_lookup_keeps_up_with_a_growing_text():
    rng, lookup, tokens = random.Random(0), NgramDrafter(), []
    while len(tokens) < 300:
        tokens += rng.choices(range(3), k=rng.randint(0, 3))
        matches = (
            tokens[end : end + 5]
            for length in (8, 4, 2)
            for end in range(len(tokens) - 1, length - 1, -1)
            if tokens[end - length : end] == tokens[-length:]
        )
        assert lookup(tokens, 5) == next(matches, ())


def test_speculation_that_cannot_work_warns_at_the_caller(tiny, tiny_paths, complete):
    with Model(tiny_paths["recurrent"]) as recurrent:
        for model, sampling in (recurrent, None), (tiny, Sampling(custom=lambda *_: None)):
            with pytest.warns(UserWarning, match="speculate has no effect") as caught:
                complete(model, True, 3, sampling)
            assert [warning.filename for warning in caught] == [__file__]


def test_drafts_back_off_after_a_miss_and_grow_with_hits():
    proposer = FunctionProposer(lambda tokens, count: [7] * count, 10)
    assert proposer.propose([1], 15) == [7] * 3
    proposer.observe([7, 7, 7, 7])
    assert proposer.propose([1], 15) == [7] * 7
    proposer.observe([7, 8])
    assert proposer.propose([1], 15) == []


def test_greedy_text_stays_the_same(any_tiny, complete):
    drafter = knowing(alone(any_tiny, PROMPT, 60), wrong_at=(9, 30, 31))
    for speculate in (True, drafter):
        with warns_if_recurrent(any_tiny):
            tokens = complete(any_tiny, speculate, 60).tokens
        assert len(tokens) == 60
        assert_greedy(any_tiny, PROMPT, tokens)


def test_sampled_text_is_the_same_for_a_seed(tiny, complete, drafts):
    sampling = Sampling(seed=3, top_k=3, ignore_eos=True, repeat_penalty=1.2)
    answer = alone(tiny, PROMPT, 40, sampling)
    assert complete(tiny, knowing(answer, wrong_at=(20,)), 40, sampling).tokens == answer
    assert drafts


def test_a_draft_runs_past_no_stop_grammar_or_limit(tiny, complete, drafts):
    text = b"QQQQQQQQQQQ-ENDQQQQQQQQ"
    sampling = Sampling(temperature=0, grammar=f'root ::= "{text.decode()}"')
    too_long = knowing(list(text + b"QQQQ"))
    assert complete(tiny, too_long, None, sampling).tokens == list(text)
    assert complete(tiny, too_long, 9, sampling).tokens == list(text[:9])
    assert complete(tiny, too_long, None, sampling, stop="END").tokens == list(text[:15])
    assert drafts


@pytest.mark.parametrize(
    ("drafter", "error"),
    [(lambda *_: [10**6], ValueError), (lambda *_: "abc", TypeError), (lambda: [], TypeError)],
)
def test_a_faulty_drafter_is_reported(tiny, complete, drafter, error):
    with pytest.raises(error):
        complete(tiny, drafter, 20)


def test_drafts_leave_logprobs_the_same(tiny, complete, drafts):
    sampling = Sampling(temperature=0, logprobs=2)
    plain = complete(tiny, False, 30, sampling)
    drafted = complete(tiny, knowing(plain.tokens, wrong_at=(12,)), 30, sampling)
    assert [each.id for each in drafted.logprobs] == plain.tokens
    expected = [each.logprob for each in plain.logprobs]
    assert [each.logprob for each in drafted.logprobs] == pytest.approx(expected, abs=0.02)
    assert drafts
