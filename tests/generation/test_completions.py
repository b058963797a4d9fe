import asyncio
import gc
import threading

import numpy as np
import pytest

from pyllama import BusyError, GrammarError, Sampling, Session
from pyllama.core.sampling.logprobs import log_softmax
from tests.generating import PATIENCE, SamplingPause, alone, fresh_logits, saying

PROMPT = [1, 2, 3]


@pytest.fixture
def session(tiny):
    with Session(tiny, 200, n_threads=1) as session:
        session.advance(PROMPT)
        yield session


async def _iterate(completion):
    return "".join([piece async for piece in completion])


async def _await(completion):
    return (await completion).text


def test_every_way_of_reading_gives_the_reference(f16, reference):
    readers = [
        "".join,
        lambda completion: completion.result().text,
        lambda completion: asyncio.run(_iterate(completion)),
        lambda completion: asyncio.run(_await(completion)),
    ]
    with Session(f16, 256) as session:
        for case, read in zip(reference["continuations"], readers, strict=True):
            session.set_context(case["prompt"])
            completion = session.complete(16)
            assert read(completion) == case["greedy_text"]
            assert completion.result().tokens == case["greedy"]
            assert session.tokens == case["tokens"] + case["greedy"]


def test_pieces_are_whole_characters(session):
    completion = session.complete(sampling=saying("é猫🦙".encode()))
    assert list(completion) == ["é", "猫", "🦙"]
    result = completion.result()
    assert (result.text, result.finish_reason) == ("é猫🦙", "eos")
    assert session.tokens == PROMPT + result.tokens == [*PROMPT, *"é猫🦙".encode()]


def test_a_stop_string_is_in_the_tokens_but_not_in_the_text(session):
    completion = session.complete(sampling=saying(b"a END b"), stop="END")
    assert "".join(completion) == "a "
    assert (completion.result().finish_reason, bytes(completion.result().tokens)) == (
        "stop",
        b"a END",
    )


def test_a_stop_string_holds_when_several_tokens_are_sampled_at_once(session):
    text = "x" * 40 + "END" + "y" * 40
    result = session.complete(sampling=Sampling(grammar=f'root ::= "{text}"'), stop="END").result()
    assert (result.text, bytes(result.tokens)) == ("x" * 40, b"x" * 40 + b"END")


@pytest.mark.parametrize(
    ("max_tokens", "count", "reason"),
    [(0, 0, "length"), (5, 5, "length"), (197, 197, "length"), (None, 197, "context_full")],
)
def test_limits(session, max_tokens, count, reason):
    result = session.complete(max_tokens).result()
    assert (len(result.tokens), result.finish_reason) == (count, reason)
    assert (result.prompt_tokens, result.cached_tokens) == (3, 3)
    assert session.tokens == PROMPT + result.tokens


def test_a_seed_repeats_and_no_seed_varies(tiny, session):
    def sample(seed):
        session.truncate(3)
        return session.complete(20, Sampling(seed=seed, ignore_eos=True)).result().tokens

    assert sample(7) == sample(7) == alone(tiny, PROMPT, 20, Sampling(seed=7, ignore_eos=True))
    assert sample(None) != sample(None)


def test_tokens_and_logprobs_stream(tiny, session):
    completion = session.complete(4, Sampling(temperature=0, logprobs=2))
    streamed = list(completion.stream_tokens())
    assert streamed == completion.result().logprobs
    for index, token in enumerate(streamed):
        expected = log_softmax(fresh_logits(tiny, session.tokens[: 3 + index]))
        assert token.logprob == pytest.approx(expected[token.id], abs=0.02)
        assert [id_ for id_, _ in token.top] == np.argsort(-expected)[:2].tolist()
    assert [token.id for token in session.complete(2).stream_tokens()] == session.tokens[-2:]


def test_a_session_is_busy_until_its_completion_is_read(session):
    completion = session.complete(2, saying(b"ab"))
    assert next(completion) == "a"
    for call in (lambda: session.tokens, lambda: session.advance([1]), session.complete):
        with pytest.raises(BusyError, match="open completion"):
            call()
    assert list(completion) == ["b"]
    assert session.tokens == [*PROMPT, *b"ab"]


@pytest.mark.parametrize("how", ["cancel", "with", "drop"])
def test_ending_a_completion_early_frees_the_session(session, how):
    pause = SamplingPause(at=5)
    gc.disable()
    try:
        completion = session.complete(None, pause.sampling)
        pause.wait()
        if how == "cancel":
            completion.cancel()
        elif how == "with":
            with completion:
                pass
        else:
            del completion
        pause.open()
        assert len(session.tokens) == 3 + 6
    finally:
        gc.enable()
    if how != "drop":
        assert completion.result().finish_reason == "cancelled"
        assert session.tokens == PROMPT + completion.result().tokens


def test_an_iterator_keeps_its_completion_and_that_its_session(tiny):
    session = Session(tiny, n_threads=1)
    session.advance(PROMPT)
    tokens = session.complete(30).stream_tokens()
    del session
    assert [token.id for token in tokens] == alone(tiny, PROMPT, 30)


def test_a_timeout_cancels_nothing(session):
    pause = SamplingPause()
    completion = session.complete(3, pause.sampling)
    with pytest.raises(TimeoutError):
        completion.result(timeout=0.01)
    assert not completion.done
    pause.open()
    assert completion.result().finish_reason == "length"


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyError, KeyError), (StopIteration, RuntimeError), (SystemExit, RuntimeError)],
)
def test_an_error_reaches_the_reader_after_the_text_before_it(session, raised, seen):
    def fail(candidates, so_far):
        if len(so_far) == 2:
            raise raised
        return ord("a")

    completion = session.complete(9, Sampling(custom=fail))
    assert [next(completion), next(completion)] == ["a", "a"]
    with pytest.raises(seen):
        next(completion)
    with pytest.raises(seen):
        completion.result()
    assert session.tokens == [*PROMPT, *b"aa"]


def test_a_bad_grammar_is_refused_up_front(session):
    with pytest.raises(GrammarError):
        session.complete(5, Sampling(grammar="root ::= ("))
    assert session.tokens == PROMPT


@pytest.mark.parametrize("call", ["tokens", "close", "result"])
def test_a_callback_cannot_wait_for_itself(session, call):
    made = threading.Event()

    def re_enter(candidates, so_far):
        assert made.wait(PATIENCE)
        {"tokens": lambda: session.tokens, "close": session.close, "result": completion.result}[
            call
        ]()

    completion = session.complete(3, Sampling(custom=re_enter))
    made.set()
    with pytest.raises(BusyError):
        completion.result()
    assert session.tokens == PROMPT


def test_closing_ends_an_open_completion(session):
    pause = SamplingPause(at=1)
    completion = session.complete(None, pause.sampling)
    pause.wait()
    closer = threading.Thread(target=session.close)
    closer.start()
    while completion._stream.open:
        closer.join(0.001)
    pause.open()
    closer.join()
    assert completion.result().finish_reason == "cancelled"
