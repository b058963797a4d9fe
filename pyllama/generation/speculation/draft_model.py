"""Guesses from a smaller model: when it runs, how much text it sees, and how far it guesses.

Time is counted in *plain steps*, by the cost model in `native/speculation/costs.h`.

How far it guesses. Say that it has made two guesses, and that drafts of 0 to 4 tokens should save
0, 0.1, 0.4, 0.9 and 1.1 steps. Whether to go on depends on what each further guess costs:

    >>> _worth_guessing_on([0, 0.1, 0.4, 0.9, 1.1], made=2, guess_cost=0.1)
    True
    >>> _worth_guessing_on([0, 0.1, 0.4, 0.9, 1.1], made=2, guess_cost=0.6)
    False

When it runs. The draft model has a budget. It is credited with what its drafts should save, and
charged for its own work. When the budget runs out, it pauses. It is also credited with a small
share of every token, so after a while it tries again. Text that it cannot predict therefore costs
little more than that share.

How much it sees. Prefilling a long prompt is charged to the budget too. So the draft model starts
with as much of the text's end as it can afford, and starts over with more when it can afford more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pyllama._support.logs import logger
from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.model.model import Model, native_model
from pyllama.core.sampling.drafts import Guess, forced_tokens, gains
from pyllama.core.sampling.sampler import Sampler
from pyllama.generation.speculation.draft_context import CHUNK, DraftContext, Slot

_MOST_GUESSES = 15
# The shares of the main model's time that go to the budget whether or not any draft is accepted.
_SHARE_OF_STEPS = 0.015
_SHARE_OF_PREFILL = 0.04
_INITIAL_BUDGET = 1.5  # at first, the most that a new text inherits, and what ends a pause
_MAX_BUDGET = 8.0  # the most that can be saved up, beside the cost of prefilling
# While guesses are mostly right the budget may go below zero, because predictable code often
# follows a few lines of prose. The overdraft is this many steps for each unit of acceptance rate
# above the fair one.
_OVERDRAFT = 20.0
_FAIR_ACCEPTANCE = 0.5
_SHORTEST_VIEW = 32  # tokens
_PREFILL_SPEEDUP = 4  # how much faster a token is prefilled than generated
_LONG_FORCED_TEXT = 3  # tokens, which make a draft without the draft model

_log = logger.getChild("speculation")


def _guess_cost(model: Model, draft: Model) -> float:
    """The plain steps that one guess takes.

    A CPU's time goes into reading weights, and a small model was measured to take 1.7 times its
    share. On a GPU its time goes into starting kernels, of which there are some for each layer.
    """
    by_size = draft.size / model.size
    if not native_model(model).on_gpu:
        return 1.7 * by_size
    if not native_model(draft).on_gpu:
        return 10 * by_size
    return max(by_size, 0.25 * draft.n_layer / model.n_layer)


@dataclass
class Acceptance:
    rate: float
    """A moving average of how often a guess was right. It starts lower at a higher temperature."""


class DraftModel:
    """What all completions share: the draft model's context and its budget."""

    def __init__(self, context: DraftContext, model: Model, draft: Model) -> None:
        self.context, self._n_vocab = context, model.n_vocab
        self._guess_cost = _guess_cost(model, draft)
        self._prefill_cost = self._guess_cost / _PREFILL_SPEEDUP
        self._budget, self._paused = _INITIAL_BUDGET, False
        self._acceptances: dict[int, Acceptance] = {}

    def acceptance(self, temperature: float) -> Acceptance:
        """Completions with like temperatures share one, as each may be too short to learn from."""
        halves = round(2 * min(temperature, 1.5))
        return self._acceptances.setdefault(halves, Acceptance(0.75 - 0.1 * halves))

    def observe(self, guessed: list[Guess], sampled: list[int], acceptance: Acceptance) -> None:
        """Take note of what was sampled since these guesses were made."""
        self._budget += _SHARE_OF_STEPS * len(sampled)
        right = common_prefix([guess.token for guess in guessed], sampled)
        # Guesses after the first wrong one continued another text, and so teach nothing.
        for index in range(min(right + 1, len(guessed), len(sampled))):
            acceptance.rate += 0.1 * ((index < right) - acceptance.rate)

    def guess(
        self,
        text: list[int],
        max_size: int,
        gains_of: Callable[[list[Guess]], list[float]],
        acceptance: Acceptance,
        abort: Abort,
    ) -> list[Guess]:
        slot = self.context.slot_of(text)
        if slot is None:
            slot, shared = self.context.assign(text)
            main_prefill = (len(text) - shared) / _PREFILL_SPEEDUP
            self._budget = min(self._budget, _INITIAL_BUDGET) + _SHARE_OF_PREFILL * main_prefill
        ceiling = _MAX_BUDGET + self.context.max_length * self._prefill_cost
        self._budget = min(self._budget, ceiling)
        # A pause lasts until some budget is saved up. If it ended at zero, the draft model would
        # spend each little credit on catching up with the text, and never get to guess.
        overdraft = _OVERDRAFT * max(acceptance.rate - _FAIR_ACCEPTANCE, 0)
        self._paused = self._budget < (_INITIAL_BUDGET if self._paused else -overdraft)
        if self._paused:
            return []
        pending = self._choose_view(slot, int(self._budget / self._prefill_cost))
        if slot.start == 1 and len(pending) <= CHUNK:  # it sees the whole text after this
            self._budget = min(self._budget, _MAX_BUDGET + len(pending) * self._prefill_cost)
        self.context.evict_for(slot, min(len(pending), CHUNK) + max_size)
        guesses = [self._guess_after(slot, pending[:CHUNK], abort)]
        if len(pending) > CHUNK:  # it has not reached the end of the text, so that is no guess
            return []
        # The draft model's vocabulary may be padded further, with tokens that the model lacks.
        while guesses[-1].token < self._n_vocab:
            unmade = [Guess(0, acceptance.rate)] * (max_size - len(guesses))
            if not _worth_guessing_on(gains_of(guesses + unmade), len(guesses), self._guess_cost):
                break
            guesses.append(self._guess_after(slot, [guesses[-1].token], abort))
        else:
            guesses.pop()
        self._budget += max(gains_of(guesses))
        return guesses

    def _choose_view(self, slot: Slot, affordable: int) -> list[int]:
        """Decide where the slot's view starts, and return the tokens that it has yet to decode.

        The budget pays for prefilling `affordable` tokens. Moving the start means prefilling the
        whole view again, so the start moves only for one of the three reasons below.
        """
        length, longest = len(slot.text), self.context.max_length - _MOST_GUESSES - 1
        current, pending = length - slot.start, self.context.pending(slot)
        # A text that does not fit gets half of `longest`, so that its view has space to grow.
        wanted = min(length - 1 if length <= longest else longest // 2, affordable)
        wanted = max(wanted, min(_SHORTEST_VIEW, length - 1, longest // 2))
        is_full = current >= longest
        too_far_behind = len(pending) > 2 * max(affordable, _SHORTEST_VIEW)
        worth_widening = wanted > current and (wanted >= 2 * current or wanted == length - 1)
        if is_full or too_far_behind or worth_widening:
            slot.start = length - wanted
            return self.context.pending(slot)
        return pending

    def _guess_after(self, slot: Slot, tokens: list[int], abort: Abort) -> Guess:
        self._budget -= self._guess_cost + (len(tokens) - 1) * self._prefill_cost
        return Guess(*self.context.guess(slot, tokens, abort))


def _worth_guessing_on(by_size: list[float], made: int, guess_cost: float) -> bool:
    """Whether some longer draft should save more than the best one among the guesses so far."""
    best = max(by_size[: made + 1])
    return any(gain - more * guess_cost > best for more, gain in enumerate(by_size[made:]))


class DraftModelProposer:
    """One completion's `Proposer` for a draft model. If that model fails, it proposes no more."""

    def __init__(self, draft_model: DraftModel, sampler: Sampler, abort: Abort) -> None:
        self._draft_model, self._sampler, self._abort = draft_model, sampler, abort
        self._acceptance = draft_model.acceptance(sampler.sampling.temperature)
        self._guessed: list[Guess] = []
        self._length: int | None = None  # of the text that `_guessed` follows
        self._failed = False

    def propose(self, tokens: list[int], max_size: int, streams: int) -> list[Guess]:
        if self._length is not None:
            self._draft_model.observe(self._guessed, tokens[self._length :], self._acceptance)
        self._guessed, self._length = [], len(tokens)
        if self._failed or not max_size or self._is_forced():
            return []
        gains_of = partial(gains, self._sampler, streams=streams, length=len(tokens))
        try:
            size = min(max_size, _MOST_GUESSES)
            self._guessed = self._draft_model.guess(
                tokens, size, gains_of, self._acceptance, self._abort
            )
        except Exception as error:
            self._failed = True
            if not self._abort.is_set():
                _log.warning("the draft model failed, so a completion goes on alone: %r", error)
        return self._guessed

    def _is_forced(self) -> bool:
        return len(forced_tokens(self._sampler, _LONG_FORCED_TEXT)) == _LONG_FORCED_TEXT
