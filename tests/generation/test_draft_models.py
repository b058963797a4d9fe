"""Draft models. A tiny model drafts for itself, and is taken to be a tenth of its own size."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from pyllama import Context, Engine, Model, Sampling, Session
from pyllama.core.context.context import draft_counts
from pyllama.core.sampling.drafts import offer
from pyllama.generation.speculation import draft_model, speculator
from pyllama.generation.speculation.draft_context import CHUNK
from pyllama.testing import assert_no_leaks
from pyllama.testing.models.vocabulary import vocabulary_metadata
from tests.generating import PATIENCE, alone, assert_greedy, random_tokens
from tests.models import read_gguf, write_gguf

PROMPT = [1, 2, 3]


class Work:
    """In plain steps. A drafted token costs a fifth of one to check, and a tenth to guess."""

    def __init__(self):
        self.steps, self.read, self.on_read = 0.0, [], lambda abort: None
        self.offered = 0


@pytest.fixture(autouse=True)
def work(monkeypatch):
    work, generate, decode = Work(), Context.generate, Context.decode

    def counted_generate(context, feeds, abort):
        # Without guesses, one token a step, as with a large model.
        feeds = [replace(feed, limit=min(feed.limit, work.offered + 1)) for feed in feeds]
        drafted, accepted = draft_counts(context)
        drawn = generate(context, feeds, abort)
        work.steps += max((len(each.tokens) for each in drawn), default=1)
        work.steps += (draft_counts(context)[0] - drafted) / 5
        work.steps -= draft_counts(context)[1] - accepted
        return drawn

    def counted_offer(sampler, guesses):
        work.offered = len(guesses)
        offer(sampler, guesses)

    def counted_decode(context, batch, abort=None):
        if context.n_ubatch == CHUNK and abort:
            work.read.append(len(batch))
            work.steps += 0.08 + len(batch) / 50
            work.on_read(abort)
        decode(context, batch, abort)

    monkeypatch.setattr(Context, "generate", counted_generate)
    monkeypatch.setattr(Context, "decode", counted_decode)
    monkeypatch.setattr(speculator, "offer", counted_offer)
    monkeypatch.setattr(draft_model, "_guess_cost", lambda model, draft: 0.1)
    return work


def answer(model, draft, count, prompt=PROMPT, sampling=None, n_ctx=512):
    with Session(model, n_ctx, n_threads=1, speculate=draft) as session:
        session.advance(prompt)
        return session.complete(count, sampling).result().tokens


@pytest.mark.parametrize("kind", ["plain", "sliding"])
def test_good_drafts_save_work(tiny_of, work, kind):
    model = tiny_of(kind)
    assert_greedy(model, PROMPT, answer(model, tiny_of(kind), 200))
    assert work.steps < 200 / 1.5


def test_bad_drafts_cost_little(tiny, tiny_with, work):
    assert_greedy(tiny, PROMPT, answer(tiny, tiny_with(seed=1), 300))
    assert work.read
    assert work.steps < 300 / 0.95


def test_sampled_text_is_the_same_for_a_seed(tiny, work):
    sampling = Sampling(seed=3, top_k=2, temperature=0.2, ignore_eos=True)
    assert answer(tiny, tiny, 60, sampling=sampling) == alone(tiny, PROMPT, 60, sampling)
    assert work.read


def test_a_long_text_is_read_in_chunks_and_within_the_trained_length(tiny, tiny_with, work):
    prompt, short = random_tokens(0, 400), tiny_with(metadata={"{arch}.context_length": 200})
    for draft in tiny, short:
        assert_greedy(tiny, prompt, answer(tiny, draft, 100, prompt))
    assert 1 < max(work.read) <= CHUNK


def test_an_engine_shares_one_draft_context_and_counts(tiny, caplog):
    prompts = [[*random_tokens(0, 20), *random_tokens(seed, 5)] for seed in range(12)]
    with Engine(tiny, 256, 3, n_threads=1, speculate=tiny) as engine:
        completions = [engine.submit(prompt, 50) for prompt in prompts]
        for prompt, completion in zip(prompts, completions, strict=True):
            assert_greedy(tiny, prompt, completion.result().tokens)
        stats = engine.stats()
    assert stats.drafted_tokens >= stats.accepted_tokens > 0.8 * stats.drafted_tokens
    assert "the draft model failed" not in caplog.text


def test_a_drafters_tokens_are_counted(tiny):
    guesses = PROMPT + alone(tiny, PROMPT, 9)
    guesses[-3] ^= 1
    with Engine(tiny, 64, n_threads=1, speculate=lambda seen, _: guesses[len(seen) :]) as engine:
        engine.submit(PROMPT, 9).result()
        stats = engine.stats()
    assert (stats.drafted_tokens, stats.accepted_tokens) == (7, 5)


def test_the_next_turn_reads_only_what_is_new(tiny, work):
    with Session(tiny, 512, n_threads=1, speculate=tiny) as session:
        session.advance(PROMPT)
        session.complete(150).result()
        work.read.clear()
        session.complete(30).result()
    assert 0 < max(work.read) < 10


def test_a_failing_draft_model_costs_only_speed(tiny, tiny_with, caplog):
    assert answer(tiny, tiny_with(nan=True), 30) == alone(tiny, PROMPT, 30)
    assert caplog.text.count("the draft model failed") == 1


def test_cancel_aborts_the_draft_model(tiny, work, caplog):
    aborted = []
    with Session(tiny, 512, n_threads=1, speculate=tiny) as session:
        session.advance(PROMPT)
        opened = threading.Event()

        def cancel(abort):
            assert opened.wait(PATIENCE)
            completion.cancel()
            aborted.append(abort.is_set())

        work.on_read = cancel
        completion = session.complete(100)
        opened.set()
        assert completion.result().finish_reason == "cancelled"
    assert aborted == [True]
    assert "the draft model failed" not in caplog.text


def test_the_draft_model_outlives_its_handle_and_is_freed_on_close(tiny, tiny_of, work):
    with assert_no_leaks():
        with tiny_of() as draft:
            session = Session(tiny, 64, n_threads=1, speculate=draft)
            engine = Engine(tiny, 64, n_threads=1, speculate=draft)
        with session, engine:
            session.advance(PROMPT)
            copy = session.deep_copy()
            assert_greedy(tiny, PROMPT, engine.submit(PROMPT, 20).result().tokens)
        work.read.clear()
        with copy:
            assert_greedy(tiny, PROMPT, copy.complete(20).result().tokens)
    assert work.read


@pytest.mark.parametrize("make", [Session, Engine])
def test_a_model_that_cannot_draft_is_refused(tiny, tiny_of, tiny_with, make):
    tokens = list(vocabulary_metadata()["tokenizer.ggml.tokens"])
    tokens[65], tokens[66] = tokens[66], tokens[65]
    for draft, message in [
        (tiny_with(metadata={"tokenizer.ggml.tokens": tokens}), "token 65 is b'B'.*b'A'"),
        (tiny_of(vocab_only=True), "draft model.*vocab_only"),
        (tiny_of("encoder"), "draft model"),
    ]:
        with assert_no_leaks(), pytest.raises(ValueError, match=message):
            make(tiny, speculate=draft)
    with pytest.warns(UserWarning, match="recurrent draft model"):
        make(tiny, speculate=tiny_of("recurrent")).close()


def test_a_vocabulary_of_another_size_is_refused(tiny, f16):
    with pytest.raises(ValueError, match=f"has {tiny.n_vocab} tokens, and the model's 49152"):
        Session(f16, speculate=tiny)


def test_either_vocabulary_may_be_padded(tiny, tiny_paths, tmp_path, work, caplog):
    architecture, fields, weights = read_gguf(tiny_paths["plain"])
    fields["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in range(100)]
    fields["tokenizer.ggml.token_type"] += [5] * 100
    fields.pop("llama.vocab_size", None)
    for name in {"token_embd.weight", "output.weight"} & weights.keys():
        weights[name] = np.vstack([weights[name], 1.1 * weights[name][:100]])
    padded = Model(write_gguf(tmp_path / "padded.gguf", architecture, fields, weights))
    for model, draft in (tiny, padded), (padded, tiny):
        work.read.clear()
        prompt = [*PROMPT, model.n_vocab - 1]
        assert_greedy(model, prompt, answer(model, draft, 100, prompt))
        assert work.read
    assert "the draft model failed" not in caplog.text
