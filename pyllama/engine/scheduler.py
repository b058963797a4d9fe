"""Who runs, where, and what goes into the next batch. Pure: no model, thread or clock.

Each turn is `arrange`, whose edits the caller applies to the cache, and then `batch`.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from pyllama.engine.slots import Request, Slot, count_cells
from pyllama.generation.prefix import common_prefix

LOOKAHEAD = 16  # how far past the free seats the queue is searched for a request that can start
HEADROOM = 64  # cells set aside for an answer, so that a short one is never parked for room
WORTH_WAITING = 8  # tokens of a prefix that another request is about to compute
# How long a stream runs before it makes way, for each request that is waiting.
TURN_BEFORE_NEWCOMER = 0.5
TURN_BEFORE_PARKED = 3.0
LONGEST_TURN = 30.0


class Copy(NamedTuple):
    """`target` is to hold the first `length` tokens of `source`, which may be itself."""

    source: int
    target: int
    length: int


class Save(NamedTuple):
    request: Request
    seq: int


class Restore(NamedTuple):
    """`seq` is to hold the first `length` tokens of the request's saved state."""

    request: Request
    seq: int
    length: int


Edit: TypeAlias = Copy | Save | Restore


class Arrangement(NamedTuple):
    edits: list[Edit]
    admitted: list[Request]
    """After the edits, the caller says how much of each is really cached, with `settle`."""


class Share(NamedTuple):
    """A request's part in a batch."""

    request: Request
    size: int
    """How many of its pending tokens to decode."""
    limit: int
    """The most tokens to sample after them: 0 if more are pending."""


class Scheduler:
    def __init__(
        self,
        cells: int,
        seats: int,
        sequences: int,
        can_cut: Callable[[int, int], bool] | None = None,
        recurrent: bool = False,
    ) -> None:
        """Up to `seats` requests run at once, in `sequences` slots, the rest of which are a cache.

        `can_cut(seq, length)` says whether a prefix of a sequence is usable; None means always.
        """
        self.cells, self.seats = cells, seats
        self.slots = [Slot(seq) for seq in range(sequences)]
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Slot] = {}  # oldest first
        self.parked = 0  # those of `waiting` that have started
        self.times_parked = 0
        self.used = 0
        self._can_cut, self._recurrent = can_cut, recurrent
        self._empty = self.slots[::-1]
        self._idle: dict[Slot, None] = {}  # least recently used first
        self._edits: list[Edit] = []

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        """Forget a request that has ended. Its tokens stay until their room is needed."""
        if slot := self.running.pop(request, None):
            self._idle[slot] = None
        else:
            self._dequeue(request)

    def upcoming(self) -> list[Request]:
        """The waiting requests that may be admitted next."""
        return list(islice(self.waiting, self.seats - len(self.running) + LOOKAHEAD))

    def arrange(self, now: float, prompt_budget: int) -> Arrangement:
        self._edits, admitted = [], []
        self._make_room()
        # Requests are admitted only as their prompts can be worked on, so that a later one finds
        # what an earlier one computed. A long prompt claims only a part, to let short ones by.
        largest_claim = max(prompt_budget // 4, 1)
        upcoming = self.upcoming() if self.waiting else []
        prompts = [each for each in self.running if each.pending > 1] if upcoming else []
        for request in upcoming:
            if sum(min(each.pending, largest_claim) for each in prompts) >= prompt_budget:
                break
            if not request.ready:
                continue
            if len(self.running) == self.seats and not self._long_runner(now):
                break
            source, length = self._best_prefix(request)
            restores = request.saved_useful > length
            if self._prefix_is_coming(request, max(length, request.saved_useful), prompts):
                continue
            if restores:
                source, length = None, 0
            if not self._make_way(request, source, length, now):
                break  # and no one passes it, or a large request would starve
            self._admit(request, source, length, restores)
            admitted.append(request)
            prompts.append(request)
        return Arrangement(self._edits, admitted)

    def settle(self, slot: Slot, tokens: list[int]) -> None:
        """Correct the picture: the slot really holds `tokens`, fewer or restored ones."""
        if len(tokens) < len(slot.tokens):
            slot.become(slot, len(tokens))
            self.used = count_cells(self.slots)
        else:
            self.used += len(tokens) - len(slot.tokens)
            slot.tokens = tokens

    def batch(self, prompt_budget: int) -> list[Share]:
        """Running streams first, and then prompts within the budget."""
        free = self.cells - self.used
        streams, prompts = [], []
        for request, slot in self.running.items():
            if len(request.tokens) - len(slot.tokens) == 1:
                streams.append(request)
            else:
                prompts.append(request)
        del streams[free:]
        if not prompts:
            return [Share(request, 1, free // len(streams)) for request in streams]

        budget = min(prompt_budget, free - len(streams))
        # Half goes to the oldest, so that it cannot starve, and the rest to the shortest first.
        sizes = {prompts[0]: min(prompts[0].pending, (budget + 1) // 2)}
        budget -= sizes[prompts[0]]
        for request in sorted(prompts, key=lambda each: each.pending - sizes.get(each, 0)):
            more = min(request.pending - sizes.get(request, 0), budget)
            sizes[request] = sizes.get(request, 0) + more
            budget -= more
        return [Share(request, 1, 1) for request in streams] + [
            Share(request, size, int(size == request.pending))
            for request, size in sizes.items()
            if size
        ]

    def decoded(self, request: Request, tokens: list[int], sampled: bool, now: float) -> None:
        """Record that a batch added `tokens` to the request's sequence."""
        self.running[request].tokens += tokens
        self.used += len(tokens)
        request.fed = True
        if sampled and request.streaming_since is None:
            request.streaming_since = now

    def _best_prefix(self, request: Request) -> tuple[Slot | None, int]:
        tokens, source, best = request.tokens, None, 0
        most = len(tokens) - 1  # the last token is decoded for its logits
        own = [request.slot] if request.slot else []
        for slot in chain(own, self._idle, self.running.values()):
            held = slot.tokens
            if best < most and best < len(held) and held[best] == tokens[best]:
                length = min(common_prefix(held, tokens), most)
                if length > best and (length == len(held) or self._cuts(slot, length)):
                    source, best = slot, length
        return source, best

    def _cuts(self, slot: Slot, length: int) -> bool:
        return not self._recurrent and (not self._can_cut or self._can_cut(slot.seq, length))

    def _prefix_is_coming(self, request: Request, known: int, prompts: list[Request]) -> bool:
        if self._recurrent:
            return False
        for other in prompts:
            # Of a prompt that is under way, even the last few tokens are worth a turn's wait.
            stop = known + (1 if other.fed else WORTH_WAITING)
            if (
                stop < len(request.tokens)
                and other.tokens[known:stop] == request.tokens[known:stop]
                and other.tokens[:known] == request.tokens[:known]
                and other in self.running
                and len(self.running[other].tokens) < stop
            ):
                return True
        return False

    def _long_runner(self, now: float) -> Request | None:
        newcomers = len(self.waiting) > self.parked
        turn = (TURN_BEFORE_NEWCOMER if newcomers else TURN_BEFORE_PARKED) * len(self.waiting)
        longest, since = None, now - min(turn, LONGEST_TURN)
        for request in self.running:
            if request.streaming_since is not None and request.streaming_since < since:
                longest, since = request, request.streaming_since
        return longest

    def _make_way(self, request: Request, source: Slot | None, length: int, now: float) -> bool:
        """Park long runners until the request fits, and say whether it does."""
        wanted = len(request.tokens) - length + min(request.room, HEADROOM)
        if source is None:
            wanted = max(wanted, request.saved_length)
        shared = source.spans(length) if source else []
        while True:
            if len(self.running) < self.seats:
                promised = sum(each.pending + min(each.room, HEADROOM) for each in self.running)
                spare = self.cells - promised - wanted
                if self.used <= spare or count_cells(self.running.values(), shared) <= spare:
                    return True
            if not (runner := self._long_runner(now)):
                return False
            self._park(runner)

    def _admit(self, request: Request, source: Slot | None, length: int, restores: bool) -> None:
        self._dequeue(request)
        slot = self._slot_for(source, length)
        self._save_parked(slot)
        self._copy(source or slot, slot, length)
        self.running[request] = request.slot = slot
        request.started, request.fed, request.streaming_since = True, False, None
        self._make_room(max(request.saved_length - len(request.tokens), 0) if restores else 0)
        if restores:
            self._edits.append(Restore(request, slot.seq, request.saved_useful))
        request.saved_useful = request.saved_length = 0

    def _slot_for(self, source: Slot | None, length: int) -> Slot:
        if source in self._idle and not source.parked:
            lost = len(source.tokens) - length
            if lost == 0 or (lost <= length and not self._empty):
                del self._idle[source]
                return source
        if self._empty:
            return self._empty.pop()
        oldest = next(iter(self._idle))
        del self._idle[oldest]
        return oldest

    def _make_room(self, extra: int = 0) -> None:
        """Free cells until every running request can decode all the tokens it has."""
        while True:
            needed = extra
            for request, slot in self.running.items():
                needed += len(request.tokens) - len(slot.tokens)
            if self.used + needed <= self.cells:
                return
            if not self._idle:
                youngest = next(reversed(self.running))
                self._park(youngest)
                self.waiting.move_to_end(youngest, last=False)
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            self._save_parked(oldest)
            self._copy(oldest, oldest, 0)
            self._empty.append(oldest)

    def _copy(self, source: Slot, target: Slot, length: int) -> None:
        if source is target and length == len(target.tokens):
            return
        self._edits.append(Copy(source.seq, target.seq, length))
        frees_cells = bool(target.tokens)
        target.become(source, length)
        if frees_cells:
            self.used = count_cells(self.slots)

    def _park(self, request: Request) -> None:
        """Stop running it. Its tokens are saved only if their room is needed before it resumes."""
        slot = self.running.pop(request)
        slot.parked = request
        self._idle[slot] = None
        self.waiting[request] = None
        self.parked += 1
        self.times_parked += 1

    def _save_parked(self, slot: Slot) -> None:
        if request := slot.parked:
            slot.parked = request.slot = None
            request.saved_useful = request.saved_length = len(slot.tokens)
            if slot.tokens:
                self._edits.append(Save(request, slot.seq))

    def _dequeue(self, request: Request) -> None:
        del self.waiting[request]
        self.parked -= request.started
        if request.slot:
            request.slot.parked = None
            request.slot = None
