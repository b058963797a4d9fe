"""One `Llama` under threads, the calls that keep state, and what is left when it goes."""

import gc
import itertools
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyllama import Batch, ClosedError, Context, Model, StateError, WrongThreadError
from pyllama.llama_cpp import Llama, LlamaGrammar
from pyllama.llama_cpp.runtime import runtime_of
from pyllama.ownership import live_resources
from tests.llama_cpp.programs import text
from tests.waiting import eventually

LETTERS = LlamaGrammar.from_string("root ::= [a-z]{400}")


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def true_logits(path, tokens):
    with Context(Model(path), n_threads=1) as context:
        batch = Batch(len(tokens))
        batch.add(tokens, logits="all")
        context.decode(batch)
        return np.array([context.logits(index) for index in range(len(tokens))])


def test_threads_share_batches_and_each_gets_its_own_answer(llm):
    engine, most_running = runtime_of(llm).engine(), []

    def complete(number):
        def hold_until_all_are_queued(input_ids, scores):
            eventually(lambda: most_running or engine.stats().queued + engine.stats().running == 8)
            most_running.append(engine.stats().running)
            return scores

        own = LlamaGrammar.from_string(f'root ::= "{number}"{{12}}')
        return text(llm("a", grammar=own, logits_processor=[hold_until_all_are_queued]))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(complete, range(8))) == [str(number) * 12 for number in range(8)]
    assert max(most_running) == 8


@pytest.mark.parametrize("logits_all", [False, True])
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_threads_that_evaluate_in_turns_keep_their_own_tokens(tiny_paths, kind, logits_all):
    llm, in_step = Llama(tiny_paths[kind], logits_all=logits_all, n_threads=1), threading.Barrier(3)

    def evaluate(tokens):
        llm.reset()
        rows = []
        for token in tokens:
            in_step.wait(60)
            llm.eval([token])
            in_step.wait(60)
            rows.append(llm.eval_logits[-1])
        return rows, llm.scores.copy()

    texts = [list(b"abcd"), list(b"abxy"), list(b"zzzz")]
    with ThreadPoolExecutor(3) as pool:
        for tokens, seen in zip(texts, pool.map(evaluate, texts), strict=True):
            np.testing.assert_allclose(seen, [true_logits(llm.model_path, tokens)] * 2, atol=0.02)


def test_another_threads_tokens_can_be_read_but_not_continued_by_accident(llm):
    llm.eval([97, 98])
    with pytest.raises(WrongThreadError, match=r"call reset\(\)"):
        on_new_thread(llm.eval, [99])

    def go_on():
        llm.load_state(pickle.loads(pickle.dumps(llm.save_state())))
        llm.eval([99])
        return list(llm.eval_tokens)

    assert (on_new_thread(go_on), list(llm.eval_tokens)) == ([97, 98, 99], [97, 98])


@pytest.mark.parametrize("logits_all", [False, True])
def test_a_pickled_state_spares_another_llama_the_prompt(tiny_paths, logits_all):
    first, second = (Llama(tiny_paths["plain"], logits_all=logits_all) for _ in range(2))
    first.eval([97] * 100)
    second.load_state(pickle.loads(pickle.dumps(first.save_state())))
    stats = runtime_of(second).engine().stats()
    assert (second.n_tokens, stats.cached_tokens) == (100, 99)
    np.testing.assert_allclose(second.eval_logits[-1], first.eval_logits[-1], atol=0.02)
    with pytest.raises(StateError, match="another model"):
        Llama(tiny_paths["sliding"]).load_state(first.save_state())


def test_generate_goes_on_past_an_end(llm):
    tokens = llm.generate([97], grammar=LlamaGrammar.from_string('root ::= "xq"'))
    assert bytes(itertools.islice(tokens, 2)) == b"xq"
    assert next(tokens) in runtime_of(llm).model.special_tokens.endings
    next(tokens)
    assert llm.n_tokens == 4
    with pytest.raises(ValueError, match=r"\(257\) exceed context window"):
        list(llm.generate([97] * 250))


def test_taking_tokens_back_and_filling_the_context(llm):
    llm.eval([97] * 256)
    llm.sample()
    with pytest.raises(ValueError, match="exceed context window"):
        llm.eval([97])
    llm.n_tokens = 2
    llm.eval(np.array([98]))
    expected = true_logits(llm.model_path, [97, 97, 98])
    np.testing.assert_allclose(llm.scores, expected, atol=0.02)
    assert [llm.sample(temp=0, idx=0), llm.sample(temp=0)] == expected.argmax(1)[::2].tolist()


def test_a_generator_moves_between_threads_and_takes_tokens(llm):
    generator = llm.generate([97], temp=0)
    first = next(generator)
    llm("something else")
    second = on_new_thread(generator.send, [98, 99])
    expected = true_logits(llm.model_path, [97, first, 98, 99]).argmax(1)
    assert [first, second] == expected[[0, -1]].tolist()
    stopped = llm.generate([97], stopping_criteria=lambda input_ids, _: len(input_ids) > 3)
    assert len(list(itertools.islice(stopped, 9))) == 3


class Gate:
    """A logits processor that holds the engine's thread from the second token on."""

    def __init__(self):
        self.calls, self.opened = 0, threading.Event()

    def __call__(self, input_ids, scores):
        self.calls += 1
        assert self.calls == 1 or self.opened.wait(60)
        return scores


@pytest.mark.parametrize("chunks_read", [0, 1])
def test_an_abandoned_stream_stops(llm, chunks_read):
    gate, engine = Gate(), runtime_of(llm).engine()
    options = {"stream": True, "grammar": LETTERS, "logits_processor": [gate]}
    stream = llm.create_chat_completion([{"role": "user", "content": "a"}], **options)
    list(itertools.islice(stream, chunks_read))
    del stream
    gate.opened.set()
    eventually(lambda: engine.stats().running + engine.stats().queued + engine.stats().parked == 0)
    assert gate.calls < 30


def test_a_stream_that_is_kept_but_not_read_pauses(llm):
    engine = runtime_of(llm).engine()
    before = engine.stats().generated_tokens
    stream = llm("a", None, None, stream=True, grammar=LETTERS)
    generator = llm.generate([97], grammar=LETTERS)
    first, _ = text(next(stream)), next(generator)
    eventually(lambda: engine.stats().parked == 2)
    assert engine.stats().generated_tokens - before <= 66
    assert len(first + "".join(map(text, stream))) > 200


def test_criteria_run_in_step_with_the_reader(llm):
    chunks = []
    for chunk in llm(
        "a", None, 99, stream=True, grammar=LETTERS, stopping_criteria=lambda *_: len(chunks) == 3
    ):
        eventually(lambda: not runtime_of(llm).engine().stats().running)
        chunks.append(text(chunk))
    assert list(map(bool, chunks)) == [True, True, True, False]


def test_closing_fails_the_streams_and_does_not_cut_them_short(tiny_paths):
    llm, gate = Llama(tiny_paths["plain"], n_threads=1), Gate()
    engine = runtime_of(llm).engine()
    stream = llm("a", None, None, stream=True, grammar=LETTERS, logits_processor=[gate])
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(llm.close)
        eventually(lambda: engine.closed)
        gate.opened.set()
        closed.result()
    with pytest.raises(ClosedError, match="this Llama"):
        list(stream)
    for call in (lambda: llm("a"), lambda: llm.eval([1]), lambda: llm.tokenize(b"a")):
        with pytest.raises(ClosedError):
            call()
    llm.close()


def test_dropping_it_frees_all_without_the_collector(tiny_paths):
    gc.collect()
    resources, threads = live_resources(), set(threading.enumerate())
    gc.disable()
    try:
        llm = Llama(tiny_paths["plain"], embedding=True, n_threads=1)
        llm("a", stopping_criteria=lambda input_ids, _: len(input_ids) > 3)
        llm.embed("a"), llm.scores, llm.model, next(llm.generate([97]))
        del llm
        Llama(tiny_paths["plain"], vocab_only=True).close()  # which waits for that to be freed
        assert live_resources() <= resources  # less, if earlier tests were still closing theirs
        eventually(lambda: set(threading.enumerate()) <= threads)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_its_parents_llama(llm):
    fork, expected = multiprocessing.get_context("fork"), text(llm("a", seed=1))
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(target=lambda: sender.send(text(llm("a", seed=1))))
    child.start()
    child.join(60)
    assert (child.exitcode, receiver.recv() if receiver.poll() else None) == (0, expected)
