"""Ways to steer and to hold up a generation, for the tests of Session and Engine."""

import threading

import numpy as np

from pyllama import Batch, Context, Sampler, Sampling
from pyllama.core.context.context import draft_counts

PATIENCE = 60  # seconds; only a failing test waits this long
EOS = 282  # of the tiny models, whose token N below 256 is the byte N
TOLERANCE = 0.02


def saying(data):
    """Sampling that gives these bytes or tokens, and then ends."""
    tokens = [*data, EOS]
    return Sampling(custom=lambda candidates, so_far: tokens[len(so_far)])


class SamplingPause:
    """Greedy sampling that stops before its token number `at`, until it is opened."""

    def __init__(self, at=0):
        self._at, self._reached, self._opened = at, threading.Event(), threading.Event()
        self.sampling = Sampling(temperature=0, custom=self._pass)

    def _pass(self, candidates, so_far):
        if len(so_far) == self._at:
            self._reached.set()
            assert self._opened.wait(PATIENCE)

    def wait(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()


class Drafts:
    """Follows every step: the tokens that were drafted and accepted, and the most left uncached."""

    def __init__(self, monkeypatch):
        self.drafted = self.accepted = self.uncached = 0
        generate = Context.generate

        def spy(context, feeds, abort=None):
            before = draft_counts(context)
            drawn = generate(context, feeds, abort)
            after, memory = draft_counts(context), context.memory
            self.drafted += after[0] - before[0]
            self.accepted += after[1] - before[1]
            lacking = (memory.length(feed.seq) - memory.cached(feed.seq) for feed in feeds)
            self.uncached = max(self.uncached, *lacking)
            return drawn

        monkeypatch.setattr(Context, "generate", spy)


def small_window_cache(model):
    """The settings that give a model's sliding-window layers, if it has any, only their window."""
    return {"swa_full": False} if model.sliding_window else {}


def fresh_logits(model, tokens):
    with Context(model, n_ctx=len(tokens), n_threads=1) as ctx:
        batch = Batch(len(tokens))
        batch.add(tokens)
        ctx.decode(batch)
        return ctx.logits()


def alone(model, prompt, count, sampling=None):
    """What the core generates for a prompt, one token at a time, with nothing else going on."""
    tokens, batch = [], Batch(len(prompt))
    with (
        Context(model, n_ctx=len(prompt) + count, n_threads=1) as ctx,
        Sampler(model, sampling, prompt) as sampler,
    ):
        while len(tokens) < count:
            batch.clear()
            batch.add(tokens[-1:] or prompt)
            (token,) = ctx.step(batch, sampler)
            if token in model.special_tokens.endings:
                break
            tokens.append(token)
    return tokens


def assert_greedy(model, prompt, tokens):
    """Each token is the best after those before it, or ties with the best."""
    whole = [*prompt, *tokens]
    with Context(model, n_ctx=len(whole), n_threads=1) as ctx:
        batch = Batch(len(whole))
        batch.add(whole, logits="all")
        ctx.decode(batch)
        for index, token in enumerate(tokens):
            logits = ctx.logits(len(prompt) - 1 + index)
            assert logits[token] > logits.max() - TOLERANCE, f"token {index} is not the best"


def random_tokens(seed, count):
    return np.random.RandomState(seed).randint(0, 256, count).tolist()
