"""The scheduler against a simulated cache that counts its own cells. No model is involved."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.engine.scheduler import TURN_BEFORE_NEWCOMER, Copy, Save, Scheduler
from pyllama.engine.slots import Request


class Simulation:
    """Does what the engine's thread does, and checks the budgets at every step."""

    def __init__(self, cells, seats, spare=0, chunk=8, recurrent=False, saves=True, burst=1):
        self.scheduler = Scheduler(cells, seats, seats + spare, None, recurrent)
        self.chunk, self.recurrent, self.saves, self.burst = chunk, recurrent, saves, burst
        self.cache = [[] for _ in range(seats + spare)]  # of (token, cell)
        self.new_cell = itertools.count()
        self.saved, self.finished = {}, []
        self.now, self.decoded = 0.0, 0

    def submit(self, prompt, count):
        request = Request(list(prompt), min(len(prompt) + count, self.scheduler.cells))
        self.scheduler.add(request)
        return request

    def cells_used(self):
        return len({cell for sequence in self.cache for _, cell in sequence})

    def put(self, seq, tokens):
        self.cache[seq] += [(token, next(self.new_cell)) for token in tokens]
        assert self.cells_used() <= self.scheduler.cells

    def edit(self, edit):
        if isinstance(edit, Copy):
            source = self.cache[edit.source]
            assert edit.length in ((0, len(source)) if self.recurrent else range(len(source) + 1))
            self.cache[edit.target] = source[: edit.length]
        elif isinstance(edit, Save):
            if self.saves:
                self.saved[edit.request] = [token for token, _ in self.cache[edit.seq]]
        else:
            assert not self.cache[edit.seq]
            self.put(edit.seq, self.saved.pop(edit.request, [])[: edit.length])

    def step(self, seconds=0.1):
        scheduler = self.scheduler
        self.now += seconds
        edits, admitted = scheduler.arrange(self.now, self.chunk)
        for edit in edits:
            self.edit(edit)
        for request in admitted:
            slot = scheduler.running[request]
            scheduler.settle(slot, request.tokens[: len(self.cache[slot.seq])])
        assert len(scheduler.running) <= scheduler.seats

        streams = [request for request in scheduler.running if request.pending == 1]
        shares = scheduler.batch(self.chunk)
        assert [share.request for share in shares[: len(streams)]] == streams
        assert sum(share.size for share in shares[len(streams) :]) <= self.chunk
        for request, size, limit in shares:
            seq = scheduler.running[request].seq
            held = [token for token, _ in self.cache[seq]]
            assert held == request.tokens[: len(held)]
            assert bool(limit) == (len(held) + size == len(request.tokens))
            drawn = [len(request.tokens) % 3] * min(limit, self.burst, request.room)
            added = request.tokens[len(held) : len(held) + size] + drawn[:-1]
            self.put(seq, added)
            self.decoded += len(added)
            scheduler.decoded(request, added, bool(drawn), self.now)
            request.tokens += drawn
            if not request.room:
                scheduler.remove(request)
                self.finished.append(request)
        assert scheduler.used == self.cells_used()
        assert scheduler.parked == sum(request.started for request in scheduler.waiting)
        return shares

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            assert self.step(), "there is work, and nothing is in the batch"
            assert self.now < 1000, "it does not finish"


PROMPTS = st.builds(
    lambda shared, rest: [1] * shared + rest,
    st.sampled_from([0, 0, 10, 20]),
    st.lists(st.integers(0, 2), min_size=1, max_size=19),
)
EVENTS = st.one_of(
    st.tuples(st.just("submit"), PROMPTS, st.integers(1, 150)),
    st.tuples(st.just("step"), st.sampled_from([0.01, 0.4, 5.0, 40.0]), st.integers(1, 9)),
    st.tuples(st.just("cancel"), st.integers(0, 30), st.none()),
)
SIMULATIONS = st.builds(
    Simulation,
    cells=st.integers(40, 260),
    seats=st.integers(1, 5),
    spare=st.integers(0, 4),
    chunk=st.integers(1, 40),
    recurrent=st.booleans(),
    saves=st.booleans(),
    burst=st.integers(1, 20),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(SIMULATIONS, st.lists(EVENTS, min_size=5, max_size=40))
def test_budgets_hold_and_every_request_ends(simulation, events):
    expected = []
    for kind, first, second in events:
        if kind == "submit":
            expected.append(simulation.submit(first, second))
        elif kind == "step":
            for _ in range(second):
                simulation.step(first)
        elif first < len(expected) and expected[first] not in simulation.finished:
            simulation.scheduler.remove(expected.pop(first))
    simulation.now = 0
    for request in simulation.scheduler.running:
        request.streaming_since = None
    simulation.drain()
    assert set(simulation.finished) == set(expected)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(SIMULATIONS, st.lists(PROMPTS, min_size=1, max_size=5))
def test_no_one_starves_in_an_endless_flood(simulation, flood):
    for prompt in flood:
        simulation.submit(prompt, 5)
    large = simulation.submit([2] * (simulation.scheduler.cells - 10), 10)
    for prompt in itertools.islice(itertools.cycle(flood), 2000):
        if large in simulation.finished:
            return
        simulation.submit(prompt, 5)
        simulation.step()
    raise AssertionError("the large request never finished")


def test_a_shared_prefix_is_computed_once():
    simulation = Simulation(cells=600, seats=8, chunk=66)
    for user in range(8):
        simulation.submit([1] * 400 + [10 + user] * 5, 1)
    simulation.drain()
    assert simulation.decoded == 400 + 8 * 5


def test_a_short_prompt_passes_a_long_one():
    simulation = Simulation(cells=1000, seats=2, chunk=32)
    simulation.submit([1] * 800, 1)
    simulation.step()
    short = simulation.submit([2] * 10, 1)
    simulation.step()
    assert simulation.finished == [short]


def test_a_newcomer_starts_after_one_turn():
    simulation = Simulation(cells=5000, seats=2)
    for token in (1, 2):
        simulation.submit([token], 2000)
    simulation.step()
    newcomer = simulation.submit([3], 1)
    simulation.step(TURN_BEFORE_NEWCOMER / 2)
    assert not simulation.finished
    simulation.step(TURN_BEFORE_NEWCOMER)
    assert simulation.finished == [newcomer]


def test_the_least_recently_used_conversation_goes_first():
    simulation = Simulation(cells=100, seats=1, spare=5)
    for token in (3, 4, 3, 5):
        simulation.submit([token] * 40, 1)
        simulation.drain()
    assert {sequence[0][0] for sequence in simulation.cache if sequence} == {3, 5}


def test_a_request_waiting_for_the_store_holds_up_no_one():
    simulation = Simulation(cells=100, seats=1)
    simulation.submit([1], 1).ready = False
    other = simulation.submit([2], 1)
    simulation.step()
    assert simulation.finished == [other]
