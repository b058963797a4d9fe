"""The scheduler against a simulated cache that counts its own cells. No model is involved."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama import ContextFullError
from pyllama._support.prefix import common_prefix
from pyllama.core.context.pages import Page, Snapshot, with_stops
from pyllama.engine.cache import CacheManager
from pyllama.engine.job import JobState
from pyllama.engine.pacing import TILE, Budget
from pyllama.engine.preemption import SLICE_BEFORE_NEW
from pyllama.engine.scheduler import Scheduler
from tests.engine.jobs import make_job

RUNNING_STATES = {JobState.ADMITTED, JobState.RUNNING}


@pytest.fixture(autouse=True, scope="module")
def small_pages_and_no_warning():
    """A failure to park or load is only logged, which would hide the simulation's assertions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyllama.engine.cache.PAGE_TOKENS", 16)
        patch.setattr("pyllama.engine.cache._log.warning", lambda *args: pytest.fail(repr(args)))
        yield


class SimulatedContext:
    """Grows by what is asked for: to `plenty` cells if it is only tried, and else to `most`."""

    def __init__(self, cells, plenty, most):
        self.cells, self.plenty, self.most = cells, plenty, most

    def try_reserve(self, cells):
        if cells <= self.plenty:
            self.reserve(cells)
        return cells <= self.cells

    def reserve(self, cells):
        if cells > self.most:
            raise ContextFullError
        self.cells = max(self.cells, cells)


class SimulatedCache:
    """Answers as a context's memory does, and refuses to hold more than its cells."""

    def __init__(self, context, sequences, recurrent):
        self.context = context
        self.recurrent = self.needs_snapshots = recurrent
        self.sequences = [[] for _ in range(sequences)]  # each a list of (token, cell)
        self._new_cell = itertools.count()

    def put(self, seq, tokens):
        self.sequences[seq] += [(token, next(self._new_cell)) for token in tokens]
        assert self.cells(range(len(self.sequences))) <= self.context.cells

    def tokens(self, seq):
        return [token for token, _ in self.sequences[seq]]

    def cached(self, seq):
        return len(self.sequences[seq])

    size = cached

    def all_cached(self):
        return [len(each) for each in self.sequences]

    def cells(self, seqs, prefix=(0, 0)):
        parts = [*(self.sequences[seq] for seq in seqs), self.sequences[prefix[0]][: prefix[1]]]
        return len({cell for part in parts for _, cell in part})

    def prefixes(self, tokens):
        common = [common_prefix(self.tokens(seq), tokens) for seq in range(len(self.sequences))]
        return [n * (not self.recurrent or n == self.cached(seq)) for seq, n in enumerate(common)]

    def copy(self, source, target, length):
        whole = self.cached(source)
        assert length in ((0, whole) if self.recurrent else range(whole + 1))
        self.sequences[target] = self.sequences[source][:length]

    def remove(self, seq, start=0):
        self.copy(seq, seq, start)

    def save_page(self, seq, start, tokens):
        assert self.tokens(seq)[start : start + len(tokens)] == tokens
        return Page(start, tokens, memoryview(bytes(len(tokens))))

    def snapshot_lengths(self, seq):
        return [self.cached(seq)]

    def save_snapshot(self, seq, length):
        return Snapshot(length, memoryview(repr(self.tokens(seq)).encode()))

    def set_scope(self, seq, scope):
        pass

    def expect_branch(self, seq, length):
        assert self.recurrent

    def load(self, seq, tokens, saved, fingerprint):
        assert self.cached(seq) == saved.start
        for page, stop in with_stops(saved.pages, saved.length):
            assert self.cached(seq) == page.start
            self.put(seq, page.tokens)  # a page comes whole, and is then cut
            del self.sequences[seq][stop:]
        assert self.tokens(seq) == tokens[: saved.length]
        if self.recurrent:
            assert saved.snapshots[-1].data == repr(self.tokens(seq)).encode()


class Simulation:
    """Does what the engine's thread does, and checks the budgets at every step."""

    def __init__(
        self,
        cells,
        max_running,
        spare=0,
        chunk=8,
        recurrent=False,
        parked_bytes=10**6,
        burst=1,
        grows=None,
        beside_urgent=math.inf,
    ):
        """`grows` has the shares of `cells` that the cache starts with and that are plentiful."""
        first, plenty = (int(cells * share) for share in grows or (1, 1))
        self.context = SimulatedContext(first, plenty, cells)
        self.memory = SimulatedCache(self.context, max_running + spare, recurrent)
        self.cache = CacheManager(self.memory, self.context, max_running + spare, parked_bytes)
        self.scheduler = Scheduler(self.cache, max_running)
        self.chunk, self.burst, self.beside_urgent = chunk, burst, beside_urgent
        self.finished, self.now, self.decoded = [], 0.0, 0

    def submit(self, prompt, count, fingerprint=b"", group=None):
        max_length = min(len(prompt) + count, self.context.most)
        job = make_job(prompt, max_length, fingerprint=fingerprint, group=group, submitted=self.now)
        self.scheduler.add(job)
        return job

    def lose_cache(self):
        """As after NaN logits: running requests go on, and are prompts again."""
        self.memory.sequences = [[] for _ in self.memory.sequences]

    def step(self, seconds=0.1):
        scheduler = self.scheduler
        self.now += seconds
        batch = scheduler.schedule(self.now, Budget(self.chunk, self.beside_urgent))
        firsts = [job for job, *_ in batch if len(job.tokens) == job.generation.prompt_length]
        is_for_urgent = self.beside_urgent < math.inf and len(firsts) == len(batch)
        assert len(scheduler.running) <= scheduler.max_running
        assert len({job.seq for job in scheduler.running}) == len(scheduler.running)
        streams = [job for job, n in self.cache.pending(scheduler.running).items() if n == 1]
        if is_for_urgent:
            assert sum(each.size - 1 for each in batch) <= max(self.chunk, TILE)
        else:
            assert [each.job for each in batch[: len(streams)]] == streams
            assert sum(each.size for each in batch[len(streams) :]) <= self.chunk
        for job, size, limit in batch:
            cached, max_length = self.memory.tokens(job.seq), job.generation.max_length
            assert cached == job.tokens[: len(cached)]
            assert bool(limit) == (len(cached) + size == len(job.tokens))
            drawn = [len(job.tokens) % 3] * min(limit, self.burst, max_length - len(job.tokens))
            added = job.tokens[len(cached) : len(cached) + size] + drawn[:-1]
            self.memory.put(job.seq, added)
            self.decoded += len(added)
            job.tokens += drawn
            if len(job.tokens) == max_length:
                scheduler.remove(job)
                self.finished.append(job)
        assert self.cache.used() == self.memory.cells(range(len(self.memory.sequences)))
        waiting = [job.state for job in scheduler.waiting]
        assert scheduler.waiting.n_preempted == waiting.count(JobState.PREEMPTED)
        assert {job.state for job in scheduler.running} <= RUNNING_STATES
        assert RUNNING_STATES.isdisjoint(waiting)
        parking = self.cache.parking
        assert parking.bytes == sum(part.size for part in parking._parts) <= parking.limit
        assert set(parking._pins.by_holder) <= set(scheduler.waiting)
        return batch

    def drain(self):
        deadline = self.now + 1000
        while self.scheduler.running or self.scheduler.waiting:
            assert self.step(), "there is work, and nothing is in the batch"
            assert self.now < deadline, "it does not finish"


GROUPS = object(), object()
PROMPTS = st.builds(
    lambda shared, rest: [1] * shared + rest,
    st.sampled_from([0, 0, 10, 20]),
    st.lists(st.integers(0, 2), min_size=1, max_size=19),
)
EVENTS = st.one_of(
    st.tuples(st.just("submit"), PROMPTS, st.integers(1, 150)),
    st.tuples(st.just("submit to a group"), PROMPTS, st.integers(1, 150)),
    st.tuples(st.just("step"), st.sampled_from([0.01, 0.4, 5.0, 40.0]), st.integers(1, 9)),
    st.tuples(st.just("lose cache"), st.none(), st.none()),
    st.tuples(st.just("cancel"), st.integers(0, 30), st.none()),
)
SIMULATIONS = st.builds(
    Simulation,
    cells=st.integers(40, 260),
    max_running=st.integers(1, 5),
    spare=st.integers(0, 4),
    chunk=st.integers(1, 40) | st.just(130),
    recurrent=st.booleans(),
    parked_bytes=st.sampled_from([0, 5000, 10**6]),
    burst=st.integers(1, 20),
    grows=st.sampled_from([None, (0.1, 0.5), (0.1, 1), (0.3, 0.3)]),
    beside_urgent=st.sampled_from([math.inf, 0, 5]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(SIMULATIONS, st.lists(EVENTS, min_size=5, max_size=40))
def test_budgets_hold_and_every_request_ends(simulation, events):
    expected = []
    for kind, first, second in events:
        if kind == "submit":
            expected.append(simulation.submit(first, second))
        elif kind == "submit to a group":
            expected.append(simulation.submit(first, second, group=GROUPS[second % 2]))
        elif kind == "step":
            for _ in range(second):
                simulation.step(first)
        elif kind == "lose cache":
            simulation.lose_cache()
        elif first < len(expected) and expected[first] not in simulation.finished:
            simulation.scheduler.remove(expected.pop(first))
    simulation.drain()
    assert set(simulation.finished) == set(expected)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(SIMULATIONS, st.lists(PROMPTS, min_size=1, max_size=5), st.sampled_from([0.1, 0.3]))
def test_no_one_starves_in_an_endless_flood(simulation, flood, seconds):
    for prompt in flood:
        simulation.submit(prompt, 5)
    large = simulation.submit([2] * (simulation.context.most - 10), 10)
    for prompt in itertools.islice(itertools.cycle(flood), 2000):
        if large in simulation.finished:
            return
        if len(simulation.scheduler.waiting) < 20:  # as an engine's `max_queued` does
            simulation.submit(prompt, 5)
        simulation.step(seconds)
    raise AssertionError("the large request never finished")


def test_the_schedulers_worked_example():
    simulation = Simulation(cells=1000, max_running=3, chunk=8)
    a = simulation.submit([1], 50)
    simulation.step()
    b, c = simulation.submit([2] * 20, 50), simulation.submit([3] * 3, 50)
    batches = [{each.job: each.size for each in simulation.step()} for _ in range(3)]
    assert batches == [{a: 1, b: 5, c: 3}, {a: 1, b: 8, c: 1}, {a: 1, b: 7, c: 1}]
    assert [len(job.tokens) for job in (b, c)] == [20 + 1, 3 + 3]


def test_the_caches_worked_example():
    simulation = Simulation(cells=1000, max_running=2, spare=1, chunk=64)
    cache = simulation.cache
    a = simulation.submit([1] * 40, 1)
    simulation.drain()
    b = simulation.submit([1] * 30 + [2] * 5, 50)
    simulation.step()
    assert (b.seq, cache.used()) == (1, 45)
    c = simulation.submit([*a.tokens, 3], 50)
    simulation.step()
    assert c.seq == 0
    simulation.scheduler._preempt(b)
    assert (b.state, b.seq, cache.parking.bytes) == (JobState.PREEMPTED, 1, 0)
    assert cache.evict()
    assert (b.seq, cache.at_hand(b)) == (None, len(b.tokens) - 1)
    assert {each.job: each.size for each in simulation.step()} == {b: 1, c: 1}


def test_a_job_cannot_skip_a_state_or_come_back_from_its_end():
    job = make_job([1], 9)
    with pytest.raises(AssertionError, match="WAITING to RUNNING"):
        job.move_to(JobState.RUNNING)
    job.move_to(JobState.FINISHED)
    with pytest.raises(AssertionError, match="FINISHED to WAITING"):
        job.move_to(JobState.WAITING)


def test_a_shared_prefix_is_computed_once():
    simulation = Simulation(cells=600, max_running=8, chunk=66)
    for user in range(8):
        simulation.submit([1] * 400 + [10 + user] * 5, 1)
    simulation.drain()
    assert simulation.decoded == 400 + 8 * 5


def test_a_short_prompt_passes_a_long_one():
    simulation = Simulation(cells=1000, max_running=2, chunk=32)
    simulation.submit([1] * 800, 1)
    simulation.step()
    short = simulation.submit([2] * 10, 1)
    simulation.step()
    assert simulation.finished == [short]


def test_a_newcomer_starts_after_one_time_slice():
    simulation = Simulation(cells=5000, max_running=2)
    for token in (1, 2):
        simulation.submit([token], 2000)
    simulation.step()
    newcomer = simulation.submit([3], 1)
    simulation.step(SLICE_BEFORE_NEW / 2)
    assert not simulation.finished
    simulation.step(SLICE_BEFORE_NEW)
    assert simulation.finished == [newcomer]


def test_the_least_recently_used_conversation_goes_first():
    simulation = Simulation(cells=100, max_running=1, spare=5)
    for token in (3, 4, 3, 5):
        simulation.submit([token] * 40, 1)
        simulation.drain()
    assert {sequence[0][0] for sequence in simulation.memory.sequences if sequence} == {3, 5}


def test_a_request_waiting_for_the_store_holds_up_no_one():
    simulation = Simulation(cells=100, max_running=1)
    simulation.submit([1], 1).move_to(JobState.WAITING_FOR_STORE)
    other = simulation.submit([2], 1)
    simulation.step()
    assert simulation.finished == [other]


def test_requests_waiting_for_the_store_hide_no_one_behind_them():
    simulation = Simulation(cells=100, max_running=1)
    for _ in range(100):
        simulation.submit([1], 1).move_to(JobState.WAITING_FOR_STORE)
    other = simulation.submit([2], 1)
    simulation.step()
    assert simulation.finished == [other]


def test_a_stream_that_lost_its_cache_can_make_way_for_a_burst():
    simulation = Simulation(cells=1000, max_running=2, chunk=64, recurrent=True)
    simulation.submit([1, 2, 3], 20)
    simulation.step()
    simulation.lose_cache()
    for token in range(3):
        simulation.submit([token, 5], 4)
    simulation.step(60)
    simulation.drain()
    assert len(simulation.finished) == 4
