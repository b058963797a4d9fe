import numpy as np
import pytest

from pyllama import Batch, BusyError, ContextFullError, Feed, GrammarError, Sampler, Sampling
from tests.core.support import EOS, N_VOCAB, assert_continues, batch_of, context, feed, noise

PROMPT = noise(10)
SEEDED = Sampling(seed=3, ignore_eos=True)


def one_by_one(model, prompt, count, sampling=SEEDED):
    ctx, sampler, tokens = context(model), Sampler(model, sampling), []
    for _ in range(count):
        feed(ctx, tokens[-1:] or prompt)
        tokens.append(sampler.sample(ctx))
    return tokens


def spelling(text):
    """Forces the text, a byte at a time."""
    whole_bytes = dict.fromkeys(range(256, EOS), -np.inf)
    return Sampling(0, grammar=f'root ::= "{text}"', logit_bias=whole_bytes | {EOS: 9})


def test_step_samples_for_each_add_with_logits(each_kind, unified):
    ctx, batch = context(each_kind, 768, 3, kv_unified=unified, n_batch=8), Batch(30)
    batch.add(noise(10, 1), seq=2, logits="all")
    batch.add(noise(10, 2), seq=1, logits="none")
    batch.add(np.array(PROMPT, np.uint8))
    with pytest.raises(ValueError, match="2 of those, and 1 samplers"):
        ctx.step(batch, Sampler(each_kind))
    with pytest.raises(BusyError):
        ctx.step(batch, *[Sampler(each_kind)] * 2)
    tokens = ctx.step(batch, Sampler(each_kind, Sampling(0, logprobs=0)), Sampler(each_kind))
    assert tokens == [one_by_one(each_kind, text, 1, None)[0] for text in (noise(10, 1), PROMPT)]
    assert_continues(ctx, noise(10, 2), seq=1)


def test_generate_goes_on_up_to_the_limit(plain):
    ctx, sampler, tokens, calls = context(plain), Sampler(plain, SEEDED), [], 0
    while len(tokens) < 60:
        [drawn] = ctx.generate([Feed(tokens[-1:] or PROMPT, 0, sampler, 60 - len(tokens))])
        tokens += drawn.tokens
        calls += 1
        assert ctx.memory.tokens() == PROMPT + tokens[:-1]
    assert tokens == one_by_one(plain, PROMPT, 60)
    assert calls < 60


@pytest.mark.parametrize("draft", [b"", b"ab\ncd\1\1"])
def test_generate_stops_at_a_pause_and_at_the_end(plain, draft):
    ctx, sampler = context(plain), Sampler(plain, spelling("ab\\ncd"))
    tokens, ends = [], []
    while tokens[-1:] != [EOS]:
        guess = list(draft[len(tokens) :])
        tokens += ctx.generate([Feed(tokens[-1:] or PROMPT, 0, sampler, 99, guess, b"\n")])[
            0
        ].tokens
        ends.append(len(tokens))
    assert tokens == [*b"ab\ncd", EOS]
    assert 3 in ends
    assert_continues(ctx, PROMPT + tokens[:-1])


@pytest.mark.parametrize(("right", "limit"), [(0, 9), (2, 9), (5, 9), (5, 3)])
def test_a_draft_changes_nothing_but_the_pace(each_kind, right, limit):
    expected = one_by_one(each_kind, PROMPT, 7, None)
    draft = expected[:right] + [(token + 1) % 256 for token in expected[right:5]]
    ctx, count = context(each_kind), min(right + 1, limit)
    [drawn] = ctx.generate([Feed(PROMPT, 0, Sampler(each_kind), limit, draft)])
    assert drawn == (expected[:count], None)
    if right < 5:
        with pytest.raises(IndexError, match="wrong guess"):
            ctx.logits()
    assert_continues(ctx, PROMPT + expected[: count - 1])


def test_one_sampler_fails_alone(plain):
    stuck = Sampling(grammar='root ::= "a"', ignore_eos=True)
    kinds = [stuck, SEEDED, Sampling(custom=lambda *_: 1 / 0), Sampling(0, logprobs=1)]
    samplers = [Sampler(plain, sampling) for sampling in kinds]
    ctx = context(plain, n_seq_max=5)
    feeds = [Feed(PROMPT, seq, each, 5, [97]) for seq, each in enumerate(samplers)]
    first, second, third, fourth = ctx.generate([Feed([1], seq=4), *feeds])
    assert (first.tokens, type(first.error)) == ([97], GrammarError)
    assert second == (one_by_one(plain, PROMPT, 1), None)
    assert (third.tokens, type(third.error)) == ([], ZeroDivisionError)
    assert "1 / 0" in third.error.__notes__[0]
    assert fourth == (one_by_one(plain, PROMPT, 1, None), None)
    assert_continues(ctx, [*PROMPT, 97])


def test_what_was_drawn_before_the_context_filled_is_delivered(plain):
    ctx, sampler, tokens = context(plain), Sampler(plain, SEEDED), []
    with pytest.raises(ContextFullError):
        while True:
            tokens += ctx.generate([Feed(tokens[-1:] or noise(250), 0, sampler, 99)])[0].tokens
    assert tokens == one_by_one(plain, noise(250), 7)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tokens": []}, ValueError),
        ({"tokens": "text"}, TypeError),
        ({"tokens": b"text"}, TypeError),
        ({"tokens": np.array([1.5], np.float32)}, TypeError),
        ({"tokens": [2**40]}, ValueError),
        ({"seq": 1}, ValueError),
        ({"seq": 2}, ValueError),
        ({"seq": None}, TypeError),
        ({"limit": 0}, ValueError),
        ({"draft": [N_VOCAB]}, ValueError),
        ({"pause_at": "\n"}, TypeError),
        ({"sampler": Sampling()}, TypeError),
    ],
)
def test_a_bad_feed_changes_nothing(plain, fields, error):
    ctx = context(plain, n_seq_max=2)
    bad = Feed(**{"tokens": [1], "sampler": Sampler(plain), "limit": 2} | fields)
    with pytest.raises(error):
        ctx.generate([Feed([1], seq=1), bad])
    assert_continues(ctx, [], seq=1)


def test_a_batch_is_copied_and_can_be_reused(plain):
    tokens = np.array(PROMPT)
    ctx, batch = context(plain), batch_of(tokens)
    tokens[:] = 0
    ctx.decode(batch)
    ctx.decode(batch)
    batch.clear()
    assert (len(batch), batch.capacity, batch.add(5)) == (0, 10, 0)
    assert_continues(ctx, PROMPT * 2)


def test_what_a_feed_cannot_use_is_not_silently_ignored(plain):
    with pytest.warns(UserWarning, match="no sampler"):
        context(plain).generate([Feed([1], limit=5)])
