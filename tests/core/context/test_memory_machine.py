"""Whatever was done to a context, each sequence answers as its tokens would in a fresh one."""

import contextlib

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pyllama import AbortedError, Batch, ContextFullError, Feed, Sampler, State
from tests.core.support import (
    abort_at_check,
    assert_close,
    context,
    feed,
    fresh,
    noise,
    window_only,
)

SEQUENCES = range(3)
sequences = st.sampled_from(SEQUENCES)
texts = st.builds(noise, st.sampled_from([1, 2, 7, 20, 90]), st.integers(0, 9))
fractions = st.sampled_from([0, 0.1, 0.5, 0.9, 0.99, 1])


class Machine(RuleBasedStateMachine):
    def __init__(self, model, unified):
        super().__init__()
        self.model = model
        self.ctx = context(
            model, 256, 3, kv_unified=unified, n_batch=32, n_ubatch=8, **window_only(model)
        )
        self.memory = self.ctx.memory
        self.held = [[] for _ in SEQUENCES]
        self.states = [self.memory.save()]

    def at(self, seq, fraction):
        return int(len(self.held[seq]) * fraction)

    @rule(runs=st.lists(st.tuples(sequences, texts), min_size=1, max_size=3))
    def decode(self, runs):
        batch = Batch(999)
        indices = [batch.add(text, seq=seq) for seq, text in runs]
        with contextlib.suppress(ContextFullError):
            self.ctx.decode(batch)
            for index, (seq, text) in zip(indices, runs, strict=True):
                self.held[seq] += text
                assert_close(self.ctx.logits(index), fresh(self.model, self.held[seq]))

    @rule(seq=sequences, check=st.integers(1, 150))
    def abort(self, seq, check):
        self.callback = abort_at_check(self.ctx, check)
        with pytest.raises((AbortedError, ContextFullError)):
            feed(self.ctx, noise(90), seq=seq)
        self.callback = abort_at_check(self.ctx, 0)  # which never comes

    @rule(seq=sequences, draft=texts)
    def generate(self, seq, draft):
        with contextlib.suppress(ContextFullError):
            [drawn] = self.ctx.generate([Feed([5], seq, Sampler(self.model), 12, draft)])
            self.held[seq] += [5, *drawn.tokens[:-1]]

    @rule(seq=sequences, one=fractions, other=fractions)
    def remove(self, seq, one, other):
        start, stop = sorted([self.at(seq, one), self.at(seq, other)])
        self.memory.remove(seq, start, stop)
        del self.held[seq][start:stop]

    @rule(source=sequences, onto=sequences, part=fractions)
    def copy(self, source, onto, part):
        length = self.at(source, part)
        self.memory.copy(source, onto, length)
        self.held[onto] = self.held[source][:length]

    @rule(seq=sequences)
    def keep(self, seq):
        self.memory.keep(seq)
        self.held = [self.held[seq] if other == seq else [] for other in SEQUENCES]

    @rule(seq=sequences)
    def save(self, seq):
        self.states.append(State.from_bytes(self.memory.save(seq).to_bytes()))
        assert self.states[-1].tokens == self.held[seq]

    @rule(seq=sequences, age=st.integers(0, 2))
    def restore(self, seq, age):
        state = self.states[-1 - age % len(self.states)]
        self.memory.restore(state, seq)
        self.held[seq] = state.tokens

    @invariant()
    def the_cache_record_agrees(self):
        for seq in SEQUENCES:
            assert self.memory.tokens(seq) == self.held[seq]
            assert self.memory.cached(seq) <= self.memory.length(seq) == len(self.held[seq])

    def teardown(self):
        for seq in SEQUENCES:
            self.decode([(seq, [7])])
            self.memory.remove(seq)
            self.held[seq] = []


def test_any_sequence_of_operations(each_kind, unified):
    quick = settings(
        max_examples=8,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(each_kind, unified), settings=quick)
