"""Drafts from the lookup and from a function, on every kind of cache."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllama import Context, Engine, Feed, Sampler, Sampling, Session, State
from pyllama.core.context import capacity
from pyllama.core.context.abort import Abort
from pyllama.core.context.context import draft_counts
from pyllama.core.sampling.drafts import MAX_DRAFT, Drafts, Guess, enable_drafts, gains, offer
from pyllama.errors import AbortedError
from pyllama.testing import pause_in_decode
from tests.core.support import assert_continues, context, feed
from tests.generating import alone, assert_greedy, random_tokens, small_window_cache

ENDLESS = Sampling(temperature=0, ignore_eos=True)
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


def knowing(answer, wrong_at=(), prompt=PROMPT):
    whole = prompt + [token ^ (index in wrong_at) for index, token in enumerate(answer)]
    return lambda tokens, count: whole[len(tokens) : len(tokens) + count]


def writing(text):
    """Sampling that must write this text, and has a choice at each byte, so that none is forced."""
    choices = " ".join(f'("{letter}" | "~")' for letter in text)
    return Sampling(temperature=0, grammar=f"root ::= {choices}", logit_bias={ord("~"): -100})


def letters(seed, count):
    return "".join(chr(ord("A") + token % 26) for token in random_tokens(seed, count))


def drafting(model, drafts, sampling=ENDLESS):
    sampler = Sampler(model, sampling)
    enable_drafts(sampler, drafts)
    return sampler


TEXT = letters(0, 150)
EDITED = TEXT[:60] + "xy" + TEXT[63:110] + "z" + TEXT[110:]


def test_the_lookup_drafts_most_of_an_edited_text(any_tiny, drafts):
    prompt = list(f"{TEXT} once more: ".encode())
    with Session(any_tiny, 512, n_threads=1, **small_window_cache(any_tiny)) as session:
        session.advance(prompt)
        assert session.complete(None, writing(EDITED)).result().text == EDITED
        assert drafts.drafted > drafts.accepted > len(EDITED) / 2
        assert drafts.uncached == 0
        tokens = session.tokens
        assert_greedy(any_tiny, tokens, session.complete(10, ENDLESS).result().tokens)


def test_the_lookup_sends_nothing_where_nothing_repeats(tiny, drafts):
    with Session(tiny, 512, n_threads=1) as session:
        session.advance(list(TEXT.encode()))
        session.complete(None, writing(letters(1, 200))).result()
    assert drafts.drafted == 0


def test_the_lookup_can_be_turned_off(tiny, complete, drafts):
    complete(tiny, False, None, writing("A" * 100))
    assert drafts.drafted == 0
    complete(tiny, True, None, writing("A" * 100))
    assert drafts.accepted > 80  # a loop is followed past the end of the text


def test_the_lookup_follows_the_longest_repeat_and_not_the_latest(tiny, drafts):
    with Session(tiny, 512, n_threads=1) as session:
        session.advance(list(f"{TEXT} {TEXT[20:40]}{letters(1, 50)} {TEXT[:39]}".encode()))
        session.complete(60, writing(TEXT[39:])).result()
    assert drafts.drafted == drafts.accepted > 50


@pytest.mark.parametrize("kind", [Session, Engine])
def test_a_lone_requests_batches_do_not_depend_on_where_its_steps_end(any_tiny, kind, monkeypatch):
    """Other batches would give other sums, and so other log-probabilities, in the last bits."""
    prompt, generate, steps = list(TEXT.encode()), Context.generate, []
    sampling = Sampling(**vars(writing(EDITED + letters(1, 50))) | {"logprobs": 1})

    def answer(delay):
        def delayed(context, feeds, abort):
            time.sleep(delay)  # a step takes more rounds, the longer Python took before it
            drawn = generate(context, feeds, abort)
            steps.append(draft_counts(context))
            return drawn

        monkeypatch.setattr(Context, "generate", delayed)
        with kind(any_tiny, 512, n_threads=1) as source:
            if kind is Engine:
                return source.submit(prompt, None, sampling).result().logprobs, steps[-1]
            source.advance(prompt)
            return source.complete(None, sampling).result().logprobs, steps[-1]

    assert answer(0) == answer(0.01)


def test_only_a_drafter_that_cannot_work_warns_and_at_the_caller(any_tiny, complete):
    custom = Sampling(custom=lambda *_: None)
    complete(any_tiny, True, 3, custom)
    with pytest.warns(UserWarning, match="speculate has no effect") as caught:
        complete(any_tiny, lambda *_: [], 3, custom)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_drafter_that_is_always_wrong_is_soon_not_sent(tiny, complete, drafts):
    complete(tiny, knowing(alone(tiny, PROMPT, 200), wrong_at=range(1, 200)), 200)
    assert drafts.accepted == 0 < drafts.drafted < 40


@pytest.mark.parametrize("wrong_at", [(), (1,), (9, 30, 31), range(20, 60)])
def test_greedy_text_stays_the_same(any_tiny, complete, drafts, wrong_at):
    drafter = knowing(alone(any_tiny, PROMPT, 90), wrong_at)
    for speculate in (True, drafter):
        tokens = complete(any_tiny, speculate, 90).tokens
        assert len(tokens) == 90
        assert_greedy(any_tiny, PROMPT, tokens)
    assert drafts.accepted and not drafts.uncached


def test_streams_with_right_wrong_and_no_drafts_share_a_batch(any_tiny, drafts):
    prompts = [random_tokens(seed, 40) for seed in range(4)]
    drafters = {
        tuple(prompt): knowing(alone(any_tiny, prompt, 150, ENDLESS), wrong_at, prompt)
        for prompt, wrong_at in zip(prompts, [(), (50, 99), (70,), range(150)], strict=True)
    }

    def drafter(tokens, count):
        return drafters[tuple(tokens[:40])](tokens, count)

    with Engine(any_tiny, 1024, 4, n_threads=1, speculate=drafter) as engine:
        completions = [engine.submit(prompt, 150, ENDLESS) for prompt in prompts]
        for prompt, completion in zip(prompts, completions, strict=True):
            assert_greedy(any_tiny, prompt, completion.result().tokens)
        stats = engine.stats()
    assert stats.drafted_tokens == drafts.drafted > stats.accepted_tokens == drafts.accepted > 100
    assert drafts.uncached == 0


def test_a_custom_sampler_reads_its_own_logits_beside_a_stream_that_drafts(any_tiny):
    ctx, sampler = context(any_tiny, n_seq_max=2), drafting(any_tiny, Drafts.OFFERED)
    for seq in 0, 1:
        feed(ctx, PROMPT[:-1], seq=seq)
    offer(sampler, [Guess(7, 1)] * 20)
    custom = Sampler(any_tiny, Sampling(temperature=0, custom=lambda *_: None))
    both = ctx.generate([Feed(PROMPT[-1:], 0, sampler, 30), Feed(PROMPT[-1:], 1, custom)])
    assert both[0].tokens == both[1].tokens == alone(any_tiny, PROMPT, 1)


def wrong_after(model, prompt, right):
    """A context that lacks the prompt's last token, and a feed whose draft is partly right."""
    ctx, sampler = (
        context(model, 1024, **small_window_cache(model)),
        drafting(model, Drafts.OFFERED),
    )
    feed(ctx, prompt[:-1])
    answer = alone(model, prompt, 40, ENDLESS)
    offer(sampler, [Guess(token ^ (at == right), 1) for at, token in enumerate(answer)])
    return ctx, Feed(prompt[-1:], 0, sampler, 40), answer[: right + 1]


@pytest.mark.parametrize("right", [0, 1, 25])
def test_a_wrong_draft_replays_only_what_was_right_and_leaves_a_state_to_save(any_tiny, right):
    prompt = random_tokens(0, 600)
    ctx, draft, answer = wrong_after(any_tiny, prompt, right)  # it keeps no checkpoints

    def decoded():
        counters = ctx.performance()
        return counters.prompt_tokens + counters.generated_tokens

    ctx.logits()  # llama.cpp counts a decode when its results are read
    before = decoded()
    assert ctx.generate([draft])[0].tokens == answer
    assert draft_counts(ctx) == (39, right)
    assert ctx.memory.cached() == len(prompt) + right
    state = State.from_bytes(ctx.memory.save().to_bytes())
    assert decoded() - before <= 40 + right + 1
    assert_continues(ctx, prompt + answer[:-1])
    ctx.memory.restore(state)
    assert ctx.memory.cached() == len(prompt) + right
    assert_continues(ctx, prompt + answer[:-1])


def test_an_abort_inside_a_draft_keeps_the_cache(any_tiny):
    prompt, abort = random_tokens(0, 600), Abort()
    ctx, draft, answer = wrong_after(any_tiny, prompt, 25)
    parcels = ctx.send(), draft.sampler.send()

    def generate():
        ctx, _ = (parcel.receive() for parcel in parcels)
        try:
            assert ctx.generate([draft], abort)[0].tokens == answer
            tokens = prompt + answer[:-1]
        except AbortedError:
            tokens = prompt[:-1]
        assert ctx.memory.cached() >= len(prompt) - 1
        assert_continues(ctx, tokens)

    with ThreadPoolExecutor(1) as pool:
        with pause_in_decode() as pause:
            done = pool.submit(generate)
            pause.wait()
            abort.set()
        done.result()


@pytest.mark.parametrize("which", ["sliding", "recurrent", "hybrid"])
def test_drafts_go_on_while_the_cache_grows(tiny_with, drafts, monkeypatch, which):
    monkeypatch.setattr(capacity, "FIRST_BYTES", 0)
    model = tiny_with(which, metadata={"{arch}.context_length": 4096})
    prompt = random_tokens(0, capacity.FIRST_CELLS - 40)
    drafter = knowing(alone(model, prompt, 120, ENDLESS), (20, 38, 45, 90), prompt)
    with Session(model, n_threads=1, speculate=drafter) as session:
        session.advance(prompt)
        assert_greedy(model, prompt, session.complete(120, ENDLESS).result().tokens)
    with Engine(model, n_threads=1, speculate=drafter) as engine:
        assert_greedy(model, prompt, engine.submit(prompt, 120, ENDLESS).result().tokens)
    assert drafts.accepted > 60 and not drafts.uncached


def test_a_draft_must_be_surer_where_it_costs_more(tiny_of):
    def best_gain(chance, kind="plain", streams=1, length=100):
        with Sampler(tiny_of(kind)) as sampler:
            return max(gains(sampler, [Guess(0, chance)] * MAX_DRAFT, streams, length))

    assert best_gain(0.99) > best_gain(0.95) > best_gain(0.5) == 0
    for dearer in {"kind": "hybrid"}, {"streams": 8}, {"length": 50_000}:
        assert best_gain(0.95, **dearer) < best_gain(0.95)


def test_sampled_text_is_the_same_for_a_seed(tiny, complete, drafts):
    sampling = Sampling(seed=3, top_k=3, ignore_eos=True, repeat_penalty=1.2)
    answer = alone(tiny, PROMPT, 40, sampling)
    assert complete(tiny, knowing(answer, wrong_at=(20,)), 40, sampling).tokens == answer
    assert drafts.accepted


def test_a_draft_runs_past_no_stop_grammar_or_limit(tiny, complete, drafts):
    text = b"QQQQQQQQQQQ-ENDQQQQQQQQ"
    sampling = Sampling(temperature=0, grammar=f'root ::= "{text.decode()}"')
    too_long = knowing(list(text + b"QQQQ"))
    assert complete(tiny, too_long, None, sampling).tokens == list(text)
    assert complete(tiny, too_long, 9, sampling).tokens == list(text[:9])
    assert complete(tiny, too_long, None, sampling, stop="END").tokens == list(text[:15])
    assert drafts.accepted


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
    assert drafts.accepted
