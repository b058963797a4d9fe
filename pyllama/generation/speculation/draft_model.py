"""Drafts from a smaller model: when it runs, how much of the text it sees, and how far it guesses.

How far it guesses. Say that it has guessed three tokens, each with a chance of 0.9 of being
accepted, and that checking one token adds 0.8 plain steps and checking three adds 1.5. (The unit
is explained in step_costs.py.) A draft of three should have 0.9 + 0.81 + 0.729 tokens accepted,
which saves the most:

    >>> costs = {1: 0.8, 3: 1.5, 7: 2.7}
    >>> {size: round(gain, 2) for size, gain in gains([0.9, 0.9, 0.9], costs).items()}
    {0: 0.0, 1: 0.1, 3: 0.94}

Whether to guess four more, for a draft of seven, depends on what each guess costs:

    >>> _worth_guessing_on([0.9, 0.9, 0.9], 0.9, 7, costs, guess_cost=0.1)
    True
    >>> _worth_guessing_on([0.9, 0.9, 0.9], 0.9, 7, costs, guess_cost=0.3)
    False

When it runs. The draft model has a budget of seconds. It is credited with the time that accepted
tokens save, and charged for its own time and for the time that drafts add to steps. When the
budget runs out, it pauses. It is also credited with a small share of every step, so after a while
it tries again. Text that it cannot predict therefore costs little more than that share.

How much it sees. Prefilling a long prompt is charged to the budget too. So the draft model starts
with as much of the text's end as it can afford, and starts over with more when it can afford more.
"""

import math
from collections import defaultdict
from time import perf_counter

from pyllama._support.logs import logger
from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.model.model import Model
from pyllama.generation.speculation.draft_context import CHUNK, DraftContext, Slot
from pyllama.generation.speculation.step_costs import SIZES, RecentMedian, StepCosts, gains

# The shares of the main model's time that go to the budget whether or not any draft is accepted.
_SHARE_OF_STEPS = 0.015
_SHARE_OF_PREFILL = 0.04
# Sizes of the budget, in steps of the main model.
_INITIAL_STEPS = 1.5  # at first, and the most that a new text inherits from earlier ones
_RESUME_STEPS = 1.5  # what ends a pause
_MAX_STEPS = 8.0  # the most that can be saved up, beside the cost of prefilling
# While guesses are mostly accepted the budget may go below zero, because predictable code often
# follows a few lines of prose. The overdraft is this many steps for each unit of acceptance rate
# above the fair one.
_OVERDRAFT_STEPS = 20.0
_FAIR_ACCEPTANCE = 0.5
_SHORTEST_VIEW = 32  # tokens
_PREFILL_SPEEDUP = 4  # how much faster a token is prefilled than generated, until that is measured

_log = logger.getChild("speculation")


class Calibration:
    """Turns the draft model's probability for a token into the chance that it is accepted.

    It adds a learned offset to the probability's log-odds.
    """

    def __init__(self, temperature: float) -> None:
        # Greedy decoding always picks the likeliest token, so a guess is accepted more often than
        # its probability says. The higher the temperature, the less often it is.
        self._offset = 0.5 - temperature
        self.acceptance = self.chance(0.7)
        """A moving average of how often a guess was right."""

    def chance(self, probability: float) -> float:
        probability = min(probability, 0.99)
        weight = probability * math.exp(self._offset)
        return weight / (weight + 1 - probability)

    def learn(self, probability: float, accepted: bool) -> None:
        self._offset += 0.4 * (accepted - self.chance(probability))
        self.acceptance += 0.1 * (accepted - self.acceptance)


class DraftModel:
    """What all completions share: the draft model's context, the measured costs and the budget.

    `calibration` is called on the thread that submits, and all else on the thread that generates.
    """

    def __init__(self, context: DraftContext, model: Model, draft: Model) -> None:
        self.context, self._n_vocab = context, model.n_vocab
        self._relative_size = draft.n_params / model.n_params
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by number of streams
        # The draft model's seconds for one token.
        self._guess_seconds, self._prefill_seconds = RecentMedian(), RecentMedian()
        self._calibrations: dict[float, Calibration] = {}
        self._budget: float | None = None  # in seconds; None until a plain step has been timed
        self._paused = False
        self._streams = 1  # in the last step that was timed
        self._draft_sizes: dict[object, int | None] = {}  # by proposer, for the step under way
        self._step_started = 0.0
        self._seconds_per_accepted = 0.0  # what each accepted token of the last step has saved

    def calibration(self, temperature: float) -> Calibration:
        """Completions with like temperatures share one, as each may be too short to learn from."""
        rounded = round(2 * min(temperature, 1.5)) / 2
        return self._calibrations.setdefault(rounded, Calibration(rounded))

    def before_step(self, proposer: object, draft_size: int | None) -> None:
        """Note a proposer's draft. The last proposer to call this starts the step's clock.

        `draft_size` is None if the step may also prefill a prompt, so that its time tells nothing.
        """
        self._draft_sizes[proposer] = draft_size
        self._step_started = perf_counter()

    def after_step(self, proposer: object, sampled: int, accepted: int) -> None:
        """Credit a proposer's accepted tokens. The first proposer to call this times the step."""
        drafts, self._draft_sizes = self._draft_sizes, {}
        sizes = [size for size in drafts.values() if size is not None]
        earned = 0.0
        if proposer in drafts and len(sizes) == len(drafts) and sampled:
            seconds, self._streams = perf_counter() - self._step_started, len(sizes)
            costs = self._costs[len(sizes)]
            # With no drafts, one native step may go on for several tokens.
            costs.record(sizes, seconds / (1 if any(sizes) else sampled))
            self._seconds_per_accepted, earned = costs.plain_seconds, _SHARE_OF_STEPS * seconds
            if any(sizes) and costs.plain_seconds:
                earned -= seconds - len(sizes) * costs.plain_seconds
        elif drafts:  # the step cannot be timed, so its drafts are neither charged nor credited
            self._seconds_per_accepted = 0.0
        if self._budget is not None:
            self._budget += earned + accepted * self._seconds_per_accepted

    def guess(
        self, text: list[int], max_size: int, calibration: Calibration, abort: Abort
    ) -> tuple[list[tuple[int, float]], int]:
        """Return guessed tokens with their probabilities, and how many of them to send."""
        costs = self._costs[self._streams]
        if not costs.plain_seconds:
            return [], 0
        step = costs.plain_seconds * self._streams  # the main model's seconds for a whole step
        prefill = self._prefill_seconds.get(step * self._relative_size / _PREFILL_SPEEDUP)
        budget = _INITIAL_STEPS * step if self._budget is None else self._budget
        slot = self.context.slot_of(text)
        if slot is None:
            slot, shared = self.context.assign(text)
            main_prefill = (len(text) - shared) * prefill / self._relative_size  # an estimate
            budget = min(budget, _INITIAL_STEPS * step) + _SHARE_OF_PREFILL * main_prefill
        self._budget = budget
        # A pause lasts until some budget is saved up. If it ended at zero, the draft model would
        # spend each little credit on catching up with the text, and never get to guess.
        overdraft = _OVERDRAFT_STEPS * max(calibration.acceptance - _FAIR_ACCEPTANCE, 0)
        self._paused = budget < (_RESUME_STEPS if self._paused else -overdraft) * step
        if self._paused:
            return [], 0
        started = perf_counter()
        try:
            pending = self._choose_view(slot, int(budget / prefill))
            if slot.start == 1 and len(pending) <= CHUNK:  # it sees the whole text after this
                budget = min(budget, _MAX_STEPS * step + len(pending) * prefill)
            self.context.evict_for(slot, min(len(pending), CHUNK) + max_size)
            first = self._timed_guess(slot, pending[:CHUNK], abort)
            if len(pending) > CHUNK:  # it has not reached the end of the text, so that is no guess
                return [], 0
            return self._guess_on(slot, first, max_size, calibration, abort)
        finally:
            ceiling = _MAX_STEPS * step + self.context.max_length * prefill
            self._budget = min(budget - (perf_counter() - started), ceiling)

    def _guess_on(
        self,
        slot: Slot,
        first: tuple[int, float],
        max_size: int,
        calibration: Calibration,
        abort: Abort,
    ) -> tuple[list[tuple[int, float]], int]:
        """Add to the first guess for as long as that should pay, and choose the draft's size."""
        costs = self._costs[self._streams]
        plain, draft_costs = costs.plain_seconds, costs.draft_costs()
        guess_cost = self._guess_seconds.get(plain * self._streams * self._relative_size) / plain
        guessed, chances = [first], [calibration.chance(first[1])]
        while _worth_guessing_on(
            chances, calibration.acceptance, max_size, draft_costs, guess_cost
        ):
            guessed.append(self._timed_guess(slot, [guessed[-1][0]], abort))
            chances.append(calibration.chance(guessed[-1][1]))
        # The draft model's vocabulary may be padded further, with tokens that the model lacks.
        usable = next(
            (index for index, (token, _) in enumerate(guessed) if token >= self._n_vocab), max_size
        )
        by_size = gains(chances[:usable], draft_costs)
        return guessed, max(by_size, key=by_size.__getitem__)

    def _choose_view(self, slot: Slot, affordable: int) -> list[int]:
        """Decide where the slot's view starts, and return the tokens that it has yet to decode.

        The budget pays for prefilling `affordable` tokens. Moving the start means prefilling the
        whole view again, so the start moves only for one of the three reasons below.
        """
        length, longest = len(slot.text), self.context.max_length - SIZES[-1] - 1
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

    def _timed_guess(self, slot: Slot, tokens: list[int], abort: Abort) -> tuple[int, float]:
        started = perf_counter()
        guess = self.context.guess(slot, tokens, abort)
        if len(tokens) == 1:
            self._guess_seconds.add(perf_counter() - started)
        elif len(tokens) >= _SHORTEST_VIEW:
            self._prefill_seconds.add((perf_counter() - started) / len(tokens))
        return guess


def _worth_guessing_on(
    chances: list[float],
    acceptance: float,
    max_size: int,
    draft_costs: dict[int, float],
    guess_cost: float,
) -> bool:
    """Whether some longer draft should save more than the best one among the guesses so far.

    Each further guess costs `guess_cost` plain steps, and is taken to have the chance `acceptance`.
    """
    made = len(chances)
    expected = gains(chances + [acceptance] * (max_size - made), draft_costs)
    best = max(gain for size, gain in expected.items() if size <= made)
    return any(
        gain - (size - made) * guess_cost > best for size, gain in expected.items() if size > made
    )


class DraftModelProposer:
    """One completion's `Proposer` for a draft model. If that model fails, it proposes no more."""

    def __init__(self, draft_model: DraftModel, abort: Abort, temperature: float) -> None:
        self._draft_model, self._abort = draft_model, abort
        self._calibration = draft_model.calibration(temperature)
        self._guessed: list[tuple[int, float]] = []
        self._sent = 0  # how many of `_guessed` are in the draft
        self._failed = False

    def propose(self, tokens: list[int], max_size: int) -> list[int]:
        self._guessed, self._sent = [], 0
        try:
            if max_size and not self._failed:
                self._guessed, self._sent = self._draft_model.guess(
                    tokens, min(max_size, SIZES[-1]), self._calibration, self._abort
                )
        except Exception as error:
            self._failed = True
            if not self._abort.is_set():
                _log.warning("the draft model failed, so a completion goes on alone: %r", error)
        # A step that prefills a prompt samples one token for each stream, so its `max_size` is 0.
        self._draft_model.before_step(self, self._sent if max_size else None)
        return [token for token, _ in self._guessed[: self._sent]]

    def observe(self, sampled: list[int]) -> None:
        guessed, self._guessed = self._guessed[: len(sampled)], []
        right = common_prefix([token for token, _ in guessed], sampled)
        self._draft_model.after_step(self, len(sampled), min(right, self._sent))
        # Guesses after the first wrong one continued another text, and so teach nothing.
        for index, (_, probability) in enumerate(guessed[: right + 1]):
            self._calibration.learn(probability, index < right)
