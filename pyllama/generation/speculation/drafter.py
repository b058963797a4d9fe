"""When a draft model runs, how much of the text it reads, and how far it guesses."""

import math
from collections import defaultdict
from time import perf_counter

from pyllama._support.logs import logger
from pyllama._support.prefix import common_prefix
from pyllama.core.context.abort import Abort
from pyllama.core.model.model import Model
from pyllama.generation.speculation.context import CHUNK, DraftContext, Slot
from pyllama.generation.speculation.costs import SIZES, Recent, StepCosts, gains

# The draft model spends a budget of time: what its drafts save, and these allowances.
_SHARE_OF_STEPS, _SHARE_OF_PROMPTS = 0.015, 0.04
_FIRST_STEPS, _RESUME_STEPS, _MOST_STEPS = 1.5, 1.5, 8.0
# While guesses mostly come true it may overdraw, as code often follows a few lines of prose.
_FAIR_ACCEPTANCE, _OVERDRAFT_STEPS = 0.5, 20.0
_SHORTEST_VIEW = 32
_BATCH_SPEEDUP = 4  # of a token that is read over one that is generated, until it is measured

_log = logger.getChild("speculation")


class Calibration:
    """Turns the draft model's probability for a token into the chance that it is accepted."""

    def __init__(self, temperature: float) -> None:
        # Greedy decoding takes the likeliest token more often than it is likely, and sampling less.
        self._log_odds = 0.5 - temperature
        self.acceptance = self.chance(0.7)

    def chance(self, probability: float) -> float:
        probability = min(probability, 0.99)
        weight = probability * math.exp(self._log_odds)
        return weight / (weight + 1 - probability)

    def learn(self, probability: float, accepted: bool) -> None:
        self._log_odds += 0.4 * (accepted - self.chance(probability))
        self.acceptance += 0.1 * (accepted - self.acceptance)


class ModelDrafter:
    """What completions share: the context, the measured costs and the budget.

    But for `calibration`, only the thread that generates calls it.
    """

    def __init__(self, context: DraftContext, model: Model, draft: Model) -> None:
        self._context, self._n_vocab = context, model.n_vocab
        self._relative_size = draft.n_params / model.n_params
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by number of streams
        self._guess_seconds, self._read_seconds = Recent(), Recent()  # for one token
        self._calibrations: dict[float, Calibration] = {}
        self._budget: float | None = None
        self._resting = False
        self._streams = 1
        self._step: dict[object, int | None] = {}  # each completion's draft size, in this step
        self._step_started = 0.0
        self._plain_seconds = 0.0  # what each accepted token of the last step has saved

    def calibration(self, temperature: float) -> Calibration:
        """It outlives a completion, which may be too short to learn from."""
        rounded = round(2 * min(temperature, 1.5)) / 2
        return self._calibrations.setdefault(rounded, Calibration(rounded))

    def sent(self, completion: object, size: int | None) -> None:
        """`None` is for a step that may have a prompt in it, whose time tells nothing."""
        self._step[completion] = size
        self._step_started = perf_counter()

    def returned(self, completion: object, sampled: int, accepted: int) -> None:
        """The first completion to hear from a step times it."""
        step, self._step = self._step, {}
        sizes = [size for size in step.values() if size is not None]
        earned = 0.0
        if completion in step and len(sizes) == len(step) and sampled:
            seconds, self._streams = perf_counter() - self._step_started, len(sizes)
            costs = self._costs[len(sizes)]
            costs.measured(sizes, seconds / (1 if any(sizes) else sampled))
            self._plain_seconds, earned = costs.plain_seconds, _SHARE_OF_STEPS * seconds
            if any(sizes) and costs.plain_seconds:
                earned -= seconds - len(sizes) * costs.plain_seconds
        elif step:
            self._plain_seconds = 0.0
        if self._budget is not None:
            self._budget += earned + accepted * self._plain_seconds

    def guess(
        self, text: list[int], room: int, calibration: Calibration, abort: Abort
    ) -> tuple[list[tuple[int, float]], int]:
        """Guessed tokens with their probabilities, and how many of them are worth sending."""
        costs = self._costs[self._streams]
        plain = costs.plain_seconds
        if not plain:
            return [], 0
        step = plain * self._streams
        read = self._read_seconds.get(step * self._relative_size / _BATCH_SPEEDUP)
        budget = _FIRST_STEPS * step if self._budget is None else self._budget
        slot = self._context.slot_of(text)
        if slot is None:
            slot, seen = self._context.assign(text)
            prompt = (len(text) - seen) * read / self._relative_size  # what the model took for it
            budget = min(budget, _FIRST_STEPS * step) + _SHARE_OF_PROMPTS * prompt
        self._budget = budget
        # Once it has run out it saves up, or it would only ever catch up and never guess.
        overdraft = _OVERDRAFT_STEPS * max(calibration.acceptance - _FAIR_ACCEPTANCE, 0)
        self._resting = budget < (_RESUME_STEPS if self._resting else -overdraft) * step
        if self._resting:
            return [], 0
        started = perf_counter()
        try:
            unread = self._choose_view(slot, int(budget / read))
            if slot.start == 1 and len(unread) <= CHUNK:  # there is nothing left to save up for
                budget = min(budget, _MOST_STEPS * step + len(unread) * read)
            self._context.make_room(slot, min(len(unread), CHUNK) + room)
            guessed = [self._timed_guess(slot, unread[:CHUNK], abort)]
            if len(unread) > CHUNK:
                return [], 0
            each = self._guess_seconds.get(step * self._relative_size) / plain
            extras, chances = costs.extras(), [calibration.chance(guessed[0][1])]
            while _worth_going_on(chances, calibration.acceptance, room, extras, each):
                guessed.append(self._timed_guess(slot, [guessed[-1][0]], abort))
                chances.append(calibration.chance(guessed[-1][1]))
            known = next(
                (i for i, (token, _) in enumerate(guessed) if token >= self._n_vocab), room
            )
            by_size = gains(chances[:known], extras)
            return guessed, max(by_size, key=by_size.__getitem__)
        finally:
            most = _MOST_STEPS * step + self._context.window * read
            self._budget = min(budget - (perf_counter() - started), most)

    def _choose_view(self, slot: Slot, affordable: int) -> list[int]:
        """Let the slot follow as much of its text as fits and is paid for, and give the unread."""
        length, longest = len(slot.text), self._context.window - SIZES[-1] - 1
        held, unread = length - slot.start, self._context.unread(slot)
        # Half the window, so that a long text does not have to be read again at every token.
        wanted = min(length - 1 if length <= longest else longest // 2, affordable)
        wanted = max(wanted, min(_SHORTEST_VIEW, length - 1, longest // 2))
        too_far_behind = len(unread) > 2 * max(affordable, _SHORTEST_VIEW)
        can_widen = wanted > held and (wanted >= 2 * held or wanted == length - 1)
        if held >= longest or too_far_behind or can_widen:
            slot.start = length - wanted
            return self._context.unread(slot)
        return unread

    def _timed_guess(self, slot: Slot, tokens: list[int], abort: Abort) -> tuple[int, float]:
        started = perf_counter()
        guess = self._context.guess(slot, tokens, abort)
        if len(tokens) == 1:
            self._guess_seconds.add(perf_counter() - started)
        elif len(tokens) >= _SHORTEST_VIEW:
            self._read_seconds.add((perf_counter() - started) / len(tokens))
        return guess


def _worth_going_on(
    chances: list[float], acceptance: float, room: int, extras: dict[int, float], each: float
) -> bool:
    """Whether some longer draft should save more, with `each` further guess paid for."""
    done, hoped = len(chances), gains(chances + [acceptance] * (room - len(chances)), extras)
    so_far = max(gain for size, gain in hoped.items() if size <= done)
    return any(gain - (size - done) * each > so_far for size, gain in hoped.items() if size > done)


class ModelGuesses:
    """One completion's use of a draft model."""

    def __init__(self, drafter: ModelDrafter, abort: Abort, temperature: float) -> None:
        self._drafter, self._abort = drafter, abort
        self._calibration = drafter.calibration(temperature)
        self._guessed: list[tuple[int, float]] = []
        self._size = 0  # of the part that was sent
        self._failed = False

    def draft(self, tokens: list[int], room: int) -> list[int]:
        self._guessed, self._size = [], 0
        try:
            if room and not self._failed:
                room = min(room, SIZES[-1])
                self._guessed, self._size = self._drafter.guess(
                    tokens, room, self._calibration, self._abort
                )
        except Exception as error:
            self._failed = True
            if not self._abort.is_set():
                _log.warning("the draft model failed, so a completion goes on alone: %r", error)
        self._drafter.sent(self, self._size if room else None)
        return [token for token, _ in self._guessed[: self._size]]

    def observe(self, sampled: list[int]) -> None:
        guessed, self._guessed = self._guessed[: len(sampled)], []
        right = common_prefix([token for token, _ in guessed], sampled)
        self._drafter.returned(self, len(sampled), min(right, self._size))
        for index, (_, probability) in enumerate(guessed[: right + 1]):
            self._calibration.learn(probability, index < right)
