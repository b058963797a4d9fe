"""Whatever was done to a session, it answers as a fresh one given its tokens would."""

import asyncio

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pyllama import ContextFullError, Sampling, Session, State, StateError
from tests.generating import TOLERANCE, assert_greedy, fresh_logits, small_window_cache

N_CTX = 72
TOKENS = st.lists(st.integers(0, 255), max_size=30)
FRACTION = st.floats(0, 1)


@pytest.mark.parametrize("tuned", [False, True], ids=["no lookup", "small window and lookup"])
def test_any_sequence_of_operations(any_tiny, tuned):
    model = any_tiny
    params = small_window_cache(model) if tuned else {"speculate": False}

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.session = Session(model, N_CTX, n_threads=1, n_batch=16, n_ubatch=8, **params)
            self.tokens, self.saved = [], None

        def teardown(self):
            self.session.close()

        def cut(self, fraction):
            return int(fraction * len(self.tokens))

        @rule(more=TOKENS, in_a_task=st.booleans())
        def advance(self, more, in_a_task):
            if len(self.tokens) + len(more) > N_CTX:
                with pytest.raises(ContextFullError):
                    self.session.advance(more)
                return
            if in_a_task:
                asyncio.run(self.session.advance_async(more))
            else:
                self.session.advance(more)
            self.tokens += more

        @rule(more=TOKENS)
        def advance_with_a_bad_token(self, more):
            with pytest.raises(ValueError, match="token id"):
                self.session.advance([*more, model.n_vocab])

        @rule(fraction=FRACTION, more=TOKENS)
        def set_context(self, fraction, more):
            tokens = (self.tokens[: self.cut(fraction)] + more)[:N_CTX]
            kept = self.session.set_context(tokens)
            assert self.cut(fraction) <= kept and tokens[:kept] == self.tokens[:kept]
            self.tokens = tokens

        @rule(fraction=FRACTION)
        def truncate(self, fraction):
            self.session.truncate(self.cut(fraction))
            del self.tokens[self.cut(fraction) :]

        @rule(first=FRACTION, second=FRACTION)
        def remove(self, first, second):
            start, stop = sorted([self.cut(first), self.cut(second)])
            self.session.remove(start, stop)
            del self.tokens[start:stop]

        @rule(first=FRACTION, second=FRACTION)
        def remove_approximately_and_go_back_before_it(self, first, second):
            start, stop = sorted([self.cut(first), self.cut(second)])
            self.session.remove(start, stop, approximate=True)
            assert self.session.tokens == self.tokens[:start] + self.tokens[stop:]
            self.session.truncate(start)
            del self.tokens[start:]

        @precondition(lambda self: self.tokens)
        @rule(count=st.integers(0, 14))
        def complete(self, count):
            result = self.session.complete(count).result()
            assert len(result.tokens) == min(count, N_CTX - len(self.tokens))
            assert_greedy(model, self.tokens, result.tokens)
            self.tokens += result.tokens

        @precondition(lambda self: self.tokens)
        @rule(seed=st.integers(0, 99), read=st.booleans())
        def complete_and_cancel(self, seed, read):
            with self.session.complete(12, Sampling(seed=seed), stop="a") as completion:
                if read:
                    next(completion, None)
            self.tokens += completion.result().tokens

        @rule()
        def save(self):
            self.saved = self.session.save().to_bytes()
            assert State.from_bytes(self.saved).tokens == self.tokens

        @precondition(lambda self: self.saved)
        @rule()
        def restore(self):
            state = State.from_bytes(self.saved)
            self.session.restore(state)
            self.tokens = state.tokens

        @precondition(lambda self: self.saved)
        @rule()
        def restore_what_is_cut_off(self):
            with pytest.raises(StateError):
                self.session.restore(State.from_bytes(self.saved[:-1]))

        @rule()
        def go_on_in_a_copy(self):
            with self.session as original:
                self.session = original.deep_copy()

        # A rule, as asking after every step would bring the cache up to date and hide faults.
        @precondition(lambda self: self.tokens)
        @rule()
        def logits_are_fresh(self):
            expected = fresh_logits(model, self.tokens)
            np.testing.assert_allclose(self.session.logits(), expected, atol=TOLERANCE)

        @invariant()
        def tokens_are_known(self):
            assert self.session.tokens == self.tokens

    quick = settings(derandomize=True, database=None, deadline=None, max_examples=20)
    run_state_machine_as_test(Machine, settings=settings(quick, stateful_step_count=30))
