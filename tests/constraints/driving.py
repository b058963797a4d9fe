"""Ways to drive a constrained sampler."""

import numpy as np

import pyllama
from pyllama.constraints.lark import Lark
from pyllama.testing.models.vocabulary import FIRST_CONTROL, MERGES, control_token

TINY_TEXTS = [bytes([byte]) for byte in range(256)] + [left + right for left, right in MERGES]
EOS, IM_END, IM_START = map(control_token, ["</s>", "<|im_end|>", "<|im_start|>"])
ENDINGS = {EOS, IM_END}
_CLOSING = set(b'"]},@:>\\')


def sampler_after(model, tokens=(), **constraint):
    sampler = pyllama.Sampler(model, pyllama.Sampling(**constraint))
    for token in tokens:
        sampler.accept(token)
    return sampler


def lark_sampler(model, text):
    return pyllama.Sampler(model, _lark=Lark(text))


def allowed(sampler):
    return set(np.flatnonzero(sampler.allowed()).tolist())


def allowed_texts(sampler):
    return {TINY_TEXTS[token] for token in allowed(sampler) if token < FIRST_CONTROL}


def matches(sampler, text):
    """Whether a sampler of the tiny model allows the text, and to end there."""
    sampler.reset()
    for byte in text.encode():
        if not sampler.allowed()[byte]:
            return False
        sampler.accept(byte)
    return bool(sampler.allowed()[EOS])


def generate(model, prompt, max_tokens, endings, **sampling):
    """The text, or None if it did not end by itself."""
    sampler = sampler_after(model, **sampling)
    tokens = []
    with pyllama.Context(model, n_ctx=len(prompt) + max_tokens, n_threads=1) as ctx:
        batch = pyllama.Batch(len(prompt))
        for _ in range(max_tokens):
            batch.clear()
            batch.add(tokens[-1:] or prompt)
            ctx.decode(batch)
            if (token := sampler.sample(ctx, -1)) in endings:
                return model.detokenize(tokens)
            tokens.append(token)
    return None


def random_text(sampler, rng):
    """A whole text that a sampler of the tiny model allows, chosen at random."""
    sampler.reset()
    # The chance of picking a closing token starts at `haste` and grows, so that the text ends.
    text, haste = b"", rng.choice([0.03, 0.1, 0.4])
    while True:
        assert len(text) < 5000, text[:200]
        tokens = sorted(allowed(sampler))
        closing = [token for token in tokens if token in ENDINGS or token in _CLOSING]
        hurry = closing and rng.random() < haste + len(text) / 300
        if (token := rng.choice(closing if hurry else tokens)) in ENDINGS:
            return text.decode()
        sampler.accept(token)
        text += TINY_TEXTS[token]
