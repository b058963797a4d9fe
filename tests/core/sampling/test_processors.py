import time

import numpy as np
import pytest

from pyllama import BusyError, Engine, Feed, Sampler, Sampling, Session
from pyllama.core.sampling.drafts import Drafts, Guess, enable_drafts, offer
from tests.core.support import N_VOCAB, assert_continues, batch_of, context, feed, noise

PROMPT = noise(100)  # longer than the penalties look back


def processing(*processors, **settings):
    return Sampling(0, logits_processors=list(processors), **settings)


def only(token):
    return lambda input_ids, scores: np.where(np.arange(len(scores)) == token, 0, -np.inf)


def unchanged(input_ids, scores):
    return scores


def drawn_with(model, sampling):
    return context(model).step(batch_of(PROMPT), Sampler(model, sampling))[0]


@pytest.mark.parametrize("driver", [Session, Engine])
def test_a_processor_gets_the_whole_text_and_the_models_logits_once_a_token(plain, driver):
    calls = []

    def record(input_ids, scores):
        calls.append((input_ids, scores.copy()))
        return scores

    sampling = processing(record, ignore_eos=True)
    with driver(plain, n_ctx=256) as runs:
        if driver is Session:
            runs.set_context(PROMPT)
        start = runs.complete if driver is Session else lambda **kw: runs.submit(PROMPT, **kw)
        tokens = list(start(max_tokens=12, sampling=sampling).result().tokens)
    assert [ids.tolist() for ids, _ in calls] == [PROMPT + tokens[:n] for n in range(12)]
    ids, scores = calls[-1]
    assert (ids.dtype, scores.dtype) == (np.intc, np.float32)
    assert np.allclose(scores, feed(context(plain), ids), atol=0.02)


def test_processors_run_in_order_and_then_the_grammar_and_custom(plain):
    seen = []

    def prefer_c_then_b(input_ids, scores):
        seen.append(np.isfinite(scores).all())
        scores[:] = 0
        scores[[97, 98, 99]] = 1, 2, 3
        return scores

    sampling = processing(
        prefer_c_then_b,
        lambda input_ids, scores: (scores * 2).tolist(),
        grammar="root ::= [ab]",
        custom=lambda candidates, so_far: seen.append(candidates["logit"][97:100].tolist()),
    )
    assert drawn_with(plain, sampling) == 98
    assert seen == [True, [2, 4, -np.inf]]


def test_infinity_forces_a_token(plain):
    def force(input_ids, scores):
        scores[5] = np.inf
        return scores

    assert drawn_with(plain, Sampling(logits_processors=[force])) == 5


def test_no_array_of_the_callers_is_changed_and_logprobs_stay_the_models(plain):
    def spoil(input_ids, scores):
        input_ids[:], scores[:7] = -1, -np.inf
        return scores

    mine, kept = np.zeros(N_VOCAB, np.float32), np.zeros(N_VOCAB, np.float32)
    sampler = Sampler(plain, processing(spoil, lambda *_: kept, spoil, logprobs=0), PROMPT)
    assert sampler.sample_logits(mine) == 7
    assert not mine.any() and not kept.any()
    assert sampler.logprobs.logprob == pytest.approx(-np.log(N_VOCAB))


def test_input_ids_follow_accept_clone_and_reset(plain):
    seen = []
    sampling = processing(lambda ids, scores: seen.append(ids.tolist()) or scores, only(9))
    sampler, flat = Sampler(plain, sampling, [1, 2]), np.zeros(N_VOCAB)
    sampler.accept(3)
    clone = sampler.clone()
    sampler.reset()
    for each in clone, clone, sampler:
        each.sample_logits(flat)
    assert seen == [[1, 2, 3], [1, 2, 3, 9], [1, 2]]


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, scores: None, "<lambda> returned None"),
        (lambda ids, scores: scores[None], r"returned the shape \(1, 288\)"),
        (lambda ids, scores: scores * np.nan, "<lambda> left NaN"),
    ],
)
def test_a_bad_result_is_named(plain, processor, message):
    with pytest.raises(ValueError, match=message):
        drawn_with(plain, processing(processor))


@pytest.mark.parametrize("given", [unchanged, [1], None])
def test_it_takes_a_list_of_functions(given):
    with pytest.raises(TypeError, match="logits_processors must be a list"):
        Sampling(logits_processors=given)


def test_the_context_is_busy_inside_a_processor(plain):
    ctx = context(plain)
    sampler = Sampler(plain, processing(lambda ids, scores: ctx.memory.clear()))
    with pytest.raises(BusyError):
        ctx.step(batch_of(PROMPT), sampler)
    assert_continues(ctx, PROMPT)


def side_by_side(model, processor, limit):
    ctx, endless = context(model, n_seq_max=2), {"ignore_eos": True}
    samplers = (
        Sampler(model, Sampling(0, **endless)),
        Sampler(model, processing(processor, **endless)),
    )
    return ctx, [Feed([1], seq, each, limit) for seq, each in enumerate(samplers)]


def test_the_others_go_on_without_a_slow_processor(any_tiny):
    def slow(input_ids, scores):
        time.sleep(0.15)  # longer than a whole step may take
        return scores

    ctx, feeds = side_by_side(any_tiny, slow, 3)
    native, processed = ctx.generate(feeds)
    assert (len(native.tokens), processed.tokens) == (3, native.tokens[:1])
    assert_continues(ctx, [1, *native.tokens[:2]], seq=0)
    assert_continues(ctx, [1], seq=1)


def test_the_others_keep_their_drafts(plain):
    ctx, feeds = side_by_side(plain, unchanged, 4)
    [alone] = context(plain).generate([Feed([1], 0, feeds[0].sampler.clone(), 4)])
    enable_drafts(feeds[0].sampler, Drafts.OFFERED)
    offer(feeds[0].sampler, [Guess(token, 1) for token in alone.tokens[:3]])
    native, processed = ctx.generate(feeds)
    assert (native.tokens, processed.tokens) == (alone.tokens, alone.tokens[:1])
    assert ctx.logits(3).argmax() == alone.tokens[3]  # all four were in one batch


def test_ctrl_c_in_a_processor_stops_the_whole_step(plain):
    def interrupt(input_ids, scores):
        raise KeyboardInterrupt

    ctx, feeds = side_by_side(plain, interrupt, 8)
    with pytest.raises(KeyboardInterrupt):
        ctx.generate(feeds)
    assert_continues(ctx, [1], seq=0)
